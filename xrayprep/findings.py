"""What can be wrong with a dataset: the stable codes, and one occurrence of each."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

Severity = Literal["error", "warning"]


class Rule(NamedTuple):
    """A code's default severity and what to do about it."""

    severity: Severity
    fix: str


RULES: dict[str, Rule] = {
    "image-missing": Rule("error", "Restore the image, or correct the path in the label file."),
    "image-ambiguous": Rule("error", "Correct the label files so that each names its own image."),
    "name-unusable": Rule("error", "Rename it; convmv converts names from another code page."),
    "image-unreadable": Rule(
        "error", "Mend what the message names; export or copy a damaged image again."
    ),
    "size-mismatch": Rule("error", "Use the image that was labelled, or label this one again."),
    "label-malformed": Rule(
        "error", "Mend what the message names, or save the file again from its tool."
    ),
    "shape-malformed": Rule("error", "Draw the shape again, or delete it."),
    "shape-empty": Rule("error", "Draw the shape again, or delete it."),
    "shape-outside": Rule("error", "Move the shape onto the image, or delete it."),
    "class-unknown": Rule("error", "Correct the label, or add the class to the class list."),
    "id-repeated": Rule("error", "Number the entries from 1, each id once."),
    "id-zero": Rule("error", "Number annotations from 1; `xrayprep convert` does."),
    "class-tables-differ": Rule("error", "Use one class table; `xrayprep convert` writes one."),
    "rows-mixed": Rule("error", "Use one kind of row; `xrayprep convert` writes outlines."),
    "leak": Rule(
        "error",
        "Run `prepare` or `split` with --resplit; if the parts are told wrongly, set --group-by.",
    ),
    "split-empty": Rule("error", "Correct the path, or restore the images."),
    "unfinished": Rule("error", "Run the command that wrote this folder again."),
    "name-collision": Rule("error", "Rename one of the inputs, or use another output folder."),
    "would-overwrite": Rule("error", "Move the file, choose another output, or pass --force."),
    "already-enhanced": Rule(
        "error",
        "Pass --originals to use the raw image, or `prepare --no-enhance` to keep this one.",
    ),
    "labels-unread": Rule("error", "Name their format with --from, or move the file away."),
    "test-not-real": Rule("error", "Move it to train, or divide anew with --resplit."),
    "held-out": Rule("warning", "It is not in the dataset; --resplit divides all images anew."),
    "model-labelled": Rule("warning", "Check its labels in LabelMe, and mark them as checked."),
    "source-gone": Rule("warning", "It stays in the dataset unless you pass --prune."),
    "parts-unclear": Rule("warning", "Say which images show one part, with --group-by."),
    "not-a-test": Rule(
        "warning", "Score real, checked images that the model has not seen, or pass --split all."
    ),
    "duplicate": Rule("warning", "Remove one of the two."),
    "box-repeated": Rule("warning", "Delete the repeated shape."),
    "class-names-alike": Rule("warning", "Merge them with `xrayprep convert --rename OLD=NEW`."),
    "class-unlisted": Rule("warning", "Correct the label, or add the class to the class list."),
    "class-missing": Rule(
        "warning", "Label more parts with this class, or divide anew with --resplit."
    ),
    "unlabelled": Rule("warning", "Label it, or pass --unlabelled-as-sound if it has no defect."),
    "image-blank": Rule("warning", "Take the exposure again, or remove the image."),
    "image-saturated": Rule("warning", "Export at full depth, or take the exposure again."),
    "image-non-finite": Rule("warning", "Check the detector's flat-field correction."),
    "image-orientation": Rule("warning", "Rewrite it without the tag; `xrayprep convert` does."),
    "image-embedded": Rule("warning", "Restore the original image if it had more than 8 bits."),
    "image-relocated": Rule("warning", "Correct the stated path; `xrayprep convert` does."),
    "mixed-depth": Rule("warning", "Export all images alike, or enhance them all."),
    "mixed-polarity": Rule("warning", "Check that defects look alike in both kinds of file."),
    "defect-too-small": Rule(
        "warning", "Check the shape, or take the image at a higher magnification."
    ),
    "shape-overshoots": Rule("warning", "Check that the labels belong to this image."),
    "shape-self-crossing": Rule("warning", "Draw the outline again without the crossing."),
    "split-missing": Rule(
        "warning", "Move it into train, val or test; only those are checked for leaks."
    ),
    "file-ignored": Rule("warning", "Move it out of the dataset, or name it as the source."),
    "scale-differs": Rule("warning", "Train on images of this size; defects may be missed."),
    "frame-spoilt": Rule("warning", "Take it again; if it is as it should be, train on its like."),
    "few-copies": Rule("warning", "Copies need an image in train, with room to move or plant."),
    "prediction-missing": Rule("error", "Run the model on this image too."),
    "predictions-suspect": Rule(
        "warning", "Check that they are for these images, with the same ids and order of classes."
    ),
    "table-malformed": Rule(
        "error", "Mend the line that the message names, or name the columns with --columns."
    ),
    "trained-on": Rule(
        "error",
        "Qualify on parts that neither the model nor one that it started from was trained on.",
    ),
    "not-kept": Rule("warning", "Choose another format if this matters."),
}


class Finding(msgspec.Struct, frozen=True):
    """One fault or doubt about one file.

    Attributes:
        code: A key of `RULES`.
        severity: Errors fail a run; warnings do not.
        path: The file that it concerns.
        message: What is wrong.
        fix: What to do about it.
        shape: The shape's zero-based position in its label file, if it concerns one.
        other: The second file of a leak, duplicate or collision.
    """

    code: str
    severity: Severity
    path: str
    message: str
    fix: str
    shape: int | None = None
    other: str | None = None

    @property
    def place(self) -> str:
        """The file, and the shape if there is one."""
        return _place(self.path, [] if self.shape is None else [self.shape])

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


def finding(
    code: str,
    path: str | os.PathLike[str],
    message: str,
    *,
    shape: int | None = None,
    other: str | os.PathLike[str] | None = None,
) -> Finding:
    """Make a finding with its rule's severity and advice."""
    severity, fix = RULES[code]
    second = None if other is None else os.fspath(other)
    return Finding(code, severity, os.fspath(path), message, fix, shape, second)


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings that fail a run."""
    return [item for item in findings if item.severity == "error"]


def folded(findings: Iterable[Finding]) -> list[str]:
    """Return one line for each distinct message, which names every file and shape that has it."""
    places: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for item in findings:
        shapes = places[item.message].setdefault(item.path, [])
        if item.shape is not None and item.shape not in shapes[-1:]:
            shapes.append(item.shape)
    return [
        f"{'; '.join(_place(*each) for each in files.items())}: {message}"
        for message, files in places.items()
    ]


def _place(path: str, shapes: list[int]) -> str:
    noun = "shape" if len(shapes) == 1 else "shapes"
    return f"{path}, {noun} {', '.join(map(str, shapes))}" if shapes else path
