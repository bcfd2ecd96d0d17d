"""The units that flaw sizes come in."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from xrayprep.errors import UsageError

_MILLIMETRES = {"mm": 1.0, "cm": 10.0, "µm": 0.001, "in": 25.4, "mil": 0.0254}
_SPELLINGS = {
    "mm": "mm|millimet(?:re|er)s?",
    "cm": "cm|centimet(?:re|er)s?",
    "µm": "[µμu]m|microns?|micromet(?:re|er)s?",
    "mil": "mils?",
    "px": "px|pixels?",
    "in": "inch(?:es)?|in",  # Last, for `size in mm`.
}


class Size(NamedTuple):
    """A size that a user asked for. Without a unit, it has that of the flaws."""

    value: float
    unit: str

    @classmethod
    def parse(cls, given: str | float, flag: str) -> Size:
        """Read a size such as `1.5mm`, or raise `UsageError` naming the flag."""
        number, unit = split_unit(str(given))
        try:
            if 0 < (value := float(number)) < math.inf:
                return cls(value, unit)
        except ValueError:
            pass
        raise UsageError(f"{flag} takes a size above 0, such as 1.5mm or 12px, not {given!r}")

    def to(self, unit: str, flag: str) -> float:
        """Return it in another unit, or raise `UsageError` if the two cannot be compared."""
        if self.unit in ("", unit):
            return self.value
        if self.unit in _MILLIMETRES and unit in _MILLIMETRES:
            return self.value * _MILLIMETRES[self.unit] / _MILLIMETRES[unit]
        own = f"are in {unit}" if unit else "name no unit; put it in the table's header"
        hint = "; give --pixel-size" if unit == "px" else ""
        raise UsageError(f"{flag} is in {self.unit}, but the flaws' sizes {own}{hint}")


def unit_in(text: str) -> str:
    """Return the unit that a header such as `Length (mm)` names, or an empty string."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text).lower())
    named = (unit for unit, own in _SPELLINGS.items() for word in words if re.fullmatch(own, word))
    return next(named, "")


def split_unit(text: str) -> tuple[str, str]:
    """Return the number and the unit of `1.5 mm`; anything else is all number."""
    number = re.sub(r"[^\W\d_]{1,12}$", "", text)
    unit = unit_in(text[len(number) :])
    return (number.strip(), unit) if unit else (text, "")


def with_unit(size: float, unit: str) -> str:
    """Return a size as messages and the report show it."""
    digits = np.format_float_positional(size, 4, fractional=False, trim="-")
    return f"{digits} {unit}".strip()
