"""CVAT's own XML, for images and for video. Its coordinates are continuous pixels from 0."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from xrayprep.dataset.model import Shape
from xrayprep.dataset.shapes import ShapeError, annotate, ellipse_shape, make_shape, turned_box
from xrayprep.errors import FileError
from xrayprep.formats import layout
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.origin import Origin
from xrayprep.formats.paths import split_named
from xrayprep.formats.xml_files import parse_xml, text_of
from xrayprep.images.header import check_size

_ROOT = re.compile(r"<annotations[\s>/]")


def recognise(context: LoadContext) -> bool:
    """Return whether the source has a CVAT file, even a damaged one."""
    return any(context.holding(_ROOT, ".xml"))


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per image, and per video frame that a track passes through."""
    layout.name_images(context)
    for path in context.listing.with_suffix(".xml"):
        try:
            root = parse_xml(path, context.options.encoding)
        except FileError as error:
            context.report_error(error, *context.listing.images)
            continue
        if root.tag != "annotations":
            continue
        labels = root.iterfind("meta/*/labels/label")
        names = [text_of(each, "name") for each in labels if text_of(each, "type") != "tag"]
        context.classes = list(dict.fromkeys([*(context.classes or ()), *names]))
        frames = {each.get("id"): each for each in root.iterfind("image")}
        for track in root.iterfind("track"):
            for shape in (
                each for each in track if each.get("frame") and each.get("outside") != "1"
            ):
                name = f"frame_{shape.get('frame', ''):0>6}"
                shape.attrib |= {key: track.get(key, "") for key in ("label", "group_id", "source")}
                frames.setdefault(shape.get("frame"), Element("image", name=name)).append(shape)
        tracked = (each for each in frames.values() if "id" not in each.attrib and len(each))
        images = dict.fromkeys((*root.iterfind("image"), *tracked))
        # A model's shape is `auto` until a person touches it.
        unchecked = {shape.get("source") for image in images for shape in image} == {"auto"}
        for image in images:
            entry = _entry(image, path, context)
            if unchecked or any(shape.get("source") == "auto" for shape in image):
                entry.origin = Origin(provenance=("model-labelled",))
            yield entry


def _entry(image: Element, path: Path, context: LoadContext) -> Entry:
    stated, subset = image.get("name", "").replace("\\", "/"), image.get("subset", "")
    entry = Entry(label_path=path, stated=stated, split=split_named(subset))
    in_subset = context.existing(path.parent / "images" / subset, stated)
    entry.image = in_subset or context.find_image(stated, path)
    with contextlib.suppress(ValueError):
        entry.size = int(image.get("width", "")), int(image.get("height", ""))
    groups: dict[tuple[str, str] | int, list[tuple[int, str, Shape]]] = defaultdict(list)
    for index, element in enumerate(image):
        label, group = element.get("label", ""), element.get("group_id", "")
        if element.tag == "tag":
            entry.tags.append(label)
            continue
        with context.shape_errors(entry, index, stated):
            if not label.strip():
                raise ShapeError("shape-malformed", f"the {element.tag} has no label")
            key = index if group in ("", "0") else (label, group)
            shapes = _shapes(element, context.options.line_width)
            groups[key] += [(index, label, shape) for shape in shapes]
    for parts in groups.values():
        index, label, _ = parts[0]
        notes = {each.get("name"): each.text for each in image[index].iterfind("attribute")}
        extra = {"attributes": notes} if notes else None
        shapes = [shape for *_, shape in parts]
        entry.annotations.append(annotate(label, shapes, index=index, extra=extra))
    return entry


def _shapes(element: Element, line_width: float) -> list[Shape]:
    def numbers(*names: str) -> list[float]:
        text = ",".join(element.get(name, "") for name in names)
        try:
            return [float(word) for word in re.split("[,;]", text)]
        except ValueError:
            message = f"the {element.tag} lacks numbers for {', '.join(names)}"
            raise ShapeError("shape-malformed", message) from None

    degrees = numbers("rotation")[0] if element.get("rotation") else 0.0
    match element.tag:
        case "box":
            return [
                turned_box(make_shape("rectangle", numbers("xtl", "ytl", "xbr", "ybr")), degrees)
            ]
        case "ellipse":
            x, y, across, down = numbers("cx", "cy", "rx", "ry")[:4]
            return [ellipse_shape(x, y, across, down, degrees)]
        case "polygon":
            return [make_shape("polygon", numbers("points"))]
        case "polyline":
            return [make_shape("linestrip", numbers("points"), width=line_width)]
        case "points":
            points = numbers("points")
            pairs = (points[at : at + 2] for at in range(0, len(points), 2))
            return [make_shape("point", pair, width=line_width) for pair in pairs]
        case "mask":
            return [_mask(numbers("rle"), numbers("left", "top", "width", "height"))]
    raise ShapeError("shape-malformed", f"a {element.tag[:40]} has no area that could be read")


def _mask(runs: list[float], box: list[float]) -> Shape:
    """Return a brush mask, whose runs go row by row through its box and start outside."""
    try:
        left, top, width, height = map(int, box)
        check_size(width, height)
        if sum(runs) != width * height:
            raise ValueError(f"its runs do not add up to {width}×{height} pixels")
        flat = np.repeat(np.arange(len(runs)) % 2 == 1, [int(run) for run in runs])
        return make_shape("mask", (left, top), mask=flat.reshape(height, width))
    except (ValueError, OverflowError) as error:
        raise ShapeError("shape-malformed", f"its mask is unusable: {error}") from error
