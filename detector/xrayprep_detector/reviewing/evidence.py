"""What speaks for and against a label, or for a detection that has none, as rows of features.

No feature of a label depends on that label's own row in the dataset. A made-up mistake is
therefore measured exactly as a real one would be.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import area, box_iou, intersection, sides
from xrayprep_detector.evaluation.matching import Indices, Matching
from xrayprep_detector.reviewing.logistic import Floats, fit_log_odds, sigmoid
from xrayprep_detector.reviewing.mistakes import Labels

SAME_DEFECT_IOU = 0.3
"""From this overlap, a detection and a label of any class are about one defect."""

_IOU_POWERS = (0.25, 1, 3)
"""From the overlap that any touch satisfies to the one that only a close fit does."""
_FLOOR = 0.003
_NEAR = 0.4
"""The nearness from which a detection beside a label may be the defect that was meant."""
_PRIOR_COUNT = 3.0
"""A group's mean is taken as if it also had this many members at the mean of all."""
_CELLS_AT_ONCE = 1 << 18


class Evidence:
    """A dataset's labels beside a model's detections, and how well they usually agree.

    Attributes:
        labels: Every row of the truth, ignored regions too.
        claimed_by: For each detection, the row that it is about, or -1.
        unlabelled: For each detection, whether it has no label and is in no ignored region.
        chance: For each detection, the share of its class and score that are about a label.
    """

    def __init__(self, matching: Matching, parts: Sequence[str]) -> None:
        truth, found = matching.truth, matching.found
        self._matching, self._found, self._real = matching, found, ~truth.ignored
        self._parts = np.unique(parts, return_inverse=True)[1]
        self._classes = 1 + max(truth.labels.max(initial=0), found.labels.max(initial=0))
        rows = np.arange(len(truth.labels))
        self.labels = Labels(matching.truth_image, truth.boxes, truth.labels, rows)
        hits = matching.by_iou(SAME_DEFECT_IOU, any_class=True)
        self.claimed_by, self.unlabelled = hits.defect, hits.false
        self.chance = self._calibrated()
        self._usual_fit = self._support(self.labels)[0][:, 1]

    def of_labels(self, labels: Labels) -> tuple[Floats, Indices]:
        """Return the features of some labels, and the detection that is most about each, or -1."""
        support, views = self._support(labels)
        fit, own = support[:, 1], self.labels
        # Where the model finds most labels, it says more that it does not find this one.
        usual = [
            _mean_of_others(self._usual_fit, groups, self._real, asked, labels.replaces)
            for groups, asked in (
                (own.classes, labels.classes),
                (self._parts[own.images], self._parts[labels.images]),
                (own.images, labels.images),
            )
        ]
        seen = np.log(_FLOOR + support)
        scaled = [each * factor for each in usual for factor in (1, fit, seen[:, 0])]
        context = self._context(labels)
        named = self._naming(labels, views) * support[:, 0]
        return np.column_stack([support, seen, *scaled, named, context]), views

    def as_labels(self, detections: Indices) -> Labels:
        """Return some detections as labels, each in place of the one that it is about."""
        boxes, _, classes, *_ = self._found.where(detections)
        images = self._matching.found_image[detections]
        return Labels(images, boxes, classes, self.claimed_by[detections])

    def of_detections(self, detections: Indices) -> Floats:
        """Return the features of some detections, as if none of them had its label."""
        images, asked = self._matching.found_image, self.as_labels(detections)
        chance, counted = self.chance[detections], self.unlabelled | (self.claimed_by >= 0)
        # In some parts and images, the model's confident calls are often wrong.
        surplus = (self.claimed_by >= 0) - self.chance
        trust = [
            _mean_of_others(surplus, groups, counted * self.chance, groups[detections], detections)
            for groups in (self._parts[images], images)
        ]
        log_odds = np.log((chance + _FLOOR) / (1 - chance + _FLOOR))
        return np.column_stack([chance, log_odds, *trust, self._context(asked)])

    def oddness(self, labels: Labels, traits: Floats, known: Floats) -> Floats:
        """Return how unusual each of a label's traits is in its class, and all are in its part.

        Args:
            labels: Those to measure.
            traits: A row for each of them.
            known: The same for each row of the truth.
        """
        own = self.labels

        def distances(groups: Indices, asked: Indices) -> Floats:
            means = [
                _mean_of_others(each, groups, self._real, asked, labels.replaces)
                for each in (*known.T, *known.T**2)
            ]
            mean, square = np.hsplit(np.column_stack(means), 2)
            variance = square - mean**2 + 0.01
            # Student's t, so that one wild trait does not outweigh all else.
            tails = 2 * np.log1p((traits - mean) ** 2 / (3 * variance))
            return np.asarray(np.log(variance) / 2 + tails)

        overall = distances(np.zeros_like(own.classes), np.zeros_like(labels.classes))
        in_class = distances(own.classes, labels.classes)
        in_part = distances(self._parts[own.images], self._parts[labels.images])
        return np.column_stack([in_class, (in_class - overall).sum(1), (in_part - overall).sum(1)])

    def _calibrated(self) -> Floats:
        scores, hit = self._found.scores.clip(1e-4, 1 - 1e-4), self.claimed_by >= 0
        if not scores.size:
            return scores
        log_odds = np.log(scores / (1 - scores))
        features = np.column_stack([log_odds, scores])
        overall = fit_log_odds(features[hit], features[~hit])(features)
        chance = sigmoid(overall)
        for label in np.unique(self._found.labels):
            own = self._found.labels == label
            fitted = fit_log_odds(features[own & hit], features[own & ~hit])(features[own])
            share = (hits := np.count_nonzero(own & hit)) / (hits + 10 * _PRIOR_COUNT)
            chance[own] = sigmoid(share * fitted + (1 - share) * overall[own])
        return chance

    def _support(self, labels: Labels) -> tuple[Floats, Indices]:
        """Return how strongly detections agree with each label, and the one most about it."""
        found, powers = self._found, np.array(_IOU_POWERS)
        support = np.zeros((len(labels.images), 2 * len(powers) + 2))
        views = np.full(len(labels.images), -1)
        for asked, there in _by_image(labels.images, self._matching.found_image):
            boxes, theirs = labels.boxes[asked, None], found.boxes[there]
            owner = self.claimed_by[there]  # A detection of another label says nothing of this one.
            chance = self.chance[there] * ((owner < 0) | (owner == labels.replaces[asked, None]))
            iou, same = box_iou(boxes, theirs), found.labels[there] == labels.classes[asked, None]
            fits = chance[..., None] * iou[..., None] ** powers
            near = chance * _nearness(boxes, theirs)
            support[asked] = np.column_stack(
                [fits.max(1), (fits * same[..., None]).max(1), near.max(1), (near * same).max(1)]
            )
            about = fits[..., 0] + near * (near > _NEAR * chance)
            views[asked] = np.where(about.max(1) > _FLOOR, there[about.argmax(1)], -1)
        return support, views

    def _naming(self, labels: Labels, views: Indices) -> Floats:
        """Return the log of how often the model gives each label's class the name that it gave."""
        (hits,) = np.nonzero(self.claimed_by >= 0)
        counts = np.zeros((self._classes, self._classes))
        pairs = self.labels.classes[self.claimed_by[hits]], self._found.labels[hits]
        np.add.at(counts, pairs, self.chance[hits])
        counts += _PRIOR_COUNT * (np.eye(self._classes) + 1 / self._classes) / 2
        shares = counts / counts.sum(1, keepdims=True)
        return np.asarray(np.log(shares[labels.classes, np.append(self._found.labels, 0)[views]]))

    def _context(self, labels: Labels) -> Floats:
        """Return how each label fits its image's other labels and detections, and usual sizes."""
        own = self.labels
        overlaps, neighbours, detected = np.zeros((3, len(labels.images), 2))
        for asked, there in _by_image(labels.images, own.images):
            boxes, theirs = labels.boxes[asked, None], own.boxes[there]
            other = (there != labels.replaces[asked, None]) & self._real[there]
            shared = area(intersection(boxes, theirs)) * other
            inside = (shared / area(boxes).clip(min=1e-9)).max(1)
            overlaps[asked] = np.column_stack([(box_iou(boxes, theirs) * other).max(1), inside])
            same = own.classes[there] == labels.classes[asked, None]
            neighbours[asked] = np.column_stack([(other & same).sum(1), (other & ~same).sum(1)])
        for asked, there in _by_image(labels.images, self._matching.found_image):
            same = self._found.labels[there] == labels.classes[asked, None]
            detected[asked] = (np.stack([same, ~same]) @ self.chance[there]).T
        sizes = self.oddness(labels, _size_and_shape(labels.boxes), _size_and_shape(own.boxes))
        return np.column_stack([overlaps, np.log(0.5 + neighbours), np.log(0.1 + detected), sizes])


