"""What a real radiograph shows behind a defect: where the metal is, and how uneven it looks."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep.images.pixels import Pixels
from xrayprep.simulation.fields import Field, blur

Mask: TypeAlias = NDArray[np.bool_]

# An overview has at most this many cells a side, so that its cost is the same for any image.
_OVERVIEW_CELLS = 64
# The shares of the range, at the open beam's end and at the other, that are not taken for metal.
_AIR_SHARE = 0.21
_SURROUND_SHARE = 0.03
# A beam that is cut off at one level does not dim, so thin metal can be told from it.
_CLIPPED_AIR_SHARE = 0.06
# Metal that passes this share of the open beam, and of its noise's variance, is no collimator.
_PASSED_SHARE = 0.08
_GRAIN_PIXELS = 1 << 15
_PROFILE_KNOTS = 12
_SQUARE = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Levels:
    """The darkest and brightest broad areas of an image, on the scale of `to_unit`.

    It is ``clipped`` if the bright ones are saturated.
    """

    dark: float
    bright: float
    clipped: bool = False

    def metal(self, *, negative: bool) -> tuple[float, float]:
        """Return the grey levels that are clearly neither the surround nor the open beam."""
        span = self.bright - self.dark
        if negative:
            return self.dark + _AIR_SHARE * span, self.bright - _SURROUND_SHARE * span
        if self.clipped:
            return self.dark + _SURROUND_SHARE * span, self.bright - _CLIPPED_AIR_SHARE * span
        # The beam dims away from its axis by a share of its own level, whatever the range.
        # Half the range is always left, for the sake of flat plates with no open beam in view.
        dimming = min(_AIR_SHARE * self.bright, span / 2)
        return self.dark + _SURROUND_SHARE * span, self.bright - max(dimming, _AIR_SHARE * span)


def full_scale(pixels: Pixels) -> float:
    """Return the value that stands for white in grey pixels of this type."""
    if pixels.ndim != 2 or pixels.size == 0 or pixels.dtype.kind not in "uif":
        raise UsageError(f"expected grey pixels, not {pixels.dtype} of shape {pixels.shape}")
    return 1.0 if pixels.dtype.kind == "f" else float(np.iinfo(pixels.dtype).max)


def to_unit(pixels: Pixels) -> Field:
    """Return grey pixels as new floats, in which white is 1 and what is not a number is 0."""
    unit: Field = pixels.astype(np.float32)
    if pixels.dtype.kind == "f":
        unit[~np.isfinite(unit)] = 0
    unit *= np.float32(1 / full_scale(pixels))
    return unit


def overview(pixels: Pixels) -> tuple[Field, int]:
    """Return every n-th pixel of every n-th row, on the unit scale, and that n."""
    step = max(2, -(-math.isqrt(pixels.size) // _OVERVIEW_CELLS))
    return to_unit(pixels[::step, ::step]), step


def roughness(pixels: Pixels, step: int) -> float:
    """Return the upper quartile of second differences along rows, at every `step`-th pixel."""
    width = pixels.shape[1] - 2
    if width < 1:
        return 0.0
    left, middle, right = (to_unit(pixels[::step, at : at + width : step]) for at in range(3))
    bends = np.sort(np.abs(left - 2 * middle + right), axis=None)
    return float(bends[3 * bends.size // 4])


def levels_of(cells: Field) -> Levels:
    """Return an overview's extremes, without lettering, dead pixels and other thin marks."""
    dark, bright = float(cv2.dilate(cells, _SQUARE).min()), float(cv2.erode(cells, _SQUARE).max())
    level, above = np.count_nonzero(cells == bright), np.count_nonzero(cells > bright)
    return Levels(dark, bright, bool(level > 0.02 * cells.size + 10 * above))


