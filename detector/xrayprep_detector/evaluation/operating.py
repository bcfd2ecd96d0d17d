"""What a threshold means on a line: the defects found, the false calls, and the wrong verdicts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep_detector.boxes import Detections, sides
from xrayprep_detector.evaluation.metrics import GroundTruth, match

_SIZES = (0, 4, 8, 16, 32, 64, 128, 256, math.inf)
_THRESHOLDS = tuple(step / 100 for step in range(101))
NEVER = -1.0
"""The score of what no detection found, which no threshold reaches."""


class SizeRecall(msgspec.Struct, frozen=True):
    """The defects whose box's longer side is from `least` pixels to under `below`, if given."""

    least: int
    below: int | None
    defects: int
    recall: float

    @property
    def name(self) -> str:
        """The range of sizes, in words."""
        if self.below is None:
            return f"from {self.least}"
        return f"{self.least} to {self.below}" if self.least else f"under {self.below}"


class OperatingCurves(msgspec.Struct, frozen=True):
    """Figures at each threshold. A share of nothing is an empty list.

    Attributes:
        thresholds: From 0 to 1.
        recall: The share of defects that were found with the right class.
        recall_by_size: The same for each range of sizes that occurs.
        false_calls_per_image: The detections that found none, per image.
        sound_rejected: The share of sound images with a detection.
        defective_passed: The share of images with a defect that have no detection at all.
    """

    thresholds: list[float]
    recall: list[float]
    recall_by_size: list[list[float]]
    false_calls_per_image: list[float]
    sound_rejected: list[float]
    defective_passed: list[float]


def judge_image(
    truth: GroundTruth, found: Detections
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the score at which each defect is found, or `NEVER`, and which detections are false.

    Detections are matched best first, so both hold at every threshold.
    """
    paired, scored = match(truth, found)
    scores = np.full(len(truth.labels), NEVER)
    scores[paired[paired >= 0]] = found.scores[paired >= 0]
    return scores, scored & (paired < 0)


class Calls:
    """The scores at which each defect is found, each false call made and each image rejected.

    Attributes:
        sound: The best score in each image without a defect or an ignored region.
        defective: The best score in each image with a defect.
    """

    def __init__(self, truths: Sequence[GroundTruth], detections: Sequence[Detections]) -> None:
        hits, lengths, false = [], [], []
        for truth, found in zip(truths, detections, strict=True):
            scores, wrong = judge_image(truth, found)
            hits.append(scores[~truth.ignored])
            lengths.append(sides(truth.boxes[~truth.ignored]).max(1).round(6))
            false.append(found.scores[wrong])
        self._hits, self._false = np.concatenate(hits), np.concatenate(false)
        self._images, side = len(truths), np.concatenate(lengths)
        self._by_size = {
            (int(least), None if below == math.inf else int(below)): own
            for least, below in itertools.pairwise(_SIZES)
            if (own := self._hits[(least <= side) & (side < below)]).size
        }
        best = np.array([found.scores.max(initial=NEVER) for found in detections])
        self.sound = best[[not truth.labels.size for truth in truths]]
        self.defective = best[[not truth.ignored.all() for truth in truths]]

    def curves(self, thresholds: Sequence[float] = _THRESHOLDS) -> OperatingCurves:
        """Return the figures at these thresholds; by default in steps of 0.01."""

        def reaching(scores: NDArray[np.float64]) -> NDArray[np.intp]:
            return len(scores) - np.searchsorted(np.sort(scores), thresholds)

        def shares(counts: NDArray[np.intp], whole: int) -> list[float]:
            return list(map(float, counts / whole)) if whole else []

        return OperatingCurves(
            list(thresholds),
            shares(reaching(self._hits), len(self._hits)),
            [shares(reaching(own), len(own)) for own in self._by_size.values()],
            shares(reaching(self._false), self._images),
            shares(reaching(self.sound), len(self.sound)),
            shares(len(self.defective) - reaching(self.defective), len(self.defective)),
        )

    def recall_by_size(self, threshold: float) -> list[SizeRecall]:
        """Return the recall for each range of sizes that occurs."""
        return [
            SizeRecall(*size, len(own), float(np.mean(own >= threshold)))
            for size, own in self._by_size.items()
        ]

    def threshold_for(self, recall: float) -> float | None:
        """Return the highest threshold that gives this recall, or else the most recall.

        It is a short decimal a little under the last score that is needed, and lets no further
        detection in. It is None if no threshold finds anything.

        Raises:
            UsageError: There is no defect.
        """
        if not self._hits.size:
            raise UsageError("--target-recall needs images with defects, and these have none")
        ranked = np.sort(self._hits[self._hits > 0])[::-1]
        if not ranked.size:
            return None
        recalls = np.arange(1, len(ranked) + 1) / len(self._hits)
        needed = float(ranked[min(int(np.searchsorted(recalls, recall)), len(ranked) - 1)])
        scores = np.concatenate([self._hits, self._false])
        below = float(scores[scores < needed].max(initial=0))
        # Half way leaves room for the rounding of another engine.
        middle = (below + needed) / 2
        short = (round(middle, digits) for digits in range(2, 17))
        return next((each for each in short if abs(each - middle) < (needed - below) / 4), needed)
