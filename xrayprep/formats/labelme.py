"""LabelMe JSON of every version, and its forks AnyLabeling and X-AnyLabeling."""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import itertools
import operator
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import shapely
from numpy.typing import NDArray

from xrayprep.dataset.manifest import MANIFEST_NAME, stays_inside
from xrayprep.dataset.model import (
    LINE_WIDTH,
    Annotation,
    Dataset,
    Kind,
    Provenance,
    Reviewed,
    Sample,
    Shape,
)
from xrayprep.dataset.regions import outlines, polygons_of, ring_of
from xrayprep.dataset.shapes import ShapeError, annotate, box_differs, make_shape
from xrayprep.errors import FileError
from xrayprep.findings import Finding, finding
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.origin import ORIGIN_KEY, origin_matters, origin_of
from xrayprep.formats.paths import fold
from xrayprep.formats.plain_labelme import File, Plain, abridged, read_plain
from xrayprep.formats.registry import Format, Placed, defects_not_kept, in_split
from xrayprep.images.header import split_suffix
from xrayprep.images.reader import read_header
from xrayprep.text import check_nesting, malformed, parse_json, read_text

REVIEW_KEY = "xrayprep-review"
"""The key under which a file of `review`'s copy says what it stands for."""

SUSPECT_FLAG = "suspect: "
"""Starts the flags that show there what to look at. They are no part of the labels."""

_WRITTEN_VERSION = "5.4.1"
"""The first LabelMe that has masks. Readers only display it."""

_FILE_KEYS = {"version", "shapes", "imagePath", "imageData", "imageHeight", "imageWidth"}
_PROVENANCE: tuple[Provenance, ...] = get_args(Provenance)
"""These are flags, which LabelMe shows as tick boxes: a person clears `model-labelled`."""
_DEFECT_FLAG = re.compile(
    r"(?i)ng|nok|nio|bad|reject(ed)?|defect(s|ive)?|(crack|pore|inclusion)s?|porosity|shrinkage"
)
"""Flags also say such things as `checked`, so only these speak against a sound part."""

_SHAPE_KEYS = {"label", "points", "shape_type", "mask", "direction"}
_KINDS: dict[str, Kind] = {kind: kind for kind in get_args(Kind)} | {
    "rotation": "oriented_rectangle",
    "quadrilateral": "polygon",
    "cuboid": "polygon",
}
_OWN_KEY = re.compile(r'"(?:shapes|imagePath)"\s*:')
_EMPTY: tuple[object, ...] = (None, "", {}, [])
_JSON = msgspec.json.Decoder()


class _File(File, rename="camel"):
    reviewed: Reviewed | None = msgspec.field(default=None, name=REVIEW_KEY)


class _Shape(msgspec.Struct, gc=False):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None
    flags: dict[str, Any] | None = None
    difficult: bool | None = None


def recognise(context: LoadContext) -> bool:
    """Return whether the source has a LabelMe file."""
    for path in context.listing.with_suffix(".json"):
        with contextlib.suppress(FileError):
            text = abridged(path, context)
            if _OWN_KEY.search(text) and _is_labelme(_parse(text, path, context)):
                return True
    return False


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per LabelMe file."""
    in_use = functools.cache(lambda: recognise(context))
    paths = context.listing.with_suffix(".json")
    for path, plain in zip(paths, read_plain(paths, context), strict=True):
        try:
            if isinstance(plain, Plain):
                yield _plain_entry(plain, path, context)
            elif _is_labelme(content := _parse(plain or abridged(path, context), path, context)):
                yield _checked_entry(content, path, context)
            elif fold(path.stem) in context.listing.by_stem and in_use():
                raise malformed(path, "it has no `shapes` list, so it is not a LabelMe file")
        except FileError as error:
            context.report_error(error, path)


def embedded_image(path: Path, encoding: str | None) -> bytes:
    """Return the image file that a label file holds, unchanged."""
    content = parse_json(read_text(path, encoding), path, _JSON)
    try:
        return base64.b64decode(content["imageData"])
    except (KeyError, TypeError, ValueError) as error:
        raise malformed(path, "its `imageData` is not base64") from error


def _parse(text: str, path: Path, context: LoadContext) -> Any:
    """Parse a file, and do so whole unless it is sure that only its own image was cut."""
    try:
        content = _JSON.decode(text)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        content = None  # The message must give the true position.
    own = isinstance(content, dict) and "imageData" in content
    if content is not None and text.count('"imageData"') == own:
        return content
    return parse_json(context.text(path), path, _JSON)


def _is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and ("shapes" in content or "imagePath" in content)


def _entry(file: File, path: Path, image: Path | None, context: LoadContext) -> Entry:
    """Return a file's entry without its shapes. Its image is looked for if it is not given."""
    stated = (file.image_path or "").replace("\\", "/")
    if image is None and not stated.endswith(".json"):
        image = context.existing(os.path.dirname(path), stated)
    width, height = file.image_width or 0, file.image_height or 0
    entry = Entry(
        label_path=path,
        stated=stated or path.stem,
        image=image,
        size=(width, height) if width > 0 and height > 0 else None,
        has_embedded=bool(file.image_data),
        origin=file.xrayprep,
    )
    flags = file.flags
    if flags or entry.origin.provenance:
        provenance = tuple(word for word in _PROVENANCE if flags and flags.pop(word, None))
        entry.origin = msgspec.structs.replace(entry.origin, provenance=provenance)
    if flags:
        entry.tags = [text for text, on in flags.items() if on and _DEFECT_FLAG.fullmatch(text)]
        entry.extra = {"flags": flags}
    return entry


