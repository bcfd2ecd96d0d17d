"""The gains of high-frequency emphasis, as they follow from an image's noise.

A fixed gain suits one detector: film grain is several pixels wide, and a panel's noise is one.
Here each octave is amplified until its noise reaches a set amplitude, and further where detail
stands out of that noise. What it adds is limited softly, and at walls most of all.
"""

from typing import NamedTuple

import cv2
import numpy as np

from xrayprep.enhancement.noise import octave_noise
from xrayprep.enhancement.pyramid import Plane, blur, collapse, expand, reduce, wide_blur
from xrayprep.enhancement.recipe import Recipe


class _Octave(NamedTuple):
    """How one octave is amplified.

    Attributes:
        noise: The amplitude that its noise reaches, in `emphasis_noise`.
        boost: The further multiple of that gain for detail that stands far out of the noise.
        at_walls: The most that it adds to a wall, in `emphasis_gain * emphasis_limit`.
        at_defects: The most brightness that it adds to a defect.
        least_gain: The gain that even the plainest detail gets.
    """

    noise: float
    boost: float
    at_walls: float
    at_defects: float = 0
    least_gain: float = 0


# Chosen on GDXray's weld films 1, 2, 4 and 6, its castings, and planted cracks and steps.
_FINE_NOISE = 1.1
_SECOND = _Octave(noise=0.45, boost=26, at_walls=0.4)
# Further octaves follow the last.
_COARSE = (
    _Octave(noise=0.85, boost=12, at_walls=1.0, at_defects=0.4, least_gain=1.2),
    _Octave(noise=0.7, boost=11, at_walls=0.32, at_defects=0.57, least_gain=1.1),
    _Octave(noise=0.9, boost=11, at_walls=0.1, at_defects=0.07, least_gain=0.6),
)
# Detail of this many times the noise gets half of the boost.
_STANDS_OUT = 4.2
# Grain falls from one octave to the next, so more than this share is the part's own shape.
_MOST_NOISE_GROWTH = 0.8
_SLOPE_SIGMA = 4.0
_NEAR_SIGMA = 0.7
_FAR_SIGMA = 2.5
# The median is three times as fast on int16, with this many steps from black to white.
_STEPS = 2**16
_TINY = 1e-7


def fine_curve(tones: Plane, noise: Plane, recipe: Recipe) -> Plane:
    """Return the curve whose slope is 1 plus the linear gain of the two finest octaves.

    Args:
        tones: Ascending grey levels at which to give it.
        noise: The `fine_noise` at each of them.
        recipe: Supplies the `emphasis_*` settings.
    """
    gain = _FINE_NOISE * recipe.emphasis_noise / noise
    return np.cumsum((1 + np.minimum(gain, recipe.emphasis_fine_gain)) * np.diff(tones, prepend=0))


def second_gain(octave: Plane, grey: Plane, unit: Plane, recipe: Recipe) -> Plane:
    """Return what the second octave adds for each of its steps, at a quarter of its size.

    It is too fine to tell small pores from walls, so all is limited as a wall is.

    Args:
        octave: The second octave, in any unit.
        grey: The image as uint8, at a quarter of that size.
        unit: The brightness of that unit at each of 256 greys.
        recipe: Supplies the `emphasis_*` settings.
    """
    local_unit = _by_grey(grey, unit)
    strength = local_unit * reduce(reduce(np.abs(octave))) + _TINY
    gain = _wanted_gain(strength, grey, unit * octave_noise(octave, grey), _SECOND, recipe)
    gain /= 1 + gain * strength / _most_at_walls(_SECOND, recipe)
    limited: Plane = local_unit * gain
    return limited


def coarse_detail(image: Plane, white: float, recipe: Recipe) -> Plane:
    """Return what emphasis adds in the octaves above the second.

    Args:
        image: Float32 brightness from 0 to `white`, reduced twice.
        white: The brightness of white.
        recipe: Supplies the `emphasis_*` settings.
    """
    added = []
    noise = np.full(256, np.inf)
    for index in range(recipe.emphasis_levels - 2):
        rule = _COARSE[min(index, len(_COARSE) - 1)]
        smaller = reduce(image)
        octave = image - expand(smaller, image.shape)
        grey = cv2.convertScaleAbs(smaller, alpha=255 / white)
        noise = np.minimum(octave_noise(octave, grey), _MOST_NOISE_GROWTH * noise)
        strength = reduce(np.abs(octave)) + _TINY
        gain = _wanted_gain(strength, grey, noise, rule, recipe)
        wanted = gain * strength
        halo = wanted * _wall_share(image, smaller, strength) / _most_at_walls(rule, recipe)
        gain /= 1 + wanted / rule.at_defects + np.square(_cube(np.minimum(halo, 100)))
        octave *= expand(gain + min(rule.least_gain, recipe.emphasis_gain), octave.shape)
        added.append(octave)
        image = smaller
    return collapse(added) if added else np.zeros_like(image)


def _by_grey(grey: Plane, table: Plane) -> Plane:
    return cv2.LUT(grey, table.astype(np.float32))


def _wanted_gain(
    strength: Plane, grey: Plane, noise: Plane, rule: _Octave, recipe: Recipe
) -> Plane:
    """Return the gain before any limit, for an octave with this local mean magnitude."""
    gain = _by_grey(
        grey, np.minimum(rule.noise * recipe.emphasis_noise / noise, recipe.emphasis_gain)
    )
    gain *= 1 + rule.boost / (1 + np.square(_by_grey(grey, _STANDS_OUT * noise) / strength))
    return gain


def _most_at_walls(rule: _Octave, recipe: Recipe) -> float:
    return rule.at_walls * recipe.emphasis_gain * recipe.emphasis_limit + _TINY


def _wall_share(image: Plane, smaller: Plane, strength: Plane) -> Plane:
    """Return how far an octave's detail is a wall, from 0 to 1.

    A median keeps walls and drops pores and cracks, but only on level ground. Judged only close
    by, a curved wall would break up into false pores; only from afar, it would hide true ones.
    """
    slope = expand(wide_blur(smaller, _SLOPE_SIGMA), image.shape)
    walls = cv2.medianBlur(cv2.addWeighted(image, _STEPS, slope, -_STEPS, 0, dtype=cv2.CV_16S), 5)
    walls = reduce(cv2.absdiff(walls, expand(reduce(walls), image.shape))) / np.float32(_STEPS)
    near = blur(walls / strength, _NEAR_SIGMA)
    far = wide_blur(walls, _FAR_SIGMA) / wide_blur(strength, _FAR_SIGMA)
    return _cube(np.minimum(near, 1) * np.minimum(far, 1))


def _cube(plane: Plane) -> Plane:
    cubed: Plane = plane * plane * plane
    return cubed
