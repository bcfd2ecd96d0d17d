"""How large an image's defects may be, where a model's outlines may show only part of them.

A mask misses the faint ends of a crack, and a long one may be reported in pieces. On real castings
with planted cracks, the outline had a median of three quarters of the true length, while the box
seldom fell short. So a part passes only if it would with its defects at their largest.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import shapely
from msgspec.structs import replace

from xrayprep.images import Spacing
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.breaches import Defect
from xrayprep_detector.inspection.crowding import clusters
from xrayprep_detector.inspection.measuring import measured
from xrayprep_detector.measures import rings

_WHOLE = 0.85
"""An outline that spans this share of its box is all that the box holds."""
_SLENDER = 2
"""The length, over the diameter, from which a defect may be a piece of a crack."""
_BRIDGE = 0.05
"""Half the width, in pixels, of the line that joins two pieces."""


def at_their_largest(detections: Sequence[Detection], spacing: Spacing | None) -> list[Defect]:
    """Return the defects as long as their boxes, and with the pieces of a crack joined.

    A joined one has the position of its best piece.
    """
    long = [_stretched(each) for each in detections]
    links = _pieces_of_one(long)
    defects = []
    for group in clusters(range(len(long)), links):
        whole = _joined(long, group, links) if len(group) > 1 else long[group[0]]
        same = whole is detections[group[0]]
        defects.append(Defect(group[0], whole if same else measured(whole, spacing)))
    return sorted(defects, key=lambda each: each.at)


def _stretched(detection: Detection) -> Detection:
    """Return a defect drawn out along its length until it spans its box, at the same width."""
    seconds = tuple(map(_stretched, detection.runners_up))
    if seconds != detection.runners_up:
        detection = replace(detection, runners_up=seconds)
    points, (left, top, width, height) = np.array(detection.outline) @ (1, 1j), detection.bbox
    span = max(np.ptp(points.real), np.ptp(points.imag))
    if not 0 < span < _WHOLE * max(width, height):
        return detection
    along = _direction(detection)
    own = points / along
    own -= complex(own.real.min() + own.real.max(), own.imag.min() + own.imag.max()) / 2
    points = (own.real * max(width, height) / span + 1j * own.imag) * along
    points += complex(left + width / 2, top + height / 2)
    outline = tuple(zip(points.real.tolist(), points.imag.tolist(), strict=True))
    label, score, bbox = detection.label, detection.score, detection.bbox
    return Detection(label, score, bbox, outline=outline, runners_up=seconds)


def _pieces_of_one(detections: Sequence[Detection]) -> list[tuple[int, int]]:
    """Return the pairs of one class that touch, or that lie in line less than a length apart."""
    if len(detections) < 2:
        return []
    regions = np.array([each.region for each in detections], object)
    slender = np.array([each.length > _SLENDER * each.diameter for each in detections])
    lengths = np.array([each.length for each in detections])
    near = shapely.STRtree(regions).query(regions, "dwithin", lengths * slender)
    pairs = set()
    for one, other in near.T.tolist():
        if one == other or detections[one].label != detections[other].label:
            continue
        gap = regions[one].distance(regions[other])
        if gap <= lengths[other] and (not gap or _in_line(detections[one], detections[other])):
            pairs.add((min(one, other), max(one, other)))
    return sorted(pairs)


def _in_line(slender: Detection, other: Detection) -> bool:
    """Return whether a defect lies beyond an end of a slender one, and not beside it."""
    start, end = (complex(*each.region.centroid.coords[0]) for each in (slender, other))
    offset = (end - start) / _direction(slender)
    return abs(offset.real) > abs(offset.imag)


def _direction(detection: Detection) -> complex:
    """Return the direction of a defect's length, as x + iy of size 1."""
    points = np.array(detection.outline) @ (1, 1j)
    chords = (points[:, None] - points).ravel()
    return complex(np.exp(1j * np.angle(chords[abs(chords).argmax()])))


def _joined(
    detections: Sequence[Detection], group: Sequence[int], links: Sequence[tuple[int, int]]
) -> Detection:
    regions = {at: detections[at].region for at in group}
    bridges = [shapely.shortest_line(regions[a], regions[b]) for a, b in links if a in regions]
    thin = (each.buffer(_BRIDGE) for each in bridges if each.length)
    whole = shapely.union_all([*regions.values(), *thin])
    solid = whole if isinstance(whole, shapely.Polygon) else whole.convex_hull
    members, outline = [detections[at] for at in group], rings(solid)[0]
    boxes = np.array([each.bbox for each in members])
    box = *boxes[:, :2].min(0), *(boxes[:, :2] + boxes[:, 2:]).max(0)
    # The whole may be of any class that a piece may be of.
    pieces = itertools.chain(members, *(each.runners_up for each in members))
    labels = dict.fromkeys(each.label for each in pieces)
    first, *seconds = (
        Detection.from_arrays(each, members[0].score, box, outline) for each in labels
    )
    return replace(first, runners_up=tuple(seconds))
