"""A recipe with fixed gains, in two passes over the pixels.

Fusion acts on fine detail as a tone curve does (`detail_curve`), and all that follows is linear
in the finest octave. So the enhanced image is the sum of two terms:

- a function of the pixel's own value, which is a look-up table;
- a smooth *surround*, which is worked out at half resolution and below.

The first pass reduces the toned image. The second adds the two terms.
"""

import functools
import math
from typing import NamedTuple

import cv2
import numpy as np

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
from xrayprep.enhancement.recipe import Recipe
from xrayprep.enhancement.stages import (
    amplify,
    blend,
    quantise,
    unsharp_mask,
    white_level,
)
from xrayprep.enhancement.strips import PYRAMID_REACH, Codes, halve, reduce_by_strips, widen
from xrayprep.enhancement.window import Window

# A narrower blur keeps detail that half resolution cannot hold.
_LEAST_REDUCED_SIGMA = 2.0
_CURVE_STEPS = 65535
# Reducing and expanding each blur with this variance, in the finer level's square pixels.
_PYRAMID_VARIANCE = 1.0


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


class FixedEnhancer:
    """The tables and reduced planes from which any strip of one enhanced image follows.

    With `toned` for the image on the detail curve, the image after emphasis is
    `fine_gain * toned + expand(surround)`. The unsharp mask keeps that form, and is folded into
    the two terms, unless its blur is too narrow for half resolution.
    """

    def __init__(self, image: Plane, recipe: Recipe, window: Window) -> None:
        self.recipe = recipe
        self.fine_gain = 1 + recipe.emphasis_fine_gain if recipe.emphasis else 1.0
        self.narrow_mask = recipe.unsharp and recipe.unsharp_sigma < _LEAST_REDUCED_SIGMA
        self.folded_amount = recipe.unsharp_amount if recipe.unsharp and not self.narrow_mask else 0

        self.codes = Codes(image, window)
        self.original_table = self.codes.brightness
        self.toned_table = self.original_table
        if recipe.fusion:
            self.toned_table = _look_up(_sample_curve(recipe).tones, self.original_table)
        sharpened = (1 + self.folded_amount) * self.fine_gain * self.toned_table
        self.own_table = blend(self.original_table, sharpened, recipe.alpha)

        self.half = reduce_by_strips(
            lambda rows: cv2.LUT(self.codes[rows], self.toned_table), image.shape, np.float32
        )
        self.quarter = reduce(self.half)
        self.coarse_change = self._coarse_change()

    def render(self, rows: slice, out: Plane) -> None:
        """Write these rows of the enhanced image into `out`, which is uint8 or uint16."""
        recipe = self.recipe
        reach = blur_radius(recipe.unsharp_sigma) if self.narrow_mask else 0
        wide, inner = widen(rows, reach + PYRAMID_REACH, self.codes.image.shape[0])
        codes = self.codes[wide]
        surround = expand(self._surround(halve(wide)), codes.shape)
        if self.narrow_mask:
            emphasised = cv2.scaleAdd(cv2.LUT(codes, self.toned_table), self.fine_gain, surround)
            original = cv2.LUT(codes[inner], self.original_table)
            sharp = unsharp_mask(emphasised, recipe)[inner]
            out[:] = quantise(blend(original, sharp, recipe.alpha), out.dtype)
            return
        own = cv2.LUT(codes[inner], self.own_table)
        white = white_level(out.dtype)
        share = recipe.alpha / (1 + recipe.alpha)
        depth = cv2.CV_8U if out.dtype == np.uint8 else cv2.CV_16U
        cv2.addWeighted(own, white, surround[inner], white * share, 0, out, depth)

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
        rest_variance = max(0, recipe.unsharp_sigma**2 - 2 * _PYRAMID_VARIANCE)
        rest_sigma = math.sqrt(rest_variance) / 2
        reach = 1 + blur_radius(rest_sigma) if self.folded_amount else 0
        # The octave is an expansion, and `amplify` reduces and expands again.
        wide, inner = widen(rows, reach + 3 * PYRAMID_REACH, self.half.shape[0])

        toned = self.half[wide]
        surround = expand(self.coarse_change[halve(wide)], toned.shape)
        if recipe.emphasis:
            octave = expand(self.quarter[halve(wide)], toned.shape)
            np.subtract(toned, octave, out=octave)
            surround += amplify(octave, recipe)
            cv2.scaleAdd(toned, 1 - self.fine_gain, surround, surround)
        if amount := self.folded_amount:
            # The mask's blur is: reduce, blur by the rest, expand. On the surround, expanding
            # and reducing again comes to a 1-2-1 filter.
            reduced = cv2.GaussianBlur(surround, (3, 3), 0)
            cv2.scaleAdd(toned, self.fine_gain, reduced, reduced)
            cv2.addWeighted(surround, 1 + amount, blur(reduced, rest_sigma), -amount, 0, surround)
        return surround[inner]
