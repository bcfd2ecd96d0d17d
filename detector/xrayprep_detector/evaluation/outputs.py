"""The one way to get a dataset's detections: from weights, a file of predictions or a function."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from xrayprep import copies
from xrayprep.dataset import Dataset, Sample
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, absolute
from xrayprep.images import Pixels
from xrayprep.loading import sample_pixels
from xrayprep.parallel import Runner
from xrayprep.text import StrPath
from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.predictions import Predictions, read_predictions
from xrayprep_detector.evaluation.reported import (
    NamedDetection,
    Rows,
    as_named,
    checked_rows,
    named_rows,
)

if TYPE_CHECKING:
    from xrayprep_detector.inference.detector import Detector

Model: TypeAlias = "Detector | StrPath | Predictions | Callable[[Pixels], Iterable[Any]]"
"""A detector, the path of its weights, another program's predictions, or a function."""


class ImageOutput(NamedTuple):
    """What a model made of one image.

    Attributes:
        found: Its detections, best first and whatever their score.
        seconds: The time that the model took, if it was run.
        seen_in_training: Whether the model is known to have trained on the image or its part.
    """

    found: Detections
    seconds: float | None = None
    seen_in_training: bool = False


class ModelOutput(NamedTuple):
    """What a model made of some images.

    Attributes:
        name: The model's name, or that of its file.
        classes: The name of each class index in the detections.
        images: One for each sample, or None where a finding says why there is none.
        detector: The model, if it is one of ours. Only then are its threshold and training known.
    """

    name: str
    classes: tuple[str, ...]
    images: list[ImageOutput | None]
    detector: Detector | None = None

    @property
    def detections(self) -> list[Detections]:
        """The detections of each image that has an answer."""
        return [each.found for each in self.images if each]

    def with_classes(self, classes: Sequence[str]) -> ModelOutput:
        """Return it with its labels as indices into `classes`, which must include its own."""
        index = np.array([classes.index(name) for name in self.classes], np.int64)
        images = [
            each and each._replace(found=each.found._replace(labels=index[each.found.labels]))
            for each in self.images
        ]
        return self._replace(classes=tuple(classes), images=images)


def run_model(
    model: Model,
    dataset: Dataset,
    samples: Sequence[Sample],
    runner: Runner,
    findings: list[Finding],
    read: ReadOptions | None = None,
) -> ModelOutput:
    """Return a model's detections in some of a dataset's images, labelled or not.

    Args:
        model: A function is given an image's grey pixels, and returns its detections, each with
            a `label`, a `score` and a `bbox` as `detect` writes them.
        dataset: All the images that a file of predictions may speak of.
        samples: Those of them that are wanted.
        runner: Reads the images.
        findings: Warnings, and the images that cannot be read, are added to these.
        read: How the dataset was read; predicted classes are renamed and dropped alike.

    Raises:
        InputError: The model or the predictions cannot be read, or do not fit the dataset.
    """
    read = read or ReadOptions()
    origin: Path | str
    times: list[float | None] = [None] * len(samples)
    if isinstance(model, Predictions):
        origin = Path(model.path)
        name = absolute(origin).name
        rows = read_predictions(origin, dataset, samples, read, findings)
    elif callable(model):
        origin = name = getattr(model, "__name__", type(model).__name__)
        rows, times = _call(model, name, samples, dataset.encoding, runner, findings)
    else:
        return _detect(loaded(model), samples, dataset.encoding, runner, findings)
    classes, answers = checked_rows(origin, rows, dataset, samples, read, findings)
    images = [
        None if found is None else ImageOutput(found, seconds)
        for found, seconds in zip(answers, times, strict=True)
    ]
    return ModelOutput(name, classes, images)


def loaded(model: Detector | StrPath) -> Detector:
    """Return a detector as it is, and load one from its path."""
    from xrayprep_detector.inference.detector import Detector

    return Detector.load(model) if isinstance(model, str | os.PathLike) else model


def _detect(
    detector: Detector,
    samples: Sequence[Sample],
    encoding: str | None,
    runner: Runner,
    findings: list[Finding],
) -> ModelOutput:
    from xrayprep_detector.inference.images import load_image

    card = detector.card
    read = functools.partial(
        load_image, preprocessing=card.preprocessing, encoding=encoding, training=card.training
    )
    images: list[ImageOutput | None] = []
    for image in runner.each("evaluate", read, samples):
        if isinstance(image, Finding):
            findings.append(image)
            images.append(None)
            continue
        start = perf_counter()
        [found] = detector.find([image.prepared])
        seconds = perf_counter() - start
        sketch = copies.sketch(image.pixels) if card.training.sketches else None
        seen = card.training.has_seen(image.sample, image.digest, sketch)
        images.append(ImageOutput(found, seconds, seen))
        findings += image.findings
    return ModelOutput(card.name, card.classes, images, detector)


def _call(
    function: Callable[[Pixels], Iterable[Any]],
    name: str,
    samples: Sequence[Sample],
    encoding: str | None,
    runner: Runner,
    findings: list[Finding],
) -> tuple[Rows, list[float | None]]:
    answers: list[list[NamedDetection] | None] = [None] * len(samples)
    times: list[float | None] = [None] * len(samples)
    read = functools.partial(sample_pixels, encoding=encoding)
    for at, pixels in enumerate(runner.each("evaluate", read, samples)):
        if isinstance(pixels, Finding):
            findings.append(pixels)
            continue
        start = perf_counter()
        answer = function(pixels if pixels.flags.writeable else pixels.copy())
        times[at] = perf_counter() - start
        answers[at] = as_named(answer, name, samples[at])
    return named_rows(answers), times
