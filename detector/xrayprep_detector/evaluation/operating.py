"""What a threshold means on a line: the defects found, the false calls, and the wrong verdicts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep_detector.boxes import sides
from xrayprep_detector.evaluation.intervals import Jackknife
from xrayprep_detector.evaluation.matching import NEVER, Hits, Matching
from xrayprep_detector.evaluation.metrics import Figures

_SIZES = (0, 4, 8, 16, 32, 64, 128, 256, math.inf)
_THRESHOLDS = tuple(step / 100 for step in range(101))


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


class Calls:
    """The scores at which each defect is found, each false call made and each image rejected.

    Attributes:
        sound: The best score in each image without a defect or an ignored region.
        defective: The best score in each image with a defect.
    """

    def __init__(self, matching: Matching, hits: Hits) -> None:
        wanted, self._images = ~matching.truth.ignored, matching.images
        self._hits, self._false = hits.found_at[wanted], matching.found.scores[hits.false]
        self._hit_images = matching.truth_image[wanted]
        side = sides(matching.truth.boxes[wanted]).max(1).round(6)
        self._by_size = {
            (int(least), None if below == math.inf else int(below)): own
            for least, below in itertools.pairwise(_SIZES)
            if (own := (least <= side) & (side < below)).any()
        }
        best = np.full(self._images, NEVER)
        np.maximum.at(best, matching.found_image, matching.found.scores)
        rows, defects = (
            np.bincount(images, minlength=self._images)
            for images in (matching.truth_image, self._hit_images)
        )
        self._sound_images, self._defective_images = np.flatnonzero(rows == 0), defects.nonzero()[0]
        self.sound, self.defective = best[self._sound_images], best[self._defective_images]

    def curves(self, thresholds: Sequence[float] = _THRESHOLDS) -> OperatingCurves:
        """Return the figures at these thresholds; by default in steps of 0.01."""

        def reaching(scores: NDArray[np.float64]) -> NDArray[np.intp]:
            return len(scores) - np.searchsorted(np.sort(scores), thresholds)

        def shares(counts: NDArray[np.intp], whole: int) -> list[float]:
            return list(map(float, counts / whole)) if whole else []

        return OperatingCurves(
            list(thresholds),
            shares(reaching(self._hits), len(self._hits)),
            [shares(reaching(self._hits[own]), own.sum()) for own in self._by_size.values()],
            shares(reaching(self._false), self._images),
            shares(reaching(self.sound), len(self.sound)),
            shares(len(self.defective) - reaching(self.defective), len(self.defective)),
        )

    def recall_by_size(self, threshold: float) -> list[SizeRecall]:
        """Return the recall for each range of sizes that occurs."""
        return [
            SizeRecall(*size, int(own.sum()), float(np.mean(self._hits[own] >= threshold)))
            for size, own in self._by_size.items()
        ]

    def figures(self, threshold: float, parts: Jackknife) -> Figures:
        """Return the wrong verdicts and the recall by size, with their intervals."""
        images, is_found = self._hit_images, self._hits >= threshold
        return {
            "sound_rejected": parts.share(self._sound_images, self.sound >= threshold),
            "defective_passed": parts.share(self._defective_images, self.defective < threshold),
        } | {
            f"recall_by_size.{at}.recall": parts.share(images[own], is_found[own])
            for at, own in enumerate(self._by_size.values())
        }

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
