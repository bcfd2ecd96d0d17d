"""Choose the range of pixel values to show, and map it to brightness from 0 to 1."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from xrayprep.enhancement.pyramid import Plane
from xrayprep.enhancement.recipe import RECIPES

_BULK_SAMPLES = 128**2
_EXTREME_SAMPLES = 512**2
_NOISE_MARGIN = 3.5
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# Sums and differences of values this large are still finite.
_LARGEST = 1e300


class Window(NamedTuple):
    """The pixel values that become black and white."""

    low: float
    high: float


def check_image(image: Plane) -> Plane:
    """Return an array in native byte order, or raise `ValueError` if it is not a grey image."""
    image = np.asarray(image)
    if image.ndim != 2 or image.size == 0:
        raise ValueError(f"expected a 2-D grey image with pixels, not shape {image.shape}")
    if image.dtype.kind not in "buif":
        raise ValueError(f"expected integer or floating-point pixels, not {image.dtype}")
    return image.astype(image.dtype.newbyteorder("="), copy=False)


def find_window(image: Plane, headroom: float = RECIPES["default"].headroom) -> Window:
    """Find a window that holds every structure in the image but ignores stray pixels.

    The bulk of the image, without its darkest and brightest 1%, is placed between `headroom`
    and `1 - headroom`. Pores and inclusions that stand out from it use the headroom and so do
    not move the window. It widens for anything over about ten pixels across that would use more
    than half of the headroom, such as a small, thick boss.

    Args:
        image: 2-D array of any integer or float type. NaN and infinity are ignored.
        headroom: Share of the window kept free at each end, from 0 to below 0.5.
    """
    image = check_image(image)
    low, high = _bulk_range(image)
    darkest, brightest = _despeckled_range(image, low, high)
    slack = 0.5 * headroom * (max(high, brightest) - min(low, darkest))
    low, high = min(low, darkest + slack), max(high, brightest - slack)
    if not low < high:
        return _flat_window(image, low)
    margin = (high - low) * headroom / (1 - 2 * headroom)
    return Window(low - margin, high + margin)


def normalise(image: Plane, window: Window | None = None) -> Plane:
    """Map pixel values linearly to float32 brightness from 0 to 1.

    Args:
        image: 2-D array of any integer or float type. NaN becomes 0.
        window: Values outside it are clipped. By default it is `find_window(image)`.
    """
    image = check_image(image)
    low, high = find_window(image) if window is None else window
    if not low < high:
        raise ValueError(f"a window's low end must be below its high end, not {low} and {high}")
    with np.errstate(over="ignore", invalid="ignore"):
        # Double precision keeps a faint signal that rides on a large offset.
        shifted = np.subtract(image, low, dtype=np.float64)
        shifted /= high - low
        brightness: Plane = shifted.astype(np.float32)
    brightness[np.isnan(brightness)] = 0
    np.clip(brightness, 0, 1, out=brightness)
    return brightness


def _finite(values: Plane) -> Plane:
    """Return the usable values as a flat float64 array."""
    return np.clip(values[np.isfinite(values)].astype(np.float64), -_LARGEST, _LARGEST)


def _bulk_range(image: Plane) -> tuple[float, float]:
    """Return about the 1st and 99th percentiles, widened by the noise."""
    # A golden-ratio lattice covers the image evenly, yet unlike a grid it gives a dead row or
    # column no more than its true share.
    height, width = image.shape
    index = np.arange(_BULK_SAMPLES)
    turns = index * _GOLDEN_RATIO
    rows = index * height // _BULK_SAMPLES
    columns = ((turns - np.floor(turns)) * width).astype(np.intp)
    sample = image[rows, columns]
    values = np.sort(_finite(sample))
    if not values.size:
        values = np.sort(_finite(image))
    if not values.size:
        return 0.0, 0.0
    # Averaging a run of ranks keeps the result steady where the histogram has gaps.
    run = slice(values.size // 200, 3 * values.size // 200 + 1)
    middle = values[values.size // 2]
    low, high = (float(middle + (tail[run] - middle).mean()) for tail in (values, values[::-1]))

    neighbours = image[rows, np.maximum(columns - 1, 0)]
    left, right = (np.clip(side.astype(np.float64), low, high) for side in (neighbours, sample))
    jumps = np.sort(_finite(np.abs(left - right)))
    # The largest jumps are edges and stray pixels, not noise.
    margin = _NOISE_MARGIN * float(jumps[: 1 + jumps.size * 9 // 10].mean()) if jumps.size else 0.0
    return low - margin, high + margin


def _despeckled_range(image: Plane, low: float, high: float) -> tuple[float, float]:
    """Return the extremes that survive a median filter; `low` and `high` bound the bulk."""
    # A 3 × 3 median removes specks up to twice the step across, and lines one step wide.
    step = max(2, math.isqrt(image.size // _EXTREME_SAMPLES))
    sample = image[::step, ::step]
    if min(sample.shape) < 3:
        return low, high
    if sample.dtype in (np.uint8, np.uint16, np.int16):
        origin, unit = 0.0, 1.0
    else:
        # OpenCV's median needs float32, whose precision and range are best spent near the bulk.
        origin, unit = low, (high - low) or abs(low) or 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            sample = (np.subtract(sample, origin, dtype=np.float64) / unit).astype(np.float32)
        sample[~np.isfinite(sample)] = 0
    # The filter repeats the outermost line, which would let a dead one through.
    despeckled = cv2.medianBlur(np.ascontiguousarray(sample), 3)[1:-1, 1:-1]
    darkest, brightest = (
        min(max(origin + unit * extreme, -_LARGEST), _LARGEST)
        for extreme in cv2.minMaxLoc(despeckled)[:2]
    )
    return darkest, brightest


def _flat_window(image: Plane, level: float) -> Window:
    """Show a flat image as mid-grey, and whatever specks or hairlines it has around that."""
    ends = _finite(np.array([np.fmin.reduce(image, None), np.fmax.reduce(image, None)]))
    reach = max(float(np.abs(ends - level).max(initial=0)), abs(level) * 1e-6) or 1.0
    return Window(level - reach, level + reach)
