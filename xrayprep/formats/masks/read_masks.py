"""Reading binary, indexed and coloured masks. Each connected area of a class is one defect."""

from __future__ import annotations

import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.dataset.model import Annotation, Shape
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats import layout
from xrayprep.formats.class_files import (
    LABELMAP,
    files_named,
    listed_classes,
    read_class_list,
    read_class_table,
    read_labelmap,
)
from xrayprep.formats.entries import SOLE_CLASS, Entry, LoadContext
from xrayprep.formats.image_sets import read_image_sets
from xrayprep.formats.masks.pairing import paired_masks
from xrayprep.formats.masks.write_masks import BACKGROUND, CLASS_LIST, IGNORE, VOID
from xrayprep.formats.origin import ORIGIN_KEY, ORIGINS
from xrayprep.images.reader import decode_image, read_bytes, read_header
from xrayprep.text import malformed, parse_json

_CLASS_FILES = (
    *(CLASS_LIST, LABELMAP, "_classes.csv"),
    *("classes.txt", "labels.txt", "label_names.txt"),
)
_NUMBERED_CLASS = re.compile(r'(\d{1,9})[\s,:;=]+"?(.+?)"?')
_BACKGROUNDS = (BACKGROUND, "background", "__background__")
_MAX_VALUES = 1000
_MAX_COLOURS = 64
_BLURRED_VALUES = 16
_NEARLY_ALL = 0.9
_EDGE = np.ones((5, 5), np.uint8)
"""How far blurring and JPEG's ringing spread an edge."""


class _Names(NamedTuple):
    """Class names by pixel value, and by colour as 0xRRGGBB."""

    values: dict[int, str]
    colours: dict[int, str]


class _Mask(NamedTuple):
    """A mask's pixel values, whether they are colours, and its origin as JSON if we wrote it."""

    values: NDArray[Any]
    coloured: bool = False
    origin: str = ""


def recognise(context: LoadContext) -> bool:
    """Return whether the source holds masks."""
    return bool(context.listing.masks)


def read(context: LoadContext) -> Iterator[Entry]:
    """Yield an entry per image that has a mask, or one for each class."""
    layout.name_images(context)
    class_files_in = functools.cache(lambda folder: files_named(folder, _CLASS_FILES))
    names_in = functools.cache(lambda folder: _names_for(folder, class_files_in, context))
    entries = []
    for image, masks in paired_masks(context):
        entry = Entry(label_path=masks[0][0], stated=image.name, image=image)
        try:
            for path, label in masks:
                _add(entry, path, label, names_in(path.parent))
                context.used.add(path)
        except FileError as error:
            context.report_error(error, image)
            continue
        entries.append(entry)
    if context.classes is None:
        _name_values(entries)
    read_image_sets(entries, context)
    yield from entries


def _names_for(
    folder: Path, class_files_in: Callable[[Path], list[Path]], context: LoadContext
) -> _Names:
    """Return the names in the nearest class file, or else those of `--labels`."""
    inside = (each for each in folder.parents if each.is_relative_to(context.listing.root))
    homes = (*layout.folders_above(folder), *(inside if context.listing.scanned else ()))
    files = (file for home in homes for file in class_files_in(home))
    path, encoding = next(files, None), context.options.encoding
    if path and path.suffix.lower() == ".csv":
        values = read_class_table(path, encoding)
        context.used.add(path)
    else:
        values = _by_value(
            read_class_list(path, encoding) if path else listed_classes(context.options)
        )
    coloured = read_labelmap(path, encoding) if path and path.name.lower() == LABELMAP else {}
    colours = {colour: name for name, colour in coloured.items() if colour is not None}
    if values:
        named = (name for value, name in values.items() if value and name != IGNORE)
        context.classes = list(dict.fromkeys([*(context.classes or ()), *named]))
    return _Names(values, colours)


def _by_value(listed: Sequence[str]) -> dict[int, str]:
    """Return a list's classes by the values that its lines state, or else by their order."""
    listed = [name for name in listed if name != IGNORE]
    numbered = [row for row in map(_NUMBERED_CLASS.fullmatch, listed) if row]
    if len(numbered) == len(listed):
        return {int(row[1]): row[2] for row in numbered}
    return dict(enumerate(listed, 0 if listed[0].lower() in _BACKGROUNDS else 1))


def _decode(path: Path, names: _Names) -> _Mask:
    from PIL.PngImagePlugin import PngImageFile

    data = read_bytes(path)
    header, origin = read_header(path, data=data), ""
    if header.format == "png":
        try:
            picture = PngImageFile(io.BytesIO(data))
            origin = str(picture.info.get(ORIGIN_KEY, ""))
            # A palette's indices are the classes, unless its colours say more than they do.
            if picture.mode == "P" and not names.colours:
                indices, black = np.asarray(picture), not any((picture.getpalette() or [0])[:3])
                if names.values or black or np.count_nonzero(indices) < indices.size / 2:
                    return _Mask(indices)
            if picture.mode in ("RGBA", "LA", "P"):
                pixels = np.array(picture.convert("RGBA"))
                shown = pixels[..., 3] > 0
                if not shown.all():
                    pixels[~pixels[..., :3].any(axis=2)] = VOID  # Black paint on nothing
                return _flattened(pixels[..., :3] * shown[..., None], names)
        except (OSError, SyntaxError, ValueError) as error:
            raise malformed(path, f"cannot read the mask: {error}") from error
    mask = _flattened(decode_image(data, path).pixels, names)
    if header.format == "jpeg" and not mask.coloured:
        return _Mask(_cut_at_half(mask.values, path))
    return mask._replace(origin=origin)


