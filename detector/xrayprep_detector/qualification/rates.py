"""Shares of hits and of wrong verdicts, each with its one-sided 95% bound."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence

import msgspec
import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from xrayprep_detector.evaluation.resampling import numbered
from xrayprep_detector.qualification.trials import Trial, views_per_flaw

_MOST_TRIALS = 10**9


class Rate(msgspec.Struct, frozen=True):
    """A count among trials.

    Attributes:
        count: How many it was true of.
        total: Among how many.
        rate: Their share, or None if there is no trial.
        bound: With 95% confidence, the true share is no worse: no lower for found defects, and no
            higher for wrong verdicts.
        independent: The number of independent trials that `total` is worth.
    """

    count: int
    total: int
    rate: float | None
    bound: float | None
    independent: float


def lower_bound(successes: float, trials: float) -> float:
    """Return Clopper and Pearson's one-sided 95% bound on a share."""
    return float(betaincinv(successes, trials - successes + 1, 0.05)) if successes > 0 else 0.0


def error_rate(errors: int, total: int) -> Rate:
    """Return the share of independent trials that went wrong, and its upper bound."""
    if not total:
        return Rate(0, 0, None, None, 0)
    return Rate(errors, total, errors / total, 1 - lower_bound(total - errors, total), total)


def found_rate(trials: Sequence[Trial]) -> Rate:
    """Return the share of hits, and its lower bound.

    Dependent trials are worth fewer independent ones, after Korn and Graubard. Views of one flaw
    are taken to agree fully, since trials without a miss cannot show that they do not.
    """
    if not trials:
        return Rate(0, 0, None, None, 0)
    hits = np.array([each.hit for each in trials])
    parts = numbered([each.part for each in trials])
    total, share, count = len(trials), float(hits.mean()), int(parts.max()) + 1
    worth = total**2 / float(np.square(views_per_flaw(trials)).sum())
    if count < total:
        # The variance that resampling whole parts gives, in closed form.
        spread = float(np.square(np.bincount(parts, hits - share)).sum()) / total**2
        if count > 1 and spread > 0:
            allowance = float(stdtrit(count - 1, 0.95) / ndtri(0.95)) ** 2 * count / (count - 1)
            worth = min(worth, share * (1 - share) / (spread * allowance))
    return Rate(int(hits.sum()), total, share, lower_bound(share * worth, worth), worth)


def more_without_error(successes: float, trials: float, required: float) -> int:
    """Return how many further independent successes would lift the lower bound to `required`."""
    return bisect_left(
        range(_MOST_TRIALS), required, key=lambda more: lower_bound(successes + more, trials + more)
    )


def percent(bound: float, *, up: bool) -> str:
    """Return a bound in percent, rounded so that it never looks better than it is."""
    return f"{(math.ceil if up else math.floor)(round(1000 * bound, 9)) / 10:.1f}%"
