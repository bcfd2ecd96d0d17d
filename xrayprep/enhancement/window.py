"""Choose the range of pixel values to show, and map it to brightness from 0 to 1."""

import math
from collections.abc import Iterator
from typing import TypeAlias

import cv2
import msgspec
import numpy as np

from xrayprep.enhancement.gaps import without_gaps, without_overlays
from xrayprep.enhancement.pyramid import Plane, lattice
from xrayprep.enhancement.recipe import RECIPES, Recipe

_BULK_SAMPLES = 128**2
_EXTREME_SAMPLES = 512**2
_NOISE_MARGIN = 3.5
# Sums and differences of values this large are still finite.
_LARGEST = 1e300


Bends: TypeAlias = tuple[tuple[float, float], ...]


class Window(msgspec.Struct, frozen=True):
    """The pixel values that become black and white. It unpacks as those two.

    Attributes:
        low: The value that becomes black.
        high: The value that becomes white.
        bends: If the scale between them is not linear, ascending pairs of a value and its
            brightness.
    """

    low: float
    high: float
    bends: Bends = ()

    def __iter__(self) -> Iterator[float]:
        return iter((self.low, self.high))


def check_image(image: Plane) -> Plane:
    """Return an array in native byte order, or raise `ValueError` if it is not a grey image."""
    image = np.asarray(image)
    if image.ndim != 2 or image.size == 0:
        raise ValueError(f"expected a 2-D grey image with pixels, not shape {image.shape}")
    if image.dtype.kind not in "buif":
        raise ValueError(f"expected integer or floating-point pixels, not {image.dtype}")
    return image.astype(image.dtype.newbyteorder("="), copy=False)


def find_window(
    image: Plane, headroom: float = RECIPES["default"].headroom, *, close_gaps: bool = True
) -> Window:
    """Find a window that follows the part, holds all its structures and ignores stray pixels.

    The bulk of the image, without its darkest and brightest 1%, is placed between `headroom`
    and `1 - headroom`. Pores and inclusions that stand out from it use the headroom and so do
    not move the window. It widens for anything over about ten pixels across that would use more
    than half of the headroom, such as a small, thick boss.

    Where that would leave much of the window unused, captions, padding and saturation are left
    out, and the gaps between the remaining surfaces are closed.

    Args:
        image: 2-D array of any integer or float type. NaN and infinity are ignored.
        headroom: Share of the window kept free at each end, from 0 to below 0.5.
        close_gaps: If false, the window stays linear, and changes only where captions, padding or
            saturation take most of it. Fixed gains and the models of release 0.1 expect that.
    """
    image = check_image(image)
    rows, columns = lattice(image.shape, _BULK_SAMPLES)
    pairs = np.stack(
        [image[rows, columns], image[rows, np.maximum(columns - 1, 0)]], dtype=np.float64
    )
    if not np.isfinite(pairs[0]).any():
        pairs = np.stack([_finite(image)] * 2)
    bulk = _bulk_range(pairs)
    grid, origin, unit = _grid(image, *bulk)
    # The filter repeats the outermost line, which would let a dead one through.
    sample, grid = cv2.medianBlur(grid, 3)[1:-1, 1:-1], grid[1:-1, 1:-1]
    if not sample.size:
        return _around(image, bulk, bulk, headroom)
    darkest, brightest = _finite(origin + unit * np.array(cv2.minMaxLoc(sample)[:2]))
    scale = without_gaps(sample, grid) if close_gaps else without_overlays(sample)
    if scale is None:
        return _around(image, bulk, (darkest, brightest), headroom)

    scale = scale._replace(values=origin + unit * scale.values, closed=origin + unit * scale.closed)
    rounding = 1e-6 * (brightest - darkest)
    live = ((darkest + rounding < pairs) & (pairs < brightest - rounding)).all(0)
    ends = scale.closed[0], scale.closed[-1]
    bulk = _bulk_range(scale.close(pairs[:, live])) if live.any() else ends
    low, high = _around(image, bulk, ends, headroom)
    knots = zip(scale.values[1:-1].tolist(), scale.closed[1:-1].tolist(), strict=True)
    bends = tuple((value, (at - low) / (high - low)) for value, at in knots if low < at < high)
    low, high = scale.open(np.array([low, high])).tolist()
    return Window(low, high, bends)


