"""Detections as LabelMe files for a person to correct, each beside a copy of its image."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import shapely
from msgspec.structs import replace

from xrayprep.dataset import Dataset, Record
from xrayprep.errors import FileError, OutputError
from xrayprep.findings import Finding, finding
from xrayprep.formats import labelme
from xrayprep.store import OutputFolder, copy_image, input_name, unchanged, with_suffix
from xrayprep_detector.inference.images import LoadedImage
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.inputs import InputFile

MODEL_LABELLED: Final = "model-labelled"
"""The LabelMe flag of a file that no person has checked. LabelMe shows it as a tick box."""

_TOLERANCE, _MAX_TOLERANCE = 0.015, 0.4
"""By which an outline may be straightened: a share of its length, and at most so many pixels."""


def is_prelabel(record: Record) -> bool:
    """Return whether a file was written as a pre-label."""
    return MODEL_LABELLED in (record.steps or {})


class Prelabels:
    """The pre-labels in a folder. Not even `force` replaces a label file that a person saved.

    Raises:
        OutputError: The folder holds a dataset, whose labels are people's although we wrote them.
    """

    def __init__(self, folder: OutputFolder, encoding: str | None, *, force: bool) -> None:
        self._folder, self._force = folder, force
        self._dataset = Dataset(
            samples=(), classes=(), format="labelme", root=folder.root, encoding=encoding
        )
        records = folder.records.values()
        inputs = {each.input for each in records if is_prelabel(each)}
        if any(each.role in ("image", "label") and each.input not in inputs for each in records):
            raise OutputError(
                f"{folder.root} holds a dataset; give pre-labels a folder of their own"
            )

    def write(self, file: InputFile, loaded: LoadedImage, detections: Sequence[Detection]) -> Path:
        """Write an image's label file and its copy, and return the label file.

        Raises:
            FileError: A person's file has its name, or an earlier pre-label of another picture.
            OutputError: The image's copy would replace a file that is not ours.
        """
        folder, digest = self._folder, loaded.digest
        annotations = tuple(
            _thinned(each).as_annotation(
                {"description": f"{MODEL_LABELLED}, score {each.score:.2f}"}
            )
            for each in detections
        )
        sample = replace(
            loaded.sample,
            name=file.name,
            split=None,
            annotations=annotations,
            reserved=(),
            provenance=tuple(sorted({*loaded.sample.provenance, MODEL_LABELLED})),
            extra=None,
        )
        product = unchanged(sample, labelme.FORMAT)
        _, image, label = product.placed
        assert label is not None
        if os.path.lexists(folder.root / label) and folder.unedited(label) is None:
            message = "it holds a person's labels, so it is kept as it is"
            fix = "Delete the file to have the image pre-labelled again."
            kept = Finding("would-overwrite", "warning", str(folder.root / label), message, fix)
            raise FileError(kept)
        source = input_name(file.path, folder.root)
        old = folder.records.get(label) if os.path.lexists(folder.root / label) else None
        if old and old.input != source and old.input_digest != digest and not self._force:
            message = f"it would replace {label}, which an earlier run made from {old.input}"
            raise FileError(finding("name-collision", file.path, message))
        replaced = [path for path in self._files(old) if path not in (image, label)]
        folder.claim([image, label, *replaced], [file.path])
        if replaced:
            folder.begin(folder.head, replaced)
        [data] = labelme.label_files([product.placed], self._dataset)
        # The label goes first: its record shows that the image beside it is no dataset's.
        steps = {MODEL_LABELLED: True, "image": image}
        folder.write(Record(label, "label", input=source, input_digest=digest, steps=steps), data)
        copy_image(folder, sample, product, self._dataset.encoding)
        return folder.root / label

    def outdated(self, file: InputFile) -> list[str]:
        """Return the unedited files that an earlier answer for this image left."""
        old = self._folder.records.get(with_suffix(file.name, ".json"))
        own = old and old.input == input_name(file.path, self._folder.root)
        intact = [path for path in self._files(old) if self._folder.unedited(path)]
        return intact if own and old and old.path in intact else []

    @staticmethod
    def _files(label: Record | None) -> list[str]:
        return [label.steps["image"], label.path] if label and label.steps else []


def _thinned(detection: Detection) -> Detection:
    """Return a detection with few enough points that a person can drag them."""
    if detection.box_only:
        return detection
    tolerance = min(_TOLERANCE * detection.length, _MAX_TOLERANCE)
    ring = shapely.LinearRing(detection.outline).simplify(tolerance)
    return replace(detection, outline=tuple((x, y) for x, y in ring.coords[:-1]))
