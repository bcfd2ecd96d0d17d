"""Zones, drawn in LabelMe on a reference picture of each view, and laid out on an image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import msgspec
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from xrayprep.dataset import Sample, digest_of, outlines
from xrayprep.errors import FileError, InputError, UsageError, XrayprepError
from xrayprep.images import Pixels, Spacing
from xrayprep.loading import decode_sample, load, sample_bytes
from xrayprep.text import StrPath
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.alignment import Fit, Template, as_good, best_fits
from xrayprep_detector.measures import Ring, label_region, rings

ELSEWHERE: Final = "elsewhere"
"""The zone of whatever no other covers."""

_LEAST_SEEN = 0.75
"""Of a zone's area. Zones are often drawn up to the picture's edge, so any shift cuts some off."""
_NEAR_EDGE = 0.02
"""Of a picture's side: a zone that ends so near to its edge was meant to reach it."""
_SLIVER = 1e-6
_STRAIGHTENED = 0.25
"""Pixels by which an answer's zones may be off, so that a circle does not fill the record."""


class UnalignedError(XrayprepError):
    """An image fits none of the reference pictures."""


class PlacedZone(msgspec.Struct, frozen=True):
    """A zone in one image.

    Attributes:
        name: Its label in LabelMe.
        outlines: Its edges, those of its holes too, in the image's pixels.
        detections: The positions of the detections that touch it.
    """

    name: str
    outlines: tuple[Ring, ...]
    detections: tuple[int, ...]


@dataclass(frozen=True)
class Reference:
    """One view of a sound part, with its zones in its own pixels."""

    name: str
    path: Path
    zones: dict[str, BaseGeometry]
    template: Template
    digests: dict[str, str]


@dataclass(frozen=True)
class Layout:
    """One way in which the zones may lie in an image; by default there are none.

    Attributes:
        view: The name of their reference picture.
        zones: Each one's region in the image's pixels.
        cut_off: The zones of which the image misses much.
        doubt: Why this layout must be reckoned with, if it is not the likeliest.
        slack: The pixels by which the zones may be off. A defect so near to one touches it.
        odd: The squares in which the image differs from the reference picture.
    """

    view: str | None = None
    zones: dict[str, BaseGeometry] = field(default_factory=dict)
    cut_off: tuple[str, ...] = ()
    doubt: str = ""
    slack: float = 0
    odd: tuple[BaseGeometry, ...] = ()

    def touching(self, detections: Sequence[Detection]) -> dict[str, list[int]]:
        """Return the positions of the detections that lie in each zone, wholly or in part."""
        if not self.zones:
            return {ELSEWHERE: list(range(len(detections)))}
        regions = np.array([each.region for each in detections], object)
        regions = shapely.buffer(regions, self.slack, quad_segs=2) if self.slack else regions
        rest = shapely.difference(regions, shapely.union_all(list(self.zones.values())))
        shares = {name: shapely.intersection(regions, zone) for name, zone in self.zones.items()}
        hits = {name: shapely.area(share) > _SLIVER for name, share in shares.items()}
        nowhere = ~np.any(list(hits.values()), axis=0)
        hits[ELSEWHERE] = (shapely.area(rest) > _SLIVER) | nowhere
        return {name: np.flatnonzero(hit).tolist() for name, hit in hits.items()}

    def placed(self, detections: Sequence[Detection]) -> tuple[PlacedZone, ...]:
        """Return the zones as an answer gives them."""
        touching = self.touching(detections)
        return tuple(
            PlacedZone(name, rings(region.simplify(_STRAIGHTENED)), tuple(touching[name]))
            for name, region in self.zones.items()
        )


def load_references(source: StrPath) -> tuple[Reference, ...]:
    """Read a LabelMe file, or a folder of them; each is a view, named after its picture.

    Raises:
        UsageError: A file cannot be read, or a picture has no label file or cannot serve.
    """
    try:
        references = tuple(map(_reference, load(source).samples))
    except FileError as error:
        raise UsageError(f"the references cannot be read: {error}") from None
    except InputError as error:
        faults = "; ".join(f"{each.path}: {each.message}" for each in error.findings[:3])
        raise UsageError(f"the references cannot be read: {faults or error.summary}") from None
    names = [each.name for each in references]
    for each in references:
        if names.count(each.name) > 1:
            raise UsageError(f"{each.path}: two reference pictures are named {each.name!r}")
    return references


