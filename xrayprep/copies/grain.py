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

from xrayprep.copies.rounding import rounded_from
from xrayprep.images.pixels import Pixels

TILE = 16
"""The side of a tile in pixels, and so the least that two pictures must share."""

_MAX_TILES = 1024
_MANY_TILES = 300  # about 150 x 150 pixels
_MIN_BINNED_SIDE = 320
_MAX_SATURATED = 0.2
_RING_EDGES = (0.2, 0.35, 0.55, 0.85)  # in units of the highest frequency along an axis
_COARSE_WEIGHTS = np.array([0.25, 0.5, 0.25, 0, 0])  # the rings that JPEG keeps
_MAX_GRAIN_SLOPE = 3.0  # power in the first ring over that in the third
_ROUNDING_POWER = 0.2  # rounding alone gives 1/12 of a squared step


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


def _by_ring(values: Pixels) -> Pixels:
    """Average tile by tile: one large product would wake BLAS's threads, which fight ours."""
    return np.asarray((values[:, None] @ _RINGS)[:, 0])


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


def same_grain(one: Pixels, other: Pixels, *, inverted: bool = False, moved: bool = False) -> bool:
    """Return whether two pictures show the same noise or fine texture nearly everywhere.

    Args:
        one: Grey values of any real dtype, at least `TILE` pixels a side.
        other: A picture of the same shape, aligned to the pixel.
        inverted: Whether dark in one is expected to be bright in the other.
        moved: Whether aligning them took a shift, flip or turn, which a fixed camera does not make.
    """
    # JPEG can erase faint noise yet keep its averages, which a second look at half size finds.
    for binning in (1, 2) if min(one.shape) >= _MIN_BINNED_SIDE else (1,):
        a, b = _measure(one, binning), _measure(other, binning)
        live = a.live & b.live
        if np.count_nonzero(live) < max(4, 0.1 * len(live)):
            continue
        products = _by_ring((a.spectra * b.spectra)[live])
        agreement = products / np.sqrt(a.power[live] * b.power[live]) * (-1 if inverted else 1)
        coarse, finest = agreement @ _COARSE_WEIGHTS, agreement[:, -1]
        if not moved and _second_frame(a.brightness[live], b.brightness[live], coarse):
            return False
        detailed = np.mean(live & (a.audible | b.audible)) > 0.5
        grainy = (a.grainy | b.grainy)[live]
        if (detailed and _detail_agrees(coarse, finest)) or _noise_agrees(coarse, finest, grainy):
            return True
    return any(rounded_from(*pair, inverted=inverted) for pair in ((one, other), (other, one)))


def _detail_agrees(coarse: Pixels, finest: Pixels) -> bool:
    """Judge pictures that may have no plain noise, being all edges or all soft texture.

    Agreement must hold to the finest detail, or over more tiles than edges are likely to fill.
    """
    return _quantile(finest, 0.1) > 0.65 or (
        len(coarse) > _MANY_TILES and _quantile(coarse, 0.1) > 0.7
    )


def _noise_agrees(coarse: Pixels, finest: Pixels, grainy: NDArray[np.bool_]) -> bool:
    """Judge by the tiles that hold noise, provided that few tiles of any kind disagree."""
    many = len(coarse) > _MANY_TILES
    if np.count_nonzero(grainy) < max(6, 0.05 * len(coarse)):
        return False
    worst = _quantile(coarse, 0.1)
    typical = _quantile(coarse[grainy], 0.5)
    if typical > 0.7 and _quantile(coarse[grainy], 0.2) > 0.5 and worst > (0.4 if many else 0.55):
        return True
    # Strong JPEG leaves weak agreement, and so does a detector's fixed pattern. But JPEG takes the
    # finest grain first, whereas a fixed pattern is shared alike at every frequency. Misaligned by
    # a pixel, its finest grain is opposed, which must not pass for absent.
    lead = typical - abs(_quantile(finest[grainy], 0.5))
    enough = grainy.mean() >= (0.15 if many else 0.4) and len(coarse) > 100
    return bool(enough and worst > 0 and typical > 0.5 and lead > 0.35)


def _second_frame(one: Pixels, other: Pixels, agreement: Pixels) -> bool:
    """Return whether a shared texture is lit the same in one large part and not in another.

    That is a fixed camera's second frame of a still surface, relit or with other things on it.
    Encoding a picture again keeps every tile's brightness, and a tone curve or an enhancement
    keeps almost none.
    """
    change = np.abs(one - other) / (np.ptp(one) or 1)
    relit = (change > 0.015) & (agreement > 0.5)
    exact = _quantile(agreement, 0.5) > 0.95
    lit_anew = np.mean(change < 0.004) > 0.4 and relit.mean() > 0.1
    covered = np.mean(change < 0.015) > 0.5 and np.mean((change > 0.1) & (agreement < 0.3)) > 0.02
    return bool(not exact and (lit_anew or covered))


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


def _measure(pixels: Pixels, binning: int) -> _Tiles:
    tiles = cut_tiles(pixels, TILE * binning, _MAX_TILES, TILE * binning / 2)
    with np.errstate(all="ignore"):
        if binning == 2:
            tiles = tiles[:, ::2] + tiles[:, 1::2]
            tiles = (tiles[:, :, ::2] + tiles[:, :, 1::2]) / 4
        brightness = tiles.mean(axis=(1, 2))
        step = 4 * np.finfo(pixels.dtype).eps * abs(brightness) if pixels.dtype.kind == "f" else 1
        darkest, brightest = np.fmin.reduce(tiles, axis=None), np.fmax.reduce(tiles, axis=None)
        saturated = np.count_nonzero((tiles == darkest) | (tiles == brightest), axis=(1, 2))
        # The transform would remove these anyway, but only subtraction leaves exact zeros.
        tiles = tiles - tiles[:, :1]
        tiles = tiles - tiles[:, :, :1]
        scale = np.abs(tiles).max(axis=(1, 2))
        tiles /= scale[:, None, None]
        spectra = (_WAVES @ tiles.astype(np.float32, copy=False) @ _WAVES.T).reshape(len(tiles), -1)
        power = _by_ring(spectra**2)
        live = (power.min(axis=1) > 1e-12) & (saturated < _MAX_SATURATED * TILE**2)
        audible = power @ _COARSE_WEIGHTS > _ROUNDING_POWER * (step / binning / scale) ** 2
    return _Tiles(spectra, power, brightness, live, audible)
