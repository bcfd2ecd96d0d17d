"""Small 8-bit pictures for the page: whole images, and close-ups of defects."""

from __future__ import annotations

import base64
import math
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from xrayprep.dataset.buffering import buffer
from xrayprep.dataset.model import Annotation
from xrayprep.dataset.regions import defect_region
from xrayprep.drawing import rings_around, window
from xrayprep.enhancement.window import Window, normalise
from xrayprep.images.pixels import Pixels
from xrayprep.images.writer import encode_image

_SIDE = 160
_MIN_CROP = 32
_CONTEXT = 1.8
"""A close-up's side, over the longer side of its defect."""
_NEAR = 4
_QUALITY = 85
_MAX_VERTICES = 200


class Preview(NamedTuple):
    """A picture of at most 160 pixels a side.

    Attributes:
        jpeg: The file.
        width: The pixels across that it shows of the image.
        height: The pixels down that it shows.
        outline: An SVG path around its defect, in those pixels; empty for a whole image.
        corner: The image's x and y at its top left.
    """

    jpeg: bytes
    width: int
    height: int
    outline: str = ""
    corner: tuple[int, int] = (0, 0)

    @property
    def uri(self) -> str:
        """The file as a data URI."""
        return data_uri(self.jpeg)


def data_uri(jpeg: bytes) -> str:
    """Return a JPEG file as a page holds it."""
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def thumbnail(pixels: Pixels) -> Preview:
    """Return a whole grey image."""
    return Preview(_small_jpeg(window(pixels)), pixels.shape[1], pixels.shape[0])


def close_up(pixels: Pixels, defect: Annotation) -> Preview:
    """Return a defect and its surroundings, windowed on the defect.

    A window for the whole image, or even for the whole crop, would be spent on the part's
    thickness and leave a faint defect a grey level or two.
    """
    left, top, right, bottom = defect.box
    side = max(_MIN_CROP, math.ceil(_CONTEXT * max(right - left, bottom - top)))
    height, width = (min(side, each) for each in pixels.shape)
    x = min(max(round((left + right - width) / 2), 0), pixels.shape[1] - width)
    y = min(max(round((top + bottom - height) / 2), 0), pixels.shape[0] - height)
    crop = pixels[y : y + height, x : x + width]
    limits = _window_on(crop, defect, x, y)
    shown = cv2.convertScaleAbs(normalise(crop, limits), alpha=255) if limits else window(crop)
    return Preview(
        _small_jpeg(shown), width, height, _outline(defect, x, y, max(crop.shape)), (x, y)
    )


def _window_on(crop: Pixels, defect: Annotation, x: int, y: int) -> Window | None:
    """Return the range of the pixels on and right beside a defect; the crop starts at x, y."""
    ys, xs = (np.arange(0, side, math.ceil(side / _SIDE)) for side in crop.shape)
    near = buffer(defect_region(defect), _NEAR)
    shapely.prepare(near)
    chosen = shapely.intersects_xy(near, xs[None] + x + 0.5, ys[:, None] + y + 0.5)
    values = crop[np.ix_(ys, xs)][chosen].astype(np.float64)
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, (0.2, 99.8)).tolist() if values.size else (0, 0)
    margin = 0.15 * (high - low)
    return Window(low - margin, high + margin) if 0 < margin < math.inf else None


def _outline(defect: Annotation, x: int, y: int, side: int) -> str:
    rings = [
        shapely.get_coordinates(shapely.LineString(ring).simplify(side / 300))
        for ring in rings_around(defect, max(1.5, side / 60))
    ]
    if sum(map(len, rings)) > _MAX_VERTICES:
        rings = [shapely.get_coordinates(shapely.box(*defect.box))]
    return "".join(
        "M" + " ".join(f"{px - x:.1f},{py - y:.1f}" for px, py in ring[:-1].tolist()) + "Z"
        for ring in rings
    )


def _small_jpeg(shown: Pixels) -> bytes:
    scale = _SIDE / max(shown.shape)
    if scale >= 1:
        # Few pixels, which the browser enlarges along with any artefact.
        return encode_image(shown, ".jpg", quality=95 if scale >= 2 else _QUALITY)
    height, width = (max(1, round(side * scale)) for side in shown.shape)
    small = cv2.resize(shown, (width, height), interpolation=cv2.INTER_AREA)
    return encode_image(small, ".jpg", quality=_QUALITY)
