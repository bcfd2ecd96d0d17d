"""A recipe whose gains follow the noise, with one look-up for each pixel.

Fusion acts on fine detail as a tone curve does, and the linear gain of the two finest octaves
is the slope of another curve. So the enhanced image is the sum of two terms:

- the pixel's *own* term, which is a look-up table;
- a smooth *surround*, which is worked out at half the resolution and below.

The table is monotonic, so the reduced own term also tells the reduced image.
"""

import functools
import math

import cv2
import numpy as np

from xrayprep.enhancement.fusion import detail_curve, fuse_virtual_exposures
from xrayprep.enhancement.gains import coarse_detail, fine_curve, second_gain
from xrayprep.enhancement.noise import fine_noise, fine_samples, without_specks
from xrayprep.enhancement.pyramid import Plane, blur, blur_radius, expand, reduce
from xrayprep.enhancement.recipe import Recipe
from xrayprep.enhancement.stages import blend, quantise, white_level
from xrayprep.enhancement.strips import PYRAMID_REACH, Codes, halve, reduce_by_strips, widen
from xrayprep.enhancement.window import Window, normalise

_KNOTS = np.linspace(0, 1, 513)
_STEPS = np.arange(64, dtype=np.float32) / 64
# OpenCV's pyramids are fastest on int16, and these values also serve as uint16 indices.
_TOP = 32767
# Reducing twice and expanding twice blur with this variance, in square pixels.
_QUARTER_VARIANCE = 10.0
# The smooth part of the picture keeps this far from black and white.
_KEPT_FREE = 0.04
# A larger image is looked up twice, which takes no memory.
_MOST_KEPT_PIXELS = 2**23


