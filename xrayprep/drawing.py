"""Pictures for people: any image in 8 bits, and its defects outlined and named."""

from __future__ import annotations

import functools
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from xrayprep.dataset.buffering import buffer
from xrayprep.dataset.model import Annotation, Box
from xrayprep.dataset.regions import defect_region, fill, polygons_of
from xrayprep.enhancement.window import find_window, normalise
from xrayprep.images.pixels import Pixels

Colour = tuple[int, int, int]

_PALETTE: tuple[Colour, ...] = (
    (255, 176, 0),
    (56, 182, 255),
    (255, 105, 120),
    (64, 214, 140),
    (190, 140, 255),
    (240, 228, 66),
    (255, 130, 220),
    (40, 220, 225),
    (255, 128, 48),
    (165, 215, 60),
)
_HEADROOM = 0.02
_TINT = 0.45
_GAP = 2.0
"""Pixels left free between a defect and its outline."""
_PROTECTED_SIDE = 24
"""Nothing is drawn over a defect whose box is at most this long."""
_CAPTION_LENGTH = 40
_SUBPIXEL_BITS = 4
_FONT_FILES = (
    # Pillow looks these up in the system's font folders: Linux, then macOS, then Windows.
    *("NotoSansCJK-Regular.ttc", "NotoSansCJKsc-Regular.otf", "NotoSansCJK-VF.ttc"),
    *("wqy-microhei.ttc", "wqy-zenhei.ttc", "DejaVuSans.ttf", "DroidSansFallbackFull.ttf"),
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),
    *("msyh.ttc", "simhei.ttf", "malgun.ttf", "arial.ttf"),
)


class Mark(NamedTuple):
    """Lines that are no defect, such as a zone's edges: closed paths, a colour and a caption."""

    rings: Sequence[ArrayLike]
    colour: Colour
    caption: str = ""


def window(pixels: Pixels) -> NDArray[np.uint8]:
    """Map an image to 8 bits, so that the part fills the range.

    Captions, hot pixels and dead lines do not move the window, and NaN is black.

    Args:
        pixels: Grey or RGB, of any integer or float type. The result has the same shape.
    """
    rows = pixels.reshape(len(pixels), -1) if pixels.ndim == 3 else pixels
    by_table = rows.dtype in (np.uint8, np.uint16) and rows.size > np.iinfo(rows.dtype).max
    values = np.arange(np.iinfo(rows.dtype).max + 1)[None] if by_table else rows
    shown = cv2.convertScaleAbs(normalise(values, find_window(rows, _HEADROOM)), alpha=255)
    return np.asarray(cv2.LUT(rows, shown) if by_table else shown, np.uint8).reshape(pixels.shape)


def class_colour(index: int) -> Colour:
    """Return the RGB colour of the class with this id; they repeat after ten."""
    return _PALETTE[index % len(_PALETTE)]


def rings_around(annotation: Annotation, distance: float) -> list[NDArray[np.float64]]:
    """Return closed (n, 2) paths that run `distance` pixels outside a defect, also in its holes."""
    whole = defect_region(annotation)
    grown = buffer(
        whole, distance, quad_segs=4, join_style="mitre" if annotation.box_only else "round"
    )
    return [
        shapely.get_coordinates(ring)
        for piece in polygons_of(grown)
        for ring in (piece.exterior, *piece.interiors)
    ]


