"""Pascal VOC XML. Its boxes are one-based and inclusive: `[10,10,4,4]` is 11, 11, 14, 14."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import msgspec
from msgspec.structs import replace

from xrayprep.dataset.model import RESERVED_LABELS, Annotation, Dataset, Sample
from xrayprep.dataset.shapes import ShapeError, annotate, make_shape, turned_box
from xrayprep.errors import FileError, near_match
from xrayprep.findings import Finding
from xrayprep.formats import layout
from xrayprep.formats.carried import Carried, carried_of, carries, restore, unseen_regions
from xrayprep.formats.class_files import LABELMAP, files_named, read_class_list
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.image_sets import identifier, read_image_sets
from xrayprep.formats.origin import ORIGIN_KEY
from xrayprep.formats.paths import fold
from xrayprep.formats.registry import Format, Placed, defects_not_kept, in_split, reader_named
from xrayprep.formats.xml_files import parse_xml, text_of
from xrayprep.text import parse_json

_ROOT = re.compile(r"<(?:\w+:)?annotation[\s>/]", re.IGNORECASE)
_UNWRITABLE = re.compile("[\x00-\x1f\x85\u2028\u2029\ufffe\uffff]")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CARRIED = {"pose": "Unspecified", "truncated": "0", "occluded": "0"}
"""An object's elements that are only carried along, and the values that say nothing."""

_UNREAD = ("part", "polygon", "attributes")
_CARRIED_JSON = msgspec.json.Decoder(Carried)
_CLASS_LIST = "labels.txt"
_IMAGE_SET = "ImageSets/Main/{}.txt"


def recognise(context: LoadContext) -> bool:
    """Return whether the source has a VOC file, even a damaged one."""
    for path in context.listing.with_suffix(".xml"):
        try:
            if _ROOT.search(context.glance(path)):
                return True
            parse_xml(path, context.options.encoding)
        except FileError:
            if layout.in_label_folder(path, context) or fold(path.stem) in context.listing.by_stem:
                return True
    return False


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per VOC file."""
    finder = layout.ImageFinder(context)
    layout.name_images(context)
    entries, from_cvat = [], False
    for path in context.listing.with_suffix(".xml"):
        try:
            root = parse_xml(path, context.options.encoding)
            if root.tag == "annotation":
                entries.append(_entry(root, path, finder, context))
                from_cvat = from_cvat or _is_from_cvat(root)
        except FileError as error:
            context.report_error(error, path, *finder.candidates(path))
    if from_cvat and context.listing.masks:
        _add_masks(entries, context)
    read_image_sets(entries, context)
    lists = files_named(context.listing.root, (_CLASS_LIST, LABELMAP))
    if listed := next(
        (each for each in lists if each in context.listing.with_suffix(".txt")), None
    ):
        # The list only orders the classes, so the labels are good without it.
        with contextlib.suppress(FileError):
            context.classes = read_class_list(listed, context.options.encoding)
    if context.classes and context.options.labels is None:
        _report_unlisted(entries, context.classes, context)
    yield from entries


def _add_masks(entries: list[Entry], context: LoadContext) -> None:
    """Add the outlines of CVAT's export, which has only its boxes in XML and the rest in masks."""
    by_image = {entry.image: entry for entry in entries}
    for masked in reader_named("masks").read(context):
        if (entry := by_image.get(masked.image)) is None:
            entries.append(masked)
            continue
        boxes = list(entry.annotations)
        first = max((each.index + 1 for each in boxes), default=0)
        new = [each for each in masked.annotations if not any(_holds(b, each) for b in boxes)]
        entry.annotations += [replace(each, index=at) for at, each in enumerate(new, first)]
    # An image whose mask is unusable has defects that its XML file does not show.
    for entry in entries:
        entry.dropped |= bool(entry.image and fold(entry.image.stem) in context.unread_stems)


