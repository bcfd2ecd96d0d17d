"""Logistic regression in NumPy, since `review --predictions` runs in a plain install."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAX_STEPS = 50
_LEAST_SPREAD = 0.1


def sigmoid(log_odds: Floats) -> Floats:
    """Return the probabilities of some log odds."""
    return np.exp(-np.logaddexp(0, -log_odds))


def fit_log_odds(
    yes: Floats, no: Floats, *, weight: float = 1.0, ridge: float = 1.0
) -> Callable[[Floats], Floats]:
    """Return the linear function of a row of features that best gives the log odds of `yes`.

    Args:
        yes: Examples of one outcome, (N, F). There may be none.
        no: Examples of the other, (M, F).
        weight: What each of `yes` counts, beside 1 for each of `no`.
        ridge: The penalty on the squared coefficients of the standardised features.
    """
    rows = np.concatenate([yes, no])
    is_yes = np.arange(len(rows)) < len(yes)
    weights = np.where(is_yes, weight, 1.0)
    centre, spread = rows.mean(0), np.maximum(rows.std(0), _LEAST_SPREAD)

    def design(features: Floats) -> Floats:
        return np.column_stack([(features - centre) / spread, np.ones(len(features))])

    x = design(rows)
    # The intercept is held only enough to stay finite when one outcome has no example.
    penalty = np.append(np.full(rows.shape[1], ridge), 1e-3)

    def loss(beta: Floats) -> float:
        margins = np.where(is_yes, 1, -1) * (x @ beta)
        return float(weights @ np.logaddexp(0, -margins) + penalty @ beta**2 / 2)

    beta = np.zeros(x.shape[1])
    for _ in range(_MAX_STEPS):
        p = sigmoid(x @ beta)
        gradient = x.T @ (weights * (p - is_yes)) + penalty * beta
        step = np.linalg.solve((x.T * (weights * p * (1 - p))) @ x + np.diag(penalty), gradient)
        if gradient @ step < 1e-8:
            break
        before = loss(beta)
        while loss(beta - step) > before:  # Newton's full step can overshoot.
            step /= 2
        beta = beta - step
    return lambda features: design(features) @ beta
