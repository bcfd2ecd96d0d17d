"""Gathering a part's views into one verdict."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

from xrayprep import splitting
from xrayprep.errors import UsageError, counted
from xrayprep_detector.inspection.acceptance import Verdict
from xrayprep_detector.inspection.history import exposure_of
from xrayprep_detector.inspection.record import ImageEntry

DICONDE = "diconde"

_REMEMBERED = 1000
"""How many of the latest parts are known again if a further view of them comes."""


@dataclass(frozen=True)
class Parts:
    """How images are gathered into parts, each of which gets one verdict.

    Attributes:
        group_by: What names a part: `folder`, a pattern whose captures do, or `diconde` for the
            component ID, which is also the default. With `none`, each image is a part.
        views: How many different views a part must have, no fewer and no more.
        wait: In a stream, the seconds after its latest view at which a part is given up.

    Raises:
        UsageError: A value is out of range, or the pattern is malformed.
    """

    group_by: str | None = None
    views: int | None = None
    wait: float = 300

    def __post_init__(self) -> None:
        if self.views is not None and self.views < 1:
            raise UsageError(f"--views must be at least 1, not {self.views}")
        if not 0 < self.wait < math.inf:
            raise UsageError(f"--wait must be above 0, not {self.wait}")
        if self.group_by == "none" and (self.views or 1) > 1:
            raise UsageError("with --group-by none, no part can have several --views")
        self.name_of("", None)

    @cached_property
    def by_name(self) -> bool:
        """Whether the paths tell the parts, and so a path also tells one view from another."""
        return self.group_by not in (None, DICONDE, "auto")

    def name_of(self, name: str, component: str | None) -> str | None:
        """Return the part of an image with this relative path and DICONDE ID, if it has one."""
        return splitting.part_key(str(self.group_by))(name) if self.by_name else component

    def mix_ups(self, stated: Sequence[str | None], name: str | None) -> list[str]:
        """Return why images that came as one part may not be so, given the part that each names."""
        known = list(dict.fromkeys(filter(None, stated)))
        if len(known) > 1:
            return [f"its images are of different parts: {', '.join(known)}"]
        # Unless it was asked for, a component ID may be spelt otherwise than a line's names.
        if self.group_by in (None, "none"):
            return []
        if name:
            return [f"its images are of the part {each}" for each in known if each != name]
        return [self.why_nameless()] if None in stated and len(stated) > 1 else []

    def why_nameless(self) -> str:
        """Return why an image belongs to no part."""
        if self.by_name:
            return "its part is not known: its name does not match --group-by"
        return "its part is not known: it has no DICONDE component ID; give --group-by"


def combine(verdicts: Iterable[Verdict], doubts: Sequence[str] = ()) -> Verdict:
    """Return a part's verdict from those of its views.

    Args:
        verdicts: One rejected view rejects the part, and otherwise one in doubt holds it back.
        doubts: Why these may not be all of its views, or not its own. It is then undecided.
    """
    worst = sorted(verdicts, key=lambda each: ("reject", "undecided", "pass").index(each.result))
    reasons = (*doubts, *(reason for each in worst for reason in each.reasons))
    return Verdict("undecided" if doubts or not worst else worst[0].result, reasons)


@dataclass
class OpenPart:
    """The images of a part that has no verdict yet.

    Attributes:
        name: The part.
        images: What has come, repeats included.
        doubts: What is already known against it.
        touched: When its latest image came, by the monotonic clock.
    """

    name: str
    images: list[ImageEntry] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    touched: float = field(default_factory=time.monotonic)

    def repeats(self, by_path: bool) -> list[str]:
        """Return a remark for each image that shows nothing new, and so counts as no view."""
        remarks = []
        first: dict[tuple[str, str], ImageEntry] = {}
        for image in self.images:
            picture = image.pixels and exposure_of(image.pixels)
            marks = {"picture": picture, "view": image.view, "file": by_path and image.path}
            own = [(kind, mark) for kind, mark in marks.items() if mark]
            if same := next((each for each in own if each in first), None):
                remarks.append(f"{_name(image)} is the same {same[0]} as {_name(first[same])}")
            # A repeat does not use up its name, under which the true view may yet come.
            for each in own[:1] if same else own:
                first.setdefault(each, image)
        return remarks

    def count(self, by_path: bool) -> int:
        """Return the number of different views."""
        return len(self.images) - len(self.repeats(by_path))

    def verdict(self, views: int | None, by_path: bool, required: Sequence[str]) -> Verdict:
        """Return its verdict, if it must have this many views and these reference views."""
        doubts, count = list(self.doubts), self.count(by_path)
        if views and count < views:
            doubts += [f"a view is missing: {count} of {views} came", *self.repeats(by_path)]
        elif views and count > views:
            doubts.append(f"it has too many views: {count} came, but a part has {views}")
        shown = {each.view for each in self.images}
        # A frame that could not be aligned may be the missing view, and is a doubt by itself.
        if None not in shown:
            doubts += [f"the view {each} is missing" for each in required if each not in shown]
        if any(each.settings != self.images[0].settings for each in self.images):
            doubts.append(
                "its views were judged with different models, thresholds, limits or options"
            )
        return combine(map(_own_verdict, self.images), doubts)


class Gatherer:
    """The parts whose views are coming. It holds only those, and the names of the latest others."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._open: dict[str, OpenPart] = {}
        self._answered: dict[str, None] = {}

    def add(self, image: ImageEntry) -> OpenPart:
        """Give an image to its part, and return that."""
        part = self._open.pop(image.part, None) or OpenPart(image.part)
        part.images.append(image)
        part.touched = time.monotonic()
        self._open[image.part] = part
        return part

    def is_complete(self, part: OpenPart) -> bool:
        """Return whether a part has all the views that it must have."""
        return part.count(self._parts.by_name) >= (self._parts.views or math.inf)

    def take(self, part: OpenPart) -> OpenPart:
        """Return a part that is to get its verdict. A further image of it starts anew."""
        del self._open[part.name]
        if part.name in self._answered and self._parts.views and not self.is_complete(part):
            late = counted(len(part.images), "more image")
            part.doubts.append(f"it already had a verdict, and then {late} came")
        self._answered.pop(part.name, None)
        self._answered[part.name] = None
        if len(self._answered) > _REMEMBERED:
            del self._answered[next(iter(self._answered))]
        return part

    def waiting(self) -> list[OpenPart]:
        """Return the open parts, the longest untouched first."""
        return list(self._open.values())

    def overdue(self) -> OpenPart | None:
        """Return a part whose next view has not come in time, if there is one."""
        oldest = next(iter(self._open.values()), None)
        late = oldest and time.monotonic() - oldest.touched > self._parts.wait
        return oldest if late and self._parts.views else None


def _own_verdict(image: ImageEntry) -> Verdict:
    reasons = tuple(f"{_name(image)}: {each}" for each in image.reasons)
    return Verdict(image.verdict or "undecided", reasons)


def _name(image: ImageEntry) -> str:
    return PurePath(image.path).name
