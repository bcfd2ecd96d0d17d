"""The probability of detection against size: a50, a90 and a90/95, or why there are none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec
import numpy as np
from scipy.special import bdtr, expit, logit, ndtri, stdtrit

from xrayprep.errors import counted
from xrayprep_detector.evaluation.resampling import numbered
from xrayprep_detector.qualification.logistic import CRITICAL, LOGIT_90, Floats, Logistic
from xrayprep_detector.qualification.trials import Trial, views_per_flaw
from xrayprep_detector.qualification.units import with_unit

Axis: TypeAlias = Literal["linear", "log"]

RESAMPLES = 999
MIN_FLAWS = 60
MIN_PARTS = 10
"""Resampling fewer says too little of how parts differ."""
_FLAWS_TO_TELL_AXES = 2 * MIN_FLAWS
_CLEARLY_BETTER = 2.7055
"""Twice the gain in log-likelihood. A logarithmic truth gives as much in about 5% of studies."""
_BAND = np.array([1, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 85, 90, 93, 95, 97, 98, 99]) / 100


class Curve(msgspec.Struct, frozen=True):
    """The fitted curve: logit(p) = intercept + slope·x.

    Attributes:
        axis: With `linear`, x is the size, and with `log` its natural logarithm.
        intercept: The handbook's β0.
        slope: Its β1.
        critical: Twice the loss of log-likelihood at the bound. It is above the handbook's 3.8415
            if resampling whole parts gave the wider bound.
        a90_95_independent: The handbook's bound, which takes all trials as independent.
    """

    axis: Axis
    intercept: float
    slope: float
    critical: float
    a90_95_independent: float

    def at(self, sizes: Floats) -> Floats:
        """Return the probability of detection at these sizes."""
        return np.asarray(expit(self.intercept + self.slope * _to_x(sizes, self.axis)))


class Pod(msgspec.Struct, frozen=True, kw_only=True):
    """What the trials show of the probability of detection.

    Attributes:
        a50: The size that is found half the time, unless that is below the smallest flaw.
        a90: The size that is found 90% of the time.
        a90_95: The size from which 90% are found, with 95% confidence.
        needed: If the evidence is too little, why, and what more it takes. The sizes are then None.
        curve: The fit behind the sizes.
        flaws: The distinct flaws. Several views of one count once.
        flawed_parts: The parts that they are in.
    """

    a50: float | None = None
    a90: float | None = None
    a90_95: float | None = None
    needed: tuple[str, ...] = ()
    curve: Curve | None = None
    flaws: int
    flawed_parts: int


class _TooLittleError(Exception):
    """Each argument says what is lacking."""


def probability_of_detection(
    trials: Sequence[Trial],
    unit: str = "",
    *,
    axis: Axis | None = None,
    seed: int = 0,
    resamples: int = RESAMPLES,
) -> Pod:
    """Fit the probability of detection, and bound it.

    Args:
        trials: Sizes above 0, in any order.
        unit: That of the sizes, for messages.
        axis: By default `log`, unless many flaws show that `linear` fits clearly better.
        seed: For resampling, which is done if a part has several trials.
        resamples: How often.
    """
    study = _Study(sorted(trials), unit)
    try:
        study.check_enough()
        a50, a90, bound, curve = study.estimate(axis, seed, resamples)
    except _TooLittleError as lacks:
        return Pod(needed=lacks.args, flaws=study.flaws, flawed_parts=study.parts)
    return Pod(
        a50=a50, a90=a90, a90_95=bound, curve=curve, flaws=study.flaws, flawed_parts=study.parts
    )


def confidence_band(trials: Sequence[Trial], curve: Curve) -> list[tuple[float, float]]:
    """Return sizes with the probability that each is shown to reach, by the method of a90/95."""
    x = _to_x(np.array([each.size for each in trials]), curve.axis)
    fit = Logistic(x, np.array([each.hit for each in trials], np.float64))
    bounds = (fit.bound(curve.critical, float(x.max()), float(logit(each))) for each in _BAND)
    return [
        (_to_size(at, curve.axis), share)
        for at, share in zip(bounds, _BAND.tolist(), strict=True)
        if at is not None and at >= x.min()
    ]


class _Study:
    def __init__(self, trials: Sequence[Trial], unit: str) -> None:
        self.unit, self.part_of = unit, numbered([each.part for each in trials])
        self.sizes = np.array([each.size for each in trials], np.float64)
        self.hits = np.array([each.hit for each in trials], np.bool_)
        self.flaws, self.parts = len(views_per_flaw(trials)), len(set(self.part_of.tolist()))
        self.dependent = self.parts < len(trials)

    def text(self, size: float) -> str:
        return with_unit(size, self.unit)

    def check_enough(self) -> None:
        """Raise unless there are enough flaws and parts, with hits and misses that overlap."""
        lacks = []
        if self.flaws < MIN_FLAWS:
            lacks.append(
                f"A curve takes {MIN_FLAWS} distinct flaws, and these trials show {self.flaws}: "
                f"add at least {MIN_FLAWS - self.flaws} more."
            )
        if self.dependent and self.parts < MIN_PARTS:
            lacks.append(
                f"The flaws are in {counted(self.parts, 'part')}, too few to show how parts "
                f"differ: add at least {MIN_PARTS - self.parts} more with flaws."
            )
        if self.sizes.size and (lack := self._no_overlap()):
            lacks.append(lack)
        if lacks:
            raise _TooLittleError(*lacks)

    def _no_overlap(self) -> str | None:
        found, missed = self.sizes[self.hits], self.sizes[~self.hits]
        if not missed.size:
            return (
                "No flaw was missed, so nothing shows where the curve falls: add flaws under "
                f"{self.text(found.min())}, until some are missed."
            )
        if not found.size:
            return f"No flaw was found: add flaws over {self.text(missed.max())}, until most are."
        if found.max() <= missed.min():
            return self._not_rising()
        if missed.max() <= found.min():
            return (
                "Size alone divides hits from misses, so the curve's slope is unknown: add flaws "
                f"near {self.text((missed.max() + found.min()) / 2)}, until the two overlap."
            )
        return None

    def _not_rising(self) -> str:
        return (
            "Larger flaws are not found clearly more often than smaller ones: add flaws under "
            f"{self.text(self.sizes.min())} and over {self.text(self.sizes.max())}, and check "
            "that size is what decides."
        )

    def estimate(
        self, asked: Axis | None, seed: int, resamples: int
    ) -> tuple[float | None, float, float, Curve]:
        """Return a50, a90, a90/95 and their curve, or raise."""
        axis = asked or self._default_axis()
        fit = self._fit(axis)
        if not fit.converged:
            raise _TooLittleError(
                "The fit does not converge: add flaws of the sizes at which hits and misses mix."
            )
        if fit.slope <= 0 or fit.loss_if_flat() < CRITICAL:
            raise _TooLittleError(self._not_rising())
        x = _to_x(self.sizes, axis)
        smallest, largest, x90 = float(x.min()), float(x.max()), fit.reaches(LOGIT_90)
        if x90 >= largest:
            raise _TooLittleError(
                f"Even the largest flaw, of {self.text(self.sizes.max())}, is not found 90% of the "
                "time: add larger ones, unless the detector must first find more of these."
            )
        if x90 < smallest:
            raise _TooLittleError(
                f"The curve passes 90% below the smallest flaw, of {self.text(self.sizes.min())}: "
                "add smaller ones, until about half of the smallest are missed."
            )
        critical = CRITICAL
        if self.dependent:
            by_parts = fit.critical_from(self.part_of, resamples, seed)
            # The parts' spread is itself estimated, which Student's t allows for.
            allowance = float(stdtrit(self.parts - 1, 0.975) / ndtri(0.975)) ** 2
            critical = max(critical, by_parts * allowance)
        bound, independent = fit.bound(critical, largest), fit.bound(CRITICAL, largest)
        if bound is None or independent is None:
            raise _TooLittleError(self._beyond(critical, fit.loss(largest)))
        self._check_large_flaws(_to_size(bound, axis))
        curve = Curve(axis, fit.intercept, fit.slope, critical, _to_size(independent, axis))
        a50 = _to_size(fit.reaches(0), axis) if fit.reaches(0) >= smallest else None
        return a50, _to_size(x90, axis), _to_size(bound, axis), curve

    def _fit(self, axis: Axis) -> Logistic:
        return Logistic(_to_x(self.sizes, axis), self.hits.astype(np.float64))

    def _default_axis(self) -> Axis:
        """Return `log` unless the evidence for `linear` is strong.

        A linear fit to a logarithmic truth gives too low a bound, while the reverse errs on the
        safe side. Simply taking the better fit is too low too: by chance it is often the wrong one.
        """
        if self.flaws < _FLAWS_TO_TELL_AXES:
            return "log"
        gain = 2 * (self._fit("linear").log_likelihood - self._fit("log").log_likelihood)
        return "linear" if gain * self.flaws / len(self.sizes) > _CLEARLY_BETTER else "log"

    def _beyond(self, critical: float, loss: float) -> str:
        # The loss grows in proportion to the trials, if further ones turn out as these did.
        more = max(1, math.ceil(self.flaws * (critical / max(loss, 1e-6) - 1)))
        return (
            f"The bound lies beyond the largest flaw, of {self.text(self.sizes.max())}: add about "
            f"{more:,} more flaws of these sizes, or fewer that are larger."
        )

    def _check_large_flaws(self, bound: float) -> None:
        """Raise if the trials themselves belie the curve, as when it levels off under 90%."""
        above = self.hits[self.sizes >= bound]
        if bdtr(int(above.sum()), len(above), 0.9) < 0.05:
            raise _TooLittleError(
                f"The curve does not fit: where it promises 90%, {above.sum()} of {len(above)} "
                "trials were hits. Look for what else than size causes the large misses, and "
                "qualify each kind of flaw by itself."
            )


def _to_x(sizes: Floats, axis: Axis) -> Floats:
    return np.log(sizes) if axis == "log" else sizes


def _to_size(x: float, axis: Axis) -> float:
    return math.exp(x) if axis == "log" else x
