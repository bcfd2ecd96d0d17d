"""Non-maximum suppression, in NumPy, so that it serves any engine."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from xrayprep.geometry import Boxes
from xrayprep_detector.backends.engine import Found

LEAST_SCORE = 0.001
"""Candidates at or below this are not worth the time."""

_BLOCK = 128


def suppress(found: Found, iou: float, limit: int) -> NDArray[np.intp]:
    """Return the indices of the detections that greedy suppression keeps, best first.

    Args:
        found: Candidates, best first, in any units.
        iou: One is dropped if it overlaps a kept one of its class by more than this.
        limit: The most to keep.
    """
    (candidates,) = np.nonzero(found.scores > LEAST_SCORE)
    kept = candidates[:0]
    # A block at a time: the many weak candidates fall to the kept ones in a single comparison,
    # and those beyond the limit are never looked at.
    for start in range(0, len(candidates), _BLOCK):
        block = candidates[start : start + _BLOCK]
        block = block[~_duplicates(found, kept, block, iou).any(0)]
        beats = np.triu(_duplicates(found, block, block, iou), 1)
        alive = np.ones(len(block), np.bool_)
        for index in np.flatnonzero(beats.any(1)):
            if alive[index]:
                alive &= ~beats[index]
        kept = np.concatenate([kept, block[alive]])
        if len(kept) >= limit:
            break
    return kept[:limit]


def _duplicates(
    found: Found, rows: NDArray[np.intp], columns: NDArray[np.intp], iou: float
) -> NDArray[np.bool_]:
    """Return whether each pair has one class and overlaps by more than `iou`."""
    first, second = found.boxes[rows].T[:, :, None], found.boxes[columns].T[:, None]
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    shared = sides.clip(min=0).prod(0)
    alike = found.labels[rows, None] == found.labels[columns]
    return np.asarray(alike & (shared > iou * (_area(first) + _area(second) - shared)))


def _area(edges: Boxes) -> NDArray[np.float64]:
    return np.asarray((edges[2] - edges[0]) * (edges[3] - edges[1]))