def _cut_at_half(pixels: NDArray[Any], path: Path) -> NDArray[Any]:
    """Return a JPEG or blurred mask in black and white, or raise `FileError` if a class is lost."""
    top = float(pixels.max())
    inside = (pixels >= max(top / 2, 1)).view(np.uint8)
    faint = ((pixels > max(top / 8, 1)) & (cv2.dilate(inside, _EDGE) == 0)).view(np.uint8)
    if cv2.erode(faint, _EDGE).any():
        raise malformed(path, "its classes are blurred into each other; save it as a sharp PNG")
    return inside * np.uint8(VOID)


def _is_soft(pixels: NDArray[Any], found: list[float], names: _Names) -> bool:
    """Return whether a grey mask's values are the blurred edge of one, rather than classes."""
    if len(found) < 3 or found[-1] != VOID or found[-2] <= max([VOID // 2, *names.values]):
        return False
    near_white = cv2.dilate((pixels == VOID).view(np.uint8), _EDGE)[pixels != 0]
    return len(found) > _BLURRED_VALUES or bool(near_white.mean() > _NEARLY_ALL)


def _flattened(pixels: NDArray[Any], names: _Names) -> _Mask:
    if pixels.ndim == 2:
        return _Mask(pixels)
    if not names.colours and (pixels == pixels[..., :1]).all():
        return _Mask(pixels[..., 0])
    return _Mask(pixels.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32), coloured=True)


def _add(entry: Entry, path: Path, label: str | None, names: _Names) -> None:
    """Add a mask's defects to an entry, or raise `FileError`."""
    mask = _decode(path, names)
    pixels, size = mask.values, mask.values.shape[::-1]
    if entry.size not in (None, size):
        raise malformed(path, f"it differs in size from {entry.label_path}")
    entry.size = size
    if mask.origin:
        entry.origin = parse_json(mask.origin, path, ORIGINS)
    found, counts = (each.tolist() for each in np.unique(pixels[pixels != 0], return_counts=True))
    if found and not mask.origin:
        usual = found[np.argmax(counts)]
        share = _NEARLY_ALL if sum(counts) < pixels.size else 0.5
        if max(counts) > share * pixels.size and usual not in (*names.values, *names.colours):
            raise malformed(path, "its background is not black, or it is inverted")
        if not mask.coloured and _is_soft(pixels, found, names):
            pixels, found = _cut_at_half(pixels, path), [VOID]
    if len(found) > (_MAX_COLOURS if mask.coloured else _MAX_VALUES) or any(v % 1 for v in found):
        raise malformed(path, f"it has {len(found)} shades, and a mask has one for each class")
    for value in found:
        name = label or _class_of(int(value), len(found) == 1, mask, names, path)
        if name.lower() not in _BACKGROUNDS:
            entry.annotations += _areas(pixels == value, name, len(entry.annotations))


def _class_of(value: int, alone: bool, mask: _Mask, names: _Names, path: Path) -> str:
    grey = not mask.coloured or value == (value & 0xFF) * 0x010101
    level = value & 0xFF if mask.coloured else value
    text = str(level) if grey else f"#{value:06x}"
    if not names.values:
        return text
    colour = value if mask.coloured else value * 0x010101
    if name := names.colours.get(colour) or (grey and names.values.get(level)):
        return name
    classes = [name for number, name in names.values.items() if number]
    if alone and len(classes) == 1 and not mask.origin:
        return classes[0]
    if text == str(VOID) and (mask.origin or not alone):
        return IGNORE
    raise FileError(finding("class-unknown", path, f"no class has its pixel value {text}"))


def _areas(inside: NDArray[np.bool_], label: str, first: int) -> Iterator[Annotation]:
    """Yield the connected areas. Only the rows that hold one are searched: most are empty."""
    left, _, width, _ = cv2.boundingRect(inside.view(np.uint8))
    used = np.asarray(inside.any(axis=1))
    # OpenCV numbers the areas by pairs of rows, counted from the first.
    start = int(used.argmax())
    pairs = np.logical_or.reduceat(used[start:], np.arange(0, len(used) - start, 2))
    pairs[1:] |= pairs[:-1]  # An empty pair stays, to keep the areas apart.
    rows = start + np.flatnonzero(pairs.repeat(2)[: len(used) - start])
    patch = inside[rows, left : left + width].view(np.uint8)
    _, numbers, boxes, _ = cv2.connectedComponentsWithStats(patch, connectivity=8)
    for number, (x, y, across, down, _) in enumerate(boxes[1:].tolist(), 1):
        own, top = numbers[y : y + down, x : x + across] == number, int(rows[y])
        box = float(left + x), float(top), float(left + x + across), float(top + down)
        yield Annotation(label, box, (Shape("mask", box, own),), first + number - 1)


def _name_values(entries: list[Entry]) -> None:
    """Name what no class file does: the one value of binary masks, or VOC's void beside classes."""
    labels = [{each.label for each in entry.annotations} for entry in entries]
    used, void = set().union(*labels), str(VOID)
    if used <= {"1", void, "65535"} and all(len(each) < 2 for each in labels):
        names = dict.fromkeys(used, SOLE_CLASS)
    elif {void} not in labels and all(len(each) < 3 for each in used - {void}):
        names = {void: IGNORE}
    else:
        return
    for entry in entries:
        entry.annotations = [
            replace(each, label=names.get(each.label, each.label)) for each in entry.annotations
        ]
