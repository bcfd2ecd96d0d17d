"""The answers for one image and for one part."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from xrayprep.errors import counted
from xrayprep.findings import Finding
from xrayprep.images import Spacing
from xrayprep_detector.inference.results import DetectionList
from xrayprep_detector.inspection.acceptance import Assessment, Verdict
from xrayprep_detector.inspection.record import RecordedPart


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
        assessment: The zones as they lie on it, and the limits that it breaks.
        part: The part that it shows, if its name or its DICONDE tags say.
        gathered: It is one view of a part, whose own verdict comes in a `PartOutcome`.
        drift: How the latest frames have moved away from the training frames, if they have.
        number: Its number in the record, if one is kept.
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
    assessment: Assessment | None = None
    part: str | None = None
    gathered: bool = False
    drift: tuple[str, ...] = ()
    number: int | None = None

    def __repr__(self) -> str:
        answer = self.error or counted(len(self.detections or ()), "detection")
        verdict = f", {self.verdict.result}" if self.verdict else ""
        return f"<Outcome {self.path.name!r}: {answer}{verdict}>"

    def _repr_png_(self) -> bytes | None:
        return None if self.detections is None else self.detections._repr_png_()

    def as_json(self, spell: Callable[[str], str] = str) -> dict[str, Any]:
        """Return its line in the output of `detect`, with each path as `spell` gives it."""
        verdict, assessment = self.verdict, self.assessment
        # The first finding of an image that was not read is its error.
        findings = self.findings if self.error is None else self.findings[1:]
        # Whatever acts on `verdict` must not pass a part for one good view.
        whose = "view_" if self.gathered else ""
        line = {
            "path": self.sent or spell(str(self.path)),
            "part": self.part,
            "detections": self.detections,
            "error": self.error,
            "pixel_size": self.pixel_size,
            f"{whose}verdict": verdict and verdict.result,
            f"{whose}reasons": verdict and verdict.reasons,
            "view": assessment and assessment.view,
            "zones": (assessment and assessment.zones) or None,
            "breaches": (assessment and assessment.breaches) or None,
            "drift": self.drift or None,
            "picture": self.picture and spell(str(self.picture)),
            "labels": self.labels and spell(str(self.labels)),
            "number": self.number,
            "findings": [_spelt(each, spell) for each in findings] or None,
        }
        return _plain(line)


class PartOutcome(msgspec.Struct, frozen=True):
    """The one answer for a part whose views were gathered.

    Attributes:
        name: The part.
        verdict: Whether it passes. A reason that concerns one view starts with that file's name.
        views: The paths of the images that came for it.
        number: Its number in the record, if one is kept.
        images: The answers for those images, if they came in one call to `Station.inspect_part`.
        recorded: Likewise, the part as `read_parts` gives it.
    """

    name: str
    verdict: Verdict
    views: tuple[str, ...]
    number: int | None = None
    images: tuple[Outcome, ...] = ()
    recorded: RecordedPart | None = None

    def __repr__(self) -> str:
        views = counted(len(self.views), "view")
        return f"<PartOutcome {self.name!r}: {views}, {self.verdict.result}>"

    def as_json(self, spell: Callable[[str], str] = str) -> dict[str, Any]:
        """Return its line in the output of `detect`, with its `images` if it has them."""
        images = [replace(each, gathered=False).as_json(spell) for each in self.images]
        line = {
            "part": self.name,
            "verdict": self.verdict.result,
            "reasons": self.verdict.reasons,
            "views": [spell(each) for each in self.views],
            "number": self.number,
            "images": images or None,
        }
        return _plain(line)


def _spelt(item: Finding, spell: Callable[[str], str]) -> Finding:
    other = item.other and spell(item.other)
    return replace(item, path=spell(item.path), message=spell(item.message), other=other)


def _plain(line: dict[str, Any]) -> dict[str, Any]:
    return {key: msgspec.to_builtins(value) for key, value in line.items() if value is not None}
