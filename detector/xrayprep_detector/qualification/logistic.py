"""The logistic curve of hits against size, and its likelihood-ratio bound, after MIL-HDBK-1823A.

The model is logit(p) = β0 + β1·x. To bound the x at which p is reached, the curve is pinned to p
at some x = t and fitted again. The bound is the t at which that costs too much likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from xrayprep_detector.qualification.trials import Floats

LOGIT_90 = math.log(9)
CRITICAL = 3.841459
"""Twice the loss of log-likelihood at the bound. The handbook's software uses this two-sided 95%
point of χ², and not the one-sided 2.7055, so its bound is too low about 2.5% of the time."""

_MAX_STEPS = 60
_MAX_HALVINGS = 30
_TOLERANCE = 1e-9
_RIDGE = 1e-12


class Logistic:
    """The curve of greatest likelihood through hits and misses that overlap in size.

    Attributes:
        intercept: β0.
        slope: β1.
        converged: Whether the maximum was reached.
        log_likelihood: Its value there.
    """

    def __init__(self, x: Floats, hits: Floats) -> None:
        # Standardised sizes keep Newton's steps well conditioned, in metres as in micrometres.
        self._mean, self._deviation = float(x.mean()), float(x.std())
        self._z, self._hits = (x - self._mean) / self._deviation, hits
        self._design = np.column_stack([np.ones_like(x), self._z])
        self._once = np.ones((1, len(x)))
        [self._best], [most], self.converged = _maximise(
            self._design, 0.0, hits, self._once, np.zeros(2)
        )
        self.log_likelihood = float(most)
        self.slope = float(self._best[1]) / self._deviation
        self.intercept = float(self._best[0]) - self.slope * self._mean

    def reaches(self, logit: float) -> float:
        """Return the x at which the curve has this logit."""
        return (logit - self.intercept) / self.slope

    def loss_if_flat(self) -> float:
        """Return twice the log-likelihood that is lost if size is taken not to matter."""
        share = float(self._hits.mean())
        flat = len(self._hits) * (share * math.log(share) + (1 - share) * math.log1p(-share))
        return 2 * (self.log_likelihood - flat)

    def loss(self, t: float, logit: float = LOGIT_90) -> float:
        """Return twice the log-likelihood that is lost by pinning the curve to `logit` at `t`."""
        return 2 * (self.log_likelihood - float(self._pinned(t, logit, self._once)[0]))

    def bound(self, critical: float, largest: float, logit: float = LOGIT_90) -> float | None:
        """Return the upper bound on `reaches(logit)`, or None if it lies beyond `largest`."""
        estimate = self.reaches(logit)
        if estimate >= largest or self.loss(largest, logit) < critical:
            return None
        tolerance = _TOLERANCE * self._deviation
        root = brentq(lambda t: self.loss(t, logit) - critical, estimate, largest, xtol=tolerance)
        return float(root)

    def critical_from(self, resamples: Iterable[Floats]) -> float:
        """Return the loss that plays the part of `CRITICAL` when trials are not independent.

        In a resample, this curve's x90 is the truth. So the losses of pinning resamples there show
        how large a loss chance alone brings about. That is far steadier than the resamples' own
        x90, whose percentiles give too low a bound.

        Args:
            resamples: Blocks of rows, each with a weight for every trial.
        """
        x90, losses = self.reaches(LOGIT_90), []
        there = np.array([1, (x90 - self._mean) / self._deviation])
        for weights in resamples:
            best, most, _ = _maximise(self._design, 0.0, self._hits, weights, self._best)
            loss = 2 * (most - self._pinned(x90, LOGIT_90, weights))
            # Only a resample that flatters the detector can put the bound too low.
            losses.append(np.where(best @ there > LOGIT_90, loss, 0))
        return float(np.quantile(np.concatenate(losses), 0.975, method="higher"))

    def _pinned(self, t: float, logit: float, weights: Floats) -> Floats:
        design = (self._z - (t - self._mean) / self._deviation)[:, None]
        return _maximise(design, logit, self._hits, weights, np.zeros(1))[1]


def _maximise(
    design: Floats, offset: float, hits: Floats, weights: Floats, start: Floats
) -> tuple[Floats, Floats, bool]:
    """Fit logit(p) = offset + design·β for each row of weights, by Newton's method.

    Args:
        design: N x K.
        offset: Added to every logit.
        hits: N zeros and ones.
        weights: B x N.
        start: K coefficients.

    Returns:
        The B x K coefficients, their B log-likelihoods, and whether all have converged.
    """
    size, signs = design.shape[1], 1 - 2 * hits
    products = (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)

    def likelihood(betas: Floats, own: Floats) -> Floats:
        return np.asarray(-(own * np.logaddexp(0, signs * (offset + betas @ design.T))).sum(1))

    betas = np.tile(start, (len(weights), 1))
    values, rows = likelihood(betas, weights), np.arange(len(weights))
    for _ in range(_MAX_STEPS):
        p = expit(offset + betas[rows] @ design.T)
        gradient = (weights[rows] * (hits - p)) @ design
        information = ((weights[rows] * p * (1 - p)) @ products).reshape(-1, size, size)
        steps = np.linalg.solve(information + _RIDGE * np.eye(size), gradient[..., None])[..., 0]
        rising = (steps * gradient).sum(1) > _TOLERANCE
        betas[rows[~rising]] += steps[~rising] * (np.abs(steps[~rising]) < 1)
        rows, steps = rows[rising], steps[rising]
        if not rows.size:
            break
        # A full step can overshoot where the curve is nearly a wall.
        trying = rows
        for _ in range(_MAX_HALVINGS):
            tried = likelihood(betas[trying] + steps, weights[trying])
            better = tried >= values[trying]
            betas[trying[better]] += steps[better]
            values[trying[better]] = tried[better]
            trying, steps = trying[~better], steps[~better] / 2
            if not trying.size:
                break
    return betas, values, not rows.size
