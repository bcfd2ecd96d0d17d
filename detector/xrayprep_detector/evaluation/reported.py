"""Detections that another program reports, checked against the dataset and put in its terms."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.dataset import Dataset, Sample
from xrayprep.errors import InputError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, fold, in_split, settle_classes
from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import Detections, Outline, area, intersection, sides

MAX_OUTSIDE = 0.1
"""If more of the boxes than this lie mostly outside their images, they are in other units."""


class NamedDetection(msgspec.Struct, gc=False):
    """A detection as `detect` writes it."""

    label: str
    score: float
    bbox: tuple[float, float, float, float]
    outline: list[tuple[float, float]] | None = None


class Rows(NamedTuple):
    """Unchecked detections of many images, in any order.

    Attributes:
        images: Each one's position among the wanted samples.
        found: The detections, in pixels.
        classes: The name of each of their class indices.
        unanswered: The positions of the samples for which there is no answer at all.
    """

    images: NDArray[np.intp]
    found: Detections
    classes: Sequence[str]
    unanswered: frozenset[int] = frozenset()


class Reported(NamedTuple):
    """Class names, and each sample's detections, best first; None where there is no answer."""

    classes: tuple[str, ...]
    images: list[Detections | None]


def misfit(origin: Path | str, message: str) -> InputError:
    """Return the error for predictions that cannot be those of these images."""
    return InputError(f"{origin}: {message}")


def corners(bboxes: Sequence[Sequence[float]]) -> Boxes:
    """Return boxes that are given as left, top, width and height, as corners."""
    flat = itertools.chain.from_iterable(bboxes)
    boxes = np.fromiter(flat, np.float64, 4 * len(bboxes)).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def drawn(points: Sequence[Any] | NDArray[np.float64] | None) -> Outline | None:
    """Return points as an outline, unless they are too few or merely the corners of a box."""
    ring = np.array(() if points is None else points, np.float64).reshape(-1, 2)
    is_box = len(ring) == 4 and len(set(ring[:, 0])) <= 2 and len(set(ring[:, 1])) <= 2
    return None if len(ring) < 3 or is_box else ring


def named_rows(answers: Sequence[Sequence[NamedDetection] | None]) -> Rows:
    """Return each sample's detections as rows."""
    every = [each for answer in answers for each in answer or ()]
    classes = {name: at for at, name in enumerate(sorted({each.label for each in every}))}
    found = Detections(
        corners([each.bbox for each in every]),
        np.array([each.score for each in every], np.float64),
        np.array([classes[each.label] for each in every], np.int64),
        tuple(drawn(each.outline) if each.outline else None for each in every),
    )
    images = np.arange(len(answers)).repeat([len(answer or ()) for answer in answers])
    unanswered = frozenset(at for at, answer in enumerate(answers) if answer is None)
    return Rows(images, found, list(classes), unanswered)


def as_named(answer: Any, function: str, sample: Sample) -> list[NamedDetection]:
    """Return what a function gave for an image, in which numbers may be arrays or tensors."""
    try:
        plain = msgspec.to_builtins(list(answer), enc_hook=lambda each: each.tolist())
        return msgspec.convert(plain, list[NamedDetection])
    except (msgspec.ValidationError, TypeError, AttributeError) as error:
        wanted = "a list of detections, each with a `label`, a `score` and a `bbox`"
        message = f"for {in_split(sample)} it must return {wanted}: {error}"
        raise misfit(function, message) from None


def checked_rows(
    origin: Path | str,
    rows: Rows,
    dataset: Dataset,
    samples: Sequence[Sample],
    read: ReadOptions,
    findings: list[Finding],
) -> Reported:
    """Return rows by image and under the dataset's classes, or raise `InputError`."""
    _check_numbers(origin, rows, samples)
    new_names = _new_names(rows.classes, read)
    kept = (new_names[at] for at in np.flatnonzero(np.bincount(rows.found.labels)))
    used = {name for name in kept if name is not None}
    unknown = sorted(used.difference(dataset.classes))
    unmet = sorted({each.label for sample in samples for each in sample.defects} - used)
    for name in unknown:
        lack = f"the labels have no class {name!r}{near_match(name, dataset.classes)}"
        if unmet or _plain(name) in {"", *map(_plain, dataset.classes)}:
            also = f", and nothing is predicted as {', '.join(unmet)}" if unmet else ""
            advice = "map the labels' classes with --rename OLD=NEW, or leave them out with --drop"
            raise misfit(origin, f"{lack}{also}; {advice}")
        item = finding("class-unknown", origin, f"{lack}; its detections count as false calls")
        findings.append(replace(item, severity="warning", fix="Check the class names."))

    classes = (*dataset.classes, *unknown)
    index = np.array([classes.index(name) if name in used else -1 for name in new_names], np.int64)
    found = rows.found._replace(labels=index[rows.found.labels])
    if all(each is None for each in found.outlines or ()):
        found = found._replace(outlines=None)
    order = np.lexsort((-found.scores, rows.images))
    order = order[found.labels[order] >= 0]
    boxes, scores, labels, outlines, *_ = found.where(order)
    edges = np.searchsorted(rows.images[order], np.arange(len(samples) + 1)).tolist()
    images = [
        None
        if at in rows.unanswered
        else Detections(boxes[own], scores[own], labels[own], outlines and outlines[own])
        for at, own in enumerate(itertools.starmap(slice, itertools.pairwise(edges)))
    ]
    return Reported(classes, images)


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, fold(name)))


def _new_names(names: Sequence[str], read: ReadOptions) -> list[str | None]:
    """Return what `--rename` and `--drop` make of each class, though they may match none."""
    options = ReadOptions(rename=read.rename, drop=read.drop)
    _, new = settle_classes([*names, *read.rename, *read.drop], (), options)
    return [new[name] for name in names]


def _check_numbers(origin: Path | str, rows: Rows, samples: Sequence[Sample]) -> None:
    boxes, scores = rows.found.boxes, rows.found.scores
    if not scores.size:
        return

    def refuse(faulty: NDArray[np.bool_] | np.bool_, fault: str) -> None:
        if faulty.any():
            name = in_split(samples[rows.images[faulty.argmax()]])
            raise misfit(origin, f"{fault} ({faulty.sum():,} of {faulty.size:,}, as in {name})")

    refuse(~((scores >= 0) & (scores <= 1)), "a score is not from 0 to 1")
    refuse(~np.isfinite(boxes).all(1), "a box is not finite")
    refuse((sides(boxes) < 0).any(1), "a box has a negative width or height")
    if outlines := rows.found.outlines:
        broken = [each is not None and not np.isfinite(each).all() for each in outlines]
        refuse(np.array(broken), "an outline is not finite")
    if boxes[:, :2].max() <= 1 and 0 < sides(boxes).max() <= 1:
        raise misfit(origin, "its boxes are shares of the image, but must be in pixels")
    frames = np.array([(0, 0, each.width, each.height) for each in samples], float)[rows.images]
    outside = 2 * area(intersection(boxes, frames)) < area(boxes)
    if outside.mean() > MAX_OUTSIDE:
        causes = "they are for images of another size, or their numbers are in another order"
        refuse(outside, f"boxes lie mostly outside their images, so {causes}")
