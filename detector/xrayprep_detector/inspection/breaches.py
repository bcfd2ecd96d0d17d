"""The limits of one zone, or of a whole image, that its defects break."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec
import shapely
from shapely.geometry.base import BaseGeometry

from xrayprep.errors import counted
from xrayprep.images import Spacing
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.bounds import (
    Bounds,
    ClassLimits,
    Quantity,
    Rule,
    SizeKind,
    quantity,
)
from xrayprep_detector.inspection.crowding import clusters, gaps, worst_square
from xrayprep_detector.measures import Ring, in_millimetres, measure, rings

_ALL = "all classes"
_NO_LIMITS = ClassLimits()


class Breach(msgspec.Struct, frozen=True):
    """One limit that is broken.

    Attributes:
        reason: All of this in words, as the verdict has it.
        zone: The zone whose limit it is, or None for one of the whole image.
        measure: What was measured.
        limit: What is allowed, such as `2 mm`.
        found: The worst that was found.
        detections: The positions of the detections that break it.
        outlines: The worst square, or the clusters, in the image's pixels.
    """

    reason: str
    zone: str | None
    measure: Literal[SizeKind, "count", "porosity", "spacing"]
    limit: str
    found: str
    detections: tuple[int, ...]
    outlines: tuple[Ring, ...] = ()


class Defect(NamedTuple):
    """A detection under one of its classes, with its position among the image's detections."""

    at: int
    detection: Detection


