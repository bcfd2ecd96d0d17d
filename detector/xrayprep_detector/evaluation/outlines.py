"""Scoring outlines: the Dice over all pixels, and the errors in each defect's measures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from xrayprep import dataset
from xrayprep.dataset import Sample
from xrayprep_detector.boxes import Detections, Outline
from xrayprep_detector.evaluation.intervals import Figure, Jackknife, ratio
from xrayprep_detector.evaluation.matching import MATCH_IOU, GroundTruth, Matching
from xrayprep_detector.evaluation.metrics import Figures, under

_Patch = tuple[int, int, NDArray[np.bool_]]
"""Left, top and pixels."""

MEASURABLE_LENGTH = 8
"""Pixels. In a shorter defect, one pixel is more than a tenth."""


class SizeErrors(msgspec.Struct, frozen=True):
    """The median of |measured - true| / true over some matched defects; None if there is none."""

    defects: int
    diameter: float | None
    length: float | None
    area: float | None


class OutlineScores(msgspec.Struct, frozen=True):
    """How well the outlines at the threshold fit the labels' polygons and masks, in any class.

    Attributes:
        dice: Twice the pixels that both cover, over the sum of those that each covers, in all
            images together. Ignored regions and defects that have only a box are left out.
        errors: Those of the outlined defects that a detection matches by IoU.
        errors_from_8px: The same for defects with a length of 8 pixels or more.
    """

    dice: float | None
    errors: SizeErrors
    errors_from_8px: SizeErrors


def score_outlines(
    samples: Sequence[Sample],
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    threshold: float,
    parts: Jackknife | None = None,
    iou: float = MATCH_IOU,
) -> tuple[OutlineScores | None, Figures]:
    """Return the scores and their intervals, unless the labels or the model have only boxes.

    A detection that has no outline of its own counts as its box.
    """
    drawn = (not each.box_only for sample in samples for each in sample.defects)
    if all(each.outlines is None for each in detections) or not any(drawn):
        return None, {}
    parts = parts or Jackknife([0] * len(samples))
    called = [each.where(each.scores >= threshold) for each in detections]
    matching = Matching(truths, called)
    figures = {"dice": _dice(samples, truths, called, parts, matching)}

    images, true, measured = _measures(matching, called, iou)
    errors = {}
    for key, least in (("errors", 0), ("errors_from_8px", MEASURABLE_LENGTH)):
        kept = true[:, 1] >= least
        columns = (abs(measured - true) / true)[kept].T
        medians = {
            name: parts.median(column, images[kept])
            for name, column in zip(("diameter", "length", "area"), columns, strict=True)
        }
        errors[key] = SizeErrors(int(kept.sum()), *(each.value for each in medians.values()))
        figures |= under(key, medians)
    return OutlineScores(figures["dice"].value, **errors), under("outlines", figures)


def _dice(
    samples: Sequence[Sample],
    truths: Sequence[GroundTruth],
    called: Sequence[Detections],
    parts: Jackknife,
    matching: Matching,
) -> Figure:
    shared, covered = np.zeros((2, len(samples)))
    for at, (sample, truth, found) in enumerate(zip(samples, truths, called, strict=True)):
        rows = list(zip(truth.annotations, truth.ignored, strict=True))
        drawn = (each for each, ignored in rows if not (ignored or each.box_only))
        true = _pixels(map(dataset.rasterise, drawn), sample)
        others = (each for each, ignored in rows if ignored or each.box_only)
        unknown = _pixels(map(dataset.rasterise, others), sample)
        outlines = map(found.outline, range(len(found.scores)))
        marked = _pixels((_patch(each, sample) for each in outlines), sample) & (true | ~unknown)
        shared[at] = np.count_nonzero(true & marked)
        covered[at] = np.count_nonzero(true) + np.count_nonzero(marked)
    every = np.arange(len(samples))
    values = ratio(2 * parts.totals(every, shared), parts.totals(every, covered))
    return parts.as_share(values, matching.truth_image[~matching.truth.ignored])


def _region(outline: Outline) -> BaseGeometry:
    """Return what an outline encloses. It may reach further pieces, and holes, over bridges."""
    return shapely.make_valid(shapely.Polygon(outline), method="structure", keep_collapsed=False)


def _patch(outline: Outline, sample: Sample) -> _Patch:
    inside = outline.clip(0, (sample.width, sample.height))
    (left, top), (right, bottom) = inside.min(0).tolist(), inside.max(0).tolist()
    return dataset.fill(_region(outline), (left, top, right, bottom))


def _pixels(patches: Iterable[_Patch], sample: Sample) -> NDArray[np.bool_]:
    """Return which of an image's pixels any of these covers."""
    covered = np.zeros((sample.height, sample.width), bool)
    for left, top, patch in patches:
        patch = patch[max(0, -top) :, max(0, -left) :]
        window = covered[max(0, top) :, max(0, left) :][: patch.shape[0], : patch.shape[1]]
        window |= patch[: window.shape[0], : window.shape[1]]
    return covered


def _measures(
    matching: Matching, called: Sequence[Detections], iou: float
) -> tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.float64]]:
    """Return each matched defect's image, and its true and measured diameter, length and area."""
    from xrayprep_detector.measures import label_region, measure, pieces

    defects = matching.by_iou(iou, any_class=True).defect
    firsts = np.searchsorted(matching.found_image, np.arange(matching.images))
    images, rows = [], []
    for at in np.flatnonzero(defects >= 0):
        label, image = matching.truth.annotations[defects[at]], matching.found_image[at]
        if not label.box_only and (true := measure(label_region(label))).area:
            # A label is measured with its holes filled.
            found = pieces(_region(called[image].outline(at - firsts[image])))
            ours = measure(shapely.union_all([shapely.Polygon(each.exterior) for each in found]))
            images.append(image)
            rows.append([(each.diameter, each.length, each.area) for each in (true, ours)])
    both = np.array(rows, np.float64).reshape(-1, 2, 3)
    return np.array(images, np.intp), both[:, 0], both[:, 1]
