"""Figures with 95% confidence intervals, from leaving out one whole part after another.

This is the jackknife. A percentile bootstrap is far too narrow with the handful of parts that a
test often has, and has no width at all when every defect is found.
"""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep_detector.evaluation.resampling import numbered

Interval = tuple[float, float]

RISK = 0.05
MAX_GROUPS = 40
"""More parts than this are left out several at a time, which bounds the work."""

MIN_PARTS_TO_DIFFER = 6
"""Fewer parts all favour one of two equal models more often than `RISK` allows."""


class Figure(NamedTuple):
    """A figure, and what it rests on.

    Attributes:
        value: None if there is nothing to count.
        interval: None if fewer than two parts bear on it.
        counts: The defects, images or detections that it is a figure of, in each part.
        left_out: Its value without each group of parts; None for a median.
        is_share: It lies between 0 and 1.
    """

    value: float | None
    interval: Interval | None
    counts: NDArray[np.float64]
    left_out: NDArray[np.float64] | None = None
    is_share: bool = False


class Jackknife:
    """Makes figures of some images, given the part that each shows.

    Attributes:
        groups: The number of groups of parts that are left out in turn.
        group: The group of each image.
    """

    def __init__(self, parts: Sequence[Hashable]) -> None:
        self._part = numbered(parts)
        self._parts = int(self._part.max()) + 1
        self.groups = min(self._parts, MAX_GROUPS)
        # Shuffled, lest a pattern in the names put like parts together or deal them out evenly.
        order = np.array(random.Random(0).sample(range(self._parts), self._parts))
        self.group = order[self._part] % self.groups

    def totals(self, images: NDArray[np.intp], weights: NDArray[Any] | None = None) -> NDArray[Any]:
        """Count items, given by their images: in all parts, and then without each group."""
        return with_left_out(np.bincount(self.group[images], weights, self.groups))

    def share(self, images: NDArray[np.intp], marked: NDArray[np.bool_]) -> Figure:
        """Return the share of some items that is marked; `images` holds the image of each."""
        return self.as_share(ratio(self.totals(images[marked]), self.totals(images)), images)

    def as_share(self, values: NDArray[np.float64], images: NDArray[np.intp]) -> Figure:
        """Return a figure from 0 to 1 of some items, from its values in the order of `totals`."""
        return self._figure(values, images, is_share=True)

    def per_image(self, images: NDArray[np.intp]) -> Figure:
        """Return the mean number of some items in an image."""
        every = np.arange(len(self.group))
        return self._figure(ratio(self.totals(images), self.totals(every)), every, is_share=False)

    def median(self, values: NDArray[np.float64], images: NDArray[np.intp]) -> Figure:
        """Return a median. Its interval is Woodruff's: that of the share below it, as quantiles."""
        lower_half = values.argsort(kind="stable").argsort() < len(values) / 2
        below = self.share(images, lower_half)
        if not values.size:
            return Figure(None, None, below.counts)
        interval = None
        # With too few values, the bounds would lie beyond the least and the greatest.
        if below.interval and 0.5 ** (len(values) - 1) <= RISK:
            low, high = below.interval
            least, most = np.quantile(values, [low, high], method="inverted_cdf")
            interval = float(least), float(most)
        return Figure(float(np.median(values)), interval, below.counts)

    def _figure(
        self, values: NDArray[np.float64], images: NDArray[np.intp], *, is_share: bool
    ) -> Figure:
        counts = np.bincount(self._part[images], minlength=self._parts).astype(float)
        value, left_out = None if np.isnan(values[0]) else float(values[0]), values[1:]
        interval = None
        if value is not None and np.count_nonzero(counts) > 1:
            bounds = _share_interval if is_share else _rate_interval
            interval = bounds(value, _variance(left_out), counts)
        return Figure(value, interval, counts, left_out, is_share)


def with_left_out(by_group: NDArray[Any]) -> NDArray[Any]:
    """Return the sum over the first axis, and then the sum without each of its entries."""
    whole = by_group.sum(0, keepdims=True)
    return np.concatenate([whole, whole - by_group])


def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> NDArray[np.float64]:
    """Divide; a share of nothing is NaN."""
    return np.asarray(top / np.where(bottom > 0, bottom, np.nan))


def difference(first: Figure, second: Figure) -> Figure:
    """Return the second figure less the first, where both are of the same parts."""
    counts = (first.counts + second.counts) / 2
    if first.value is None or second.value is None:
        return Figure(None, None, counts)
    value = second.value - first.value
    if first.interval is None or second.interval is None:
        return Figure(value, None, counts)
    if first.left_out is None or second.left_out is None:
        down = math.hypot(second.value - second.interval[0], first.interval[1] - first.value)
        up = math.hypot(second.interval[1] - second.value, first.value - first.interval[0])
    else:
        # As in Wilson's interval, the second term keeps a width where the parts all agree.
        t, variance = _t_for(counts), _variance(second.left_out - first.left_out)
        down = up = math.hypot(t * math.sqrt(variance), t * t / (2 * counts.sum()))
    low, high = value - down, value + up
    if np.count_nonzero(counts) < MIN_PARTS_TO_DIFFER:
        low, high = min(low, 0), max(high, 0)
    return Figure(value, (max(low, -1), min(high, 1)) if first.is_share else (low, high), counts)


def _variance(left_out: NDArray[np.float64]) -> float:
    known = left_out[~np.isnan(left_out)]
    return float((len(known) - 1) * known.var())


def _unseen(counts: NDArray[np.float64]) -> float:
    """Return how common a kind of part can be, and yet be missing from so many."""
    return float(1 - RISK ** (1 / np.count_nonzero(counts)))


def _share_interval(share: float, variance: float, counts: NDArray[np.float64]) -> Interval:
    """Return Wilson's interval for as many independent items as would vary this much."""
    spread = share * (1 - share)
    each = max(variance / spread if spread > 0 else 0, 1 / int(counts.sum())) * _t_for(counts) ** 2
    centre, half = share + each / 2, math.sqrt(each * max(spread, 0) + each**2 / 4)
    low, high, unseen = (centre - half) / (1 + each), (centre + half) / (1 + each), _unseen(counts)
    return max(0, min(low, share * (1 - unseen))), min(1, max(high, share + unseen * (1 - share)))


def _rate_interval(rate: float, variance: float, counts: NDArray[np.float64]) -> Interval:
    """Return the same for counts, whose variance grows with their mean."""
    each = max(variance / rate if rate else 0, 1 / int(counts.sum())) * _t_for(counts) ** 2
    centre, half = rate + each / 2, math.sqrt(each * rate + each**2 / 4)
    return max(0, centre - half), max(centre + half, rate + _unseen(counts))


def _t_for(counts: NDArray[np.float64]) -> float:
    """Return Student's t for these parts, which count as fewer if some are far larger."""
    effective = counts.sum() ** 2 / (counts**2).sum()
    return student_t(max(1, min(round(effective), MAX_GROUPS) - 1))


@functools.cache
def student_t(freedom: int) -> float:
    """Return the two-sided quantile at `RISK`. Importing SciPy takes longer than a small run."""
    # With t = √freedom · tan(angle), the angle's density is a power of its cosine.
    edges = np.linspace(0, np.pi / 2, 2001)
    below = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(1 - RISK, below / below[-1], edges))
