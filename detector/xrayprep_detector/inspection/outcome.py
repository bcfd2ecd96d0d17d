"""The answer for one image."""

from __future__ import annotations

from pathlib import Path

import msgspec

from xrayprep.errors import counted
from xrayprep.findings import Finding
from xrayprep.images import Spacing
from xrayprep_detector.inference.results import DetectionList
from xrayprep_detector.inspection.acceptance import Verdict


class Outcome(msgspec.Struct, frozen=True):
    """The answer for one image: its detections, or else why there is none.

    A notebook shows it as a picture, for which the file is read again.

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
    detections: DetectionList | None = None
    error: str | None = None
    pixel_size: Spacing | None = None
    verdict: Verdict | None = None
    picture: Path | None = None
    labels: Path | None = None
    findings: tuple[Finding, ...] = ()
    sent: str | None = None

    def __repr__(self) -> str:
        answer = self.error or counted(len(self.detections or ()), "detection")
        verdict = f", {self.verdict.result}" if self.verdict else ""
        return f"<Outcome {self.path.name!r}: {answer}{verdict}>"

    def _repr_png_(self) -> bytes | None:
        return None if self.detections is None else self.detections._repr_png_()
