"""One detection per defect, from several views of an image and from several classes.

Two views are compared only in the area that both of them show. There the pieces of a defect on a
seam coincide, while a neighbour, or a small defect inside a large one, does not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import Detections, box_iou, centred_in, inside, intersection, sides
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.tiling import Size, View

SAME_IOU = 0.5
"""Two boxes of a class show one defect if they overlap by more."""

_ONE_DEFECT_IOU = 0.6
"""Likewise for boxes of any classes. Higher, since one kind of defect may lie within another."""
_INWARD = np.array([1, 1, -1, -1])
_EVERYWHERE = _INWARD * -np.inf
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
    by_view: Sequence[Detections],
    views: Sequence[View],
    preprocessing: Preprocessing,
    original: Size,
    limit: int,
) -> Detections:
    """Return an image's detections in its own pixels, given each view's in the view's pixels.

    They are best first, and may be more than the `limit` that the caller wants.
    """
    parts, cuts, regions = [], [], []
    for found, view in zip(by_view, views, strict=True):
        window, inner, core = _regions(view, preprocessing)
        kept = centred_in(found.boxes, core)
        if view.reduced:
            # What the tiles see whole, they see better.
            longest = sides(found.boxes).max(1) * max(views[0].size) / max(view.size)
            kept &= longest > preprocessing.overlap
        cuts.append(~inside(found.boxes, inner)[kept])
        parts.append(found._replace(boxes=view.to_image(found.boxes, original)).where(kept))
        regions.append(view.to_image(np.array([window, inner, core]), original))
    windows, inners, cores = np.stack(regions, 1)
    found, view_of, order = _pooled(parts, _CANDIDATES_PER_DETECTION * limit)
    cut = np.concatenate(cuts)[order]
    groups = _groups(found, view_of, windows)
    boxes = np.array([_whole_box(found, group, cut) for group in groups]).reshape(-1, 4)

    # What one tile finds and its neighbour does not is mostly noise, so the neighbour votes too.
    voters = [{view_of[at] for at in group if at == group[0] or not cut[at]} for group in groups]
    tiles = np.flatnonzero([not view.reduced for view in views])
    defect, tile = _touching(boxes, windows[tiles])
    tile = tiles[tile]
    held = inside(boxes[defect], inners[tile]) & centred_in(boxes[defect], cores[tile])
    for at, voter in zip(defect[held].tolist(), tile[held].tolist(), strict=True):
        voters[at].add(voter)
    return _voted(found, view_of, groups, boxes, voters)


def join_masks(by_view: Sequence[Detections], views: Sequence[View]) -> NDArray[np.float32]:
    """Return the scaled image's mask. Neighbouring views meet in the middle of their overlap."""
    (width, height), canvas = views[0].size, views[0].canvas
    lefts, tops = sorted({v.left for v in views}), sorted({v.top for v in views})
    whole = np.empty((height, width), np.float32)
    for found, view in zip(by_view, views, strict=True):  # Row by row, each over those before.
        assert found.mask is not None
        x, y = _seam(view.left, lefts, canvas[0]), _seam(view.top, tops, canvas[1])
        part = found.mask[y : view.remaining[1], x : view.remaining[0]]
        whole[view.top + y :, view.left + x :][: part.shape[0], : part.shape[1]] = part
    return whole


def _seam(start: int, starts: list[int], side: int) -> int:
    """Return half of a tile's overlap with the one before it."""
    return (starts[starts.index(start) - 1] + side - start) // 2 if start else 0


def average_mirrors(by_mirror: Sequence[Detections]) -> Detections:
    """Return the mean of the detections in several mirror images of the same pixels."""
    found, view_of, _ = _pooled(by_mirror)
    groups = _groups(found, view_of, np.tile(_EVERYWHERE, (len(by_mirror), 1)))
    means = [found.scores[each] @ found.boxes[each] / found.scores[each].sum() for each in groups]
    voters = [range(len(by_mirror))] * len(groups)
    return _voted(found, view_of, groups, np.array(means).reshape(-1, 4), voters)


