"""Passing or rejecting an image, by the customer's limits on its defects."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import force_setattr, replace

from xrayprep.errors import UsageError, near_match
from xrayprep.images import Pixels, Spacing
from xrayprep.text import StrPath, read_toml
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.bounds import Bounds, ClassLimits, Rule, ZoneLimits, from_table
from xrayprep_detector.inspection.breaches import Breach, Check, Defect
from xrayprep_detector.inspection.extents import at_their_largest
from xrayprep_detector.inspection.zones import (
    ELSEWHERE,
    Layout,
    PlacedZone,
    Reference,
    UnalignedError,
    lay_out,
    load_references,
)

__all__ = ["Assessment", "ClassLimits", "Limits", "Verdict", "ZoneLimits", "load_limits"]

Result: TypeAlias = Literal["pass", "reject", "undecided"]

_LARGER = "a defect may be longer than its outline shows, and would then break a limit"


class Verdict(NamedTuple):
    """What becomes of a part, and why. `undecided` means that it could not be judged."""

    result: Result
    reasons: tuple[str, ...] = ()


class Assessment(msgspec.Struct, frozen=True):
    """The verdict on one image, and what it rests on.

    Attributes:
        verdict: Whether it is within the limits.
        view: The name of the reference picture that it shows, if there are any.
        zones: That picture's zones, where they lie in this image.
        breaches: The limits that it breaks.
    """

    verdict: Verdict
    view: str | None = None
    zones: tuple[PlacedZone, ...] = ()
    breaches: tuple[Breach, ...] = ()


class Limits(Rule, frozen=True, kw_only=True, dict=True):
    """What an image may have and still pass. A defect to which no limit applies rejects it.

    Sizes have their unit, as in `1.5mm` or `12px`, and areas too, as in `3mm2` or `80px2`.

    Attributes:
        max_diameter: The largest diameter of a circle with a defect's area.
        max_length: The greatest distance between two points of a defect.
        max_area: The largest area of a defect.
        max_size: The longer side of a defect's box, or the length of its outline if that is more.
        max_count: The most defects, of all classes together.
        max_porosity: The largest share of a square that defects may cover, as in `3%`.
        reference_square: The side of that square.
        min_spacing: Defects are one cluster, which is measured and counted as one defect, if
            their gap is less than this many diameters of the smaller one.
        max_clusters: The most clusters.
        ignore_below: Defects of a smaller size do not count, unless they are over a size limit.
        classes: Further limits by class name.
        zones: Further limits by zone name. `elsewhere` is what no zone covers.
        references: A LabelMe file with zones drawn on a picture, or a folder with one per view.
        max_turn: The degrees by which a part may be turned against its reference picture.

    Raises:
        UsageError: A setting is out of range or lacks another, the references cannot be read, or
            the zones that are drawn are not those that have limits.
    """

    zones: dict[str, ZoneLimits] = msgspec.field(default_factory=dict)
    references: StrPath | None = None
    max_turn: float = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.max_turn <= 180:
            raise UsageError(f"max-turn is from 0 to 180 degrees, not {self.max_turn}")
        for rule in (self, *self.zones.values()):
            self._check_needs(rule)
        if self.references is not None:
            force_setattr(self, "references", os.fspath(self.references))
        elif self.zones:
            raise UsageError("zones need `references`: the LabelMe files in which they are drawn")
        self._check_zones()

    @functools.cached_property
    def _views(self) -> tuple[Reference, ...]:
        return () if self.references is None else load_references(self.references)

    @property
    def view_names(self) -> tuple[str, ...]:
        """The names of the reference pictures."""
        return tuple(view.name for view in self._views)

    def _check_needs(self, rule: Rule) -> None:
        """Refuse a limit that lacks the setting by which it is measured."""
        for label, table in ((None, rule), *rule.classes.items()):
            tables = table, rule, self.classes.get(label or "", self), self
            if table.max_porosity and not any(each.reference_square for each in tables):
                raise UsageError('max-porosity needs a reference-square, such as "10mm"')
            spaced = (*rule.tables(), *self.tables()) if label is None else tables
            if table.max_clusters is not None and not any(each.min_spacing for each in spaced):
                raise UsageError("max-clusters needs a min-spacing, which says what a cluster is")

    def _check_zones(self) -> None:
        drawn = {name: view for view in self._views for name in view.zones}
        for name in sorted(drawn.keys() - self.zones.keys() - {ELSEWHERE}):
            raise UsageError(
                f"{drawn[name].path} has the zone {name!r}{near_match(name, list(self.zones))}, "
                f"which has no limits; add [zones.{name}]"
            )
        for name in sorted(self.zones.keys() - drawn.keys() - {ELSEWHERE}):
            hint = near_match(name, [*drawn, ELSEWHERE])
            raise UsageError(f"the zone {name!r}{hint} is not drawn in {self.references}")

    def _tables(self) -> Iterator[Bounds]:
        return (table for rule in (self, *self.zones.values()) for table in rule.tables())

    def check_classes(self, known: Sequence[str]) -> None:
        """Raise `UsageError` if a limit names a class that the model could never report."""
        for name in (name for rule in (self, *self.zones.values()) for name in rule.classes):
            if name not in known:
                raise UsageError(
                    f"a limit names the class {name!r}{near_match(name, known)}, "
                    f"but the model has only {', '.join(known)}"
                )

    def as_json(self) -> dict[str, Any]:
        """Return the settings as a file spells them, and the hashes of each view's two files."""
        views = {view.name: view.digests for view in self._views}
        return dict(msgspec.to_builtins(self)) | ({"views": views} if views else {})

    def assess(
        self,
        detections: Sequence[Detection],
        pixels: Pixels,
        spacing: Spacing | None,
        *,
        doubts: Sequence[str] = (),
        exact: bool = False,
    ) -> Assessment:
        """Return the verdict on an image that was read.

        Args:
            detections: Its defects; with a pixel size, they have their measures in millimetres.
            pixels: The grey image, on which the zones are laid out.
            spacing: Its pixel size, if that is known.
            doubts: Why it may have defects that were not reported. With any, it cannot pass.
            exact: The outlines are known to be whole, as those of labels are.
        """
        if not spacing and any(q.in_mm for t in self._tables() for q in t.quantities().values()):
            reason = "a limit is in mm, but the pixel size is not known; give --pixel-size"
            return Assessment(Verdict("undecided", (reason,)))
        try:
            layouts = lay_out(self._views, pixels, spacing, self.max_turn)
        except UnalignedError as error:
            return Assessment(Verdict("undecided", (str(error), *doubts)))
        defects = [Defect(at, each) for at, each in enumerate(detections)]
        first = next(layouts)
        breaches = self._under(first, defects, spacing)

        def answer(result: Result, *reasons: str) -> Assessment:
            verdict = Verdict(result, reasons)
            return Assessment(verdict, first.view, first.placed(detections), tuple(breaches))

        # A part is scrapped for what was measured, but passes only with what it may be.
        largest = defects if breaches or exact else at_their_largest(detections, spacing)
        readings = [defects] if largest == defects else [defects, largest]
        cases = ((each, reading) for each in chain([first], layouts) for reading in readings)
        for layout, reading in islice(cases, 1, None if defects else 1):
            if bool(other := self._under(layout, reading, spacing)) != bool(breaches):
                shown = layout if other else first
                breaches = breaches or other
                doubt = _LARGER if layout is first else layout.doubt
                doubted = answer("undecided", doubt, *(each.reason for each in breaches), *doubts)
                return replace(doubted, zones=shown.placed(detections))
        if breaches:
            return answer("reject", *(each.reason for each in breaches))
        doubts = [*self._unseen(first, detections), *doubts]
        return answer("undecided" if doubts else "pass", *doubts)

    def _unseen(self, layout: Layout, detections: Sequence[Detection]) -> Iterator[str]:
        """Yield why an image may not show all of the part that the zones were drawn for."""
        for name in layout.cut_off:
            if not self._zone(name).ignore:
                yield f"much of zone {name} lies outside the image"
        if not layout.odd:
            return
        # Defects and lettering are no part of the design.
        known = [region for name, region in layout.zones.items() if self._zone(name).ignore]
        known += [each.region for each in detections]
        for square in layout.odd:
            if not any(map(square.intersects, known)):
                x, y = square.centroid.coords[0]
                yield (
                    f"it differs from the reference picture {layout.view} near {x:.0f}, {y:.0f}: "
                    "it is another part, or something is in the beam"
                )
                return

    def _zone(self, name: str) -> ZoneLimits:
        return self.zones.get(name) or ZoneLimits()

    def _under(
        self, layout: Layout, defects: Sequence[Defect], spacing: Spacing | None
    ) -> list[Breach]:
        """Return the limits that are broken if the zones lie as in one layout."""
        breaches = self._breaches(layout, defects, spacing)
        # A crack must not pass because it looks a little more like a pore.
        seconds = [Defect(at, each) for at, first in defects for each in first.runners_up]
        if breaches or not seconds:
            return breaches
        return [
            replace(each, reason=f"{each.reason}, with runners-up")
            for each in self._breaches(layout, [*defects, *seconds], spacing)
        ]

    def _breaches(
        self, layout: Layout, defects: Sequence[Defect], spacing: Spacing | None
    ) -> list[Breach]:
        zones: dict[str, set[int]] = {}
        for name, touching in layout.touching([each.detection for each in defects]).items():
            if not self._zone(name).ignore:
                zones[name] = {defects[number].at for number in touching}
        heeded = set().union(*zones.values())
        defects = [each for each in defects if each.at in heeded]
        breaches = list(Check(self, heeded, spacing).breaches(defects))
        for name, inside in zones.items():
            shown = name if layout.view else None
            if inside:
                breaches += Check(self._zone(name), inside, spacing, shown, self).breaches(defects)
        return breaches


def load_limits(path: StrPath) -> Limits:
    """Read limits from a TOML file, or raise `UsageError` naming the file and the setting."""
    table = read_toml(path)
    if isinstance(references := table.get("references"), str) and references:
        table["references"] = str(Path(path).parent / references.replace("\\", "/"))
    try:
        return from_table(table, Limits)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
