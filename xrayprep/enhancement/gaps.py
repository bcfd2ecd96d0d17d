"""Finding the grey values that a part does not use.

A caption, a lead marker, a collimator's shadow or the open beam can lie far from the part's
values, and only a steep edge crosses what is between. A thick boss lies there too, and no rule
tells it from a marker. So nothing with noise in it is clipped: the gaps are closed instead, and
every surface keeps its slope. Only a surface that is much quieter than another, as a part is
beside the open beam, gets a steeper one, so that the two come out about equally noisy.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from xrayprep.enhancement.pyramid import Plane, lattice

_LEAST_LIVE_SHARE = 0.5
_FIRST_PLACES = 4096
_SURFACE_SIDE = 5
_MOST_ROUNDS = 12
_SETTLED = 0.95
# A slope is a surface, not an edge, if it takes this share of the image's side to cross the range.
_SURFACE_LENGTH = 1 / 3
# So is one that takes this many places to cross it, all over a square of this side.
_BROAD_LENGTH = 36
_BROAD_SIDE = 7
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
# A surface with this share of the image's border may be a collimator's shadow, and is left alone.
_SURROUND_SHARE = 0.25
_LEAST_SURFACE_PLACES = 50
_LEAST_STRETCH, _MOST_STRETCH = 1.5, 8.0
# Across a square of a rim, the grey changes by less than this share of its gap. Between these
# ratios of the places in the gap's two halves, it goes from being an edge to being a rim.
_RIM_STEEPNESS = 0.6
_RIM_LOPSIDED = (1.3, 1.7)
_RIM_HALVES = (0.1, 0.5, 0.9)
# A rim gets this share of the scale's mean slope.
_RIM_SLOPE = 0.75


class GreyScale(NamedTuple):
    """A grey scale without gaps.

    Attributes:
        values: Pixel values, ascending from the darkest surface to the brightest.
        closed: Where each lies once the gaps are closed, in the same unit and from the same start.
        end_slopes: Its slopes below the first value and above the last.
    """

    values: Plane
    closed: Plane
    end_slopes: tuple[float, float] = (1, 1)

    def close(self, values: Plane) -> Plane:
        """Move pixel values onto the scale."""
        moved: Plane = values + np.interp(values, self.values, self.closed - self.values)
        moved += (self.end_slopes[0] - 1) * np.minimum(values - self.values[0], 0)
        moved += (self.end_slopes[1] - 1) * np.maximum(values - self.values[-1], 0)
        return moved

    def open(self, closed: Plane) -> Plane:
        """Undo `close`."""
        low, high = self.end_slopes
        return GreyScale(self.closed, self.values, (1 / low, 1 / high)).close(closed)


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


def without_gaps(sample: Plane, grid: Plane) -> GreyScale | None:
    """Return a scale for an image's surfaces, or None if they use most of its range.

    Args:
        sample: The image on a coarse grid, without specks; uint8, uint16, int16 or float32.
        grid: The same places as they are in the image.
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
    around = cv2.dilate(planes[1], np.ones((_BROAD_SIDE, _BROAD_SIDE), np.uint8))[live]
    broad = _broad(values, around, length)
    scale = _settled_scale(values, steepness, gentle, length, broad)
    slopes = _stretches(sample, grid, scale)
    if slopes.max() > 1:
        scale = _stretched(scale, slopes, values, steepness, gentle, broad)
    return _with_rims(scale, values, steepness)


def _stretched(
    scale: GreyScale, slopes: Plane, values: Plane, steepness: Plane, gentle: float, broad: Plane
) -> GreyScale:
    """Give each piece of a scale its slope, and close the gaps anew."""
    steps = slopes * np.diff(scale.values)
    stretched = scale.values[0] + np.append(0, np.cumsum(steps))
    steepness = steepness * slopes[np.searchsorted(scale.values[1:-1], values)]
    values, broad = (np.interp(each, scale.values, stretched) for each in (values, broad))
    closing = _settled_scale(values, steepness, gentle, float(steps.sum()), broad)
    knots = np.union1d(stretched[1:-1], closing.values)
    return GreyScale(
        np.interp(knots, stretched, scale.values), closing.close(knots), (slopes[0], slopes[-1])
    )


