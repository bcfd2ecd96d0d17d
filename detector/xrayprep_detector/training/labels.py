"""An image's labels at the network's scale, and the mask that a window into it is taught."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset import Annotation, Sample, outlines
from xrayprep.geometry import Boxes, scale_boxes
from xrayprep_detector.boxes import Outline, area, intersection
from xrayprep_detector.inference.preprocessing import Prepared
from xrayprep_detector.models.network import IGNORED, NO_OUTLINE

_FINE = 4
"""Outlines are drawn this many times as large, to find the share of a pixel that they cover."""
_SHIFT = 4
"""Bits after the point in the coordinates that OpenCV takes."""


class Labels(NamedTuple):
    """What is known of one image, in pixels.

    Attributes:
        boxes: Of the defects to be found, (N, 4).
        classes: Their class indices.
        rings: Their outlines. A defect may have several, and has none if only its box is known.
        ignored: Regions in which a detection is neither right nor wrong, (M, 4).
    """

    boxes: Boxes
    classes: NDArray[np.int64]
    rings: tuple[tuple[Outline, ...], ...]
    ignored: Boxes

    def in_window(self, window: tuple[int, int, int, int], kept: NDArray[np.intp]) -> Labels:
        """Return those of the listed defects that a window touches, counted from its corner."""
        left, top, width, height = window
        corner, view = np.array([left, top] * 2), np.array([left, top, left + width, top + height])
        kept = kept[area(intersection(self.boxes[kept], view)) > 0]
        return Labels(
            self.boxes[kept] - corner,
            self.classes[kept],
            tuple(tuple(ring - corner[:2] for ring in self.rings[at]) for at in kept),
            self.ignored - corner,
        )

    def scaled(self, factors: NDArray[np.float64]) -> Labels:
        """Return them after x and y are multiplied by these factors."""
        both = np.tile(factors, 2)
        rings = tuple(tuple(ring * factors for ring in own) for own in self.rings)
        return self._replace(boxes=self.boxes * both, rings=rings, ignored=self.ignored * both)

    def joined(self, other: Labels) -> Labels:
        """Return these and the others."""
        return Labels(
            np.concatenate([self.boxes, other.boxes]),
            np.concatenate([self.classes, other.classes]),
            self.rings + other.rings,
            np.concatenate([self.ignored, other.ignored]),
        )

    def mask(self, size: tuple[int, int]) -> NDArray[np.float32]:
        """Return the mask of `Target` for a window of this width and height."""
        mask = np.zeros(size[::-1], np.float32)
        boxed = self.boxes[[not own for own in self.rings]]
        for boxes, value in ((boxed, NO_OUTLINE), (self.ignored, IGNORED)):
            for left, top, right, bottom in np.rint(boxes).clip(min=0).astype(int).tolist():
                mask[top:bottom, left:right] = value
        for ring in itertools.chain(*self.rings):
            left, top = np.floor(ring.min(0)).clip(0, size).astype(int)
            right, bottom = np.ceil(ring.max(0)).clip(0, size).astype(int)
            if (part := mask[top:bottom, left:right]).size:
                covered = _coverage(ring - (left, top), part.shape)
                np.maximum(part, covered, out=part, where=(covered > 0) & (part >= 0))
        return mask


def labels_of(image: Prepared, sample: Sample, classes: Sequence[str]) -> Labels:
    """Return a sample's labels in its prepared image. Crowds and `__ignore__` are ignored."""

    def boxes(annotations: Sequence[Annotation]) -> Boxes:
        corners = np.array([each.box for each in annotations], np.float64).reshape(-1, 4)
        return scale_boxes(corners, image.original, image.size)

    defects = [each for each in sample.defects if not each.crowd]
    ignored = [each for each in sample.defects if each.crowd]
    ignored += sample.ignored_regions
    factors = np.divide(image.size, image.original)
    rings = ([] if each.box_only else outlines(each)[0] for each in defects)
    return Labels(
        boxes(defects),
        np.array([classes.index(each.label) for each in defects], np.int64),
        tuple(tuple(np.reshape(ring, (-1, 2)) * factors for ring in own) for own in rings),
        boxes(ignored),
    )


def _coverage(ring: Outline, shape: tuple[int, ...]) -> NDArray[np.float32]:
    height, width = shape
    fine = np.zeros((height * _FINE, width * _FINE), np.uint8)
    # OpenCV counts from pixel centres.
    points = np.rint((ring * _FINE - 0.5) * 2**_SHIFT).astype(np.int32)
    cv2.fillPoly(fine, [points], 255, shift=_SHIFT)
    # It fills every pixel that the edge touches, of which about half lies outside.
    cv2.polylines(fine, [points], True, 128, shift=_SHIFT)
    return cv2.resize(fine, (width, height), interpolation=cv2.INTER_AREA) / np.float32(255)
