"""What a run is scored on: labelled images, or sound ones with defects planted in them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep import geometry
from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.matching import GroundTruth, Matching, ground_truth
from xrayprep_detector.evaluation.metrics import Scores, score
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.preprocessing import Prepared
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.planted import SPACING, Planter

DEFAULT_FALSE_CALLS = 0.05
"""False calls per sound image at the threshold, where no real defect can choose it."""

_SEED = 0
_MOST_FRAMES, _MOST_ROUNDS = 64, 6
_ENOUGH_DEFECTS, _MOST_DEFECTS = 150, 600
_MOST_PER_FRAME = 40
_LEAST_THRESHOLD = 0.1
_CLEARANCE = 0.02


class Labelled:
    """Images that are scored against their own labels.

    Attributes:
        images: Those that every scoring looks at.
        sound: Those that only the last one does.
        truths: The defects of `images`.
    """

    def __init__(self, store: ImageStore, classes: Sequence[str]) -> None:
        self.images = [store[index] for index in range(len(store))]
        self.sound: list[Prepared] = []
        self.truths = [ground_truth(sample, classes) for sample in store.samples]
        self._classes = classes

    def score(self, detector: Detector, batch: int = 1, threshold: float | None = None) -> Scores:
        """Return a model's scores at a threshold; by default at the one with the best F1."""
        found = list(detector.find(self.images, batch))
        return score(self.truths, found, self._classes, threshold)[0]

    def settle(self, detector: Detector) -> Scores:
        """Return the scores and the threshold that a finished model is to carry."""
        return self.score(detector)


class PlantedIn(Labelled):
    """Sound images with planted defects, which are the same in every run on these images.

    Planted defects cannot tell how many real ones a threshold would miss, but sound images do
    tell its false calls. So the threshold is the lowest that keeps to a rate of those.
    """

    def __init__(
        self, store: ImageStore, classes: Sequence[str], planter: Planter, false_calls: float
    ) -> None:
        super().__init__(store, classes)
        self._rate = false_calls
        self.sound, self._regions = self.images, self.truths
        self.images, self.truths = [], []
        order = np.random.default_rng(_SEED).permutation(len(store)).tolist()
        for number, index in enumerate((order * _MOST_ROUNDS)[:_MOST_FRAMES]):
            if self.defects >= (_MOST_DEFECTS if number < len(store) else _ENOUGH_DEFECTS):
                break
            # A model reports only so many defects in an image.
            spacing = max(SPACING, math.sqrt(store[index].levels.size / _MOST_PER_FRAME))
            rng = np.random.default_rng([_SEED, number])
            image, boxes, labels, _ = planter.frame(index, rng, spacing=spacing)
            boxes = geometry.scale_boxes(boxes, image.size, image.original)
            regions = self._regions[index]
            self.images.append(image)
            self.truths.append(
                GroundTruth(
                    np.concatenate([geometry.clip_boxes(boxes, *image.original), regions.boxes]),
                    np.concatenate([labels, regions.labels]),
                    np.concatenate([np.zeros(len(labels), bool), regions.ignored]),
                )
            )

    @property
    def defects(self) -> int:
        """How many were planted."""
        return sum(int((~truth.ignored).sum()) for truth in self.truths)

    def score(self, detector: Detector, batch: int = 1, threshold: float | None = None) -> Scores:
        """Return a model's scores; by default at the threshold that its false calls here allow."""
        found = list(detector.find(self.images, batch))
        if threshold is None:
            threshold = threshold_for(_false_scores(self.truths, found), self._rate * len(found))
        return score(self.truths, found, self._classes, threshold)[0]

    def settle(self, detector: Detector) -> Scores:
        """Return the scores with the threshold and the false calls of the images as they are."""
        false = _false_scores(self._regions, list(detector.find(self.sound, 1)))
        threshold = threshold_for(false, self._rate * len(self.sound))
        rate = int((false >= threshold).sum()) / len(self.sound)
        return replace(self.score(detector, threshold=threshold), false_calls_per_image=rate)


def threshold_for(false_scores: NDArray[np.float64], allowed: float) -> float:
    """Return a threshold that at most `allowed` false calls reach, a little above the next one."""
    ranked = np.sort(false_scores)[::-1]
    count = math.floor(round(allowed, 9))
    if count >= len(ranked):
        return _LEAST_THRESHOLD
    barred = float(ranked[count])
    above = float(ranked[ranked > barred].min(initial=1))
    return max(_LEAST_THRESHOLD, min(barred + _CLEARANCE, (barred + above) / 2))


def _false_scores(
    truths: Sequence[GroundTruth], found: Sequence[Detections]
) -> NDArray[np.float64]:
    """Return the scores of the detections that lie on no defect and in no ignored region."""
    matching = Matching(truths, found)
    return np.asarray(matching.found.scores[matching.on_defect().false], np.float64)
