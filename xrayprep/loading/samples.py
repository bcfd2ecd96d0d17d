"""Checking one label entry against its image, which makes it a sample."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from xrayprep.dataset.model import RESERVED_LABELS, Annotation, Box, Sample, Source
from xrayprep.dataset.shapes import clip
from xrayprep.errors import FileError, near_match
from xrayprep.findings import finding
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.labelme import embedded_image
from xrayprep.images.header import Header

_LARGE_OVERSHOOT = 0.5
"""Share of a shape's box beyond the image's edge from which it is reported."""

_SOUND_TAG = re.compile(
    r"ok|good|sound|normal|pass|none|negative|background|no[ _-]?(?:defect|finding)s?", re.I
)
_SUFFIX_OF = {"tiff": ".tif", "jpeg": ".jpg", "dicom": ".dcm"}


def bare_sample(image: Path, context: LoadContext) -> Sample:
    """Return the sample of an image that has no label file, or raise `FileError`."""
    header = context.header(image)
    _report_orientation(image, header, context)
    name = context.names.get(image) or context.listing.relative(image)
    split = context.splits.get(image)
    return Sample(
        name=name,
        path=image,
        header=header,
        page=context.options.page,
        split=split,
        group=header.component,
    )


def labelled_sample(
    entry: Entry, context: LoadContext, classes: Collection[str], names: Mapping[str, str | None]
) -> Sample:
    """Return an entry's sample, or raise `FileError` if its image cannot be read.

    An image whose labels do not fit it, none of whose shapes is usable, or in which only a model
    found nothing, comes back unlabelled, so that it never passes for a sound part.
    """
    sample = bare_sample(entry.image, context) if entry.image else _embedded_sample(entry, context)
    origin = entry.origin
    sample = replace(
        sample,
        name=entry.name or sample.name,
        label_path=entry.label_path,
        split=entry.split or sample.split,
        group=origin.group or sample.group,
        source=Source(origin.source) if origin.source else None,
        provenance=tuple(sorted(set(origin.provenance))),
        image_id=entry.image_id,
        reviewed=entry.reviewed,
        extra=entry.extra,
    )
    if entry.size and entry.size != (sample.width, sample.height):
        message = (
            f"the labels are for {entry.size[0]}×{entry.size[1]} pixels, "
            f"but {sample.path.name} is {sample.width}×{sample.height}"
        )
        context.report("size-mismatch", entry.label_path, message, other=sample.path)
        return replace(sample, doubtful=True)
    width, height = sample.header.width, sample.header.height
    if (
        (packed := entry.packed) is not None
        and _inside(packed.bounds, width, height)
        and all(names[label] == label and label in classes for label in set(packed.labels))
    ):
        return replace(sample, annotations=packed)
    kept: list[Annotation] = []
    reserved: list[Annotation] = []
    lost = entry.dropped
    for drawn in entry.drawn:
        label = names[drawn.label]
        if label is None:
            continue
        try:
            sure = _inside(drawn.box, width, height) and not entry.boxes_stated
            annotation = drawn if sure else _fitted(drawn, sample, context)
            if label not in classes and label not in RESERVED_LABELS:
                message = f"{label!r} is not in the class list{near_match(label, classes)}"
                raise FileError(
                    finding("class-unknown", entry.label_path, message, shape=drawn.index)
                )
        except FileError as error:
            context.listing.findings.append(error.finding)
            lost = True
            continue
        renamed = annotation if label == drawn.label else replace(annotation, label=label)
        (reserved if label in RESERVED_LABELS else kept).append(renamed)
    if not (kept or lost) and "model-labelled" in sample.provenance:
        message = "it is model-labelled and has no shape, so it is not taken as sound"
        context.report("model-labelled", entry.label_path, message)
        lost = True
    tags = [tag for tag in entry.tags if not _SOUND_TAG.fullmatch(tag)]
    if tags and not (entry.drawn or lost):
        message = f"{sample.path.name} is tagged {tags[0]!r} but has no shape, so it is not sound"
        context.report("unlabelled", entry.label_path, message, other=sample.path)
        lost = True
    if lost and not kept:
        return replace(sample, doubtful=True)
    return replace(sample, annotations=tuple(kept), reserved=tuple(reserved))


def _inside(box: Box, width: int, height: int) -> bool:
    return box[0] >= 0 and box[1] >= 0 and box[2] <= width and box[3] <= height


def _fitted(drawn: Annotation, sample: Sample, context: LoadContext) -> Annotation:
    assert sample.label_path is not None
    annotation = clip(drawn, sample.width, sample.height)
    if annotation is drawn:
        return drawn
    where = f"{sample.path.name} ({sample.width}×{sample.height})"
    if annotation is None:
        message = f"{drawn.label!r} lies wholly outside {where}"
        raise FileError(finding("shape-outside", sample.label_path, message, shape=drawn.index))
    (_, _, width, height), (_, _, full_width, full_height) = annotation.xywh, drawn.xywh
    if width * height < (1 - _LARGE_OVERSHOOT) * full_width * full_height:
        message = f"most of {drawn.label!r} lies outside {where}; it is clipped"
        context.report("shape-overshoots", sample.label_path, message, shape=drawn.index)
    return annotation


def _embedded_sample(entry: Entry, context: LoadContext) -> Sample:
    label, options = entry.label_path, context.options
    header = options.header(label, embedded_image(label, options.encoding))
    _report_orientation(label, header, context)
    suffix = _SUFFIX_OF.get(header.format, f".{header.format}")
    # Named after the label file: unlike the stated name, that is unique and safe as a path.
    name = str(PurePosixPath(context.listing.relative(label)).with_suffix(suffix))
    return Sample(name=name, path=label, header=header, embedded=True, page=options.page)


def _report_orientation(path: Path, header: Header, context: LoadContext) -> None:
    if header.orientation != 1:
        frame = "the upright picture" if header.turned else "the stored rows, as in LabelMe"
        message = f"it has orientation tag {header.orientation}; coordinates refer to {frame}"
        context.report("image-orientation", path, message)
