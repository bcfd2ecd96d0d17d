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
from xrayprep_detector.measures import Outline, in_millimetres, measure, rings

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
    outlines: tuple[Outline, ...] = ()


class Defect(NamedTuple):
    """A detection under one of its classes, with its position among the image's detections."""

    at: int
    detection: Detection


class Check:
    """One rule, held against an image's defects.

    Args:
        rule: The limits.
        zone: Their zone's name, or None if they are the whole image's.
        inside: The positions of the defects that touch the zone. The others may join its clusters.
        spacing: The pixel size, which must be known if a limit is in millimetres.
        square: The reference square for a table that names none.
    """

    def __init__(
        self,
        rule: Rule,
        zone: str | None,
        inside: Collection[int],
        spacing: Spacing | None,
        square: str | None,
    ) -> None:
        self._rule, self._zone, self.inside = rule, zone, inside
        self._spacing, self._square = spacing, rule.reference_square or square

    def provides_for(self, detection: Detection) -> bool:
        """Return whether the rule limits a defect or ignores it; if not, it is silent on it."""
        tables = self._rule, self._own(detection.label)
        return any(table.limits_defects for table in tables) or not self._counts(detection)

    def breaches(self, defects: Sequence[Defect]) -> Iterator[Breach]:
        """Yield the limits that are broken."""
        groups = self._grouped([each for each in defects if self._counts(each.detection)])
        by_class: dict[str, list[list[Defect]]] = {}
        for group in groups:
            for label in dict.fromkeys(each.detection.label for each in group):
                by_class.setdefault(label, []).append(group)
        for label, own in by_class.items():
            yield from self._too_large(label, own)
        for label, own in by_class.items():
            table = self._own(label)
            # Without a limit on its size, a cluster of any extent would pass as one defect.
            free = self._sizes(label) or self._rule.max_clusters is not None
            most = 0 if table.max_clusters is None and not free else table.max_clusters
            yield from self.too_many(label, own, table.max_count)
            yield from self._too_close(label, own, most)
        yield from self.too_many(_ALL, groups, self._rule.max_count)
        yield from self._too_close(_ALL, groups, self._rule.max_clusters)

        # Defects that are too small to count still take the place of metal.
        here = [each for each in defects if each.at in self.inside]
        for label, table in self._rule.classes.items():
            yield from self._porous(label, table, [d for d in here if d.detection.label == label])
        heeded = [each for each in here if not self._own(each.detection.label).ignore]
        yield from self._porous(_ALL, self._rule, heeded)

    def too_many(
        self, label: str, groups: Sequence[Sequence[Defect]], most: int | None
    ) -> Iterator[Breach]:
        """Yield the breach if there are more than `most` defects, of which a cluster is one."""
        if most is not None and len(groups) > most:
            reason = self._about(label, f"{len(groups)} found, {most} allowed")
            yield Breach(reason, self._zone, "count", str(most), str(len(groups)), _places(groups))

    def _own(self, label: str) -> ClassLimits:
        return self._rule.classes.get(label, _NO_LIMITS)

    def _sizes(self, label: str) -> dict[SizeKind, Quantity]:
        return self._rule.sizes | self._own(label).sizes

    def _counts(self, detection: Detection) -> bool:
        own = self._own(detection.label)
        if own.ignore or not (text := own.ignore_below or self._rule.ignore_below):
            return not own.ignore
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
        links = []
        if defects and (reach := max(table.min_spacing or 0 for table in self._rule.tables())):
            regions = [self._on_part(each.detection.region) for each in defects]
            for one, other, gap in gaps(regions, reach):
                first, second = defects[one], defects[other]
                label = first.detection.label
                if gap < self._min_spacing(label if label == second.detection.label else _ALL):
                    links.append((first.at, second.at))
        return [
            [each for at in places for each in by_place[at]]
            for places in clusters(by_place, links)
            if any(at in self.inside for at in places)
        ]

    def _min_spacing(self, label: str) -> float:
        return self._own(label).min_spacing or self._rule.min_spacing or 0

    def _on_part(self, region: BaseGeometry) -> BaseGeometry:
        return in_millimetres(region, self._spacing) if self._spacing else region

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
        side = quantity(table.reference_square or self._square or "")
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
    if kind != "size":
        return float(getattr(detection, f"{kind}_{limit.unit}" if limit.in_mm else kind))
    sides = detection.size_mm if limit.in_mm else detection.bbox[2:]
    assert sides
    # The diagonal of a bare box would make every round pore 1.4 times as large.
    return max(*sides, 0 if detection.box_only else _size(detection, "length", limit))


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


def _hulls(groups: Sequence[Sequence[Defect]]) -> tuple[Outline, ...]:
    hulls = (_union(group).convex_hull for group in groups if _is_cluster(group))
    return tuple(ring for hull in hulls for ring in rings(hull))
