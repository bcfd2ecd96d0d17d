"""The four snaking paths along which SAVSS scans a map."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from xrayprep_detector.models.constants import constant

CODES = 5
_START, _RIGHT, _LEFT, _UP, _DOWN = range(CODES)


class ScanOrders(NamedTuple):
    """Paths through a map whose pixels are numbered row by row.

    Attributes:
        orders: The pixel that each path visits at each step, int64 (4, H·W).
        codes: The direction code with which each path enters each *pixel*, int64 (4, H·W).
    """

    orders: Tensor
    codes: Tensor


@constant
def scan_orders(height: int, width: int, device: torch.device) -> ScanOrders:
    """Return the paths along rows, columns and both diagonals."""
    pixel = torch.arange(height * width, device=device)
    row, column = pixel // width, pixel % width
    diagonal = row + column

    def snake(line: Tensor, along: Tensor) -> Tensor:
        """Visit line after line, the even ones forwards and the odd ones backwards."""
        return (line * 2 * (height + width) + torch.where(line % 2 == 0, along, -along)).argsort()

    def moves(order: Tensor) -> Tensor:
        down, right = (axis[order[1:]] - axis[order[:-1]] for axis in (row, column))
        vertical = torch.where(down < 0, _UP, _DOWN)
        return torch.where(right > 0, _RIGHT, torch.where(right < 0, _LEFT, vertical))

    by_rows, by_columns = snake(-row, -column), snake(column, row)
    by_diagonals = snake(diagonal, row)
    mirrored = (row * width + width - 1 - column)[by_diagonals]

    # A diagonal move has no code of its own, so SCSegamba names it by the pixel that it leaves.
    leaving = torch.where(
        diagonal % 2 == 0,
        torch.where(row == 0, _RIGHT, _DOWN),
        torch.where(column == 0, _DOWN, _RIGHT),
    )[by_diagonals[:-1]]

    orders = torch.stack([by_rows, by_columns, by_diagonals, mirrored])
    steps = torch.stack([moves(by_rows), moves(by_columns), leaving, leaving])
    return ScanOrders(orders, torch.full_like(orders, _START).scatter(1, orders[:, 1:], steps))