def draw_annotations(
    pixels: Pixels,
    annotations: Sequence[Annotation],
    classes: Sequence[str],
    *,
    captions: Sequence[str] | None = None,
    heat: NDArray[np.float32] | None = None,
    marks: Sequence[Mark] = (),
) -> NDArray[np.uint8]:
    """Return a windowed (height, width, 3) RGB picture with each defect outlined and named.

    Outlines run just outside their defects, and small defects are never drawn over. Where there is
    no free place for a caption, only a class's first defect gets one. A class name that no
    installed font can show is written as `class N`, with N counted from 0.

    Args:
        pixels: Grey or RGB, of any integer or float type.
        annotations: The defects, in this image's coordinates.
        classes: The class table, which decides the colours.
        captions: A text for each defect in place of its class name; an empty one is left out.
        heat: A (height, width) map from 0 to 1, which tints the image from blue to red.
        marks: Further lines to draw, beneath the outlines.
    """
    picture = window(pixels)
    if picture.ndim == 2:
        picture = np.asarray(cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB), np.uint8)
    if heat is not None:
        picture = _tinted(picture, heat)
    height, width = picture.shape[:2]
    thickness, size = max(1, round(_side(picture) / 1000)), _font_size(picture)
    busy = np.zeros((height, width), np.bool_)
    small = [
        _own_pixels(each, width, height)
        for each in annotations
        if max(each.xywh[2:]) <= _PROTECTED_SIDE
    ]
    plain = [picture[place][own] for place, own in small]
    for place, own in small:
        busy[place] |= own

    for mark in marks:
        _draw_rings(picture, mark.rings, mark.colour, thickness)
    ids = {name: index for index, name in enumerate(classes)}
    for each in annotations:
        rings = rings_around(each, _GAP + thickness / 2 + (thickness > 1))
        _draw_rings(picture, rings, class_colour(ids.setdefault(each.label, len(ids))), thickness)

    margin, named = 4 + 2 * thickness, set()
    for mark in marks:
        if mark.caption and len(mark.rings):
            x, y = min(np.reshape(mark.rings[0], (-1, 2)).tolist(), key=lambda point: point[::-1])
            ink = _lettering(_shortened(mark.caption), size)
            _place_tag(picture, busy, ink, (x, y, x, y), mark.colour, thickness, needed=True)
    texts = [each.label for each in annotations] if captions is None else captions
    for each, text in zip(annotations, texts, strict=True):
        if text:
            index, first = ids[each.label], each.label not in named
            ink = _lettering(_legible(text, each.label, index), size)
            _place_tag(picture, busy, ink, each.box, class_colour(index), margin, needed=first)
            named.add(each.label)
    for (place, own), values in zip(small, plain, strict=True):
        picture[place][own] = values
    return picture


def with_footer(
    picture: NDArray[np.uint8], lines: Sequence[str], colour: Colour
) -> NDArray[np.uint8]:
    """Return an RGB picture with lines of text on a band below it, so that they hide nothing."""
    size, width = _font_size(picture), picture.shape[1]
    letters = max(8, int(width / (0.6 * size)))
    bands = [picture]
    for line in lines:
        for part in textwrap.wrap(_one_line(line), letters, subsequent_indent="   "):
            ink = _lettering(part, size)[:, :width]
            ink = np.pad(ink, ((0, 0), (0, width - ink.shape[1])))
            bands.append(np.rint((1 - ink[..., None] / 255) * colour).astype(np.uint8))
    return np.vstack(bands)


def _side(picture: NDArray[np.uint8]) -> float:
    """Return the size that lines and letters suit. A long film is seen a stretch at a time."""
    return float(min(max(picture.shape[:2]), 1.5 * min(picture.shape[:2])))


def _font_size(picture: NDArray[np.uint8]) -> int:
    return max(12, round(_side(picture) / 80))


def _own_pixels(
    defect: Annotation, width: int, height: int
) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    """Return a defect's box and its pixels there. All of it would take bites out of an outline."""
    left, top, right, bottom = np.clip(defect.box, 0, (width, height) * 2).tolist()
    place = np.s_[math.floor(top) : math.ceil(bottom), math.floor(left) : math.ceil(right)]
    if defect.box_only:
        return place, np.ones([side.stop - side.start for side in place], np.bool_)
    return place, fill(defect_region(defect).buffer(1, quad_segs=2), (left, top, right, bottom))[2]


