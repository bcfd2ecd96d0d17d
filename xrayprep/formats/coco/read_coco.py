"""Reading COCO files, ours and others', in their usual folder layouts."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec

from xrayprep.dataset.manifest import stays_inside
from xrayprep.dataset.model import RESERVED_LABELS, SPLITS, Annotation, Shape
from xrayprep.dataset.shapes import ShapeError, annotate, make_shape, ring_shape, turned_box
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats import layout
from xrayprep.formats.coco import rle
from xrayprep.formats.coco.write_coco import FORMAT_VERSION, RESERVED_KEY
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.origin import Origin
from xrayprep.formats.paths import absolute, split_named, take_split, words_in
from xrayprep.images.header import check_size
from xrayprep.text import check_nesting, malformed, parse_json

Id = int | str

_OWN_KEY = re.compile(r'"(?:annotations|categories)"\s*:')
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_")
_IMAGE_KEYS = {"id", "file_name", "width", "height", "xrayprep", RESERVED_KEY}
_ANNOTATION_KEYS = {
    "id",
    "image_id",
    "category_id",
    "bbox",
    "area",
    "iscrowd",
    "segmentation",
    "difficult",
}
_POSITIONAL_KEYS = {"keypoints", "num_keypoints"}
_NAMES_TRIED = 20
_JSON = msgspec.json.Decoder()


class _Category(msgspec.Struct):
    id: Id
    name: Annotated[str, msgspec.Meta(min_length=1)] | int
    supercategory: Any = None


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None
    xrayprep: Origin | None = None
    reserved: list[dict[str, Any]] = msgspec.field(default=[], name=RESERVED_KEY)


class _Own(msgspec.Struct):
    version: int
    image_root: str


class _Info(msgspec.Struct):
    xrayprep: _Own | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[Any]


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    id: Id | None = None
    bbox: list[float] | None = None
    segmentation: list[list[float] | float] | _Rle | None = None
    iscrowd: bool | float | None = None
    difficult: bool | None = None


def recognise(context: LoadContext) -> bool:
    """Return whether the source has a file with COCO's keys."""
    texts = map(context.glance, context.listing.with_suffix(".json"))
    return any('"images"' in text and _OWN_KEY.search(text) for text in texts)


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per image of every COCO file."""
    tables: dict[Path, dict[str, str]] = {}
    layout.name_images(context)
    listed: dict[Path, Entry] = {}
    for path in sorted(context.listing.with_suffix(".json"), key=lambda p: _rank(p, context)):
        try:
            content = parse_json(context.text(path), path, _JSON)
            if not (isinstance(content, dict) and "images" in content):
                continue
            if context.listing.scanned and path.name.startswith(_OTHER_TASKS):
                context.report("file-ignored", path, "it is not a COCO instances file")
                continue
            if not any(key.lower().startswith("annotation") for key in content):
                # A list of test images says nothing of their defects, so they are not sound.
                context.report("file-ignored", path, "it has no `annotations` list")
                continue
            for entry in _entries(content, path, context, tables):
                if not _listed_before(entry, listed, context):
                    yield entry
            context.used.add(path)
        except FileError as error:
            context.report_error(error, *context.listing.images)
    paths = sorted(tables, key=lambda path: layout.split_of(path, context) != "train")
    context.classes = list(dict.fromkeys(name for path in paths for name in tables[path].values()))
    for path in paths[1:]:
        first, table = tables[paths[0]], tables[path]
        if table != first:
            odd = next(key for key in first | table if first.get(key) != table.get(key))
            here, there = (repr(each[odd]) if odd in each else "absent" for each in (table, first))
            message = f"class id {odd} is {here} here, but {there} in {paths[0]}"
            context.report("class-tables-differ", path, message, other=paths[0])


def _rank(path: Path, context: LoadContext) -> int:
    """Order files by split, with those that only join splits last."""
    return (*SPLITS, None).index(
        None if "trainval" in words_in(path.stem) else layout.split_of(path, context)
    )


def _listed_before(entry: Entry, listed: dict[Path, Entry], context: LoadContext) -> bool:
    """Return whether another file has this image: a leak, unless it repeats or joins splits."""
    first = listed.setdefault(entry.image, entry) if entry.image else entry
    if first.label_path == entry.label_path:
        return False
    if first.split in (None, entry.split):
        return _drawn(entry) == _drawn(first)
    if _rank(entry.label_path, context) == len(SPLITS) and (
        entry.split is None or first.split != "test"
    ):
        return len(entry.annotations) == len(first.annotations)
    if first.split != entry.split and entry.image:
        message = (
            f"it is in {first.split}, and {entry.label_path.name} lists it for {entry.split} too"
        )
        context.report("leak", entry.image, message, other=entry.label_path)
    return first.split != entry.split


def _drawn(entry: Entry) -> Counter[tuple[str, Sequence[float]]]:
    return Counter((each.label, each.box) for each in entry.annotations)


def _entries(
    content: dict[str, Any], path: Path, context: LoadContext, tables: dict[Path, dict[str, str]]
) -> Iterator[Entry]:
    info = content["info"] if isinstance(content.get("info"), dict) else {}
    try:
        file = msgspec.convert(content, _File, strict=False)
        own = msgspec.convert(info, _Info, strict=False).xrayprep
    except msgspec.ValidationError as error:
        raise malformed(path, f"it is not valid COCO: {error}") from error
    if own and own.version > FORMAT_VERSION:
        raise malformed(path, f"dataset version {own.version} needs a newer xrayprep")
    categories = sorted(file.categories, key=lambda each: (isinstance(each.id, str), each.id))
    names = {str(each.id): str(each.name) for each in categories}
    tables[path] = dict(list(names.items())[1:]) if _has_heading(categories, file) else names
    repeated = _repeats([each.id for each in categories], "class", path, context)
    check_nesting([info, {"licenses": content.get("licenses")}, *content["categories"]], path)
    _carry(content, info, context)

    split = layout.split_of(path, context)
    root = _image_root(file, own, path, split, context)
    entries = {
        str(image.id): _entry(image, raw, path, root, split, context)
        for image, raw in zip(file.images, content["images"], strict=True)
    }
    for image_id in _repeats([image.id for image in file.images], "image", path, context):
        del entries[image_id]  # Its annotations could belong to either image.
    for image in file.images:
        if str(image.id) not in entries:
            context.mark_unread(image.file_name)
    ids = []
    for index, raw in enumerate(file.annotations):
        entry = entries.get(str(raw.get("image_id"))) if isinstance(raw, dict) else None
        try:
            fields, bad_outline = _fields(raw)
            ids.append(0 if fields.id == "0" else fields.id)
            if entry is None:
                raise ShapeError("shape-malformed", f"no one image has its id {fields.image_id}")
            if str(fields.category_id) not in names or str(fields.category_id) in repeated:
                raise ShapeError("class-unknown", f"no one class has its id {fields.category_id}")
            mask = fields.segmentation
            if isinstance(mask, _Rle) and entry.size not in (None, mask.size[::-1]):
                size = f"{mask.size[1]}×{mask.size[0]}"
                raise ShapeError("size-mismatch", f"its mask is for an image of {size} pixels")
            shapes, bad_outline = _shapes(fields, bad_outline)
            entry.annotations.append(_annotation(fields, shapes, raw, names, index))
            if bad_outline:
                message = (
                    f"{entry.stated}: its box is kept, but its outline is faulty: {bad_outline}"
                )
                found = finding(bad_outline.code, path, message, shape=index)
                context.listing.findings.append(msgspec.structs.replace(found, severity="warning"))
        except ShapeError as error:
            where = f"{entry.stated}: " if entry else ""
            context.report(error.code, path, f"{where}{error}", shape=index)
            if entry:
                entry.dropped = True
    regions = ((entries.get(str(each.id)), raw) for each in file.images for raw in each.reserved)
    for index, (entry, raw) in enumerate(regions, len(file.annotations)):
        if entry:
            with context.shape_errors(entry, index, f"{entry.stated}: `{RESERVED_KEY}`"):
                entry.annotations.append(decode_reserved(raw, index))
    _repeats([each for each in ids if each is not None], "annotation", path, context)
    if 0 in ids or None in ids:
        fault = "id 0" if 0 in ids else "no id"
        message = f"an annotation has {fault}, so COCO scoring cannot count it as found"
        context.report("id-zero", path, message, shape=ids.index(0 if 0 in ids else None))
    check_nesting((entry.extra for entry in entries.values()), path)
    check_nesting((each.extra for entry in entries.values() for each in entry.annotations), path)
    yield from entries.values()


def _has_heading(categories: list[_Category], file: _File) -> bool:
    """Return whether the first category is Roboflow's heading for the others, and no class."""
    if len(categories) < 2 or (categories[0].id, categories[0].supercategory) != (0, "none"):
        return False
    used = any(
        isinstance(raw, dict) and raw.get("category_id") in (0, "0") for raw in file.annotations
    )
    return not used and all(each.supercategory == categories[0].name for each in categories[1:])


