"""Working through an image strip by strip, so that arrays stay in the cache and memory small."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from xrayprep.enhancement.pyramid import Plane, reduce
from xrayprep.enhancement.stages import quantise
from xrayprep.enhancement.window import Window, normalise

PYRAMID_REACH = 2
"""Rows that reducing or expanding a strip gets wrong at its cut ends."""

_STRIP_PIXELS = 256 * 2048
_LEAST_STRIP_ROWS = 32


def strips(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut the rows into runs that start on even rows."""
    height, width = shape
    step = max(_LEAST_STRIP_ROWS, _STRIP_PIXELS // width // 2 * 2)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def widen(rows: slice, margin: int, height: int) -> tuple[slice, slice]:
    """Return `rows` with a margin, starting on an even row, and where `rows` lie within that."""
    top = max(0, rows.start - margin) // 2 * 2
    return slice(top, min(rows.stop + margin, height)), slice(rows.start - top, rows.stop - top)


def halve(rows: slice) -> slice:
    """Return the same rows at half the resolution."""
    return slice(rows.start // 2, (rows.stop + 1) // 2)


def reduce_by_strips(
    read: Callable[[slice], Plane], shape: tuple[int, ...], dtype: DTypeLike, *, reach: int = 0
) -> Plane:
    """Reduce a plane that `read` gives rows of, with `reach` wrong rows at each cut end."""
    height, width = shape
    half = np.empty(((height + 1) // 2, (width + 1) // 2), dtype)
    for rows in strips(shape):
        wide, inner = widen(rows, PYRAMID_REACH + reach, height)
        half[halve(rows)] = reduce(read(wide))[halve(inner)]
    return half


class Codes:
    """An image as indices into look-up tables.

    Pixels of uint8 or uint16 serve as they are. Others are first windowed to 16 bits.

    Attributes:
        brightness: The table from an index to float32 brightness in the window.
    """

    def __init__(self, image: Plane, window: Window) -> None:
        self.image, self.window = image, window
        self.direct = image.dtype in (np.uint8, np.uint16)
        every = np.arange(2 ** (8 * image.itemsize if self.direct else 16))[None]
        self.brightness = normalise(every, window if self.direct else Window(0, 65535))

    def __getitem__(self, rows: slice) -> Plane:
        if self.direct:
            return self.image[rows]
        return quantise(normalise(self.image[rows], self.window), np.uint16)
