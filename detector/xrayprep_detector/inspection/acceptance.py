"""Passing or rejecting a part, by limits on its defects' class, size and number."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from xrayprep.errors import UsageError, near_match
from xrayprep.text import StrPath, read_toml
from xrayprep_detector.inference.results import Detection

_LENGTH = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(mm|px)\s*")
_SIZE = str, 'a size with its unit, in quotes, such as "1.5mm" or "12px"'
_SETTINGS: dict[str, tuple[type, str]] = {
    "max-size": _SIZE,
    "ignore-below": _SIZE,
    "max-count": (int, "a whole number without quotes"),
    "ignore": (bool, "true or false without quotes"),
    "classes": (dict, "tables"),
}
_B = TypeVar("_B", bound="_Bounds")


class Verdict(NamedTuple):
    """What becomes of a part, and why. `undecided` means that it could not be judged."""

    result: Literal["pass", "reject", "undecided"]
    reasons: tuple[str, ...] = ()


class _Length(NamedTuple):
    value: float
    unit: str

    def __str__(self) -> str:
        return f"{self.value:g} {self.unit}"

    def of(self, detection: Detection) -> _Length:
        """Return the longer side of a detection's box, in this length's unit."""
        if self.unit == "px":
            return _Length(max(detection.bbox[2:]), "px")
        assert detection.size_mm
        return _Length(max(detection.size_mm), "mm")


def _length(text: str) -> _Length:
    if not (parts := _LENGTH.fullmatch(str(text))):
        raise UsageError(f"a size is a number with its unit, such as 1.5mm or 12px, not {text!r}")
    return _Length(float(parts[1]), parts[2])


class _Bounds(
    msgspec.Struct, frozen=True, kw_only=True, rename="kebab", forbid_unknown_fields=True
):
    max_size: str | None = None
    max_count: int | None = None
    ignore_below: str | None = None

    def __post_init__(self) -> None:
        self._lengths()
        if self.max_count is not None and not self.max_count >= 0:
            raise UsageError(f"a count is 0 or more, not {self.max_count}")

    def _lengths(self) -> list[_Length]:
        return [_length(each) for each in (self.max_size, self.ignore_below) if each is not None]


class ClassLimits(_Bounds, frozen=True, kw_only=True):
    """The limits of one class. Its sizes replace the general ones; both counts hold.

    Attributes:
        max_size: As in `Limits`.
        max_count: The most defects of this class in an image.
        ignore_below: As in `Limits`.
        ignore: Its defects neither count nor reject.
    """

    ignore: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore and (self.max_size, self.max_count) != (None, None):
            raise UsageError("a class that is ignored cannot have a limit too")


class Limits(_Bounds, frozen=True, kw_only=True):
    """What a part may have and still pass. A defect to which no size or count applies rejects it.

    A size is the longer side of a box, with its unit: `1.5mm` or `12px`.

    Attributes:
        max_size: The largest defect that may pass.
        max_count: The most defects in an image, of all classes together.
        ignore_below: Smaller defects neither count nor reject, unless they are over `max_size`.
        classes: Further limits by class name.

    Raises:
        UsageError: A size has no unit, or a count is negative.
    """

    classes: dict[str, ClassLimits] = {}

    def check_classes(self, known: Sequence[str]) -> None:
        """Raise `UsageError` if a limit names a class that the model could never report."""
        for name in self.classes:
            if name not in known:
                raise UsageError(
                    f"a limit names the class {name!r}{near_match(name, known)}, "
                    f"but the model has only {', '.join(known)}"
                )

    def judge(
        self, detections: Sequence[Detection], *, scaled: bool, doubts: Sequence[str] = ()
    ) -> Verdict:
        """Return the verdict on an image that was read.

        Args:
            detections: Its defects.
            scaled: Its pixel size is known, and so the detections have a `size_mm`.
            doubts: Why it may have defects that were not reported. With any, it cannot pass.
        """
        sizes = [size for each in (self, *self.classes.values()) for size in each._lengths()]
        if not scaled and any(size.unit == "mm" for size in sizes):
            reason = "a limit is in mm, but the pixel size is not known; give --pixel-size"
            return Verdict("undecided", (reason,))
        if reasons := self._broken([(each,) for each in detections]):
            return Verdict("reject", reasons)
        # A crack must not pass because it looks a little more like a pore.
        if reasons := self._broken([(each, *each.runners_up) for each in detections]):
            return Verdict("reject", tuple(f"{each}, with runners-up" for each in reasons))
        return Verdict("undecided" if doubts else "pass", tuple(doubts))

    def _broken(self, defects: Sequence[Sequence[Detection]]) -> tuple[str, ...]:
        """Return the limits that these defects break, each under all its classes."""
        by_defect = [list(filter(self._counts, classes)) for classes in defects]
        counted = [each for classes in by_defect for each in classes]
        reasons = [*self._too_large(counted), *self._too_many(counted)]
        if self.max_count is not None and (count := sum(map(bool, by_defect))) > self.max_count:
            reasons.append(f"all classes: {count} found, {self.max_count} allowed")
        return tuple(reasons)

    def _own(self, label: str) -> ClassLimits:
        return self.classes.get(label) or ClassLimits()

    def _counts(self, detection: Detection) -> bool:
        own = self._own(detection.label)
        if own.ignore or not (text := own.ignore_below or self.ignore_below):
            return not own.ignore
        least = _length(text)
        # Only a class's own exemption outranks the general limit on size.
        limit = own.max_size or (None if own.ignore_below else self.max_size)
        too_large = limit is not None and (most := _length(limit)).of(detection) > most
        return too_large or least.of(detection) >= least

    def _too_large(self, counted: Sequence[Detection]) -> list[str]:
        reasons = []
        for label in dict.fromkeys(each.label for each in counted):
            if text := self._own(label).max_size or self.max_size:
                most = _length(text)
                sizes = [most.of(each) for each in counted if each.label == label]
                if over := [size for size in sizes if size > most]:
                    reasons.append(f"{label}: {len(over)} over {most}, up to {max(over)}")
        return reasons

    def _too_many(self, counted: Sequence[Detection]) -> list[str]:
        reasons = []
        for label, count in Counter(each.label for each in counted).items():
            own = self._own(label)
            most = own.max_count
            if (most, own.max_size, self.max_count, self.max_size) == (None,) * 4:
                most = 0
            if most is not None and count > most:
                reasons.append(f"{label}: {count} found, {most} allowed")
        return reasons


def load_limits(path: StrPath) -> Limits:
    """Read limits from a TOML file, or raise `UsageError` naming the file and the setting."""
    table = read_toml(path)
    try:
        return _limits(table)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _limits(table: dict[str, Any]) -> Limits:
    classes = table.get("classes", {})
    if not (isinstance(classes, dict) and all(isinstance(v, dict) for v in classes.values())):
        raise UsageError("a class's limits go under a heading such as [classes.pore]")
    for name, own in classes.items():
        try:
            _checked(own, ClassLimits)
        except UsageError as error:
            raise UsageError(f"under [classes.{name}], {error}") from None
    return _checked(table, Limits)


def _checked(table: dict[str, Any], kind: type[_B]) -> _B:
    """Return a table as limits, or say which of its settings is wrong."""
    known = kind.__struct_encode_fields__
    for key, value in table.items():
        if key not in known:
            hint = near_match(key, known)
            if not hint and isinstance(value, dict):
                hint = f" (did you mean [classes.{key}]?)"
            raise UsageError(f"unknown setting {key!r}{hint}; there are {', '.join(known)}")
        wanted, example = _SETTINGS[key]
        if type(value) is not wanted:
            raise UsageError(f"{key} takes {example}, not {value!r}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise UsageError(str(error)) from None