def best_of_each(found: Detections) -> NDArray[np.intp]:
    """Return, for each of an image's detections, the index of the best one of the same defect.

    They come best first, so the answer for one is the same at any threshold that it reaches.
    """
    best = np.arange(len(found.scores))
    one, other = _touching(found.boxes, found.boxes)
    overlap = box_iou(found.boxes[one], found.boxes[other])
    same = np.flatnonzero((other < one) & (overlap > _ONE_DEFECT_IOU))
    for pair in same[np.lexsort((-overlap[same], one[same]))]:
        weaker, better = one[pair], other[pair]
        if best[weaker] == weaker and best[better] == better:
            best[weaker] = better
    return best


def _regions(view: View, preprocessing: Preprocessing) -> tuple[Boxes, Boxes, Boxes]:
    """Return a view's window, the part in which boxes are uncut, and the part it answers for."""
    canvas = view.canvas
    margin = _MARGIN * min(preprocessing.overlap, *(side // 2 for side in canvas))
    window = np.array((0, 0, *np.minimum(canvas, view.remaining)), np.float64)
    seams = window != (-view.left, -view.top, *view.remaining)
    inner = np.where(seams, window + _INWARD * _AT_EDGE, _EVERYWHERE)
    return window, inner, np.where(seams, window + _INWARD * margin, _EVERYWHERE)


def _pooled(
    by_view: Sequence[Detections], most: int | None = None
) -> tuple[Detections, NDArray[np.intp], NDArray[np.intp]]:
    """Return the detections best first, the view that each is from, and its place before."""
    pooled = Detections.concatenate(by_view)
    view_of = np.repeat(np.arange(len(by_view)), [len(each.scores) for each in by_view])
    order = pooled.ranking()[:most]
    return pooled.where(order), view_of[order], order


def _groups(found: Detections, view_of: NDArray[np.intp], windows: Boxes) -> list[list[int]]:
    """Return the detections of each defect: its best one first, and at most one per view."""
    one, other = _touching(found.boxes, found.boxes)
    rivals = (view_of[one] != view_of[other]) & (found.labels[one] == found.labels[other])
    one, other = one[rivals], other[rivals]
    shared = intersection(windows[view_of[one]], windows[view_of[other]])
    first, second = intersection(found.boxes[one], shared), intersection(found.boxes[other], shared)
    same = box_iou(first, second) > SAME_IOU
    matches = defaultdict(list)
    for index, match in sorted(zip(one[same].tolist(), other[same].tolist(), strict=True)):
        matches[index].append(match)

    groups, taken = [], set()
    for best in range(len(view_of)):
        if best in taken:
            continue
        group, used = [best], {view_of[best]}
        taken.add(best)
        for member in group:  # It grows, so a crack is followed from tile to tile.
            for match in matches[member]:
                if match not in taken and view_of[match] not in used:
                    group.append(match)
                    used.add(view_of[match])
                    taken.add(match)
        groups.append(group)
    return groups


def _whole_box(found: Detections, group: list[int], cut: NDArray[np.bool_]) -> Boxes:
    """Return the best box of a group that no seam cuts, or else the span of its pieces."""
    if not cut[group[0]]:
        return np.asarray(found.boxes[group[0]])
    least = _CREDIBLE * found.scores[group[0]]
    pieces = [at for at in sorted(group) if found.scores[at] >= least]
    boxes = found.boxes[[at for at in pieces if not cut[at]][:1] or pieces]
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _voted(
    found: Detections,
    view_of: NDArray[np.intp],
    groups: list[list[int]],
    boxes: Boxes,
    voters: Sequence[Collection[int]],
) -> Detections:
    """Return each group with the mean score of its voting views; one that missed it gives 0."""
    scores = [
        sum(found.scores[at] for at in group if view_of[at] in own) / len(own)
        for group, own in zip(groups, voters, strict=True)
    ]
    voted = Detections(boxes, np.array(scores), found.labels[[group[0] for group in groups]])
    return voted.where(voted.ranking())


def _touching(first: Boxes, second: Boxes) -> NDArray[np.intp]:
    """Return the indices, (2, N), of the pairs of boxes that touch."""
    tree = shapely.STRtree(np.asarray(shapely.box(*second.T)))
    return np.asarray(tree.query(np.asarray(shapely.box(*first.T))), np.intp)
