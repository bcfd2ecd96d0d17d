"""The logistic curve of hits against size, and its likelihood-ratio bound, after MIL-HDBK-1823A.

The model is logit(p) = β0 + β1·x. To bound the x at which p is reached, the curve is pinned to p
at some x = t and fitted again. The bound is the t at which that costs too much likelihood.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import expit

from xrayprep_detector.evaluation.resampling import bootstrap

Floats = NDArray[np.float64]

LOGIT_90 = math.log(9)
CRITICAL = 3.841459
"""Twice the loss of log-likelihood at the bound. The handbook's software uses this two-sided 95%
point of χ², and not the one-sided 2.7055, so its bound is too low about 2.5% of the time."""

_MAX_STEPS = 60
_MAX_HALVINGS = 30
_TOLERANCE = 1e-9
_RIDGE = 1e-12
_CELLS_AT_ONCE = 2**18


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
        design = self._design[:, 1:] - (t - self._mean) / self._deviation
        _, [pinned], _ = _maximise(design, logit, self._hits, self._once, np.zeros(1))
        return 2 * (self.log_likelihood - float(pinned))

    def bound(self, critical: float, largest: float, logit: float = LOGIT_90) -> float | None:
        """Return the upper bound on `reaches(logit)`, or None if it lies beyond `largest`."""
        estimate = self.reaches(logit)
        if estimate >= largest or self.loss(largest, logit) < critical:
            return None
        tolerance = _TOLERANCE * self._deviation
        root = brentq(lambda t: self.loss(t, logit) - critical, estimate, largest, xtol=tolerance)
        return float(root)

    def critical_from(self, parts: NDArray[np.intp], resamples: int, seed: int) -> float:
        """Return the loss that plays the part of `CRITICAL` when whole parts are resampled.

        In a resample, this curve's x90 is the truth. So the losses of pinning resamples there show
        how large a loss chance alone brings about.
        """
        table = np.column_stack([parts, self._z, self._hits])
        _, rows, repeats = np.unique(table, axis=0, return_index=True, return_counts=True)
        design, hits = self._design[rows], self._hits[rows]
        z90, losses = (LOGIT_90 - self._best[0]) / self._best[1], []
        rng, at_once = np.random.default_rng(seed), max(1, _CELLS_AT_ONCE // len(rows))
        for done in range(0, resamples, at_once):
            count, own_seed = min(at_once, resamples - done), int(rng.integers(2**63))
            weights = (bootstrap(parts[rows].tolist(), count, own_seed) * repeats).astype(
                np.float64
            )
            free, most, _ = _maximise(design, 0.0, hits, weights, self._best)
            # Only a resample that flatters the detector can put the bound too low.
            flatters = free @ (1, z90) > LOGIT_90
            _, pinned, _ = _maximise(
                design[:, 1:] - z90, LOGIT_90, hits, weights[flatters], self._best[1:]
            )
            losses += [*(2 * (most[flatters] - pinned)), *np.zeros(count - len(pinned))]
        return float(np.quantile(losses, 0.975, method="higher"))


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
        against = signs * (offset + betas @ design.T)
        # This is logaddexp(0, against), several times as fast.
        surprise = np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))
        return np.asarray(-(own * surprise).sum(1))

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
