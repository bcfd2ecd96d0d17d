"""The whole recipe in two passes over the pixels.

Fusion acts on fine detail as a tone curve does (`detail_curve`), and all that follows is linear
in the finest octave. So the enhanced image is the sum of two terms:

- a function of the pixel's own value, which is a look-up table;
- a smooth *surround*, which is worked out at half resolution and below.

The first pass reduces the toned image. The second adds the two terms. Both go strip by strip,
so that the intermediate arrays stay in the cache and the memory needed stays small.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import DTypeLike

from xrayprep.enhancement.fusion import detail_curve, fuse_virtual_exposures
from xrayprep.enhancement.pyramid import (
    Plane,
    blur,
    blur_radius,
    collapse,
    expand,
    laplacian_pyramid,
    reduce,
)
from xrayprep.enhancement.recipe import RECIPES, Recipe
from xrayprep.enhancement.stages import (
    amplify,
    blend,
    enhance_stages,
    quantise,
    unsharp_mask,
    white_level,
)
from xrayprep.enhancement.window import Window, check_image, find_window, normalise

_STRIP_PIXELS = 128 * 2048
_LEAST_STRIP_ROWS = 32
# A narrower image has too few octaves to treat any as coarse.
_LEAST_SIDE = 32
# A narrower blur keeps detail that half resolution cannot hold.
_LEAST_REDUCED_SIGMA = 2.0
_CURVE_STEPS = 65535


def enhance_image(
    image: Plane, recipe: Recipe = RECIPES["default"], *, dtype: DTypeLike = np.uint8
) -> Plane:
    """Enhance a radiograph: window, fusion, emphasis, unsharp mask and blend.

    The result depends only on the arguments. Threads may call this at the same time.

    Args:
        image: 2-D array of any integer or float type, which is left unchanged. NaN and minus
            infinity count as black, and plus infinity as white.
        recipe: The stages and their settings.
        dtype: `np.uint8` or `np.uint16`.

    Returns:
        A new array of the image's shape, scaled to the full range of `dtype`.

    Raises:
        ValueError: The image is empty or not grey, or `dtype` is another type.
    """
    image = check_image(image)
    white = white_level(dtype)
    if min(image.shape) < _LEAST_SIDE:
        return quantise(enhance_stages(image, recipe)["blend"], dtype)
    plan = _Plan(image, recipe)
    enhanced = np.empty(image.shape, dtype)
    depth = cv2.CV_8U if white == 255 else cv2.CV_16U
    for rows in _strips(image.shape):
        own, surround = plan.terms(rows)
        cv2.addWeighted(own, white, surround, white, 0, enhanced[rows], depth)
    return enhanced


def _strips(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut the rows into runs that start on even rows."""
    height, width = shape
    step = max(_LEAST_STRIP_ROWS, _STRIP_PIXELS // width // 2 * 2)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _widen(rows: slice, margin: int, height: int) -> tuple[slice, slice]:
    """Return `rows` with a margin, starting on an even row, and where `rows` lie within that."""
    top = max(0, rows.start - margin) // 2 * 2
    return slice(top, min(rows.stop + margin, height)), slice(rows.start - top, rows.stop - top)


def _halve(rows: slice) -> slice:
    return slice(rows.start // 2, (rows.stop + 1) // 2)


class _Curve(NamedTuple):
    """`detail_curve` and its inverse, each sampled evenly from end to end."""

    tones: Plane
    inverse: Plane


@functools.lru_cache(maxsize=8)
def _sample_curve(recipe: Recipe) -> _Curve:
    knots = np.linspace(0, 1, 2049) ** 2
    tones = detail_curve(knots, recipe)
    even = np.linspace(0, 1, _CURVE_STEPS + 1)
    return _Curve(
        np.interp(even, knots, tones).astype(np.float32),
        np.interp(even * tones[-1], tones, knots).astype(np.float32),
    )


def _look_up(table: Plane, fraction: Plane) -> Plane:
    """Read an evenly sampled curve at positions from 0 to 1."""
    return cv2.LUT(quantise(fraction, np.uint16), table)


class _Plan:
    """The tables and reduced planes from which any strip of one enhanced image follows.

    With `toned` for the image on the detail curve, the image after emphasis is
    `fine_gain * toned + expand(surround)`.
    """

    def __init__(self, image: Plane, recipe: Recipe) -> None:
        self.image = image
        self.recipe = recipe
        self.window = find_window(image, recipe.headroom)
        self.fine_gain = 1 + recipe.emphasis_fine_gain if recipe.emphasis else 1.0
        self.late_unsharp = recipe.unsharp and recipe.unsharp_sigma < _LEAST_REDUCED_SIGMA
        self.amount = recipe.unsharp_amount if recipe.unsharp and not self.late_unsharp else 0.0

        self.original_table = self._brightness_table()
        self.toned_table = self.original_table
        if recipe.fusion:
            self.toned_table = _look_up(_sample_curve(recipe).tones, self.original_table)
        sharpened = (1 + self.amount) * self.fine_gain * self.toned_table
        self.own_table = blend(self.original_table, sharpened, recipe.alpha)

        self.half = self._reduce_toned()
        self.quarter = reduce(self.half)
        self.coarse_change = self._coarse_change()

    def terms(self, rows: slice) -> tuple[Plane, Plane]:
        """Return two planes whose sum is these rows of the enhanced image."""
        recipe = self.recipe
        reach = blur_radius(recipe.unsharp_sigma) if self.late_unsharp else 0
        wide, inner = _widen(rows, reach + 2, self.image.shape[0])
        surround = self._surround(_halve(wide))
        shape = (wide.stop - wide.start, self.image.shape[1])
        if self.late_unsharp:
            codes = self._codes(wide)
            emphasised = self.fine_gain * cv2.LUT(codes, self.toned_table) + expand(surround, shape)
            original = cv2.LUT(codes[inner], self.original_table)
            share = recipe.alpha / (1 + recipe.alpha)
            return (1 - share) * original, share * unsharp_mask(emphasised, recipe)[inner]
        surround *= recipe.alpha / (1 + recipe.alpha)
        return cv2.LUT(self._codes(rows), self.own_table), expand(surround, shape)[inner]

    def _is_coded(self) -> bool:
        return self.image.dtype in (np.uint8, np.uint16)

    def _codes(self, rows: slice) -> Plane:
        """Return rows as indices into the tables."""
        if self._is_coded():
            return self.image[rows]
        return quantise(normalise(self.image[rows], self.window), np.uint16)

    def _brightness_table(self) -> Plane:
        if self._is_coded():
            return normalise(np.arange(white_level(self.image.dtype) + 1)[None], self.window)
        return normalise(np.arange(_CURVE_STEPS + 1)[None], Window(0, _CURVE_STEPS))

    def _reduce_toned(self) -> Plane:
        height, width = self.image.shape
        half = np.empty(((height + 1) // 2, (width + 1) // 2), np.float32)
        for rows in _strips(self.image.shape):
            wide, inner = _widen(rows, 2, height)
            half[_halve(rows)] = reduce(cv2.LUT(self._codes(wide), self.toned_table))[_halve(inner)]
        return half

    def _coarse_change(self) -> Plane:
        """Return what fusion and emphasis add to the toned image at quarter resolution."""
        recipe = self.recipe
        if recipe.fusion:
            curve = _sample_curve(recipe)
            eighth = reduce(self.quarter)
            brightness = _look_up(curve.inverse, eighth / curve.tones[-1])
            change = expand(fuse_virtual_exposures(brightness, recipe) - eighth, self.quarter.shape)
        else:
            change = np.zeros_like(self.quarter)
        if recipe.emphasis and recipe.emphasis_levels > 2:
            octaves = laplacian_pyramid(self.quarter + change, recipe.emphasis_levels - 2)[:-1]
            change += collapse([amplify(octave, recipe) for octave in octaves])
        return change

    def _surround(self, rows: slice) -> Plane:
        """Return rows of the surround at half resolution."""
        recipe = self.recipe
        reach = blur_radius(recipe.unsharp_sigma / 2) if self.amount else 0
        wide, inner = _widen(rows, reach + 6, self.half.shape[0])
        toned = self.half[wide]
        surround = expand(self.coarse_change[_halve(wide)], toned.shape)
        if recipe.emphasis:
            surround += amplify(toned - expand(self.quarter[_halve(wide)], toned.shape), recipe)
            cv2.scaleAdd(toned, 1 - self.fine_gain, surround, surround)
        if self.amount:
            # Reducing and expanding have already blurred `toned` with a variance of 2 pixels².
            rest = math.sqrt(recipe.unsharp_sigma**2 - 2) / 2
            blurred = cv2.scaleAdd(
                blur(toned, rest), self.fine_gain, blur(surround, recipe.unsharp_sigma / 2)
            )
            cv2.addWeighted(surround, 1 + self.amount, blurred, -self.amount, 0, surround)
        return surround[inner]