class Check:
    """One rule, held against an image's defects.

    Args:
        rule: The limits.
        inside: The positions of the defects that it concerns. The others may join their clusters.
        spacing: The pixel size, which must be known if a limit is in millimetres.
        zone: The name that reasons give.
        outer: For a zone, the whole image's rule. Its limits are checked apart, but what it ignores
            and what it calls a cluster or a square hold here too, unless the zone says otherwise.
    """

    def __init__(
        self,
        rule: Rule,
        inside: Collection[int],
        spacing: Spacing | None,
        zone: str | None = None,
        outer: Rule | None = None,
    ) -> None:
        self._rule, self._inside, self._spacing = rule, inside, spacing
        self._zone, self._outer = zone, outer

    def breaches(self, defects: Sequence[Defect]) -> Iterator[Breach]:
        """Yield the limits that are broken."""
        defects = [each for each in defects if not self._ignores(each.detection.label)]
        groups = self._grouped([each for each in defects if self._counts(each.detection)])
        by_class: dict[str, list[list[Defect]]] = {}
        for group in groups:
            for label in dict.fromkeys(each.detection.label for each in group):
                by_class.setdefault(label, []).append(group)
        for label, own in by_class.items():
            yield from self._too_large(label, own)
        for label, own in by_class.items():
            yield from self._too_many(label, own, self._max_count(label))
            yield from self._too_close(label, own, self._max_clusters(label))
        yield from self._too_many(_ALL, groups, self._rule.max_count)
        yield from self._too_close(_ALL, groups, self._rule.max_clusters)

        # Defects that are too small to count still take the place of metal.
        here = [each for each in defects if each.at in self._inside]
        for label, table in self._rule.classes.items():
            yield from self._porous(label, table, [d for d in here if d.detection.label == label])
        yield from self._porous(_ALL, self._rule, here)

    def _own(self, label: str) -> ClassLimits:
        return self._rule.classes.get(label, _NO_LIMITS)

    def _tables(self, label: str) -> list[Bounds]:
        """Return the tables that speak of a class, the most particular first."""
        rules = filter(None, (self._rule, self._outer))
        return [table for rule in rules for table in (rule.classes.get(label, _NO_LIMITS), rule)]

    def _sizes(self, label: str) -> dict[SizeKind, Quantity]:
        return self._rule.sizes | self._own(label).sizes

    def _min_spacing(self, label: str) -> float:
        return next((each.min_spacing for each in self._tables(label) if each.min_spacing), 0)

    def _max_count(self, label: str) -> int | None:
        """Return a class's own count, or 0 in a zone where nothing limits the class."""
        if self._outer and not any(table.limits_defects for table in self._tables(label)):
            return 0
        return self._own(label).max_count

    def _max_clusters(self, label: str) -> int | None:
        """Likewise. Without a limit on its size, a cluster of any extent would pass as one."""
        tables = self._tables(label)
        if any(table.min_spacing for table in tables[:2]):
            tables = tables[:2]  # The image's limits never meet the zone's own clusters.
        if self._outer and not any(t.sizes or t.max_clusters is not None for t in tables):
            return 0
        return self._own(label).max_clusters

    def _ignores(self, label: str) -> bool:
        named = self._outer if self._outer and label not in self._rule.classes else self._rule
        return named.classes.get(label, _NO_LIMITS).ignore

    def _counts(self, detection: Detection) -> bool:
        own, tables = self._own(detection.label), self._tables(detection.label)
        if not (text := next((each.ignore_below for each in tables if each.ignore_below), None)):
            return True
        # Only a class's own exemption outranks the general limits on size.
        limits = own.sizes if own.ignore_below else self._sizes(detection.label)
        least = quantity(text)
        return _size(detection, "size", least) >= least.value or any(
            _size(detection, kind, most) > most.value for kind, most in limits.items()
        )

    def _grouped(self, defects: Sequence[Defect]) -> list[list[Defect]]:
        """Return the clusters and the single defects that touch the zone."""
        by_place: dict[int, list[Defect]] = {}
        for each in defects:
            by_place.setdefault(each.at, []).append(each)
        least = {label: self._min_spacing(label) for label in {d.detection.label for d in defects}}
        mixed, links = self._min_spacing(_ALL), []
        if defects and (reach := max(mixed, *least.values())):
            regions = [self._on_part(each.detection.region) for each in defects]
            for one, other, gap in gaps(regions, reach):
                first, second = defects[one], defects[other]
                label = first.detection.label
                if gap < (least[label] if label == second.detection.label else mixed):
                    links.append((first.at, second.at))
        return [
            [each for at in places for each in by_place[at]]
            for places in clusters(by_place, links)
            if any(at in self._inside for at in places)
        ]

    def _on_part(self, region: BaseGeometry) -> BaseGeometry:
        return in_millimetres(region, self._spacing) if self._spacing else region

    def _too_many(
        self, label: str, groups: Sequence[Sequence[Defect]], most: int | None
    ) -> Iterator[Breach]:
        if most is not None and len(groups) > most:
            reason = self._about(label, f"{len(groups)} found, {most} allowed")
            yield Breach(reason, self._zone, "count", str(most), str(len(groups)), _places(groups))

    def _too_large(self, label: str, groups: Sequence[Sequence[Defect]]) -> Iterator[Breach]:
        for kind, most in self._sizes(label).items():
            sized = [(self._group_size(group, label, kind, most), group) for group in groups]
            if over := [(size, group) for size, group in sized if size > most.value]:
                size, worst = max(over, key=lambda each: each[0])
                found, members = _over(size, most), len(_places([worst]))
                text = f"{len(over)} over {most}{'' if kind == 'size' else f' in {kind}'}"
                text += f", up to {found}{f' in a cluster of {members}' if members > 1 else ''}"
                faulty = [group for _, group in over]
                reason, places = self._about(label, text), _places(faulty)
                yield Breach(reason, self._zone, kind, str(most), found, places, _hulls(faulty))

    def _group_size(
        self, group: Sequence[Defect], label: str, kind: SizeKind, limit: Quantity
    ) -> float:
        size = max(_size(d.detection, kind, limit) for d in group if d.detection.label == label)
        if not _is_cluster(group):
            return size
        whole = measure(_union(group), self._spacing if limit.in_mm else None)
        return max(size, whole.length if kind == "size" else getattr(whole, kind))

    def _too_close(
        self, label: str, groups: Sequence[Sequence[Defect]], most: int | None
    ) -> Iterator[Breach]:
        found = list(filter(_is_cluster, groups))
        if most is not None and len(found) > most:
            labels = {each.detection.label for group in found for each in group}
            least = max(map(self._min_spacing, labels))
            under = f"with a spacing under {least:g} × diameter"
            text = f"{counted(len(found), 'cluster')} {under}, {most} allowed"
            numbers = counted(most, "cluster"), counted(len(found), "cluster")
            reason, places = self._about(label, text), _places(found)
            yield Breach(reason, self._zone, "spacing", *numbers, places, _hulls(found))

    def _porous(self, label: str, table: Bounds, defects: Sequence[Defect]) -> Iterator[Breach]:
        if not (defects and table.max_porosity):
            return
        most = quantity(table.max_porosity, "a share")
        side = quantity(next(t.reference_square for t in self._tables(label) if t.reference_square))
        regions = [each.detection.region for each in defects]
        share, square = worst_square(
            [self._on_part(each) for each in regions] if side.in_mm else regions, side.value
        )
        if (percent := round(100 * share, 6)) > most.value:
            if side.in_mm and (pitch := self._spacing):
                square = shapely.transform(square, lambda xy: xy / (pitch.column, pitch.row))
            found = _over(percent, most)
            reason = self._about(label, f"{found} porosity in a square of {side}, {most} allowed")
            places = _places([[d for d in defects if d.detection.region.intersects(square)]])
            yield Breach(reason, self._zone, "porosity", str(most), found, places, rings(square))

    def _about(self, label: str, text: str) -> str:
        return f"{label}: {text}" if self._zone is None else f"zone {self._zone}, {label}: {text}"


def _size(detection: Detection, kind: SizeKind, limit: Quantity) -> float:
    """Return a measure of a defect in the unit of a limit."""
    if kind == "size":
        return detection.size(in_mm=limit.in_mm)
    return float(getattr(detection, f"{kind}_{limit.unit}" if limit.in_mm else kind))


def _over(value: float, limit: Quantity) -> str:
    """Return a value in as few digits as show that it is over its limit."""
    rounded = (float(f"{value:.{digits}g}") if value < 1000 else value for digits in range(3, 7))
    return str(Quantity(next((each for each in rounded if each > limit.value), value), limit.unit))


def _is_cluster(group: Sequence[Defect]) -> bool:
    return group[0].at != group[-1].at


def _union(group: Sequence[Defect]) -> BaseGeometry:
    return shapely.union_all([each.detection.region for each in group])


def _places(groups: Sequence[Sequence[Defect]]) -> tuple[int, ...]:
    return tuple(sorted({each.at for group in groups for each in group}))


def _hulls(groups: Sequence[Sequence[Defect]]) -> tuple[Ring, ...]:
    hulls = (_union(group).convex_hull for group in groups if _is_cluster(group))
    return tuple(ring for hull in hulls for ring in rings(hull))
