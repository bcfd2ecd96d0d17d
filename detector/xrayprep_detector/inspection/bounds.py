"""The tables of a limits file: what a class, a zone or a whole image may have."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec

from xrayprep.errors import UsageError, near_match

SizeKind: TypeAlias = Literal["size", "diameter", "length", "area"]
SIZE_KINDS: tuple[SizeKind, ...] = ("size", "diameter", "length", "area")

_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(\S+)\s*")
_UNITS = {
    "a size": (("mm", "px"), "1.5mm or 12px"),
    "an area": (("mm2", "px2"), "3mm2 or 80px2"),
    "a share": (("%",), "2.5%"),
}
_QUANTITIES = {
    **dict.fromkeys(("max-size", "max-diameter", "max-length"), "a size"),
    **dict.fromkeys(("ignore-below", "reference-square"), "a size"),
    "max-area": "an area",
    "max-porosity": "a share",
}
_SETTINGS: dict[str, tuple[tuple[type, ...], str]] = {
    **{
        key: ((str,), f"{kind} with its unit, in quotes, such as {_UNITS[kind][1]}")
        for key, kind in _QUANTITIES.items()
    },
    **dict.fromkeys(("max-count", "max-clusters"), ((int,), "a whole number without quotes")),
    **dict.fromkeys(("min-spacing", "max-turn"), ((int, float), "a number without quotes")),
    "ignore": ((bool,), "true or false without quotes"),
    "references": ((str,), "a path in quotes"),
}
_B = TypeVar("_B", bound="Bounds")


class Quantity(NamedTuple):
    """A number with its unit."""

    value: float
    unit: str

    def __str__(self) -> str:
        return f"{self.value:g}%" if self.unit == "%" else f"{self.value:g} {self.unit}"

    @property
    def in_mm(self) -> bool:
        """Whether it takes a pixel size to measure this."""
        return self.unit.startswith("mm")


@functools.lru_cache(maxsize=256)
def quantity(text: str, kind: str = "a size") -> Quantity:
    """Read `a size`, `an area` or `a share`, or raise `UsageError`."""
    units, example = _UNITS[kind]
    parts = _QUANTITY.fullmatch(str(text).replace("²", "2").replace("^2", "2"))
    if not (parts and parts[2] in units):
        raise UsageError(f"{kind} is a number with its unit, such as {example}, not {text!r}")
    return Quantity(float(parts[1]), parts[2])


class Bounds(msgspec.Struct, frozen=True, kw_only=True, rename="kebab", omit_defaults=True):
    """The settings that every table has; `Limits` describes them."""

    max_size: str | None = None
    max_diameter: str | None = None
    max_length: str | None = None
    max_area: str | None = None
    max_count: int | None = None
    max_porosity: str | None = None
    reference_square: str | None = None
    min_spacing: float | None = None
    max_clusters: int | None = None
    ignore_below: str | None = None

    def __post_init__(self) -> None:
        stated = self.quantities()
        for count in (self.max_count, self.max_clusters):
            if count is not None and not count >= 0:
                raise UsageError(f"a count is 0 or more, not {count}")
        if self.min_spacing is not None and not 0 < self.min_spacing < math.inf:
            raise UsageError(f"min-spacing is a number of diameters over 0, not {self.min_spacing}")
        if "reference-square" in stated and not stated["reference-square"].value:
            raise UsageError("reference-square must be larger than 0")

    def quantities(self) -> dict[str, Quantity]:
        """Return those of its settings that have a unit, by their names in a file."""
        texts = {key: getattr(self, key.replace("-", "_")) for key in _QUANTITIES}
        return {key: quantity(t, _QUANTITIES[key]) for key, t in texts.items() if t is not None}

    @property
    def sizes(self) -> dict[SizeKind, Quantity]:
        """Its limits on a single defect."""
        stated = self.quantities()
        return {kind: stated[f"max-{kind}"] for kind in SIZE_KINDS if f"max-{kind}" in stated}

    @property
    def limits_defects(self) -> bool:
        """Whether it says how large or how many the defects may be."""
        return bool(self.sizes) or (self.max_count, self.max_porosity) != (None, None)

    def _check_ignored(self, what: str) -> None:
        if self.limits_defects or (self.min_spacing, self.max_clusters) != (None, None):
            raise UsageError(f"{what} that is ignored cannot have a limit too")


class ClassLimits(Bounds, frozen=True, kw_only=True):
    """The limits of one class, with the settings of `Limits`.

    Its sizes and spacing replace the general ones. Counts and porosity hold beside them.

    Attributes:
        ignore: Its defects neither count nor reject.
    """

    ignore: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore:
            self._check_ignored("a class")


class Rule(Bounds, frozen=True, kw_only=True):
    """General limits, and those of single classes."""

    classes: dict[str, ClassLimits] = {}

    def tables(self) -> Iterator[Bounds]:
        """Yield itself and its classes' limits."""
        yield self
        yield from self.classes.values()


class ZoneLimits(Rule, frozen=True, kw_only=True):
    """The limits of one zone, with the settings of `Limits`. They hold beside the image's.

    What the image's limits ignore, their `min_spacing` and their `reference_square` hold in the
    zone too, unless it has its own.

    Attributes:
        classes: Further limits by class name.
        ignore: Defects that lie wholly in it neither count nor reject.
    """

    ignore: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for table in self.tables() if self.ignore else ():
            table._check_ignored("a zone")


def from_table(table: dict[str, Any], kind: type[_B], heading: str = "") -> _B:
    """Return a TOML table as limits, or raise `UsageError` saying which setting is wrong.

    Args:
        table: Its settings, and the tables in it.
        kind: What it is.
        heading: Where it stands, such as `zones.hub.`; empty at the top of the file.
    """
    known, settings = kind.__struct_encode_fields__, dict(table)
    inner: dict[str, type[Bounds]] = {"classes": ClassLimits, "zones": ZoneLimits}
    for key in inner.keys() & table.keys() & set(known):
        named = table[key]
        if not (isinstance(named, dict) and all(isinstance(v, dict) for v in named.values())):
            example = "classes.pore" if key == "classes" else "zones.hub"
            raise UsageError(f"the limits of {key} go under a heading such as [{heading}{example}]")
        settings[key] = {
            name: from_table(own, inner[key], f"{heading}{key}.{name}.")
            for name, own in named.items()
        }
    try:
        for key, value in table.items():
            if key not in known:
                hint = near_match(key, list(inner) if isinstance(value, dict) else known)
                if not hint and isinstance(value, dict) and "classes" in known:
                    hint = f" (did you mean [{heading}classes.{key}]?)"
                raise UsageError(f"unknown setting {key!r}{hint}; there are {', '.join(known)}")
            if key in _SETTINGS and type(value) not in _SETTINGS[key][0]:
                raise UsageError(f"{key} takes {_SETTINGS[key][1]}, not {value!r}")
        return kind(**{key.replace("-", "_"): value for key, value in settings.items()})
    except UsageError as error:
        if not heading:
            raise
        raise UsageError(f"under [{heading[:-1]}], {error}") from None
