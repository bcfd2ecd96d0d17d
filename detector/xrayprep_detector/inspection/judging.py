"""From what a network found in an image to that image's answer."""

from __future__ import annotations

import functools

from msgspec.structs import replace

from xrayprep.loading import sample_pixels
from xrayprep_detector.boxes import Detections
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import LoadedImage
from xrayprep_detector.inference.results import DetectionList
from xrayprep_detector.inspection.acceptance import Limits, Verdict
from xrayprep_detector.inspection.checks import cap_doubts
from xrayprep_detector.inspection.measuring import Scale, measured
from xrayprep_detector.inspection.outcome import Outcome


def judge_image(
    image: LoadedImage,
    found: Detections,
    detector: Detector,
    *,
    threshold: float,
    scale: Scale,
    limits: Limits | None,
) -> Outcome:
    """Measure and judge what `Detector.find_by_class` found in an image that was `checked`."""
    spacing, assessment = scale.spacing(image.sample.header), None
    detections = DetectionList(
        (measured(each, spacing) for each in detector.describe(found, threshold)),
        detector.card.classes,
        functools.partial(sample_pixels, image.sample),
    )
    if limits is not None:
        doubts = cap_doubts(detector, found, threshold, image.prepared.original)
        assessment = limits.assess(detections, image.pixels, spacing, doubts=doubts)
    outcome = Outcome(image.sample.path, detections, pixel_size=spacing, assessment=assessment)
    return with_doubts(outcome, image)


def with_doubts(outcome: Outcome, image: LoadedImage) -> Outcome:
    """Return an outcome with its image's warnings, and the verdict that its doubts leave."""
    assessment = outcome.assessment
    # What is found in a spoilt frame is no ground for scrapping a part either.
    if assessment and image.doubts:
        verdict = Verdict("undecided", (*image.doubts, *assessment.verdict.reasons))
        assessment = replace(assessment, verdict=verdict)
    return replace(
        outcome,
        verdict=assessment.verdict if assessment else None,
        findings=tuple(image.findings),
        assessment=assessment,
    )
