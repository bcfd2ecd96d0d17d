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
from xrayprep_detector.boxes import Detections
from xrayprep_detector.inference.preprocessing import Preprocessing
from xrayprep_detector.inference.tiling import Size, View

SAME_IOU = 0.5
"""Two boxes of a class show one defect if they overlap by more."""

_INWARD = np.array([1, 1, -1, -1])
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
    founds: Sequence[Detections],
    views: Sequence[View],
    preprocessing: Preprocessing,
    original: Size,
    limit: int,
) -> Detections:
    """Return an image's detections in its own pixels, given each view's in the view's pixels.

    They are best first, and may be more than the `limit` that the caller wants.
    """
    canvas, overlap = preprocessing.canvas, preprocessing.overlap
    margin = _MARGIN * min(overlap, *(side // 2 for side in canvas))
    parts, sights, cuts = [], [], []
    for found, view in zip(founds, views, strict=True):
        corner = np.tile((view.left, view.top), 2)
        window = np.minimum(np.add(corner, (0, 0, *canvas)), np.tile(view.size, 2))
        seams = window != (0, 0, *view.size)
        boxes = found.boxes + corner
        inner, core = (
            np.where(seams, window + _INWARD * inset, _INWARD * -np.inf)
            for inset in (_AT_EDGE, margin)
        )
        kept = _inside(_centres(boxes), core)
        if view.reduced:
            # What the tiles see whole, they see better.
            longest = (boxes[:, 2:] - boxes[:, :2]).max(1) * max(views[0].size) / max(view.size)
            kept &= longest > overlap
        cuts.append(~_inside(boxes, inner)[kept])
        parts.append(found._replace(boxes=scale_boxes(boxes, view.size, original)).where(kept))
        sights.append(scale_boxes(np.array([window, inner, core]), view.size, original))
    windows, inners, cores = np.stack(sights, 1)
    found, looks, order = _pooled(parts, _CANDIDATES_PER_DETECTION * limit)
    cut = np.concatenate(cuts)[order]
    groups = _groups(found, looks, windows)
    joined = found.where(np.array([group[0] for group in groups], np.intp))
    for box, group in zip(joined.boxes, groups, strict=True):
        if cut[group[0]]:
            least = _CREDIBLE * found.scores[group[0]]
            pieces = [each for each in sorted(group) if found.scores[each] >= least]
            whole = [each for each in pieces if not cut[each]]
            boxes = found.boxes[whole[:1] or pieces]
            box[:] = *boxes[:, :2].min(0), *boxes[:, 2:].max(0)

    # What one tile finds and its neighbour does not is mostly noise.
    tiles = np.flatnonzero([not view.reduced for view in views])
    defect, tile = _overlapping(joined.boxes, windows[tiles])
    boxes, tile = joined.boxes[defect], tiles[tile]
    held = _inside(boxes, inners[tile]) & _inside(_centres(boxes), cores[tile])
    voters = [
        {looks[each] for each in group if each == group[0] or not cut[each]} for group in groups
    ]
    for at, look in zip(defect[held].tolist(), tile[held].tolist(), strict=True):
        voters[at].add(look)
    joined.scores[:] = [
        sum(found.scores[each] for each in group if looks[each] in own) / len(own)
        for group, own in zip(groups, voters, strict=True)
    ]
    return joined.where(np.argsort(-joined.scores, kind="stable"))


def vote(founds: Sequence[Detections]) -> Detections:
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
    founds: Sequence[Detections], most: int | None = None
) -> tuple[Detections, NDArray[np.intp], NDArray[np.intp]]:
    """Return the detections best first, the look that each is from, and its place before."""
    pooled = Detections(*map(np.concatenate, zip(*founds, strict=True)))
    looks = np.repeat(np.arange(len(founds)), [len(each.scores) for each in founds])
    order = np.argsort(-pooled.scores, kind="stable")[:most]
    return pooled.where(order), looks[order], order


def _groups(found: Detections, looks: NDArray[np.intp], windows: Boxes) -> list[list[int]]:
    """Return the detections of each defect: its best one first, and at most one per look."""
    one, other = _overlapping(found.boxes, found.boxes)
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


def _overlapping(first: Boxes, second: Boxes) -> NDArray[np.intp]:
    """Return the indices, (2, N), of the pairs of boxes that touch."""
    tree = shapely.STRtree(np.asarray(shapely.box(*second.T)))
    return np.asarray(tree.query(np.asarray(shapely.box(*first.T))), np.intp)


def _centres(boxes: Boxes) -> Boxes:
    return np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)


def _inside(boxes: Boxes, windows: Boxes) -> NDArray[np.bool_]:
    return np.asarray(((boxes - windows) * _INWARD >= 0).all(1))


def _common(first: Boxes, second: Boxes) -> Boxes:
    near, far = np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])
    return np.concatenate([near, far], 1)


def _area(boxes: Boxes) -> NDArray[np.float64]:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(1))