def _draw_rings(
    picture: NDArray[np.uint8], rings: Iterable[ArrayLike], colour: Colour, thickness: int
) -> None:
    # Pixel centres are whole numbers to OpenCV. An outline beyond the edge is pulled onto it.
    last = picture.shape[1] - 1, picture.shape[0] - 1
    paths = (np.clip(np.subtract(ring, 0.5), 0, last) * 2**_SUBPIXEL_BITS for ring in rings)
    points = [np.rint(path).astype(np.int32) for path in paths]
    cv2.polylines(picture, points, True, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)


def _tinted(picture: NDArray[np.uint8], heat: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Blend in the heat's colours, so lightly that the defect shows and cold parts stay grey."""
    colours = cv2.applyColorMap(cv2.convertScaleAbs(heat, alpha=255), cv2.COLORMAP_TURBO)
    share = np.minimum(_TINT, 2 * heat)
    blend = cv2.blendLinear(picture, cv2.cvtColor(colours, cv2.COLOR_BGR2RGB), 1 - share, share)
    return np.asarray(blend, np.uint8)


@functools.lru_cache(maxsize=4096)
def font_for(text: str) -> str | None:
    """Return the font file that shows all of a text: "" for the built-in one, None for none."""
    letters = {each for each in _one_line(text) if not each.isascii()}
    for name in ("", *_FONT_FILES):
        if font := _font(name, 16):
            missing = _ink(font, "\uffff").tobytes()
            shown = (_ink(font, each).tobytes() != missing for each in letters)
            if all(shown):
                return name
    return None


def _legible(text: str, label: str, index: int) -> str:
    if font_for(label) is None:
        text = text.replace(label, f"class {index}")
    return _shortened(text)


def _shortened(text: str) -> str:
    text = _one_line(text)
    return text if len(text) <= _CAPTION_LENGTH else text[: _CAPTION_LENGTH - 3] + "..."


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


@functools.cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont | None:
    try:
        return ImageFont.truetype(name, size) if name else ImageFont.load_default(size)
    except OSError:
        return None


def _ink(font: ImageFont.FreeTypeFont | ImageFont.ImageFont, text: str) -> NDArray[np.uint8]:
    """Return a text's coverage, with a margin, as high as a line of the font."""
    _, top, right, bottom = font.getbbox(text)
    _, line_top, _, line_bottom = font.getbbox("Hg")
    top, bottom = min(top, line_top), max(bottom, line_bottom)
    sheet = Image.new("L", (math.ceil(right) + 6, math.ceil(bottom - top) + 4))
    ImageDraw.Draw(sheet).text((3, 2 - top), text, fill=255, font=font)
    return np.asarray(sheet)


@functools.lru_cache(maxsize=1024)
def _lettering(text: str, size: int) -> NDArray[np.uint8]:
    font = _font(font_for(text) or "", size)
    assert font is not None
    return _ink(font, text)


def _place_tag(
    picture: NDArray[np.uint8],
    busy: NDArray[np.bool_],
    ink: NDArray[np.uint8],
    box: Box,
    colour: Colour,
    margin: int,
    *,
    needed: bool,
) -> None:
    """Put a caption beside its box, on the side where it covers least, and mark it as busy.

    One that is not `needed` is left out rather than cover a small defect or another caption.
    """
    ink = ink[: picture.shape[0], : picture.shape[1]]
    (height, width), (left, top, right, bottom) = ink.shape, map(round, box)
    corners = (
        (left - margin, top - margin - height),
        (left - margin, bottom + margin),
        (right + margin, top - margin),
        (left - margin - width, top - margin),
    )
    places = []
    for wanted_x, wanted_y in corners:
        x = min(max(wanted_x, 0), picture.shape[1] - width)
        y = min(max(wanted_y, 0), picture.shape[0] - height)
        across = max(0, min(x + width, right) - max(x, left))
        down = max(0, min(y + height, bottom) - max(y, top))
        place = np.s_[y : y + height, x : x + width]
        places.append((np.count_nonzero(busy[place]) + across * down, place))
    _, place = min(places, key=lambda each: each[0])
    if busy[place].any() and not needed:
        return
    picture[place] = np.rint((1 - ink[..., None] / 255) * colour)
    busy[place] = True
