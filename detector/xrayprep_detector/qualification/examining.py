"""Running a detector over test images as the station does, and noting what it got right."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import shapely
from msgspec.structs import replace

from xrayprep.dataset import Annotation, Sample
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats import in_split
from xrayprep.images import Spacing
from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.matching import Matching, ground_truth
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import LoadedImage, load_image
from xrayprep_detector.inference.merging import best_of_each
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.acceptance import Limits, Verdict
from xrayprep_detector.inspection.checks import checked
from xrayprep_detector.inspection.judging import judge_image
from xrayprep_detector.inspection.measuring import Scale, measured
from xrayprep_detector.measures import label_region, measure
from xrayprep_detector.qualification.planting import Planting
from xrayprep_detector.qualification.trials import Trial

Measure: TypeAlias = Literal["length", "diameter"]


class View(NamedTuple):
    """What became of one image.

    Attributes:
        part: The part that it shows.
        defective: Whether its labels break the limits, or None if an ignored region may.
        verdict: The station's.
        false_calls: Indications that lie on no defect.
        trials: One for each of its defects, or for each that was planted into copies of it.
    """

    part: str
    defective: bool | None
    verdict: Verdict
    false_calls: int
    trials: list[Trial]


@dataclass(frozen=True)
class Examiner:
    """A detector, with all that decides its hits and verdicts."""

    detector: Detector
    threshold: float
    scale: Scale
    limits: Limits
    measure: Measure
    encoding: str | None

    def load(self, sample: Sample) -> LoadedImage:
        """Read, prepare and check an image, or raise `FileError`."""
        card = self.detector.card
        image = load_image(sample, card.preprocessing, self.encoding, training=card.training)
        return checked(image, card)

    def examine(self, image: LoadedImage, part: str) -> View:
        """Return the station's verdict on an image, beside what its labels say."""
        [found] = self.detector.find_by_class([image.prepared], threshold=self.threshold)
        outcome = judge_image(
            image,
            found,
            self.detector,
            threshold=self.threshold,
            scale=self.scale,
            limits=self.limits,
        )
        assert outcome.verdict is not None
        hits, false_calls, ignores = self._match(image.sample, found)
        # Which label in one view is which in another is not known. Numbering each view's from 0
        # takes them for the same flaws wherever they can be, and so never overstates the evidence.
        trials = [
            self._trial(image.sample, part, str(rank), defect, hit)
            for rank, (defect, hit) in enumerate(hits)
        ]
        defective = self._breaks_limits(image, [defect for defect, _ in hits])
        truth = None if ignores and not defective else defective
        return View(part, truth, outcome.verdict, false_calls, trials)

    def planted_trials(
        self, image: LoadedImage, part: str, planting: Planting, number: int, frames: int, seed: int
    ) -> Iterator[Trial]:
        """Yield a trial for each defect planted into the `number`th of some sound frames.

        Raises:
            FileError: The frame is enhanced, so that a defect in it would escape the enhancement.
        """
        sample, header = image.sample, image.sample.header
        if image.enhanced:
            item = finding(
                "already-enhanced", sample.path, "defects are planted in raw frames only"
            )
            raise FileError(replace(item, fix="Give the raw frame instead."))
        copies = planting.copies(
            image.pixels,
            self.scale.spacing(header),
            negative=bool(header.negative),
            number=number,
            frames=frames,
            seed=seed,
        )
        for copy, (pixels, labels) in enumerate(copies):
            prepared = self.detector.prepare(pixels)
            [found] = self.detector.find_by_class([prepared], threshold=self.threshold)
            hits, _, _ = self._match(replace(sample, annotations=labels), found)
            for rank, (defect, hit) in enumerate(hits):
                yield self._trial(sample, part, f"{number}.{copy}.{rank}", defect, hit)

    def _match(
        self, sample: Sample, found: Detections
    ) -> tuple[list[tuple[Annotation, bool]], int, bool]:
        """Return the defects with their hits, the false calls, and whether a region is ignored."""
        classes = [*self.detector.card.classes, *{each.label for each in sample.defects}]
        truth = ground_truth(sample, classes)
        found = found.where(found.scores >= self.threshold)
        hits = Matching([truth], [found.where(np.unique(best_of_each(found)))]).on_defect()
        rows = zip(truth.annotations, hits.found_at.tolist(), truth.ignored, strict=True)
        defects = [(each, score >= self.threshold) for each, score, ignored in rows if not ignored]
        return defects, int(hits.false.sum()), bool(truth.ignored.any())

    def _trial(self, sample: Sample, part: str, flaw: str, defect: Annotation, hit: bool) -> Trial:
        sizes = measure(label_region(defect), self.scale.spacing(sample.header))
        return Trial(part, flaw, getattr(sizes, self.measure), hit, in_split(sample), defect.label)

    def _breaks_limits(self, image: LoadedImage, defects: Sequence[Annotation]) -> bool:
        """Return whether a detector that reported exactly these would not pass the image."""
        if not defects:
            return False
        spacing = self.scale.spacing(image.sample.header)
        perfect = [_as_detection(each, spacing) for each in defects]
        assessment = self.limits.assess(perfect, image.pixels, spacing, exact=True)
        return assessment.verdict.result != "pass"


def _as_detection(defect: Annotation, spacing: Spacing | None) -> Detection:
    region = label_region(defect)
    whole = region if isinstance(region, shapely.Polygon) else region.convex_hull
    outline = None if defect.box_only else shapely.get_coordinates(whole)[:-1]
    return measured(
        Detection.from_arrays(defect.label, 1.0, np.array(defect.box), outline), spacing
    )