class AdaptiveEnhancer:
    """The table and the reduced surround from which any strip of one enhanced image follows."""

    def __init__(self, image: Plane, recipe: Recipe, window: Window) -> None:
        self.codes = Codes(image, window)
        self.recipe = recipe
        self.narrow_mask = recipe.unsharp and recipe.unsharp_sigma**2 < _QUARTER_VARIANCE
        self.amount = recipe.unsharp_amount if recipe.unsharp and not self.narrow_mask else 0

        tones = fine = _tones(recipe)
        noise = fine_noise(_read(_table(tones), normalise(fine_samples(image), window)), tones)
        if recipe.emphasis:
            fine = fine_curve(tones, noise, recipe)
        own = blend(_KNOTS, (1 + self.amount) * fine, recipe.alpha)
        self.unit = float(own[-1]) / _TOP
        """The brightness of one step of the own term, which is stored as int16."""
        self.table = _read(_table(own / self.unit), self.codes.brightness).round().astype(np.int16)
        self.kept = cv2.LUT(self.codes[:], self.table) if image.size <= _MOST_KEPT_PIXELS else None

        own_noise = float(np.max(noise * np.gradient(own, tones))) / self.unit
        half = reduce_by_strips(
            lambda rows: without_specks(self._own(rows), own_noise, _TOP),
            image.shape,
            np.int16,
            reach=1,
        )
        quarter = reduce(half)
        half -= expand(quarter, half.shape)
        self.second_octave = half
        knots = _KNOTS * own[-1]
        self._set_surround(
            quarter.view(np.uint16),
            *(np.interp(knots, own, each) for each in (_KNOTS, tones, fine)),
        )

    def _set_surround(self, quarter: Plane, brightness: Plane, tones: Plane, fine: Plane) -> None:
        """Work out the surround from the reduced own term, and three curves over that term."""
        recipe = self.recipe
        eighth = reduce(quarter)
        toned = cv2.LUT(quarter, _table(tones))
        picture = (
            coarse_detail(toned, float(tones[-1]), recipe)
            if recipe.emphasis
            else np.zeros_like(toned)
        )
        picture += toned
        if recipe.fusion:
            fused = fuse_virtual_exposures(cv2.LUT(reduce(eighth), _table(brightness)), recipe)
            picture += expand(expand(fused - reduce(reduce(toned)), eighth.shape), toned.shape)
        surround = self._sharpened(picture, cv2.LUT(quarter, _table(fine)))
        if recipe.emphasis and recipe.alpha:
            # A boss that was pushed past black would take its own pores with it.
            per_share = (1 + recipe.alpha) / recipe.alpha
            own = quarter * np.float32(self.unit * per_share)
            surround += own
            np.clip(surround, _KEPT_FREE * per_share, (1 - _KEPT_FREE) * per_share, out=surround)
            surround -= own
        self.surround_unit = (1 + cv2.norm(surround, cv2.NORM_INF)) / _TOP
        self.surround = _int16(surround, self.surround_unit)

        gain = np.zeros(eighth.shape, np.float32)
        if recipe.emphasis:
            grey = cv2.convertScaleAbs(eighth, alpha=255 / _TOP)
            gain = second_gain(self.second_octave, grey, np.diff(tones[::2]) * 256 / _TOP, recipe)
        gain *= (1 + self.amount) / self.surround_unit
        self.gain_unit = (1 + cv2.norm(gain, cv2.NORM_INF)) / _TOP
        self.second_gain = expand(_int16(gain, self.gain_unit), quarter.shape)

    def render(self, rows: slice, out: Plane) -> None:
        """Write these rows of the enhanced image into `out`, which is uint8 or uint16."""
        recipe = self.recipe
        height, width = self.codes.image.shape
        reach = blur_radius(recipe.unsharp_sigma) if self.narrow_mask else 0
        wide, inner = widen(rows, reach + PYRAMID_REACH, height)
        half, within = widen(halve(wide), PYRAMID_REACH, (height + 1) // 2)
        octave = self.second_octave[half]
        surround = expand(self.second_gain[halve(half)], octave.shape)
        cv2.multiply(surround, octave, surround, self.gain_unit)
        cv2.add(surround, expand(self.surround[halve(half)], octave.shape), surround)
        surround = expand(surround[within], (wide.stop - wide.start, width))
        own = self._own(wide)
        share = recipe.alpha / (1 + recipe.alpha)
        weights = np.array([self.unit, share * self.surround_unit])
        if self.narrow_mask:
            blended = cv2.addWeighted(own, weights[0], surround, weights[1], 0, dtype=cv2.CV_32F)
            result = blended - (1 - share) * cv2.LUT(self.codes[wide], self.codes.brightness)
            blended += recipe.unsharp_amount * (result - blur(result, recipe.unsharp_sigma))
            out[:] = quantise(blended[inner], out.dtype)
            return
        weights *= white_level(out.dtype)
        depth = cv2.CV_8U if out.dtype == np.uint8 else cv2.CV_16U
        cv2.addWeighted(own[inner], weights[0], surround[inner], weights[1], 0, out, depth)

    def _own(self, rows: slice) -> Plane:
        return cv2.LUT(self.codes[rows], self.table) if self.kept is None else self.kept[rows]

    def _sharpened(self, picture: Plane, fine: Plane) -> Plane:
        """Return the surround, from the reduced picture and the part of it that is the own term."""
        surround: Plane = picture - fine
        if self.amount:
            # The mask's blur is: reduce twice, blur by the rest, expand twice.
            rest = math.sqrt(self.recipe.unsharp_sigma**2 - _QUARTER_VARIANCE) / 4
            reduced = fine + blur(surround, math.sqrt(_QUARTER_VARIANCE) / 4)
            cv2.addWeighted(
                surround, 1 + self.amount, blur(reduced, rest), -self.amount, 0, surround
            )
        return surround


@functools.lru_cache(maxsize=8)
def _tones(recipe: Recipe) -> Plane:
    return detail_curve(_KNOTS, recipe) if recipe.fusion else _KNOTS


def _table(curve: Plane) -> Plane:
    """Return a curve at the knots as a float32 table for uint16 indices from 0 to `_TOP`."""
    table = np.empty((2, len(curve) - 1, _STEPS.size), np.float32)
    np.multiply(np.diff(curve).astype(np.float32)[:, None], _STEPS, out=table[0])
    table[0] += curve[:-1, None].astype(np.float32)
    table[1] = curve[-1]
    return table.reshape(1, -1)


def _read(table: Plane, fraction: Plane) -> Plane:
    """Read a table at positions from 0 to 1."""
    return cv2.LUT(quantise(fraction, np.uint16) >> 1, table)


def _int16(plane: Plane, unit: float) -> Plane:
    return cv2.addWeighted(plane, 1 / unit, plane, 0, 0, dtype=cv2.CV_16S)
