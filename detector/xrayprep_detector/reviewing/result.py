"""What a review found."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec

from xrayprep.dataset import BoxXYWH
from xrayprep.errors import counted
from xrayprep.findings import Finding

Kind = Literal["missing", "spurious", "class", "box"]


class Predicted(msgspec.Struct, frozen=True):
    """The model's view of a suspect: a class, the model's own score, and a box."""

    label: str
    score: float
    bbox: BoxXYWH


class Suspect(msgspec.Struct, frozen=True, kw_only=True):
    """A likely label error.

    Attributes:
        path: The image.
        kind: A defect without a label, a label on nothing, a wrong class or a badly placed box.
        bbox: Left, top, width and height of the label, or of the defect that has none.
        score: From 0 to 1; the higher, the likelier an error.
        label: The label's class, or None if it is missing.
        predicted: What the model sees there, if anything.
        labelme: The file in which to correct it.
    """

    path: Path
    kind: Kind
    bbox: BoxXYWH
    score: float
    label: str | None
    predicted: Predicted | None
    labelme: Path | None = None

    @property
    def question(self) -> str:
        """The doubt, in a few words."""
        seen = self.predicted.label if self.predicted else "defect"
        return {
            "missing": f"{seen} without a label?",
            "spurious": f"no {self.label} here?",
            "class": f"{self.label} or {seen}?",
            "box": f"{self.label} badly placed?",
        }[self.kind]


class Review(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `review`.

    Attributes:
        suspects: Worst first. An image may have several.
        next: The unlabelled images to label next, the most useful first.
        images: The labelled images that were judged.
        defects: Their labels.
        agreement: The share of those that the model finds, when it may make as many calls as
            there are labels; None without labels. The lower it is, the less the ranking is worth.
        folds: The models that were trained; 0 if a model or predictions were given.
        findings: Warnings, and the bad files that were left out.
    """

    suspects: list[Suspect]
    next: list[Path]
    images: int
    defects: int
    agreement: float | None
    folds: int
    findings: tuple[Finding, ...]

    def __repr__(self) -> str:
        suspects, images = counted(len(self.suspects), "suspect"), counted(self.images, "image")
        return f"<Review: {suspects} in {images}, {len(self.next)} to label next>"
