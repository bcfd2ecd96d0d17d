"""Running a model over many images, one answer at a time."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep.batch.folder import OutputFolder, open_folder
from xrayprep.batch.manifest import Record
from xrayprep.batch.runner import guarded, map_ordered
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.dataset.shapes import annotate, make_shape
from xrayprep.errors import InputError, OutputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats.registry import in_split
from xrayprep.images.header import Page
from xrayprep.images.pixels import Pixels
from xrayprep.images.reading import read_header
from xrayprep.images.writing import encode_image
from xrayprep.output.making import input_name
from xrayprep.output.options import RunOptions
from xrayprep.output.plan import with_suffix
from xrayprep.output.writing import check_apart
from xrayprep.sources.lineage import Lineage
from xrayprep.sources.listing import Listing, absolute, fold, list_source
from xrayprep.sources.loading import inspect
from xrayprep.sources.options import ReadOptions, Src, StrPath
from xrayprep_detector.detector import Detection, Detector
from xrayprep_detector.engine import Heatmap
from xrayprep_detector.reading import Seen, read_sample

_TOLERATED_SCALE = 2


class Outcome(msgspec.Struct, frozen=True):
    """The answer for one image: its detections, or else why there is none.

    Attributes:
        path: The image.
        detections: Its defects, best first. Empty for a sound part, and None if it was not read.
        error: Why it was not read.
        picture: The file that shows the detections, if one was asked for.
        findings: The error, or any warnings.
    """

    path: Path
    detections: list[Detection] | None = None
    error: str | None = None
    picture: Path | None = None
    findings: Sequence[Finding] = ()


def detect(
    source: Src,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    threshold: float | None = None,
    heatmap: Heatmap | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Generator[Outcome, None, None]:
    """Yield an outcome for every image, in the order of their paths. A bad one stops nothing.

    Args:
        source: An image, a folder, several paths, or a label file that names images.
        model: A detector, or a checkpoint's path.
        output: A folder for each image with its detections drawn, as `<relative path>.png`.
        threshold: The lowest score to report; by default the model's own.
        heatmap: Lay a Grad-CAM map of this kind over each picture.
        read: How to read the source.
        run: Workers, progress, and whether files that are not ours may be replaced.

    Raises:
        InputError: There is no image.
        OutputError: Pictures would collide, or replace files that are not ours.
        UsageError: A heat map was asked for without `output`.
    """
    if heatmap and output is None:
        raise UsageError("--heatmap draws pictures, so it needs -o OUT")
    run, read = run or RunOptions(), read or ReadOptions()
    detector = model if isinstance(model, Detector) else Detector.load(model)
    threshold = detector.threshold(threshold)
    if output is not None:
        check_apart(source, output)
    items = _images(source, read)

    @guarded
    def look(item: _Image | Finding) -> Seen | Finding:
        if isinstance(item, Finding):
            return item
        seen = read_sample(item.sample(read.page), detector.card.preprocessing, read.encoding)
        return _judged(seen, item.path, detector)

    with ExitStack() as stack:
        folder = None
        if output is not None:
            folder = stack.enter_context(open_folder(absolute(output), force=run.force))
            _claim(folder, [each for each in items if isinstance(each, _Image)], run)
        looks = zip(items, map_ordered(look, items, workers=run.workers), strict=True)
        for done, (item, seen) in enumerate(looks, 1):
            if isinstance(seen, Finding):
                yield Outcome(Path(seen.path), error=seen.message, findings=[seen])
            else:
                assert isinstance(item, _Image)
                [found] = detector.find([seen.image])
                detections, picture = detector.describe(found, threshold), None
                if folder:
                    source_name = input_name(item.path, folder.root)
                    record = Record(item.picture, "preview", input=source_name)
                    heat = None
                    if heatmap:
                        heat = detector.heatmap(seen.image, threshold=threshold, kind=heatmap)
                    drawn = _drawn(seen.pixels, detections, detector.card.classes, heat)
                    folder.write(record, drawn)
                    picture = folder.root / item.picture
                yield Outcome(item.path, detections, picture=picture, findings=seen.findings)
            if run.progress:
                run.progress("detect", done, len(items))
        if folder:
            folder.finish()


def _judged(seen: Seen, path: Path, detector: Detector) -> Seen | Finding:
    """Refuse an image that shows nothing, lest it pass as sound, and doubt one of another scale."""
    if not np.fmin.reduce(seen.pixels, None) < np.fmax.reduce(seen.pixels, None):
        blank = finding("image-blank", path, "it shows nothing: no two pixels differ")
        return msgspec.structs.replace(blank, severity="error")
    side = max(seen.image.original)
    least, most = detector.card.training.long_sides or (side, side)
    if not least / _TOLERATED_SCALE <= side <= most * _TOLERATED_SCALE:
        message = f"it is {side} pixels long, but the training images were {least} to {most}"
        seen.findings.append(finding("scale-differs", path, message))
    return seen


class _Image(msgspec.Struct, frozen=True):
    """A file to look at, its name under the source, and its sample if a label file gave one."""

    path: Path
    name: str
    known: Sample | None = None

    @property
    def picture(self) -> str:
        return with_suffix(self.name, ".png")

    def sample(self, page: Page) -> Sample:
        return self.known or Sample(
            name=self.name, path=self.path, header=read_header(self.path, page=page), page=page
        )


def _images(source: Src, read: ReadOptions) -> list[_Image | Finding]:
    """List the images. Labels are read only if nothing else says where the images are."""
    items: list[_Image | Finding] = []
    if not isinstance(source, Dataset):
        source = source if isinstance(source, str | os.PathLike) else list(source)
        listing = list_source(source, read)
        # Whatever was named, or looks like a picture, gets an answer.
        items += [msgspec.structs.replace(item, severity="error") for item in listing.findings]
        lineage = Lineage(listing)
        data = [
            path for path in listing.images if not (listing.scanned and lineage.is_preview(path))
        ]
        items += [_Image(path, listing.relative(path)) for path in data]
        items += _embedded(listing, read) if items else []
    if not items:
        dataset = inspect(source, read)
        items += [_Image(s.path, in_split(s), s) for s in dataset.samples]
        unread = ("image-missing", "image-ambiguous", "image-unreadable", "label-malformed")
        items += [item for item in dataset.findings if item.code in unread]
        if not items:
            raise InputError(f"{dataset.root}: no images found", dataset.findings)
    return sorted(items, key=lambda item: os.fspath(item.path))


def _embedded(listing: Listing, read: ReadOptions) -> list[_Image]:
    """Return the images that only a LabelMe file holds or leads to."""
    alone = [
        path for path in listing.with_suffix(".json") if fold(path.stem) not in listing.by_stem
    ]
    options = dataclasses.replace(read, format="labelme", images=listing.root)
    try:
        samples = inspect(alone, options).samples if alone else ()
    except InputError:
        return []
    listed = set(listing.images)
    return [_Image(each.path, in_split(each), each) for each in samples if each.path not in listed]


def _claim(folder: OutputFolder, images: Sequence[_Image], run: RunOptions) -> None:
    first: dict[str, _Image] = {}
    collisions = [
        finding("name-collision", each.path, f"it and {other.path} both give {each.picture}")
        for each in images
        if (other := first.setdefault(fold(each.picture), each)) is not each
    ]
    if collisions:
        raise OutputError("the pictures' names collide", collisions)
    pictures = [each.picture for each in images]
    if taken := [
        p for p in pictures if p in folder.records and folder.records[p].role != "preview"
    ]:
        raise OutputError(f"{folder.root / taken[0]} belongs to a dataset; choose another folder")
    folder.claim(pictures, [each.path for each in images], run.runner)
    # An earlier picture must not stand in for an image that can no longer be read.
    folder.begin(folder.head, [each for each in pictures if each in folder.records])


def _drawn(
    pixels: Pixels,
    detections: Sequence[Detection],
    classes: Sequence[str],
    heat: NDArray[np.float32] | None,
) -> bytes:
    from xrayprep.drawing import draw_annotations

    annotations = [
        annotate(each.label, [make_shape("rectangle", (left, top, left + width, top + height))])
        for each in detections
        for left, top, width, height in [each.bbox]
    ]
    captions = [f"{each.label} {each.score:.2f}" for each in detections]
    picture = draw_annotations(pixels, annotations, classes, captions=captions, heat=heat)
    return encode_image(picture, ".png")
