"""Decide on pixels whether two aligned pictures hold the same grain.

Two castings of one design agree along every edge, so edges prove nothing. Noise does: only a copy
repeats it. Both pictures are cut into small tiles, and each tile's spectrum is correlated with
its partner's in rings of spatial frequency. That ignores brightness, contrast and sharpening.
Tiles with a flat spectrum hold noise rather than edges, and they decide.

`benchmarks/copies_accuracy.py` measures the effect of the thresholds here.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from xrayprep.copies.symmetry import Pixels

TILE = 16
"""The side of a tile in pixels, and so the least that two pictures must share."""

_MAX_TILES = 1024
_RING_EDGES = (0.2, 0.35, 0.55, 0.85)  # in units of the highest frequency along an axis
_COARSE_WEIGHTS = np.array([0.25, 0.5, 0.25, 0, 0])  # the rings that JPEG keeps
_MAX_GRAIN_SLOPE = 3.0  # power in the first ring over that in the third
_ROUNDING_POWER = 0.1  # rounding alone gives 1/12 of a squared step


def _transform() -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return windowed cosines as rows, and the matrix that averages their products by ring.

    No row responds to a constant, so whatever runs along an axis is invisible: detector stripes,
    frames and replicated borders.
    """
    x = (np.arange(TILE) + 0.5) / TILE
    orders = np.arange(1, TILE)
    window = np.sin(np.pi * x)
    waves = np.cos(np.pi * orders[:, None] * x) * window
    waves -= waves.sum(axis=1, keepdims=True) * window / window.sum()
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    radius = np.hypot(*np.meshgrid(orders, orders)).ravel() / TILE
    rings = np.digitize(radius, _RING_EDGES)[:, None] == np.arange(len(_RING_EDGES) + 1)
    return waves.astype(np.float32), (rings / rings.sum(axis=0)).astype(np.float32)


_WAVES, _RINGS = _transform()


@dataclass(frozen=True)
class _Tiles:
    """One picture's tiles. Spectra and power are in units of each tile's own largest detail."""

    spectra: Pixels  # tiles x coefficients
    power: Pixels  # tiles x rings
    brightness: Pixels  # mean grey value, as stored
    live: NDArray[np.bool_]  # not flat, saturated or NaN
    audible: NDArray[np.bool_]  # holds more than the rounding of a smooth ramp would leave

    @property
    def grainy(self) -> NDArray[np.bool_]:
        return np.asarray(self.audible & (self.power[:, 0] < _MAX_GRAIN_SLOPE * self.power[:, 2]))


def same_grain(one: Pixels, other: Pixels, *, inverted: bool = False) -> bool:
    """Return whether two pictures show the same noise or fine texture nearly everywhere.

    Args:
        one: Grey values of any real dtype, at least `TILE` pixels a side.
        other: A picture of the same shape, aligned to the pixel.
        inverted: Whether dark in one is expected to be bright in the other.
    """
    a, b = _measure(one), _measure(other)
    live = a.live & b.live
    count = np.count_nonzero(live)
    if count < max(4, 0.1 * len(live)):
        return False
    agreement = (a.spectra * b.spectra)[live] @ _RINGS / np.sqrt(a.power[live] * b.power[live])
    if inverted:
        agreement = -agreement
    coarse, finest = agreement @ _COARSE_WEIGHTS, agreement[:, -1]
    if _partly_relit(a.brightness[live], b.brightness[live], coarse):
        return False
    worst_coarse = _quantile(coarse, 0.1)

    # A picture may have no plain noise, being all edges or all soft texture. Then the agreement
    # must hold to the finest detail, or over more tiles than edges are likely to fill.
    if np.mean(live & (a.audible | b.audible)) > 0.5 and (
        _quantile(finest, 0.1) > 0.65 or (count > 400 and worst_coarse > 0.7)
    ):
        return True

    grainy = (a.grainy | b.grainy)[live]
    if np.count_nonzero(grainy) < max(6, 0.05 * count):
        return False
    coarse, finest = coarse[grainy], finest[grainy]
    typical = _quantile(coarse, 0.5)
    if typical > 0.7 and _quantile(coarse, 0.2) > 0.5 and worst_coarse > 0.4:
        return True
    # Harsh JPEG leaves weak agreement, and so does a detector's fixed pattern. But JPEG takes the
    # finest grain first, whereas a fixed pattern is shared alike at every frequency.
    return (
        len(coarse) >= max(32, 0.15 * count)
        and worst_coarse > 0
        and typical - _quantile(finest, 0.5) > 0.35
    )


def _partly_relit(one: Pixels, other: Pixels, agreement: Pixels) -> bool:
    """Return whether a shared texture is lit the same in one large part and not in another.

    That is a fixed camera's second frame of a still surface. Encoding a picture again keeps every
    tile's brightness, and a tone curve or an enhancement keeps almost none.
    """
    change = np.abs(one - other) / (np.ptp(one) or 1)
    return bool(
        np.mean(change < 0.004) > 0.4 and np.mean((change > 0.03) & (agreement > 0.5)) > 0.05
    )


def _quantile(values: Pixels, share: float) -> float:
    rank = int(share * (len(values) - 1) + 0.5)
    return float(np.partition(values, rank)[rank])


def cut_tiles(pixels: Pixels, size: int, count: int, step: float) -> Pixels:
    """Return about `count` square tiles spread over a picture, as floats, (tiles, size, size).

    There are fewer where they would be less than `step` pixels apart.
    """
    step = max(step, (pixels.size / count) ** 0.5)
    rows, columns = (
        np.linspace(0, side - size, int((side - size) / step + 1.5)).astype(int)
        for side in pixels.shape
    )
    tiles = sliding_window_view(pixels, (size, size))[rows[:, None], columns]
    return np.asarray(tiles.reshape(-1, size, size), np.result_type(pixels.dtype, np.float32))


def _measure(pixels: Pixels) -> _Tiles:
    tiles = cut_tiles(pixels, TILE, _MAX_TILES, TILE / 2)
    with np.errstate(all="ignore"):
        brightness = tiles.mean(axis=(1, 2))
        step = 4 * np.finfo(pixels.dtype).eps * abs(brightness) if pixels.dtype.kind == "f" else 1
        # The transform would remove these anyway, but only subtraction leaves exact zeros.
        tiles = tiles - tiles[:, :1]
        tiles = tiles - tiles[:, :, :1]
        scale = np.abs(tiles).max(axis=(1, 2))
        tiles /= scale[:, None, None]
        spectra = (_WAVES @ tiles.astype(np.float32, copy=False) @ _WAVES.T).reshape(len(tiles), -1)
        power = spectra**2 @ _RINGS
        live = (power.min(axis=1) > 1e-12) & np.isfinite(brightness)
        audible = power @ _COARSE_WEIGHTS > _ROUNDING_POWER * (step / scale) ** 2
    return _Tiles(spectra, power, brightness, live, audible)