def _plain_entry(plain: Plain, path: Path, context: LoadContext) -> Entry:
    image = context.known_image(plain.image, plain.header) if plain.header else None
    entry = _entry(plain.file, path, image, context)
    entry.packed = plain.defects
    return entry


def _checked_entry(content: dict[str, Any], path: Path, context: LoadContext) -> Entry:
    try:
        file = msgspec.convert(content, _File, strict=False)
    except msgspec.ValidationError as error:
        raise malformed(path, f"it is not valid LabelMe: {error}") from error
    if file.reviewed and file.flags:
        file.flags = {
            text: on for text, on in file.flags.items() if not text.startswith(SUSPECT_FLAG)
        }
    entry = _entry(file, path, None, context)
    others = {"flags": file.flags, ORIGIN_KEY: None, REVIEW_KEY: None}
    entry.extra = _extras(content | others, _FILE_KEYS)
    if reviewed := file.reviewed:
        entry.reviewed, entry.split = reviewed, reviewed.split
        entry.name = split_suffix(reviewed.name)[0] + split_suffix(entry.stated)[1]
        if not stays_inside(entry.name):
            raise malformed(path, f"its name {reviewed.name!r} leads out of its folder")
    groups: dict[tuple[str, int | str] | int, list[tuple[int, _Shape, Shape]]] = defaultdict(list)
    for index, raw in enumerate(file.shapes):
        try:
            fields, shape = _shape(raw, context.options.line_width)
            key = index if fields.group_id is None else (str(fields.label), fields.group_id)
            groups[key].append((index, fields, shape))
        except ShapeError as error:
            label = raw.get("label") if isinstance(raw, dict) else None
            context.drop_shape(entry, error, index, repr(label) if label else "")
    extras = (shape.extra for parts in groups.values() for _, _, shape in parts)
    check_nesting([entry.extra, *extras], path)
    entry.annotations = [_annotation(parts) for parts in groups.values()]
    return entry


def _extras(content: dict[str, Any], own: set[str]) -> dict[str, Any] | None:
    extra = {k: v for k, v in content.items() if k not in own and v not in _EMPTY}
    return extra or None


def _annotation(parts: list[tuple[int, _Shape, Shape]]) -> Annotation:
    index, fields, _ = parts[0]
    flags = fields.flags or {}
    return annotate(
        str(fields.label),
        [shape for _, _, shape in parts],
        index=index,
        crowd=bool(flags.get("iscrowd")),
        difficult=bool(fields.difficult or flags.get("difficult")),
    )


def _shape(raw: Any, line_width: float) -> tuple[_Shape, Shape]:
    try:
        fields = msgspec.convert(raw, _Shape, strict=False)
    except msgspec.ValidationError as error:
        raise ShapeError("shape-malformed", str(error)) from error
    stated = fields.shape_type or "polygon"
    if not str(fields.label).strip():
        raise ShapeError("shape-malformed", f"the {stated} has no label")
    if stated == "points":
        raise ShapeError("shape-empty", "`points` are clicks for an AI prompt, and have no area")
    if stated not in _KINDS:
        raise ShapeError("shape-malformed", f"unknown shape type {stated!r}")
    points: list[float] = functools.reduce(operator.iadd, fields.points, [])
    if stated == "cuboid" and len(fields.points) > 2:
        make_shape("polygon", points)
        points = ring_of(polygons_of(shapely.MultiPoint(fields.points).convex_hull)[0])
    mask = _decode_mask(fields.mask) if stated == "mask" else None
    extra = _extras(raw, _SHAPE_KEYS)
    return fields, make_shape(_KINDS[stated], points, mask=mask, width=line_width, extra=extra)