def _with_rims(scale: GreyScale, values: Plane, steepness: Plane) -> GreyScale:
    """Reopen the gaps that the rim of a round part crosses, as it may hold defects.

    A blurred edge is as steep in one half of its greys as in the other. A rim is wide, and grows
    ever steeper towards the outline.
    """
    spans, steps = np.diff(scale.values), np.diff(scale.closed)
    lacking = np.maximum(_RIM_SLOPE * spans * steps.sum() / spans.sum() - steps, 0)
    weights = np.zeros(steps.size)
    for first, stop in np.flatnonzero(np.diff(lacking > 0, prepend=0, append=0)).reshape(-1, 2):
        span = spans[first:stop].sum()
        edges = scale.values[first] + span * np.array(_RIM_HALVES)
        own = (edges[0] < values) & (values < edges[-1])
        lower, upper = np.histogram(values[own & (steepness < _RIM_STEEPNESS * span)], edges)[0]
        fewer, more = sorted((lower, upper))
        if more >= max(_LEAST_SURFACE_PLACES, np.count_nonzero(own) / 4):
            # Smaller gaps may follow on the way into the part.
            inwards = weights[:stop] if lower > upper else weights[first:]
            np.maximum(inwards, np.interp(more / max(fewer, 1), _RIM_LOPSIDED, (0, 1)), out=inwards)
    return scale._replace(closed=scale.closed + np.append(0, np.cumsum(weights * lacking)))


def _broad(values: Plane, steepness: Plane, length: float) -> Plane:
    """Return the values of places that are no edge, however short the scale becomes.

    They are gentle all around, by the range that such places span. A small part that tapers, or
    the flank of a round bar, would otherwise fall into a gap with its defects.
    """
    gentle = (_SURFACE_SIDE - 1) / _BROAD_LENGTH
    broad: Plane = values[steepness <= gentle * length]
    if broad.size:  # A caption may have set the length.
        broad = values[steepness <= gentle * np.ptp(broad)]
    return broad


def _settled_scale(
    values: Plane, steepness: Plane, gentle: float, length: float, broad: Plane
) -> GreyScale:
    # What counts as steep depends on the scale's length, so each round looks closer.
    for _ in range(_MOST_ROUNDS):
        longer = length
        scale, length = _scale(values, steepness, gentle, longer, broad)
        if length > _SETTLED * longer:
            break
    return scale


def _stretches(sample: Plane, grid: Plane, scale: GreyScale) -> Plane:
    """Return the slope that each piece of a scale needs. Surfaces and gaps take turns in it."""
    slopes = np.ones(len(scale.values) - 1)
    if slopes.size == 1:
        return slopes
    # Unlike the steepness, this is blind to a surface's slope.
    roughness = np.abs(cv2.Laplacian(grid.astype(np.float32), -1))
    noises, surrounds = np.zeros(slopes.size), np.zeros(slopes.size, bool)
    for piece in range(0, slopes.size, 2):
        within = (scale.values[piece] <= sample) & (sample <= scale.values[piece + 1])
        border = np.concatenate([within[0], within[-1], within[:, 0], within[:, -1]])
        surrounds[piece] = border.mean() >= _SURROUND_SHARE
        own = roughness[cv2.erode(within.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)]
        if own.size >= _LEAST_SURFACE_PLACES:
            noises[piece] = np.median(own[:: 1 + own.size // _FIRST_PLACES])
    quiet = (noises > 0) & (_LEAST_STRETCH * noises < noises.max()) & ~surrounds
    slopes[quiet] = np.minimum(noises.max() / noises[quiet], _MOST_STRETCH)
    return slopes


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
    values: Plane, steepness: Plane, gentle: float, length: float, broad: ArrayLike = ()
) -> tuple[GreyScale, float]:
    """Return the scale, and its length, for places that are judged by a scale of `length`.

    The values in `broad` are surfaces in any case.
    """
    ranked = np.sort(steepness[:: 1 + steepness.size // _FIRST_PLACES])
    noise, usual = ranked[ranked.size // 20], ranked[ranked.size // 2]
    flat = steepness <= max(gentle * length, _USUAL_STEEPNESS * usual)
    surfaces = np.sort(np.concatenate([values[flat], broad, (values.min(), values.max())]))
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