def _holds(box: Annotation, area: Annotation) -> bool:
    """Return whether a box of the same class already stands for an area, to within a pixel."""
    (left, top, right, bottom), (x0, y0, x1, y1) = box.box, area.box
    return box.label == area.label and max(left - x0, top - y0, x1 - right, y1 - bottom) <= 1


def _report_unlisted(entries: list[Entry], listed: list[str], context: LoadContext) -> None:
    """Warn once of each class that the list lacks: often a misspelling, which becomes a class."""
    known = {*listed, *RESERVED_LABELS}
    for entry in entries:
        for each in entry.annotations:
            if each.label not in known:
                known.add(each.label)
                hint = near_match(each.label, listed)
                message = f"{each.label!r} is not in the class list{hint}; it is added as a class"
                context.report("class-unlisted", entry.label_path, message, shape=each.index)


def _entry(root: Element, path: Path, finder: layout.ImageFinder, context: LoadContext) -> Entry:
    stated = text_of(root, "filename").replace("\\", "/")
    entry = Entry(label_path=path, stated=stated or path.stem, image=finder.image(path, stated))
    with contextlib.suppress(ValueError, OverflowError):  # Many tools leave the size out.
        width, height = (round(float(text_of(root.find("size"), n))) for n in ("width", "height"))
        entry.size = (width, height) if width > 0 and height > 0 else None
    starts = _first_positions(root)
    for index, element in enumerate(root.iter("object")):
        if not len(element) and not (element.text or "").strip():
            continue
        try:
            entry.annotations.append(_annotation(element, index, starts))
        except ShapeError as error:
            label = text_of(element, "name")
            context.drop_shape(entry, error, index, label and repr(label))
    if carried := text_of(root, ORIGIN_KEY):
        restore(parse_json(carried, path, _CARRIED_JSON), entry, context)
    return entry


def _first_positions(root: Element) -> tuple[int, int]:
    """Return what the tool that wrote a file adds to a box's near edge, and to its far edge."""
    # The supervision package names the same database, but keeps to the standard.
    if (
        text_of(root.find("source"), "database") == "roboflow.ai"
        and text_of(root, "folder") != "VOC"
    ):
        return 1, 1
    from_0 = _is_from_cvat(root) or text_of(root.find("owner"), "name") == "Label Studio"
    return (0, 0) if from_0 else (1, 0)


def _is_from_cvat(root: Element) -> bool:
    source = root.find("source")
    return all(text_of(source, tag) == "Unknown" for tag in ("database", "annotation", "image"))


def _annotation(element: Element, index: int, starts: tuple[int, int]) -> Annotation:
    if not (label := text_of(element, "name")):
        raise ShapeError("shape-malformed", "the object has no <name>")
    boxes = element.findall("bndbox")
    if len(boxes) != 1:
        raise ShapeError("shape-malformed", f"the object has {len(boxes)} <bndbox> elements, not 1")
    xmin, ymin, xmax, ymax = [_number(boxes[0], tag) for tag in _CORNERS]
    (left, right), (top, bottom) = _edges(xmin, xmax, *starts), _edges(ymin, ymax, *starts)
    shape = make_shape("rectangle", (left, top, right, bottom))
    extra = {}
    for child in element:
        if child.tag in _UNREAD:
            extra[child.tag] = ""
        elif child.tag in _CARRIED:
            value = (child.text or "").strip()
            if value.lower() not in ("", _CARRIED[child.tag].lower()):
                extra[child.tag] = value
    for attribute in element.iterfind("attributes/*") if "attributes" in extra else ():
        if text_of(attribute, "name") == "rotation":  # CVAT states the box before it is turned.
            shape = turned_box(shape, _number(attribute, "value"))
    return annotate(
        label,
        [shape],
        index=index,
        difficult=text_of(element, "difficult").lower() in ("1", "1.0", "true", "yes"),
        extra=extra or None,
    )


def _number(box: Element, tag: str) -> float:
    try:
        return float(box.findtext(tag, ""))
    except ValueError:
        text = text_of(box, tag)
        cause = "has a comma; write decimals with a point" if "," in text else "is not a number"
        raise ShapeError("shape-malformed", f"<{tag}> {text[:40]!r} {cause}") from None


