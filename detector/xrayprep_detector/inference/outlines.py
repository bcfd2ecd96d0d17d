"""From a network's mask to the outline of each detection.

The mask says which pixels lie on any defect, and a detection's box says which of those are its own.
"""

from __future__ import annotations

import math

import contourpy
import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import Detections, Outline, sides

LEAST_FOLLOWED = 0.05
"""The score from which a detection can claim a long indication."""

_FAINTEST = 0.05
"""Where the mask stays below this probability, it has not seen the defect."""
_MARGIN = 0.2, 2
"""How far an outline may pass its box: a share of the box's side, and pixels."""
_LEAST_SPAN = 0.35
"""An outline shorter than this share of its box shows only a speck of the defect."""
_MINOR = 0.25
"""A piece under this share of the largest one's area is left out."""
_LONG = 48
"""Pixels from which an indication may be found in pieces."""


def with_outlines(
    found: Detections, mask: NDArray[np.float32], least: float, *, follow: bool
) -> Detections:
    """Return detections with the outlines of those that score at least `least`.

    Args:
        found: Best first, in the mask's pixels.
        mask: The logit of each pixel lying on a defect, (H, W).
        least: Tracing takes time, and most candidates are never reported.
        follow: A long indication goes whole to the best detection on it, whose box grows to hold
            it. Weaker ones of that class on it are dropped.
    """
    count = int((found.scores >= min(least, LEAST_FOLLOWED)).sum())
    outlines: list[Outline | None] = [None] * len(found.scores)
    boxes, scores = found.boxes.copy(), found.scores.copy()
    kept = np.ones(len(scores), np.bool_)
    indications = _Indications(mask) if follow and count else None
    followed: dict[int, set[int]] = {}
    for at, (box, label) in enumerate(zip(found.boxes[:count], found.labels, strict=False)):
        long = indications.long_one_in(box) if indications and scores[at] >= LEAST_FOLLOWED else 0
        if not (indications and long):
            outlines[at] = _within(mask, box) if scores[at] >= least else None
        elif label in followed.setdefault(long, set()):
            kept[at] = False
        else:
            followed[long].add(label)
            outlines[at] = outline = indications.outline(long)
            boxes[at] = *outline.min(0), *outline.max(0)
            # A score says how well a box fits, and none fits a piece of a long indication.
            scores[at] = max(scores[at], math.sqrt(scores[at] * indications.certainty(long)))
    traced = Detections(boxes, scores, found.labels, tuple(outlines)).where(kept)
    return traced.where(traced.ranking())


class _Indications:
    """The connected areas of a mask, numbered from 1."""

    def __init__(self, mask: NDArray[np.float32]) -> None:
        self._mask = mask
        _, self._numbers, self._stats, _ = cv2.connectedComponentsWithStats(
            (mask > 0).view(np.uint8)
        )

    def long_one_in(self, box: Boxes) -> int:
        """Return the number of the one that fills most of a box, or 0 if that is a short one.

        One that only grazes the box is a neighbour, and must not swallow the detection.
        """
        left, top, right, bottom = _pixels(box, self._mask)
        numbers = self._numbers[top:bottom, left:right]
        number = int(np.bincount(numbers[numbers > 0], minlength=1).argmax())
        length = self._stats[number, 2:4].max()
        if not number or length <= max(_LONG, sides(box).max()):
            return 0
        span = np.ptp(np.nonzero(numbers == number), axis=1).max() + 1
        return number if span >= _LEAST_SPAN * sides(box).max() else 0

    def certainty(self, number: int) -> float:
        """Return the mean probability of one's pixels."""
        x, y, width, height, _ = self._stats[number]
        area = np.s_[y : y + height, x : x + width]
        return float(_sigmoid(self._mask[area][self._numbers[area] == number]).mean())

    def outline(self, number: int) -> Outline:
        """Return the outline of one."""
        x, y, width, height, _ = self._stats[number]
        box = np.array([x - 1, y - 1, x + width + 1, y + height + 1])
        left, top, right, bottom = _pixels(box, self._mask)
        patch = self._mask[top:bottom, left:right]
        own = np.where(self._numbers[top:bottom, left:right] == number, patch, -abs(patch))
        # The contours of pixels that touch by a corner may part, so they are joined again.
        pieces = _pieces(own, 0, left, top)
        return _ring(shapely.union_all(shapely.buffer(pieces, 0.5)).buffer(-0.5))


def _within(mask: NDArray[np.float32], box: Boxes) -> Outline | None:
    """Return the outline of what the mask shows in a box, or None if that is too little."""
    left, top, right, bottom = _pixels(box, mask)
    peak = float(_sigmoid(mask[top:bottom, left:right]).max(initial=0))
    if peak < _FAINTEST:
        return None
    margin = sides(box) * _MARGIN[0] + _MARGIN[1]
    left, top, right, bottom = _pixels(box + np.concatenate([-margin, margin]), mask)
    # Half of the peak, so that a defect of which the network is unsure does not shrink.
    pieces = _pieces(mask[top:bottom, left:right], math.log(peak / (2 - peak)), left, top)
    inside = shapely.area(shapely.clip_by_rect(pieces, *box))
    own = (inside > _MINOR * inside.max(initial=0)) & (2 * inside > shapely.area(pieces))
    # If the main piece runs out of the box, the rest would make the defect look small.
    if not (own.any() and own[inside.argmax()]):
        return None
    outline = _ring(shapely.union_all(pieces[own]))
    return outline if np.ptp(outline, axis=0).max() >= _LEAST_SPAN * sides(box).max() else None


def _sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return probabilities, without overflow and without SciPy, which is slow to import."""
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def _pixels(box: Boxes, mask: NDArray[np.float32]) -> tuple[int, int, int, int]:
    """Return the corners of the pixels that a box touches."""
    corners = np.concatenate([np.floor(box[:2]), np.ceil(box[2:])])
    left, top, right, bottom = map(int, corners.clip(0, mask.shape[::-1] * 2))
    return left, top, right, bottom


def _pieces(patch: NDArray[np.float32], level: float, left: int, top: int) -> NDArray[np.object_]:
    """Return a polygon round each area of a patch that is above a level."""
    # A border far below the level closes each contour, half a pixel outside the patch at most.
    closed = np.pad(patch, 1, constant_values=min(patch.min(), level - (patch.max() - level)))
    contours = contourpy.contour_generator(z=closed, line_type="Separate").lines(level)
    corner = left - 0.5, top - 0.5
    polygons = [shapely.Polygon(np.asarray(each) + corner) for each in contours if len(each) > 3]
    return np.asarray(shapely.buffer(np.array(polygons, object), 0))


def _ring(region: shapely.Geometry) -> Outline:
    """Return one ring round a region; round several pieces, their hull."""
    whole = region if isinstance(region, shapely.Polygon) else shapely.convex_hull(region)
    ring = shapely.get_exterior_ring(shapely.simplify(whole, 0.1))
    return np.asarray(shapely.get_coordinates(ring)[:-1])
