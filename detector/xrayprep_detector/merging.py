"""One detection per defect, from several looks at an image.

Two looks are compared only in the area that both of them see. There the pieces of a defect on a
seam coincide, while a neighbour, or a small defect inside a large one, does not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from xrayprep.geometry import Boxes, scale_boxes
from xrayprep_detector.engine import Found
from xrayprep_detector.preprocessing import Preprocessing
from xrayprep_detector.tiling import Size, View

SAME_IOU = 0.5
"""Two boxes of a class show one defect if they overlap by more."""

_AT_EDGE = 4
"""Network pixels from a tile's edge within which a box counts as cut by it."""
_MARGIN = 3 / 8
"""The share of the overlap, along a seam, that a tile leaves to its neighbour. Under a half, so
that a defect in the middle is kept by both, and never by neither."""
_CREDIBLE = 0.25
"""The share of a group's best score that a piece needs to shape the group's box."""
_CANDIDATES_PER_DETECTION = 8
"""Twice the tiles that can see one defect. Fainter candidates could never be reported."""


def join_tiles(
    founds: Sequence[Found],
    views: Sequence[View],
    preprocessing: Preprocessing,
    original: Size,
    limit: int,
) -> Found:
    """Return an image's detections in its own pixels, given each view's in the view's pixels.

    They are best first, and may be more than the `limit` that the caller wants.
    """
    canvas, overlap = preprocessing.canvas, preprocessing.overlap
    parts, windows, cuts = [], [], []
    for found, view in zip(founds, views, strict=True):
        corner = np.tile((view.left, view.top), 2)
        window = np.minimum(np.add(corner, (0, 0, *canvas)), np.tile(view.size, 2))
        seams = window != (0, 0, *view.size)
        boxes = found.boxes + corner
        centres = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)
        least = _MARGIN * min(overlap, *(side // 2 for side in canvas))
        kept = ~(seams & (abs(centres - window) < least)).any(1)
        if view.reduced:
            # What the tiles see whole, they see better.
            longest = (boxes[:, 2:] - boxes[:, :2]).max(1) * max(views[0].size) / max(view.size)
            kept &= longest > overlap
        cuts.append((seams & (abs(boxes - window) < _AT_EDGE)).any(1)[kept])
        parts.append(found._replace(boxes=scale_boxes(boxes, view.size, original)).where(kept))
        windows.append(scale_boxes(window, view.size, original))
    found, looks, order = _pooled(parts, _CANDIDATES_PER_DETECTION * limit)
    cut = np.concatenate(cuts)[order]
    groups = _groups(found, looks, np.array(windows))
    joined = found.where(np.array([group[0] for group in groups], np.intp))
    for box, group in zip(joined.boxes, groups, strict=True):
        if cut[group[0]]:
            least = _CREDIBLE * found.scores[group[0]]
            pieces = [each for each in sorted(group) if found.scores[each] >= least]
            whole = [each for each in pieces if not cut[each]]
            boxes = found.boxes[whole[:1] or pieces]
            box[:] = *boxes[:, :2].min(0), *boxes[:, 2:].max(0)
    return joined


def vote(founds: Sequence[Found]) -> Found:
    """Return the mean of several looks at the same pixels; a look that misses a defect gives 0."""
    found, looks, _ = _pooled(founds)
    groups = _groups(found, looks, np.tile((-np.inf, -np.inf, np.inf, np.inf), (len(founds), 1)))
    voted = found.where(np.array([group[0] for group in groups], np.intp))
    for at, group in enumerate(groups):
        scores = found.scores[group]
        voted.boxes[at] = scores @ found.boxes[group] / scores.sum()
        voted.scores[at] = scores.sum() / len(founds)
    return voted.where(np.argsort(-voted.scores, kind="stable"))


def _pooled(
    founds: Sequence[Found], most: int | None = None
) -> tuple[Found, NDArray[np.intp], NDArray[np.intp]]:
    """Return the detections best first, the look that each is from, and its place before."""
    pooled = Found(*map(np.concatenate, zip(*founds, strict=True)))
    looks = np.repeat(np.arange(len(founds)), [len(each.scores) for each in founds])
    order = np.argsort(-pooled.scores, kind="stable")[:most]
    return pooled.where(order), looks[order], order


def _groups(found: Found, looks: NDArray[np.intp], windows: Boxes) -> list[list[int]]:
    """Return the detections of each defect: its best one first, and at most one per look."""
    rectangles = np.asarray(shapely.box(*found.boxes.T))
    one, other = shapely.STRtree(rectangles).query(rectangles)
    rivals = (looks[one] != looks[other]) & (found.labels[one] == found.labels[other])
    one, other = one[rivals], other[rivals]
    shared = _common(windows[looks[one]], windows[looks[other]])
    first, second = _common(found.boxes[one], shared), _common(found.boxes[other], shared)
    both = _area(_common(first, second))
    same = both > SAME_IOU * (_area(first) + _area(second) - both)
    matches = defaultdict(list)
    for index, match in sorted(zip(one[same].tolist(), other[same].tolist(), strict=True)):
        matches[index].append(match)

    groups, taken = [], set()
    for best in range(len(looks)):
        if best in taken:
            continue
        group, used = [best], {looks[best]}
        taken.add(best)
        for member in group:  # It grows, so a crack is followed from tile to tile.
            for match in matches[member]:
                if match not in taken and looks[match] not in used:
                    group.append(match)
                    used.add(looks[match])
                    taken.add(match)
        groups.append(group)
    return groups


def _common(first: Boxes, second: Boxes) -> Boxes:
    near, far = np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])
    return np.concatenate([near, far], 1)


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(1))