def _decode_mask(text: str | None) -> NDArray[np.bool_]:
    from PIL.PngImagePlugin import PngImageFile

    try:
        data = base64.b64decode(text or "")
        read_header("mask", data=data)
        # Pillow gives a palette's indices, which is what marks the inside.
        picture = PngImageFile(io.BytesIO(data))
        pixels = np.asarray(picture.convert("L") if len(picture.getbands()) > 1 else picture)
    except (FileError, OSError, SyntaxError, ValueError) as error:
        raise ShapeError("shape-malformed", "its `mask` is not a base64 PNG") from error
    return pixels.astype(np.uint32) > 0


def place(sample: Sample) -> Placed:
    """Put the label file beside its image, where LabelMe looks for it."""
    image = in_split(sample)
    return Placed(sample, image, posixpath.splitext(image)[0] + ".json")


def label_files(placed: Sequence[Placed], dataset: Dataset) -> Iterator[bytes]:
    """Yield files that LabelMe 5.4 and later opens."""
    return map(_label_file, placed)


def _label_file(placed: Placed) -> bytes:
    sample = placed.sample
    annotations = sorted((*sample.defects, *sample.reserved), key=lambda each: each.index)
    stated = [(each.shapes[0].extra or {}).get("group_id") for each in annotations]
    unused = (number for number in itertools.count(1) if number not in stated)
    taken = set()
    shapes = []
    for annotation, group in zip(annotations, stated, strict=True):
        parts = list(_drawable(annotation))
        # Renaming can bring two defects under one label and group, which would merge them.
        if (annotation.label, group) in taken or (group is None and len(parts) > 1):
            group = next(unused)
        if group is not None:
            taken.add((annotation.label, group))
        shapes += [_encode_shape(part, annotation, group) for part in parts]
    content: dict[str, Any] = {
        "version": _WRITTEN_VERSION,
        "flags": {},
        **(sample.extra or {}),
        "shapes": shapes,
        "imagePath": posixpath.basename(placed.image),
        "imageData": None,
        "imageHeight": sample.height,
        "imageWidth": sample.width,
    }
    content["flags"] = content["flags"] | dict.fromkeys(sample.provenance, True)
    if origin_matters(sample) and (sample.group or sample.source):
        content[ORIGIN_KEY] = msgspec.structs.replace(origin_of(sample), provenance=())
    return msgspec.json.format(msgspec.json.encode(content), indent=2) + b"\n"


def _drawable(annotation: Annotation) -> Iterator[Shape]:
    """Yield its shapes; LabelMe's lines have one width, so others become their outlines."""
    for shape in annotation.shapes:
        if shape.kind in ("line", "linestrip", "point") and shape.width != LINE_WIDTH:
            rings, _ = outlines(msgspec.structs.replace(annotation, shapes=(shape,)))
            yield from (Shape("polygon", ring, extra=shape.extra) for ring in rings)
        else:
            yield shape


def _encode_shape(shape: Shape, annotation: Annotation, group: int | None) -> dict[str, Any]:
    extra = shape.extra or {}
    marks = {"iscrowd": annotation.crowd, "difficult": annotation.difficult}
    points, mask = list(shape.points), None
    if shape.mask is not None:
        from xrayprep.images.writer import encode_image

        points[2:] = points[2] - 1, points[3] - 1  # LabelMe names the last pixel, not the edge.
        mask = base64.b64encode(encode_image(shape.mask.astype(np.uint8), ".png")).decode()
    return {
        "label": annotation.label,
        "points": list(zip(points[0::2], points[1::2], strict=True)),
        "description": "",
        **extra,
        "group_id": group,
        "shape_type": shape.kind,
        "flags": extra.get("flags", {}) | {name: True for name, on in marks.items() if on},
        "mask": mask,
    }


def losses(dataset: Dataset) -> Iterator[Finding]:
    """Yield what LabelMe cannot hold."""
    what = "LabelMe takes a box from its outline, so one that differs is lost"
    yield from defects_not_kept(dataset, {what: box_differs})
    used = {label for sample in dataset.samples for label in sample.labels}
    if dataset.format != "labelme" and list(dataset.classes) != sorted(used):
        message = (
            "LabelMe has no class table, so the order of classes and the unused ones are kept "
            f"only in {MANIFEST_NAME}"
        )
        yield finding("not-kept", dataset.root, message)


FORMAT = Format("labelme", place, losses, label_files)