def recipe_window(image: Plane, recipe: Recipe) -> Window:
    """Find the window in which a recipe shows an image."""
    return find_window(image, recipe.headroom, close_gaps=bool(recipe.emphasis_noise))


def _around(
    image: Plane, bulk: tuple[float, float], extremes: tuple[float, float], headroom: float
) -> Window:
    """Return the linear window around the bulk that does not clip the extremes."""
    (low, high), (darkest, brightest) = bulk, map(float, extremes)
    slack = 0.5 * headroom * (max(high, brightest) - min(low, darkest))
    low, high = min(low, darkest + slack), max(high, brightest - slack)
    if not low < high:
        return _flat_window(image, low)
    margin = (high - low) * headroom / (1 - 2 * headroom)
    return Window(low - margin, high + margin)


def normalise(image: Plane, window: Window | None = None) -> Plane:
    """Map pixel values to float32 brightness from 0 to 1.

    Args:
        image: 2-D array of any integer or float type. NaN becomes 0.
        window: Values outside it are clipped. By default it is `find_window(image)`.
    """
    image = check_image(image)
    window = find_window(image) if window is None else window
    low, high = window
    if not low < high:
        raise ValueError(f"a window's low end must be below its high end, not {low} and {high}")
    with np.errstate(over="ignore", invalid="ignore"):
        # Double precision keeps a faint signal that rides on a large offset.
        if isinstance(window, Window) and window.bends:
            values, levels = zip((low, 0), *window.bends, (high, 1), strict=True)
            shifted = np.interp(image, values, levels)
        else:
            shifted = np.subtract(image, low, dtype=np.float64)
            shifted /= high - low
        brightness: Plane = shifted.astype(np.float32)
    brightness[np.isnan(brightness)] = 0
    np.clip(brightness, 0, 1, out=brightness)
    return brightness


def _finite(values: Plane) -> Plane:
    """Return the usable values as a flat float64 array."""
    return np.clip(values[np.isfinite(values)].astype(np.float64), -_LARGEST, _LARGEST)


def _bulk_range(pairs: Plane) -> tuple[float, float]:
    """Return about the 1st and 99th percentiles of neighbouring pixels, widened by the noise."""
    values = np.sort(_finite(pairs[0]))
    if not values.size:
        return 0.0, 0.0
    # Averaging a run of ranks keeps the result steady where the histogram has gaps.
    run = slice(values.size // 200, 3 * values.size // 200 + 1)
    middle = values[values.size // 2]
    low, high = (float(middle + (tail[run] - middle).mean()) for tail in (values, values[::-1]))

    right, left = np.clip(pairs, low, high)
    jumps = np.sort(_finite(np.abs(left - right)))
    # The largest jumps are edges and stray pixels, not noise.
    margin = _NOISE_MARGIN * float(jumps[: 1 + jumps.size * 9 // 10].mean()) if jumps.size else 0.0
    return low - margin, high + margin


def _grid(image: Plane, low: float, high: float) -> tuple[Plane, float, float]:
    """Return a grid of pixels that OpenCV can filter, with the origin and the unit of its values.

    `low` and `high` bound the bulk.
    """
    # A 3 × 3 median removes specks up to twice the step across, and lines one step wide.
    step = max(2, math.isqrt(image.size // _EXTREME_SAMPLES))
    sample = image[::step, ::step]
    if sample.dtype in (np.uint8, np.uint16, np.int16):
        origin, unit = 0.0, 1.0
    else:
        # OpenCV's median needs float32, whose precision and range are best spent near the bulk.
        origin, unit = low, (high - low) or abs(low) or 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            sample = (np.subtract(sample, origin, dtype=np.float64) / unit).astype(np.float32)
        sample[~np.isfinite(sample)] = 0
    return np.ascontiguousarray(sample), origin, unit


def _flat_window(image: Plane, level: float) -> Window:
    """Show a flat image as mid-grey, and whatever specks or hairlines it has around that."""
    ends = _finite(np.array([np.fmin.reduce(image, None), np.fmax.reduce(image, None)]))
    reach = max(float(np.abs(ends - level).max(initial=0)), abs(level) * 1e-6) or 1.0
    return Window(level - reach, level + reach)
