"""Detections, their overlap and non-maximum suppression, in NumPy so that they serve any engine.

A box is left, top, right and bottom along the last axis of an array; the other axes broadcast.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from xrayprep.geometry import Boxes

LEAST_SCORE = 0.001
"""Candidates at or below this are not worth the time of suppression."""

Outline: TypeAlias = NDArray[np.float64]
"""A closed ring of x, y points, (K, 2); the first is not repeated."""

_CORNERS = np.array([[0, 1], [2, 1], [2, 3], [0, 3]])
_BLOCK = 128
_TINY_AREA = 1e-12


class Detections(NamedTuple):
    """One image's detections as parallel arrays, best first.

    Attributes:
        boxes: Left, top, right and bottom, (N, 4).
        scores: From 0 to 1.
        labels: Class indices.
        outlines: For each, a ring of points (K, 2) in the units of the boxes, or None if it was
            not traced. None as a whole if the model draws no outlines.
        mask: In a network's own output, the logit of each pixel lying on a defect, (H, W).
    """

    boxes: Boxes
    scores: NDArray[np.float64]
    labels: NDArray[np.int64]
    outlines: tuple[Outline | None, ...] | None = None
    mask: NDArray[np.float32] | None = None

    @classmethod
    def concatenate(cls, parts: Iterable[Detections]) -> Detections:
        """Return the detections of all parts, in the order given and without outlines."""
        boxes, scores, labels, *_ = zip(*parts, strict=True)
        return cls(np.concatenate(boxes), np.concatenate(scores), np.concatenate(labels))

    def where(self, kept: NDArray[np.bool_] | NDArray[np.intp]) -> Detections:
        """Return those that `kept` marks or lists."""
        outlines = self.outlines
        if outlines is not None:
            outlines = tuple(outlines[at] for at in np.arange(len(outlines))[kept])
        return Detections(self.boxes[kept], self.scores[kept], self.labels[kept], outlines)

    def outline(self, index: int) -> Outline:
        """Return one's outline, or the corners of its box if it has none."""
        own = self.outlines[index] if self.outlines else None
        return self.boxes[index][_CORNERS] if own is None else own

    def ranking(self) -> NDArray[np.intp]:
        """Return the indices that put them best first; ties keep their order."""
        return np.argsort(-self.scores, kind="stable")


def sides(boxes: Boxes) -> NDArray[np.float64]:
    """Return widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Boxes) -> NDArray[np.float64]:
    """Return areas; that of an empty intersection is 0."""
    size = sides(boxes).clip(min=0)
    return np.asarray(size[..., 0] * size[..., 1])


def intersection(first: Boxes, second: Boxes) -> Boxes:
    """Return the boxes that both cover."""
    near = np.maximum(first[..., :2], second[..., :2])
    return np.concatenate([near, np.minimum(first[..., 2:], second[..., 2:])], -1)


def box_iou(first: Boxes, second: Boxes, crowd: NDArray[np.bool_] | bool = False) -> Boxes:
    """Return the intersection over union; where `second` is a crowd, over `first` as in COCO."""
    shared = area(intersection(first, second))
    whole = np.where(crowd, area(first), area(first) + area(second) - shared)
    return np.asarray(shared / np.maximum(whole, _TINY_AREA))


def centred_in(boxes: Boxes, windows: Boxes) -> NDArray[np.bool_]:
    """Return whether each box has its centre in a window."""
    return inside(np.tile((boxes[..., :2] + boxes[..., 2:]) / 2, 2), windows)


def inside(boxes: Boxes, windows: Boxes) -> NDArray[np.bool_]:
    """Return whether each box lies wholly in a window."""
    near, far = boxes[..., :2] >= windows[..., :2], boxes[..., 2:] <= windows[..., 2:]
    return np.asarray((near & far).all(-1))


def suppress(found: Detections, iou: float, limit: int) -> NDArray[np.intp]:
    """Return the indices of the detections that greedy suppression keeps, best first.

    Args:
        found: Candidates, best first, in any units.
        iou: One is dropped if it overlaps a kept one of its class by more than this.
        limit: The most to keep.
    """

    def duplicates(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.bool_]:
        alike = found.labels[rows, None] == found.labels[columns]
        return np.asarray(alike & (box_iou(found.boxes[rows, None], found.boxes[columns]) > iou))

    (candidates,) = np.nonzero(found.scores > LEAST_SCORE)
    kept = candidates[:0]
    # A block at a time: the many weak candidates fall to the kept ones in a single comparison,
    # and those beyond the limit are never looked at.
    for start in range(0, len(candidates), _BLOCK):
        block = candidates[start : start + _BLOCK]
        block = block[~duplicates(kept, block).any(0)]
        beats = np.triu(duplicates(block, block), 1)
        alive = np.ones(len(block), np.bool_)
        for index in np.flatnonzero(beats.any(1)):
            if alive[index]:
                alive &= ~beats[index]
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= limit:
            break
    return kept[:limit]
