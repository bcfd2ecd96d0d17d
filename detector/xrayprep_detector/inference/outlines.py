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

_LEAST_FOLLOWED = 0.01
"""The score from which a detection can claim an indication."""
_FAINTEST = 0.05
"""Where the mask stays below this probability, it has not seen the defect."""
_MARGIN = 0.2, 2
"""How far an outline may pass its box: a share of the box's side, and pixels."""
_LEAST_SPAN = 0.35
"""An outline shorter than this share of its box shows only a speck of the defect."""
_MINOR = 0.25
"""A piece under this share of the largest one's area is left out."""
_LARGE = 24
"""Pixels from which an indication may be too ragged for a box. Smaller ones may be specks."""
_WHOLE = 0.8
"""An indication that spans this share of a box is all that the box holds."""
_HALF_DIAGONAL = 0.75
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
        follow: The mask was learnt from the same defects as the boxes, and so has a say in what
            is found; see `_followed`.
    """
    found = _followed(found, mask) if follow else found
    outlines = found.outlines or (None,) * len(found.scores)
    return found._replace(
        outlines=tuple(
            _within(mask, box) if outline is None and score >= least else outline
            for box, score, outline in zip(found.boxes, found.scores, outlines, strict=True)
        )
    )


def _followed(found: Detections, mask: NDArray[np.float32]) -> Detections:
    """Return detections as the mask bears them out, best first.

    A score says how well a box fits, and no box fits a ragged indication or a piece of a long one.
    So the best detection on a large one shares its certainty, and one on none loses. A long one
    goes whole to that detection, and weaker ones of its class on it are dropped.
    """
    boxes, scores = found.boxes.copy(), found.scores.copy()
    outlines: list[Outline | None] = [None] * len(scores)
    kept = np.ones(len(scores), np.bool_)
    indications, claimed = _Indications(mask), set()
    for at in np.flatnonzero(scores >= _LEAST_FOLLOWED):
        number = indications.in_box(boxes[at])
        claim = number, found.labels[at]
        long = number and indications.length(number) > max(_LONG, sides(boxes[at]).max())
        if not number:
            scores[at] = math.sqrt(scores[at] * min(scores[at], _peak(mask, boxes[at])))
        elif claim in claimed:
            kept[at] = not long
        else:
            claimed.add(claim)
            if indications.length(number) > max(_LARGE, _WHOLE * sides(boxes[at]).max()):
                scores[at] = max(scores[at], math.sqrt(scores[at] * indications.certainty(number)))
                outlines[at] = outline = indications.outline(number)
                boxes[at] = *outline.min(0), *outline.max(0)
    followed = Detections(boxes, scores, found.labels, tuple(outlines)).where(kept)
    return followed.where(followed.ranking())


class _Indications:
    """The connected areas of a mask, numbered from 1."""

    def __init__(self, mask: NDArray[np.float32]) -> None:
        self._mask = mask
        _, self._numbers, self._stats, _ = cv2.connectedComponentsWithStats(
            (mask > 0).view(np.uint8)
        )

    def in_box(self, box: Boxes) -> int:
        """Return the number of the one that fills most of a box, or 0.

        One that only grazes the box is a neighbour, and must not swallow the detection.
        """
        left, top, right, bottom = _pixels(box, self._mask)
        numbers = self._numbers[top:bottom, left:right]
        number = int(np.bincount(numbers[numbers > 0], minlength=1).argmax())
        if not number:
            return 0
        span = np.ptp(np.nonzero(numbers == number), axis=1).max() + 1
        return number if span >= _LEAST_SPAN * sides(box).max() else 0

    def length(self, number: int) -> int:
        """Return the longer side of one's box."""
        return int(self._stats[number, 2:4].max())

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
        joined = shapely.union_all(shapely.buffer(_pieces(own, 0, left, top), _HALF_DIAGONAL))
        tight = joined.buffer(-_HALF_DIAGONAL)
        return _ring(tight if isinstance(tight, shapely.Polygon) else joined)


def _within(mask: NDArray[np.float32], box: Boxes) -> Outline | None:
    """Return the outline of what the mask shows in a box, or None if that is too little."""
    peak = _peak(mask, box)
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


def _peak(mask: NDArray[np.float32], box: Boxes) -> float:
    """Return the highest probability in a box."""
    left, top, right, bottom = _pixels(box, mask)
    return float(_sigmoid(mask[top:bottom, left:right].max(initial=-np.inf, keepdims=True)).item())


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
