"""Decide on pixels whether two aligned pictures hold the same grain."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from xrayprep.copies.fingerprints import filterable
from xrayprep.copies.symmetry import Pixels

MIN_SIDE = 16
_TILE = 32
_MAX_TILES = 256
_RINGS = (0.0, 0.2, 0.32, 0.5, 0.75)


def same_grain(one: Pixels, other: Pixels, *, inverted: bool) -> bool:
    """Return whether two pictures of one shape come from a single exposure."""
    agreement = ring_agreement(one, other, inverted=inverted)
    if not len(agreement):
        return False
    return bool(np.median(agreement[:, 1]) > 0.4 and np.median(agreement[:, 2]) > 0.15)


def ring_agreement(one: Pixels, other: Pixels, *, inverted: bool) -> Pixels:
    """Return the agreement of each tile in each ring."""
    size = min(_TILE, *one.shape)
    basis, rings = _basis(size)
    a, b = (_spectra(_tiles(each, size), basis) for each in (one, other))
    alive = a.any(axis=1) & b.any(axis=1)
    return np.asarray((np.sign(a[alive]) * np.sign(b[alive])) @ rings * (-1 if inverted else 1))


def _tiles(pixels: Pixels, size: int) -> Pixels:
    height, width = pixels.shape
    step = max(size * 0.75, (height * width / _MAX_TILES) ** 0.5)
    rows, columns = (
        np.linspace(0, side - size, int((side - size) / step + 1.5)).astype(int)
        for side in (height, width)
    )
    tiles = sliding_window_view(pixels, (size, size))[rows[:, None], columns]
    return filterable(tiles.reshape(-1, size)).astype(np.float32).reshape(-1, size, size)


def _spectra(tiles: Pixels, basis: Pixels) -> Pixels:
    tiles = tiles - tiles[:, :1]
    tiles -= tiles[:, :, :1].copy()
    return np.asarray(basis @ tiles @ basis.T).reshape(len(tiles), -1)


@cache
def _basis(size: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    x = (np.arange(size) + 0.5) / size
    orders = np.arange(2, size * 3 // 4)
    window = np.sin(np.pi * x)
    waves = np.cos(np.pi * orders[:, None] * x)
    trend = np.vander(x, 2)
    waves -= (waves * window) @ trend @ np.linalg.solve(trend.T * window @ trend, trend.T)
    radius = np.hypot(*np.meshgrid(orders, orders)).ravel() / size
    rings = np.digitize(radius, _RINGS)[:, None] == np.arange(1, len(_RINGS))
    return (waves * window).astype("f4"), (rings / np.maximum(rings.sum(axis=0), 1)).astype("f4")
