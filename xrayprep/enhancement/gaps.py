"""Finding the grey values that a part does not use.

A caption, a lead marker, a collimator's shadow or the open beam can lie far from the part's
values, and only a steep edge crosses what is between. A thick boss lies there too, and no rule
tells it from a marker. So nothing with noise in it is clipped: the gaps are closed instead, and
every surface keeps the same slope.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from xrayprep.enhancement.pyramid import Plane, lattice

_LEAST_LIVE_SHARE = 0.5
_FIRST_PLACES = 4096
_SURFACE_SIDE = 5
_MOST_ROUNDS = 12
_SETTLED = 0.95
# A slope is a surface, not an edge, if it takes this share of the image's side to cross the range.
_SURFACE_LENGTH = 1 / 3
# So is one that is at most this many times as steep as half of the image, noise included.
_USUAL_STEEPNESS = 2
# Gaps stay if surfaces use this share of the range, or the larger share with steeper slopes too.
_LEAST_SHARE = 0.3
_LEAST_SHARE_WITH_SLOPES = 0.7
_SLOPE_STEEPNESS = 4
# A step of a stepped part has this share of the image in one of this many bands of grey.
_STEP_SHARE = 0.04
_STEP_BANDS = 64
# A closed gap is this share of the scale. Between flat plates it is wider, until the scale is
# this many times the noise, or the picture would be all grain.
_GAP_SHARE = 0.08
_LEAST_NOISES = 60
# This share of it keeps the full slope at each end, for the defects of the surface beside it.
_GAP_SHOULDER = 0.4


class GreyScale(NamedTuple):
    """A grey scale without gaps.

    Attributes:
        values: Pixel values, ascending from the darkest surface to the brightest.
        closed: Where each lies once the gaps are closed, in the same unit and from the same start.
    """

    values: Plane
    closed: Plane

    def close(self, values: Plane) -> Plane:
        """Move pixel values onto the scale. Beyond its ends they keep their distances."""
        moved: Plane = values + np.interp(values, self.values, self.closed - self.values)
        return moved

    def open(self, closed: Plane) -> Plane:
        """Undo `close`."""
        return GreyScale(self.closed, self.values).close(closed)


def without_overlays(sample: Plane) -> GreyScale | None:
    """Return a linear scale if captions, padding or saturation take most of a sample's range."""
    darkest, brightest = cv2.minMaxLoc(sample)[:2]
    live = sample[(darkest < sample) & (sample < brightest)]
    ends = np.array([live.min(), live.max()] if live.size else [0, 0], np.float64)
    return (
        GreyScale(ends, ends)
        if 0 < np.ptp(ends) < _LEAST_LIVE_SHARE * (brightest - darkest)
        else None
    )


def without_gaps(sample: Plane) -> GreyScale | None:
    """Return a scale for an image's surfaces, or None if they use most of its range.

    Args:
        sample: The image on a coarse grid, without specks; uint8, uint16, int16 or float32.
    """
    darkest, brightest = cv2.minMaxLoc(sample)[:2]
    square = np.ones((_SURFACE_SIDE, _SURFACE_SIDE), np.uint8)
    planes = sample, cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, square)
    gentle = (_SURFACE_SIDE - 1) / (_SURFACE_LENGTH * math.sqrt(sample.size))
    length = brightest - darkest
    # More places can only fill gaps, so a few of them settle it for most images.
    for places in (lattice(sample.shape, _FIRST_PLACES), ...):
        values, steepness = (plane[places].astype(np.float64) for plane in planes)
        # Captions, padding and saturation have no noise, and lie at the very ends.
        live = (darkest < values) & (values < brightest)
        values, steepness = values[live], steepness[live]
        if values.size and _uses_its_range(values, steepness, gentle, length):
            return None
    if not values.size or values.min() == values.max():
        return None
    if _is_stepped(values):
        return without_overlays(sample)
    # What counts as steep depends on the scale's length, so each round looks closer.
    for _ in range(_MOST_ROUNDS):
        longer = length
        scale, length = _scale(values, steepness, gentle, longer)
        if length > _SETTLED * longer:
            break
    return scale


def _is_stepped(values: Plane) -> bool:
    """Return whether there are more large, separate surfaces than a part, a shadow and a beam."""
    counts, _ = np.histogram(values, _STEP_BANDS)
    large = np.append(False, counts > _STEP_SHARE * values.size)
    return int(np.count_nonzero(large[1:] & ~large[:-1])) > 3


def _uses_its_range(values: Plane, steepness: Plane, gentle: float, length: float) -> bool:
    share = _scale(values, steepness, gentle, length)[1] / length
    if _LEAST_SHARE <= share < _LEAST_SHARE_WITH_SLOPES:
        share = _scale(values, steepness, _SLOPE_STEEPNESS * gentle, length)[1] / length
    return share >= _LEAST_SHARE_WITH_SLOPES


def _scale(
    values: Plane, steepness: Plane, gentle: float, length: float
) -> tuple[GreyScale, float]:
    """Return the scale, and its length, for places that are judged by a scale of `length`."""
    ranked = np.sort(steepness[:: 1 + steepness.size // _FIRST_PLACES])
    noise, usual = ranked[ranked.size // 20], ranked[ranked.size // 2]
    flat = steepness <= max(gentle * length, _USUAL_STEEPNESS * usual)
    surfaces = np.sort(np.append(values[flat], (values.min(), values.max())))
    gaps = np.diff(surfaces)
    width = _GAP_SHARE * length
    # In a small image, most of the least steepness is the part's slope and not its noise.
    missing = min(_LEAST_NOISES, 2 / gentle) * noise - gaps[gaps <= width].sum()
    width = max(width, missing / max(1, np.count_nonzero(gaps > width)))
    wide = np.flatnonzero(gaps > width)
    starts = surfaces[wide] + _GAP_SHOULDER * width
    stops = surfaces[wide + 1] - _GAP_SHOULDER * width
    knots = np.concatenate([surfaces[:1], np.stack([starts, stops], 1).ravel(), surfaces[-1:]])
    steps = np.diff(knots)
    steps[1::2] = (1 - 2 * _GAP_SHOULDER) * width
    return GreyScale(knots, knots[0] + np.append(0, np.cumsum(steps))), float(steps.sum())