def _repeats(ids: list[Id], what: str, path: Path, context: LoadContext) -> set[str]:
    repeated = [each for each, count in Counter(map(str, ids)).items() if count > 1]
    if repeated:
        listed = ", ".join(repeated[:5]) + (", …" if len(repeated) > 5 else "")
        context.report("id-repeated", path, f"{what} ids are repeated: {listed}")
    return set(repeated)


def _carry(content: dict[str, Any], info: dict[str, Any], context: LoadContext) -> None:
    """Keep the credits and licences, and what else the classes say of themselves."""
    extra = context.extra = context.extra or {"info": {}, "categories": {}}
    extra["info"] |= {key: value for key, value in info.items() if key != "xrayprep"}
    extra["licenses"] = extra.get("licenses") or content.get("licenses") or []
    for raw in content["categories"]:
        extra["categories"][str(raw["name"])] = {
            k: v for k, v in raw.items() if k not in ("id", "name")
        }


def _subset_of(path: Path) -> str:
    """Return the subset in a name such as CVAT's `instances_default.json`."""
    return path.stem.removeprefix("instances_") if path.stem.startswith("instances_") else ""


def _image_root(
    file: _File, own: _Own | None, path: Path, split: str | None, context: LoadContext
) -> Path:
    """Return the folder that holds most of the file's first images."""
    given = context.options.images
    bases = [absolute(given)] if given else [path.parent, path.parent.parent, context.listing.root]
    words = [*filter(None, [_subset_of(path)]), *filter(split_named, words_in(path.stem))]
    folders = [] if given or not own else [absolute(path.parent / own.image_root)]
    for base in bases:
        for middle in (base / "images", base / "data", base / "JPEGImages", base):
            folders += [middle / word for word in (*words, *([split] if split else []))]
            folders.append(middle)
    names = [image.file_name.replace("\\", "/") for image in file.images[:_NAMES_TRIED]]
    hits = {
        folder: sum(context.existing(folder, name) is not None for name in names)
        for folder in folders
        if os.path.isdir(folder)
    }
    return max(hits, key=hits.__getitem__)


