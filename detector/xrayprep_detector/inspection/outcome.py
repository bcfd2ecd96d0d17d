"""The answer for one image."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from xrayprep.dataset import Annotation, annotate, make_shape
from xrayprep.findings import Finding
from xrayprep.images import Spacing
from xrayprep_detector.inference.detector import Detection
from xrayprep_detector.inspection.acceptance import Verdict


class Outcome(msgspec.Struct, frozen=True):
    """The answer for one image: its detections, or else why there is none.

    Attributes:
        path: The image.
        detections: Its defects, best first. Empty for a sound part, and None if it was not read.
        error: Why it was not read.
        pixel_size: Its pixel size, if that is known; the detections then have a `size_mm`.
        verdict: Whether it passes, if there are limits.
        picture: The file that shows the detections, if one was written.
        labels: The LabelMe file that holds them, if one was written.
        findings: The error, a file that could not be written, and any warnings.
        sent: The path as a stream spelt it, unless that was a folder or a label file.
    """

    path: Path
    detections: list[Detection] | None = None
    error: str | None = None
    pixel_size: Spacing | None = None
    verdict: Verdict | None = None
    picture: Path | None = None
    labels: Path | None = None
    findings: tuple[Finding, ...] = ()
    sent: str | None = None


def as_annotation(detection: Detection, extra: dict[str, Any] | None = None) -> Annotation:
    """Return a detection as a rectangle, with further keys for its label file."""
    left, top, width, height = detection.bbox
    box = left, top, round(left + width, 6), round(top + height, 6)
    return annotate(detection.label, [make_shape("rectangle", box, extra=extra)])