def has_surround(pixels: Pixels, levels: Levels) -> bool:
    """Return whether a positive's darkest area may be a collimator, and not the thickest metal.

    Behind metal there are photons, and so their noise. A display curve hides both.
    """
    if pixels.itemsize == 1 or levels.clipped or levels.dark < _PASSED_SHARE * levels.bright:
        return True
    rows = to_unit(pixels[:: max(1, pixels.size // _GRAIN_PIXELS)])
    bends, near = np.diff(rows, 2) ** 2, _SURROUND_SHARE * (levels.bright - levels.dark)
    dark, bright = (bends[abs(rows[:, 1:-1] - end) <= near] for end in (levels.dark, levels.bright))
    return not (dark.size and bright.size and np.median(dark) > _PASSED_SHARE * np.median(bright))


def step_of(cells: Field) -> float:
    """Return the distance between an overview's grey levels, or 0 if it has too few to tell."""
    gaps = np.diff(np.unique(cells))
    return float(gaps.min()) if gaps.size > 8 else 0.0


def grain_of(pixels: Pixels, low: float, high: float) -> float | None:
    """Return the blur, as a sigma in pixels, that would make noise as coarse as an image's.

    It is measured between two grey levels, and None if too little noise is there to tell by.
    """
    # Along rows only: the two fields of a video frame are unrelated.
    rows = to_unit(pixels[:: max(1, pixels.size // _GRAIN_PIXELS)])
    # Fourth differences do not see shading, and the quieter stretches of a row have no edges.
    near, far = (
        cv2.blur(cv2.filter2D(rows, -1, kernel[None]) ** 2, (15, 1))
        for kernel in np.array([[0, 0, 1, -4, 6, -4, 1, 0, 0], [1, 0, -4, 0, 6, 0, -4, 0, 1]], "f")
    )
    noisy = (rows > low) & (rows < high) & (near > 1e-12)
    if np.count_nonzero(noisy) < 200:
        return None
    sigmas = np.linspace(0.3, 3, 28)
    lags = np.exp(-((np.arange(9)[:, None] / sigmas) ** 2) / 4)
    weights = np.array([70, -112, 56, -16, 2])
    ratios = (weights @ lags[::2]) / (weights @ lags[:5])
    return float(np.interp(np.quantile(far[noisy] / near[noisy], 0.35), ratios, sigmas))


def shrink(field: Field, side: int) -> Field:
    """Average a field down, if need be, until neither side is longer than ``side``."""
    factor = side / max(field.shape)
    if factor >= 1:
        return field
    size = max(1, round(field.shape[1] * factor)), max(1, round(field.shape[0] * factor))
    return np.asarray(cv2.resize(field, size, interpolation=cv2.INTER_AREA), np.float32)


def fit_part(patch: Field, sound: Mask | None = None) -> Field:
    """Return the part's own shading in a small patch, carried across what is not ``sound``.

    Close up, a casting's edges and ribs run one way. The model is therefore a free profile
    across them, which may bend, on a gently curved surface. No compact spot fits it.
    """
    rows, columns = patch.shape
    weight = np.ones(patch.size, np.float32) if sound is None else sound.ravel().astype(np.float32)
    smooth = blur(patch, 1.2)
    dx, dy = cv2.Sobel(smooth, -1, 1, 0).ravel(), cv2.Sobel(smooth, -1, 0, 1).ravel()
    wx, wy = dx * weight, dy * weight
    angle = 0.5 * math.atan2(2 * float(wx @ wy), float(wx @ wx - wy @ wy))
    cos, sin = math.cos(angle), math.sin(angle)
    reach = math.hypot(rows, columns) / 2
    x = (np.arange(columns, dtype=np.float32) - (columns - 1) / 2)[None, :] / reach
    y = (np.arange(rows, dtype=np.float32) - (rows - 1) / 2)[:, None] / reach
    u, v = (x * cos + y * sin).ravel(), (y * cos - x * sin).ravel()
    slope = (dx * cos + dy * sin).astype(np.float32)
    slope /= np.abs(slope).max() + 1e-12
    knots = np.linspace(-1, 1, _PROFILE_KNOTS, dtype=np.float32)[:, None]
    basis = np.empty((_PROFILE_KNOTS + 5, patch.size), np.float32)
    basis[:-5] = np.maximum(1 - np.abs(u - knots) * ((_PROFILE_KNOTS - 1) / 2), 0)
    # The profile's slope times a shift moves it sideways; the mean over stripes has no spot in it.
    stripe = ((u + 1) * reach).astype(np.intp)
    seen = np.bincount(stripe, weight) + 1e-6
    slope = (np.bincount(stripe, slope * weight) / seen)[stripe].astype(np.float32)
    basis[-5:] = v, u * v, v * v, slope * v, slope * v * v
    weighted = basis * weight
    normal = (weighted @ basis.T).astype(np.float64)
    normal.flat[:: len(normal) + 1] += 1e-3
    mean = float(patch.mean())
    terms = np.linalg.solve(normal, weighted @ (patch.ravel() - mean)).astype(np.float32)
    return np.asarray((terms @ basis).reshape(rows, columns) + mean, np.float32)