def _entry(
    image: _Image,
    raw: dict[str, Any],
    path: Path,
    root: Path,
    split: str | None,
    context: LoadContext,
) -> Entry:
    stated = image.file_name.replace("\\", "/")
    in_name, name = take_split(stated) if stays_inside(stated) else (None, None)
    if name and not split and root.name == _subset_of(path) != "default":
        name = f"{root.name}/{name}"  # Each of CVAT's subsets may have a `frame_000000`.
    return Entry(
        label_path=path,
        stated=stated,
        image=context.existing(root, stated),
        size=(image.width, image.height) if image.width and image.height else None,
        name=name and os.path.normpath(name).replace(os.sep, "/"),
        boxes_stated=True,
        image_id=image.id,
        split=split or in_name,
        origin=image.xrayprep or Origin(),
        extra={key: value for key, value in raw.items() if key not in _IMAGE_KEYS} or None,
    )


def _fields(raw: Any) -> tuple[_Annotation, ShapeError | None]:
    """Return an annotation's fields, without its outline and with the reason if that is no list."""
    try:
        return msgspec.convert(raw, _Annotation, strict=False), None
    except msgspec.ValidationError as error:
        fault = ShapeError("shape-malformed", str(error))
    if not (isinstance(raw, dict) and raw.get("segmentation") is not None):
        raise fault
    return _fields(raw | {"segmentation": None})[0], fault