def _reference(sample: Sample) -> Reference:
    if sample.annotations is None or (path := sample.label_path) is None:
        raise UsageError(f"{sample.path} has no LabelMe file; draw its zones, or move it away")
    drawn = []
    for each in sample.annotations:
        thin = any(shape.kind in ("point", "line", "linestrip") for shape in each.shapes)
        if thin or outlines(each)[1]:
            advice = "draw it as a polygon, rectangle or circle"
            raise UsageError(f"{path}: zone {each.label!r} is a line or has holes; {advice}")
        drawn.append((each.label, label_region(each)))
    zones: dict[str, BaseGeometry] = {}
    for name, region in drawn:
        # LabelMe has no rings, so a shape inside another zone's is a hole in that one.
        holes = [
            inner
            for other, inner in drawn
            if other != name and region.covers(inner) and not inner.covers(region)
        ]
        if name != ELSEWHERE:
            own = region.difference(shapely.union_all(holes))
            zones[name] = zones[name].union(own) if name in zones else own
    data = sample_bytes(sample, None)
    fixed = shapely.union_all([label_region(each) for each in sample.reserved])
    template = Template(decode_sample(sample, data).pixels, fixed)
    if template.blank:
        raise UsageError(f"{sample.path} shows nothing by which a part could be aligned")
    digests = {"picture": digest_of(data), "zones": digest_of(path.read_bytes())}
    return Reference(Path(sample.name).stem, path, zones, template, digests)


def lay_out(
    references: Sequence[Reference], pixels: Pixels, spacing: Spacing | None, max_turn: float
) -> Iterator[Layout]:
    """Return each way in which the zones may lie in an image, the likeliest first.

    Raises:
        UnalignedError: There are references, and it fits none.
    """
    if not references:
        return iter([Layout()])
    templates = [each.template for each in references]
    by_view = best_fits(templates, pixels, spacing.row / spacing.column if spacing else 1, max_turn)
    fits = [(view, fit) for view, own in zip(references, by_view, strict=True) for fit in own]
    if not fits:
        names = ", ".join(each.name for each in references)
        raise UnalignedError(
            f"it cannot be aligned with a reference picture ({names}): "
            "it shows another part or view, or the part is too far out of place"
        )
    fits.sort(key=lambda each: each[1].misfit)
    (first, best), frame = fits[0], shapely.box(0, 0, *pixels.shape[::-1])
    good = ((view, fit) for view, fit in fits if as_good(fit, best))
    return (each for view, fit in good for each in _layouts(view, fit, frame, first))


def _layouts(
    view: Reference, fit: Fit, frame: shapely.Polygon, likeliest: Reference
) -> Iterator[Layout]:
    """Yield the zones as drawn, as far off as the fit may be, and going on beyond its picture."""
    other = "in another position" if view is likeliest else f"as the view {view.name}"
    doubt = f"it fits the view {likeliest.name}, but also {other}, and the verdicts differ"
    zones = {name: fit.apply(region) for name, region in view.zones.items()}
    seen = {name: region.intersection(frame) for name, region in zones.items()}
    cut_off = tuple(name for name in zones if seen[name].area < _LEAST_SEEN * zones[name].area)
    yield Layout(view.name, seen, cut_off, doubt, odd=tuple(shapely.box(*each) for each in fit.odd))
    near = "a defect lies so near the edge of a zone that it may be on either side"
    yield Layout(view.name, seen, cut_off, near, fit.slack)
    known = fit.apply(shapely.box(0, 0, *view.template.size))
    grown = {
        name: region.union(_continued(zones[name], known, frame)) for name, region in seen.items()
    }
    unknown = f"a defect lies beyond the edge of the reference picture {view.name}, in no sure zone"
    yield Layout(view.name, grown, cut_off, unknown)


def _continued(zone: BaseGeometry, known: BaseGeometry, frame: BaseGeometry) -> BaseGeometry:
    """Return where a zone may go on beyond the known picture: a fan from its cut end."""
    end = zone.difference(known.buffer(-_NEAR_EDGE * known.length / 4))
    depth = shapely.distance(shapely.points(shapely.get_coordinates(frame)), known).max()
    bands = [
        end.buffer(2 * far * depth + 1, quad_segs=4).difference(known.buffer(near * depth))
        for near, far in ((0, 0.25), (0.25, 0.5), (0.5, 1))
    ]
    return shapely.union_all(bands).intersection(frame)
