"""All that a trained model carries besides its weights."""

from __future__ import annotations

from typing import Annotated

import msgspec

from xrayprep_detector.inference.preprocessing import Preprocessing
from xrayprep_detector.models.config import ModelConfig

MARK_LENGTH = 12
"""Hexadecimal digits of a file's hash that mark it as a training image."""


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """How a model came about.

    Attributes:
        xrayprep: The release that trained it.
        seed: The run's seed.
        steps: Batches that these weights had seen.
        allow_leaks: The splits were not checked for leaks, so `ap50` may flatter.
        validated_on: `val`, or `train` if no validation image had a defect.
        ap50: The score on those images when the threshold was chosen.
        images: The start of the hash of each training file and of its original, by which
            `evaluate` knows them again.
        long_sides: The least and the greatest long side of those images, in pixels.
    """

    xrayprep: str = ""
    seed: int = 0
    steps: int = 0
    allow_leaks: bool = False
    validated_on: str = "val"
    ap50: float | None = None
    images: tuple[str, ...] = ()
    long_sides: tuple[int, int] | None = None


class ModelCard(msgspec.Struct, frozen=True, kw_only=True):
    """A model's settings.

    Attributes:
        name: The preset that it started from, or `custom`.
        config: The network's sizes and switches.
        classes: The name of each of the network's class indices.
        preprocessing: What is done to an image first.
        threshold: The score from which a detection counts.
        training: How it was trained.
    """

    name: str
    config: ModelConfig
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    preprocessing: Preprocessing
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.5
    training: Provenance = Provenance()
