"""Decide on pixels whether two aligned images come from one exposure.

Two castings of one design agree along every edge, so edges prove nothing. Noise does: only a copy
repeats it. Both images are cut into small tiles, and each tile's spectrum is correlated with its
partner's in rings of spatial frequency. That ignores brightness, contrast and sharpening. Tiles
with a flat spectrum hold noise rather than edges, and they decide.

A detector's fixed pattern looks like noise and is repeated too. Two things tell it from a copy:
the scenes differ, or each image has noise of its own on top of the pattern.

`benchmarks/copies_accuracy.py` measures the effect of the thresholds here.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.alignment import Alignment
from xrayprep.copies.keypoints import halve
from xrayprep.images.pixels import Pixels

TILE = 16
"""The side of a tile in pixels, and so the least that two images must share."""

MIN_BINNED_SIDE = 240
"""In smaller images, binning to find the noise that JPEG kept leaves few tiles without an edge."""

_MANY_TILES = 300  # about 150 x 150 pixels
_MAX_SATURATED = 0.35
_RING_EDGES = (0.2, 0.35, 0.55, 0.85)  # in units of the highest frequency along an axis
_COARSE_WEIGHTS = np.array([0.25, 0.5, 0.25, 0, 0])  # the rings that JPEG keeps
_MAX_NOISE_SLOPE = 3.0  # power in the first ring over that in the third
_LETTERING_POWER = 50
_ERASED_POWER = 8
_MAX_JPEG_POWER = 200  # JPEG keeps louder noise whole
_KEPT_POWER = 0.5
_ROUNDING_POWER = 0.25  # rounding alone gives 1/12 of a squared step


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
    """One image's tiles. Power is in squared rounding steps."""

    spectra: Pixels  # tiles x coefficients
    power: Pixels  # tiles x rings
    brightness: Pixels
    live: NDArray[np.bool_]  # not flat, saturated, NaN, or lettering on a plain ground


@dataclass(frozen=True)
class Agreement:
    """How well two images correlate, -1 to 1, in each tile that both show.

    Attributes:
        coarse: In the frequencies that JPEG and resampling keep.
        finest: In the highest.
        power: The coarse power in each image, in squared rounding steps, shape (2, tiles).
        noisy: Whether either image has a flat spectrum there, above its rounding.
        brightness: The mean grey in each image, shape (2, tiles).
    """

    coarse: Pixels
    finest: Pixels
    power: Pixels
    noisy: NDArray[np.bool_]
    brightness: Pixels

    @classmethod
    def of(cls, one: Pixels, other: Pixels, alignment: Alignment, binning: int = 1) -> Agreement:
        """Compare float32 images, each in units of its rounding step."""
        a, b = (_measure(tiles) for tiles in alignment.tiles(one, other, TILE * binning))
        live = a.live & b.live
        live &= np.count_nonzero(live) >= max(4, 0.03 * len(live))
        rings = np.stack([a.power[live], b.power[live]])
        correlation = _by_ring(a.spectra[live] * b.spectra[live]) / np.sqrt(rings).prod(axis=0)
        power = rings @ _COARSE_WEIGHTS * binning**2
        noisy = (power > _ROUNDING_POWER) & (rings[..., 0] < _MAX_NOISE_SLOPE * rings[..., 2])
        brightness = np.stack([a.brightness[live], b.brightness[live]])
        coarse = correlation @ _COARSE_WEIGHTS
        return cls(coarse, correlation[:, -1], power, noisy.any(axis=0), brightness)


def same_scene(one: Pixels, other: Pixels) -> bool:
    """Return whether two aligned thumbnails agree in most places where either shows something."""
    if min(one.shape) < TILE:
        return True
    found = Agreement.of(one, other, Alignment(one.shape, other.shape, np.eye(3)))
    coarse = found.coarse[found.power.max(axis=0) > _ROUNDING_POWER]
    return len(coarse) < 16 or _quantile(coarse, 0.25) > 0.45


def same_noise(one: Pixels, other: Pixels, alignment: Alignment, gain: float | None) -> bool:
    """Return whether two images show the same noise or fine texture nearly everywhere.

    Args:
        one: Grey values as float32, in units of the step to which they were rounded.
        other: The same of the other image, in the same polarity.
        alignment: Where the one lies on the other.
        gain: If they lie as a fixed camera's frames do, the other's step over this one's.
    """
    # JPEG can erase faint noise yet keep its averages, which a second look at half size finds.
    for binning in (1, 2) if min(one.shape) >= 2 * TILE else (1,):
        found = Agreement.of(one, other, alignment, binning)
        if not len(found.coarse) or _contradicts(found, 0.12 if gain is None else 0.04):
            break
        if gain and _second_frame(found.brightness[0], gain * found.brightness[1], found.coarse):
            return False
        noisy = found.coarse[found.noisy]
        plenty = len(noisy) >= max(
            5 + 3 * binning, (0.05 if binning == 1 else 0.15) * len(found.coarse)
        )
        if plenty and _noise_agrees(found):
            return not _own_noise(found, still=gain is not None, resampled=not alignment.on_grid)
        if _kept_noise_agrees(found, binning):
            return True
        typical = _quantile(noisy, 0.5) if len(noisy) >= 4 else 1
        if binning == 1 and not plenty and typical > 0.6 and _detail_agrees(found):
            return True
        erased = plenty and _quantile(found.power[:, found.noisy].min(axis=0), 0.5) < _ERASED_POWER
        if typical < 0.4 and not (erased and min(one.shape) >= MIN_BINNED_SIDE):
            break
    return False


