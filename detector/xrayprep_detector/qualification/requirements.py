"""What a customer requires, and whether the evidence shows it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xrayprep.errors import UsageError, counted
from xrayprep_detector.qualification.rates import Rate, more_without_error, percent
from xrayprep_detector.qualification.result import Check, Qualification
from xrayprep_detector.qualification.units import Size

_SIZE_FLAG = "--max-a90-95"


@dataclass(frozen=True)
class Requirements:
    """Limits on the 95% bounds, so that too little evidence fails as a poor detector does.

    Attributes:
        max_a90_95: A size such as `"1.5mm"`. A bare number has the unit of the flaws.
        min_found: The share of defects that must be found.
        max_rejected: The share of sound parts that may fail to pass.
        max_passed: The share of defective parts that may pass.

    Raises:
        UsageError: A value is out of range.
    """

    max_a90_95: str | float | None = None
    min_found: float | None = None
    max_rejected: float | None = None
    max_passed: float | None = None

    def __post_init__(self) -> None:
        if self.max_a90_95 is not None:
            Size.parse(self.max_a90_95, _SIZE_FLAG)
        for name in ("min_found", "max_rejected", "max_passed"):
            if (share := getattr(self, name)) is not None and not 0 < share < 1:
                flag = f"--{name.replace('_', '-')}"
                raise UsageError(f"{flag} takes a share between 0 and 1, such as 0.9, not {share}")

    def size_in(self, unit: str) -> float | None:
        """Return the required a90/95 in a unit, or raise `UsageError` if it cannot be had."""
        if self.max_a90_95 is None:
            return None
        return Size.parse(self.max_a90_95, _SIZE_FLAG).to(unit, _SIZE_FLAG)

    def check(self, result: Qualification) -> Iterator[Check]:
        """Yield the outcome of each requirement."""
        if (size := self.size_in(result.unit)) is not None:
            yield _check_size(result, size)
        if self.min_found is not None:
            yield _check_rate("found", result.found, self.min_found)
        if self.max_rejected is not None:
            yield _check_rate("sound_rejected", result.sound_rejected, self.max_rejected)
        if self.max_passed is not None:
            yield _check_rate("defective_passed", result.defective_passed, self.max_passed)


def _check_size(result: Qualification, required: float) -> Check:
    asked = f"a90/95 must be at most {result.size(required)}"
    if result.a90 is None or result.a90_95 is None:
        return Check("a90_95", required, False, f"{asked}, and the evidence gives none")
    passed, reason = result.a90_95 <= required, f"{asked}, and is {result.size(result.a90_95)}"
    if not passed and result.a90 < required:
        reason += f"; a90 is {result.size(result.a90)}, so more flaws may yet show it"
    return Check("a90_95", required, passed, reason)


_WORDS = {
    "found": ("defects found", "flaw", "without a miss"),
    "sound_rejected": ("sound parts rejected", "sound part", "without a reject"),
    "defective_passed": ("defective parts passed", "defective part", "without a pass"),
}


def _check_rate(name: str, rate: Rate, required: float) -> Check:
    what, noun, condition = _WORDS[name]
    is_lower = name == "found"
    right, needed = (rate.rate, required) if is_lower else (1 - (rate.rate or 0), 1 - required)
    more = more_without_error((right or 0) * rate.independent, rate.independent, needed)
    reason = f"{what} must be at {'least' if is_lower else 'most'} {100 * required:g}%, and "
    if rate.bound is None:
        reason += f"there is no {noun}"
    else:
        reason += f"the bound is {percent(rate.bound, up=not is_lower)}"
    if more and rate.total and (right or 0) < needed:
        reason += f"; the rate itself is {rate.rate:.1%}"
    elif more:
        reason += f"; it takes {counted(more, f'more {noun}')} {condition}"
    return Check(name, required, not more, reason)
