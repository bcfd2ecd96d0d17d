"""The four snaking paths along which SAVSS scans a map."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CODES = 5
_START, _RIGHT, _LEFT, _UP, _DOWN = range(CODES)


class ScanOrders(NamedTuple):
    """Paths through a map whose pixels are numbered row by row.

    Attributes:
        orders: The pixel that each path visits at each step, (4, H·W).
        codes: The direction code with which each path enters each *pixel*, (4, H·W).
    """

    orders: NDArray[np.int64]
    codes: NDArray[np.int64]


# Arrays, because a cached tensor would stay tied to the device and the mode of its first use.
@lru_cache(maxsize=64)
def scan_orders(height: int, width: int) -> ScanOrders:
    """Return the paths along rows, columns and both diagonals. Do not write to the result."""
    row, column = np.divmod(np.arange(height * width), width)
    diagonal = row + column
    by_rows = np.lexsort((np.where(row % 2, column, -column), -row))
    by_columns = np.lexsort((np.where(column % 2, -row, row), column))
    by_diagonals = np.lexsort((np.where(diagonal % 2, -row, row), diagonal))
    mirrored = (row * width + width - 1 - column)[by_diagonals]

    def moves(order: NDArray[np.int64]) -> NDArray[np.int64]:
        down, right = np.diff(row[order]), np.diff(column[order])
        return np.select([right > 0, right < 0, down < 0], [_RIGHT, _LEFT, _UP], _DOWN)

    # A diagonal move has no code of its own, so SCSegamba names it by the pixel that it leaves.
    leaving = np.where(
        diagonal % 2, np.where(column == 0, _DOWN, _RIGHT), np.where(row == 0, _RIGHT, _DOWN)
    )[by_diagonals[:-1]]

    orders = np.stack([by_rows, by_columns, by_diagonals, mirrored]).astype(np.int64)
    codes = np.full_like(orders, _START)
    steps = np.stack([moves(by_rows), moves(by_columns), leaving, leaving])
    np.put_along_axis(codes, orders[:, 1:], steps, axis=1)
    return ScanOrders(orders, codes)
