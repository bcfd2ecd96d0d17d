"""Smooth fields, held on a coarse grid and enlarged to the image only when needed."""

from dataclasses import dataclass
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

Field: TypeAlias = NDArray[np.float32]

# A casting's fillets are a millimetre wide or more, which this many cells resolve.
_MAX_CELLS = 512


@dataclass(frozen=True)
class Grid:
    """Square cells of a whole number of pixels that cover an image from its top left corner.

    Attributes:
        width: The image's width in pixels.
        height: The image's height in pixels.
    """

    width: int
    height: int

    @property
    def step(self) -> int:
        """The side of a cell in pixels."""
        return -(-max(self.width, self.height) // _MAX_CELLS)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns of cells."""
        return -(-self.height // self.step), -(-self.width // self.step)

    def centres(self) -> tuple[Field, Field]:
        """Return the cells' x (a row) and y (a column), in pixels from the image's centre."""
        rows, columns = self.shape
        x = (np.arange(columns) + 0.5) * self.step - self.width / 2
        y = (np.arange(rows) + 0.5) * self.step - self.height / 2
        return x.astype(np.float32)[None, :], y.astype(np.float32)[:, None]

    def enlarge(self, field: Field) -> Field:
        """Return a field at the image's size, as a new array."""
        if self.step == 1:
            return field.copy()
        large = cv2.resize(field, None, fx=self.step, fy=self.step, interpolation=cv2.INTER_LINEAR)
        # A mean over one cell takes out the creases, which a sharpening filter would find.
        # OpenCV's cubic is no cure: it leaves ripples on every slope.
        half = self.step // 2
        box = np.minimum((self.step + 1) / 2 - np.abs(np.arange(-half, half + 1)), 1) / self.step
        smooth = cv2.sepFilter2D(large, -1, box, box, borderType=cv2.BORDER_REPLICATE)
        return np.asarray(smooth, np.float32)[: self.height, : self.width]

    def window(self, field: Field, rows: slice, columns: slice) -> Field:
        """Return the value of the cell that holds each pixel of a window of the image."""
        cell_rows = np.arange(rows.start, rows.stop) // self.step
        cell_columns = np.arange(columns.start, columns.stop) // self.step
        return np.asarray(field[np.ix_(cell_rows, cell_columns)], np.float32)


def blur(field: Field, sigma: float) -> Field:
    """Return a field under a Gaussian of ``sigma`` cells."""
    blurred = cv2.GaussianBlur(field, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)
    return np.asarray(blurred, np.float32)


def wide_blur(field: Field, sigma: float) -> Field:
    """Approximate `blur` on a reduced copy, so that a wide one costs no more than a narrow."""
    rows, columns = field.shape
    factor = max(1, int(sigma / 4))
    size = (max(1, columns // factor), max(1, rows // factor))
    small = np.asarray(cv2.resize(field, size, interpolation=cv2.INTER_AREA), np.float32)
    large = cv2.resize(blur(small, sigma / factor), (columns, rows), interpolation=cv2.INTER_LINEAR)
    return np.asarray(large, np.float32)


def mottle(shape: tuple[int, ...], grain: float, rng: np.random.Generator) -> Field:
    """Return smooth noise of about unit deviation, with features ``grain`` cells apart."""
    rows, columns = shape
    knots = rng.standard_normal((int(rows / grain) + 2, int(columns / grain) + 2), np.float32)
    return np.asarray(cv2.resize(knots, (columns, rows), interpolation=cv2.INTER_CUBIC), np.float32)


def ramp(distance: Field, width: float) -> Field:
    """Rise smoothly from 0 to 1 as ``distance`` goes from 0 to ``width``."""
    t: Field = np.clip(distance * np.float32(1 / width), 0, 1)
    return t * t * (3 - 2 * t)


def length(x: Field, y: Field) -> Field:
    """Return the length of vectors, several times faster than ``np.hypot`` does."""
    return np.sqrt(x * x + y * y)