def _edges(first: float, last: float, near: int, far: int) -> tuple[float, float]:
    """Return a box's edges along one axis, given what was added to each."""
    if first - near > last - far:  # By less than that, it is a box under one pixel wide.
        first, last = last, first
    # Other tools that count from 0 write 0 at the border, which is no overshoot.
    return 0.0 if 0 <= first < near else round(first - near, 9), round(last - far, 9)


def place(sample: Sample) -> Placed:
    """Put the image under `JPEGImages` and its labels under `Annotations`."""
    return _placed(sample, sample.name)


def place_apart(sample: Sample) -> Placed:
    """Like `place`, but with a folder per split."""
    return _placed(sample, in_split(sample))


def _placed(sample: Sample, name: str) -> Placed:
    return Placed(sample, f"JPEGImages/{name}", f"Annotations/{posixpath.splitext(name)[0]}.xml")


def label_files(placed: Sequence[Placed], dataset: Dataset) -> Iterator[bytes]:
    """Yield each image's XML file."""
    for sample, image, _ in placed:
        root = Element("annotation")
        folder, name = posixpath.split(image)
        _add(root, folder=folder, filename=name)
        _add(SubElement(root, "size"), width=sample.width, height=sample.height, depth=1)
        _add(root, segmented=0)
        if carries(sample):
            _add(root, xrayprep=msgspec.json.encode(carried_of(sample)).decode())
        for annotation in sample.defects:
            extra = annotation.extra or {}
            element = SubElement(root, "object")
            _add(element, name=annotation.label)
            _add(element, **{tag: extra.get(tag, usual) for tag, usual in _CARRIED.items()})
            _add(element, difficult=int(annotation.difficult))
            left, top, right, bottom = annotation.box
            corners = (
                f"{n:.9f}".rstrip("0").rstrip(".") for n in (left + 1, top + 1, right, bottom)
            )
            _add(SubElement(element, "bndbox"), **dict(zip(_CORNERS, corners, strict=True)))
        ElementTree.indent(root)
        # Character references, since many readers open the file in the locale's encoding.
        yield ElementTree.tostring(root, "us-ascii") + b"\n"


def _add(parent: Element, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = _writable(str(value))


def _writable(text: str) -> str:
    return _UNWRITABLE.sub("_", text).strip() or "_" * len(text)


def index_paths(placed: Sequence[Placed]) -> set[str]:
    """Return the paths of the class list and the image sets."""
    splits = {each.sample.split for each in placed}
    return {_CLASS_LIST, *(_IMAGE_SET.format(split) for split in splits if split)}


def index_files(placed: Sequence[Placed], dataset: Dataset) -> dict[str, bytes]:
    """Return the class list, and an image set per split."""
    lines: dict[str, list[str]] = defaultdict(list)
    lines[_CLASS_LIST] = [_writable(name) for name in dataset.classes]
    for sample, image, _ in placed:
        if sample.split:
            lines[_IMAGE_SET.format(sample.split)].append(identifier(image))
    return {
        path: "".join(f"{line}\n" for line in each).encode(errors="replace")
        for path, each in lines.items()
    }


def losses(dataset: Dataset) -> Iterator[Finding]:
    """Yield what VOC cannot hold."""
    yield from defects_not_kept(
        dataset,
        {
            "VOC holds boxes only, so outlines are lost": lambda each: not each.box_only,
            "VOC has no crowd mark": lambda each: each.crowd,
            "VOC class names lose outer spaces and control characters": (
                lambda each: _writable(each.label) != each.label
            ),
            "an object's <part>, <polygon> and <attributes> are not written": (
                lambda each: (
                    dataset.format == "voc" and any(t in (each.extra or ()) for t in _UNREAD)
                )
            ),
        },
    )
    yield from unseen_regions(dataset)


FORMAT = Format("voc", place, losses, label_files, index_files, place_apart, index_paths)
