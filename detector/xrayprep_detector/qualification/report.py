"""The report: one HTML file that needs no other, and runs no script."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from xrayprep import reporting, splitting
from xrayprep_detector.qualification.pod import confidence_band
from xrayprep_detector.qualification.rates import Rate, found_rate, percent
from xrayprep_detector.qualification.result import Qualification
from xrayprep_detector.qualification.trials import Trial
from xrayprep_detector.qualification.units import with_unit

_WIDTH, _HEIGHT = 860, 300
_TICKS, _STEPS = 8, (1, 2, 3, 5)
_BINS = 10
_MISSES_LISTED = 10


class _Group(NamedTuple):
    """Some trials: what they have in common, their median size, and their hits."""

    name: str
    size: float
    found: Rate


class _SizeAxis:
    """Where sizes lie across the chart."""

    def __init__(self, smallest: float, largest: float, *, log: bool) -> None:
        self.log = log
        self.low, self.high = smallest / 1.1 if log else 0.0, largest * (1.1 if log else 1.03)

    def __call__(self, size: float) -> float:
        if self.log:
            return round(_WIDTH * math.log(size / self.low, self.high / self.low), 1)
        return round(_WIDTH * size / self.high, 1)

    def ticks(self) -> list[tuple[float, str]]:
        # Importing Matplotlib for this would take a quarter of a table's whole run.
        decades = math.log10(self.high / self.low) if self.log else 0
        if decades > 0.7:
            first, last = (math.floor(math.log10(each)) for each in (self.low, self.high))
            powers = range(first, last + 1, math.ceil(decades / _TICKS))
            sizes = [n * 10.0**power for power in powers for n in _STEPS[: 4 if decades < 3 else 1]]
        else:
            least = (self.high - self.low) / _TICKS
            unit = 10.0 ** math.floor(math.log10(least))
            step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= least)
            sizes = [step * n for n in range(math.ceil(self.high / step) + 1)]
        return [
            (self(each), with_unit(each, "")) for each in sizes if self.low <= each <= self.high
        ]

    def line(self, points: Iterable[tuple[float, float]]) -> str:
        """Return sizes and probabilities as the points of an SVG line."""
        return " ".join(f"{self(size)},{_HEIGHT * (1 - share):.1f}" for size, share in points)


def report_page(result: Qualification) -> bytes:
    """Return the report."""
    trials, curve = result.trials, result.curve
    sizes = [each.size for each in trials] or [1.0]
    axis = _SizeAxis(min(sizes), max(sizes), log=not curve or curve.axis == "log")
    fitted = band = ""
    if curve:
        along = (np.geomspace if axis.log else np.linspace)(min(sizes), max(sizes), 200)
        fitted = axis.line(zip(along.tolist(), curve.at(along).tolist(), strict=True))
        band = axis.line(confidence_band(trials, curve))
    classes = defaultdict(list)
    for each in trials:
        classes[each.label].append(each)
    misses = sorted((each for each in trials if not each.hit), key=lambda each: -each.size)
    page = reporting.template("qualification.html", __package__).render(
        result=result,
        width=_WIDTH,
        height=_HEIGHT,
        axis=axis,
        fitted=fitted,
        band=band,
        marks={
            hit: sorted({axis(t.size) for t in trials if t.hit == hit}) for hit in (True, False)
        },
        by_size=_by_size(trials, result.unit),
        by_class=[_group(name, own) for name, own in sorted(classes.items()) if name],
        misses=misses[:_MISSES_LISTED],
        percent=percent,
        part_name=_part_name,
    )
    return page.encode(errors="backslashreplace")


def _part_name(trial: Trial) -> str:
    """Return a trial's part, unless that only stands for its image or its row."""
    alone = trial.part == trial.place or re.fullmatch(r"[0-9a-f]{32}", trial.part)
    return "" if alone or not splitting.is_part(trial.part) else trial.part


def _group(name: str, trials: Sequence[Trial]) -> _Group:
    return _Group(name, float(np.median([each.size for each in trials])), found_rate(trials))


def _by_size(trials: Sequence[Trial], unit: str) -> list[_Group]:
    """Return the trials in ranges of size that hold about as many each."""
    sizes, bins = sorted(each.size for each in trials), defaultdict(list)
    count = min(_BINS, max(1, len(sizes) // _BINS))
    for each, rank in zip(trials, np.searchsorted(sizes, [t.size for t in trials]), strict=True):
        bins[int(rank) * count // len(sizes)].append(each)
    groups = []
    for _, own in sorted(bins.items()):
        least, most = min(each.size for each in own), max(each.size for each in own)
        start = f"{with_unit(least, '')} to " if least < most else ""
        groups.append(_group(f"{start}{with_unit(most, unit)}", own))
    return groups
