"""Where a network looks in an image that is larger than its input."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from xrayprep.geometry import Boxes, scale_boxes
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.models.config import STRIDE

Size: TypeAlias = tuple[int, int]
"""Width and height."""


class View(NamedTuple):
    """One input of the network: a window into a scaled image.

    Attributes:
        size: The width and height to which the whole image is scaled.
        canvas: Those of the window.
        left: Where the window starts in that.
        top: Likewise.
        reduced: It belongs to the reduced view.
        continued: Beyond the image, its last row and column go on. Otherwise its median does.
    """

    size: Size
    canvas: Size
    left: int = 0
    top: int = 0
    reduced: bool = False
    continued: bool = False

    @property
    def remaining(self) -> Size:
        """The width and height of the scaled image from the window's corner on."""
        return self.size[0] - self.left, self.size[1] - self.top

    def to_image(self, boxes: Boxes, original: Size) -> Boxes:
        """Return boxes in the view's pixels as boxes in those of the image."""
        return scale_boxes(np.add(boxes, (self.left, self.top) * 2), self.size, original)


def scaled(size: Size, factor: float) -> Size:
    """Return a width and height times a factor, and at least one pixel each."""
    width, height = (max(1, round(side * factor)) for side in size)
    return width, height


def views_of(original: Size, preprocessing: Preprocessing) -> list[View]:
    """Return where the network looks in an image of this size.

    A model without tiling also needs several views, if the image's shape is not the canvas's.
    """
    canvas, overlap, tiling = preprocessing.canvas, preprocessing.overlap, preprocessing.tiling
    size = scaled(original, preprocessing.scale(original))
    if tiling and tiling.max_side:
        width, height = (_tile_side(side, tiling.max_side, overlap) for side in size)
        # Such a network has seldom seen a frame end in a step, and would report it.
        return [view._replace(continued=True) for view in cover(size, (width, height), overlap)]
    views = cover(size, canvas, overlap)
    if tiling and len(views) > 1:
        fitting = min(tile / side for tile, side in zip(canvas, size, strict=True))
        views += cover(scaled(size, max(tiling.reduction, fitting)), canvas, overlap, reduced=True)
    return views


def canvases_in(original: Size, preprocessing: Preprocessing) -> float:
    """Return the work that an image takes, in inputs of the canvas's size."""
    pixels = sum(math.prod(view.canvas) for view in views_of(original, preprocessing))
    return pixels / math.prod(preprocessing.canvas)


def cover(size: Size, canvas: Size, overlap: int, *, reduced: bool = False) -> list[View]:
    """Return the fewest evenly spaced windows that cover an image, row by row."""
    lefts, tops = (_starts(side, tile, overlap) for side, tile in zip(size, canvas, strict=True))
    return [View(size, canvas, left, top, reduced) for top in tops for left in lefts]


def round_up(side: int) -> int:
    """Return the next length that a network takes."""
    return -(-side // STRIDE) * STRIDE


def _tile_side(side: int, most: int, overlap: int) -> int:
    """Return the least side of as few tiles as will cover an image's side."""
    count = len(_starts(side, most, overlap))
    return min(most, round_up(math.ceil((side + (count - 1) * overlap) / count)))


def _starts(side: int, tile: int, overlap: int) -> list[int]:
    if side <= tile:
        return [0]
    step = tile - min(overlap, tile // 2)
    count = 1 + math.ceil((side - tile) / step)
    return list(map(int, np.linspace(0, side - tile, count).round()))
