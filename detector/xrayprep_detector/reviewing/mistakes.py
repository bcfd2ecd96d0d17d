"""Making labelling mistakes on purpose, as examples of what each kind looks like."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import box_iou, sides
from xrayprep_detector.reviewing.result import Kind

_MOST_EXAMPLES = 6000
_PER_LABEL = 50
_MAX_SHIFT = 0.9
"""Of a box's side."""
_MAX_LOG_SCALE = 1.0
_WRONG_IOU = 0.55
"""A box that overlaps the right one by more is loose, but no error."""


class Labels(NamedTuple):
    """Labels of any images as parallel arrays.

    Attributes:
        images: The position of each one's image.
        boxes: Left, top, right and bottom, (N, 4).
        classes: Class indices.
        replaces: The row of the dataset's labels that each stands in for, or -1.
    """

    images: NDArray[np.intp]
    boxes: Boxes
    classes: NDArray[np.int64]
    replaces: NDArray[np.intp]

    def where(self, kept: NDArray[np.bool_] | NDArray[np.intp]) -> Labels:
        """Return those that `kept` marks or lists."""
        return Labels(self.images[kept], self.boxes[kept], self.classes[kept], self.replaces[kept])


def make_mistakes(labels: Labels, frames: Boxes, rng: np.random.Generator) -> dict[Kind, Labels]:
    """Return wrong labels of each kind that can occur.

    Args:
        labels: The dataset's.
        frames: Each image's width and height.
        rng: Decides the mistakes.
    """
    count, classes = len(labels.images), np.unique(labels.classes)
    drawn = labels.where(rng.integers(0, count, min(_MOST_EXAMPLES, _PER_LABEL * count)))
    mistakes: dict[Kind, Labels] = {
        "spurious": _invented(drawn, frames, rng),
        "box": _misplaced(drawn, frames, rng),
    }
    if len(classes) > 1:
        mistakes["class"] = _misnamed(drawn, classes, rng)
    return mistakes


def _misnamed(labels: Labels, classes: NDArray[np.int64], rng: np.random.Generator) -> Labels:
    """Return the labels under any other of at least two sorted classes."""
    steps = rng.integers(1, len(classes), len(labels.classes))
    others = (np.searchsorted(classes, labels.classes) + steps) % len(classes)
    return labels._replace(classes=classes[others])


def _misplaced(labels: Labels, frames: Boxes, rng: np.random.Generator) -> Labels:
    """Return the labels shifted, resized or both, less those that it hardly changes."""
    count, size = len(labels.images), sides(labels.boxes)
    how = rng.integers(0, 3, (count, 1))
    shift = (how != 0) * rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, (count, 2))
    log_scale = rng.uniform(-_MAX_LOG_SCALE, _MAX_LOG_SCALE, (count, 1))
    scale = np.exp((how != 1) * (log_scale + rng.normal(0, 0.15, (count, 2))))
    boxes = _boxes(labels.boxes[:, :2] + (0.5 + shift) * size, size * scale, frames[labels.images])
    wrong = (box_iou(boxes, labels.boxes) < _WRONG_IOU) & (sides(boxes).min(1) > 0)
    return labels._replace(boxes=boxes).where(wrong)


def _invented(labels: Labels, frames: Boxes, rng: np.random.Generator) -> Labels:
    """Return labels like these in other images: half where these are, and half anywhere."""
    count = len(labels.images)
    images = rng.integers(0, len(frames), count)
    size = np.minimum(sides(labels.boxes) * np.exp(rng.normal(0, 0.2, (count, 2))), frames[images])
    usual = (labels.boxes[:, :2] + labels.boxes[:, 2:]) / 2 / frames[labels.images]
    place = np.where(rng.random((count, 1)) < 0.5, usual, rng.random((count, 2)))
    centres = np.clip(place * frames[images], size / 2, frames[images] - size / 2)
    boxes = _boxes(centres, size, frames[images])
    return Labels(images, boxes, labels.classes, np.full(count, -1))


def _boxes(centres: Boxes, size: Boxes, frames: Boxes) -> Boxes:
    return np.clip(np.hstack([centres - size / 2, centres + size / 2]), 0, np.tile(frames, 2))