def _by_image(asked: Indices, present: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Yield positions in both lists of images that share one; `present` is sorted."""
    order = np.argsort(asked, kind="stable")
    images, starts = np.unique(asked[order], return_index=True)
    firsts, ends = (np.searchsorted(present, images, side) for side in ("left", "right"))
    for own, first, end in zip(np.split(order, starts[1:]), firsts, ends, strict=False):
        if end > first:
            step = max(1, _CELLS_AT_ONCE // (end - first))
            yield from (
                (own[at : at + step], np.arange(first, end)) for at in range(0, len(own), step)
            )


def _mean_of_others(
    values: Floats,
    groups: Indices,
    weights: NDArray[np.bool_] | Floats,
    asked: Indices,
    without: Indices,
) -> Floats:
    """Return the mean of each group that is asked for, leaving out one of its members, or -1."""
    length = 1 + max(groups.max(initial=0), asked.max(initial=0))
    totals, counts = (
        np.bincount(groups, each, length)[asked] for each in (values * weights, weights)
    )
    left_out = np.append(weights, 0)[without] * (np.append(groups, -1)[without] == asked)
    totals = totals - left_out * np.append(values, 0)[without]
    overall = values @ weights / max(weights.sum(), 1e-9)
    return np.asarray((totals + _PRIOR_COUNT * overall) / (counts - left_out + _PRIOR_COUNT))


def _nearness(first: Boxes, second: Boxes) -> Floats:
    """Return 1 for equal boxes, and little for those more than a side apart or unlike in size."""
    one, other = sides(first) + 1, sides(second) + 1
    apart = (first[..., :2] + first[..., 2:] - second[..., :2] - second[..., 2:]) / (one + other)
    return np.asarray(np.exp(-(apart**2 + np.log(one / other) ** 2).sum(-1) / 2))


def _size_and_shape(boxes: Boxes) -> Floats:
    width, height = np.log(sides(boxes) + 1).T
    return np.column_stack([(width + height) / 2, width - height])