def _annotation(
    fields: _Annotation, shapes: list[Shape], raw: dict[str, Any], names: dict[str, str], index: int
) -> Annotation:
    frame = _box(fields.bbox) if fields.bbox else None
    # Only CVAT writes these. It states a box before it is turned, and calls brush masks crowds.
    attributes = raw["attributes"] if isinstance(raw.get("attributes"), dict) else {}
    brushed = "occluded" in attributes and isinstance(fields.segmentation, _Rle)
    if frame and not shapes and isinstance(degrees := attributes.get("rotation"), int | float):
        shapes, frame = [turned_box(frame, degrees % 360)], None
        raw = raw | {"attributes": attributes | {"rotation": 0.0}}
    shapes = shapes or ([frame] if frame else [])
    if not shapes:
        raise ShapeError("shape-empty", "it has neither a box nor an outline")
    extra = {
        k: v for k, v in raw.items() if k not in _ANNOTATION_KEYS and k not in _POSITIONAL_KEYS
    }
    annotation = annotate(
        names[str(fields.category_id)],
        shapes,
        index=index,
        crowd=bool(fields.iscrowd) and not brushed,
        difficult=bool(fields.difficult),
        extra=extra or None,
    )
    if frame is None or all(
        abs(a - b) < 1e-6 for a, b in zip(frame.points, annotation.box, strict=True)
    ):
        return annotation
    # The stated box is what detectors were trained and scored on, so it stands.
    left, top, right, bottom = frame.points
    x0, y0, x1, y1 = annotation.box
    if right <= x0 or x1 <= left or bottom <= y0 or y1 <= top:
        raise ShapeError("shape-malformed", "its `bbox` and its outline lie in different places")
    return msgspec.structs.replace(annotation, box=(left, top, right, bottom))


def decode_reserved(raw: dict[str, Any], index: int) -> Annotation:
    """Return a shape that `encode_reserved` wrote, or raise `ShapeError`."""
    if (label := raw.get("label")) not in RESERVED_LABELS:
        raise ShapeError("shape-malformed", f"its `label` is not {' or '.join(RESERVED_LABELS)}")
    fields, fault = _fields(raw | {"image_id": 0, "category_id": label})
    shapes, fault = _shapes(fields, fault)
    if fault:
        raise fault
    return _annotation(fields, shapes, {}, {label: label}, index)


def _box(bbox: list[float]) -> Shape:
    if len(bbox) != 4:
        raise ShapeError("shape-malformed", f"its `bbox` has {len(bbox)} numbers, not 4")
    left, top, width, height = bbox
    if width < 0 or height < 0:
        raise ShapeError("shape-malformed", "its `bbox` has a negative width or height")
    return make_shape("rectangle", (left, top, round(left + width, 9), round(top + height, 9)))


def _shapes(fields: _Annotation, fault: ShapeError | None) -> tuple[list[Shape], ShapeError | None]:
    """Return an outline's usable parts and any fault in it, which is raised if there is no box."""
    outline, shapes = fields.segmentation or [], []
    parts: list[_Rle | list[float]] = (
        [outline]
        if isinstance(outline, _Rle)
        else [
            *(ring for ring in outline if isinstance(ring, list)),
            [
                number for number in outline if isinstance(number, float)
            ],  # The outer list is forgotten.
        ]
    )
    for part in filter(None, parts):
        try:
            shapes.append(_mask(part) if isinstance(part, _Rle) else ring_shape(part))
        except ShapeError as error:
            fault = error
    if fault and not fields.bbox:
        raise fault
    return shapes, fault


def _mask(runs: _Rle) -> Shape:
    height, width = runs.size
    try:
        check_size(width, height)
        left, mask = rle.decode_rle(runs.counts, width, height)
    except ValueError as error:
        raise ShapeError("shape-malformed", f"its mask is unusable: {error}") from error
    return make_shape("mask", (left, 0), mask=mask)