def _contradicts(found: Agreement, share: float) -> bool:
    """Return whether more than this share of the tiles holds loud noise that differs.

    A saturated open beam shows the fixed pattern alone, and only the part tells exposures apart.
    Moved images need a larger share, since each may have a border filled in its own way.
    """
    loud = found.noisy & (found.power.min(axis=0) > _ERASED_POWER)
    return bool(np.mean(loud & (found.coarse < 0.25)) > share)


def _detail_agrees(found: Agreement) -> bool:
    """Judge images that have no plain noise, being all edges or all soft texture.

    Agreement must hold to the finest detail, over more tiles than edges are likely to fill, or in
    a texture that is equally strong everywhere, as edges are not.
    """
    if np.mean(found.power.max(axis=0) > _ROUNDING_POWER) <= 0.5:
        return False
    many = len(found.coarse) > _MANY_TILES
    power, worst = found.power[0], _quantile(found.coarse, 0.1)
    even = len(power) > 40 and _quantile(power, 0.9) < 12 * _quantile(power, 0.1)
    return _quantile(found.finest, 0.1) > 0.65 or (many and worst > 0.7) or (even and worst > 0.95)


def _noise_agrees(found: Agreement) -> bool:
    """Judge by the tiles that hold noise, provided that few tiles of any kind disagree."""
    noisy = found.coarse[found.noisy]
    least = 0.4 if len(found.coarse) > _MANY_TILES else 0.55
    typical, low, worst = _quantile(noisy, 0.5), _quantile(noisy, 0.2), _quantile(found.coarse, 0.1)
    return typical > 0.7 and low > 0.5 and worst > least


def _kept_noise_agrees(found: Agreement, binning: int) -> bool:
    """Judge a strong JPEG by the tiles in which it kept some noise.

    It leaves weak agreement, and so does a detector's fixed pattern. But JPEG takes the finest
    noise first, whereas a fixed pattern is shared alike at every frequency. Misaligned by a pixel,
    its finest noise is opposed, which must not pass for absent.
    """
    power = found.power.min(axis=0) / binning**2
    kept = found.coarse[found.noisy & (power > _KEPT_POWER) & (power < _MAX_JPEG_POWER)]
    if len(kept) < 12 or len(found.coarse) < 100 or _quantile(found.coarse, 0.1) <= 0:
        return False
    typical = _quantile(found.coarse[found.noisy], 0.5)
    lead = typical - abs(_quantile(found.finest[found.noisy], 0.5))
    return (
        _quantile(kept, 0.5) > 0.48
        and _quantile(kept, 0.2) > 0.25
        and lead > (0.28 if binning == 1 else 0.22)
    )


def _own_noise(found: Agreement, *, still: bool, resampled: bool) -> bool:
    """Return whether each image has noise that the other lacks, as two exposures do.

    Such noise is white, unlike JPEG's errors, and stronger than rounding. Enhancement disturbs
    some tiles and leaves others, so the best tiles are judged.
    """
    noisy = found.coarse[found.noisy]
    coarse, finest = _quantile(noisy, 0.75), _quantile(found.finest[found.noisy], 0.75)
    weaker, stronger = np.sort(np.median(found.power[:, found.noisy], axis=1))
    # Two frames of equal contrast were treated alike, which leaves no excuse for a difference.
    alike = still and stronger < 1.3 * weaker
    enough = 0.85 if resampled else 0.99 if alike else 0.95
    white = 1 - finest < (6 if alike else 4) * (1 - coarse) and coarse - finest < (
        0.25 if alike else 0.35
    )
    audible = (1 - coarse**2) * weaker > (2 if alike else 1) * _ROUNDING_POWER
    # Noise added to a copy leaves the greys alone, and the source has none that the copy lacks.
    same_greys = _quantile(np.diff(found.brightness, axis=0)[0] ** 2, 0.9) < stronger
    lacked = 1 - _quantile(noisy, 0.5) * (stronger / weaker) ** 0.5
    added = same_greys and lacked < 0.25 * (1 - coarse)
    return bool(coarse < enough and white and audible and not added)


def _second_frame(one: Pixels, other: Pixels, agreement: Pixels) -> bool:
    """Return whether a shared texture is lit the same in one large part and not in another.

    That is a fixed camera's second frame of a still surface, relit or with other things on it.
    Encoding an image again keeps every tile's brightness, and a tone curve or an enhancement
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


def _measure(tiles: Pixels) -> _Tiles:
    if tiles.shape[1] > TILE:
        tiles = halve(tiles.reshape(-1, 2 * TILE)).reshape(-1, TILE, TILE)
    brightness = tiles.mean(axis=(1, 2))
    darkest, brightest = np.fmin.reduce(tiles, axis=None), np.fmax.reduce(tiles, axis=None)
    saturated = np.count_nonzero((tiles == darkest) | (tiles == brightest), axis=(1, 2))
    repeated = np.count_nonzero(tiles[:, 1:] == tiles[:, :-1], axis=(1, 2))
    # The transform would remove these anyway, but only subtraction leaves exact zeros.
    tiles -= tiles[:, :1].copy()
    tiles -= tiles[:, :, :1].copy()
    spectra = (_WAVES @ tiles @ _WAVES.T).reshape(len(tiles), -1)
    with np.errstate(over="ignore", invalid="ignore"):
        power = _by_ring(spectra**2)
    live = (power.min(axis=1) > 1e-6) & (power.max(axis=1) < 1e30)
    live &= (repeated < 0.6 * TILE**2) | (power[:, 2] < _LETTERING_POWER)
    return _Tiles(spectra, power, brightness, live & (saturated < _MAX_SATURATED * TILE**2))
