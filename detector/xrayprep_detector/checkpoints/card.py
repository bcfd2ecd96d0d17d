"""All that a trained model carries besides its weights."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated

import msgspec

from xrayprep import copies
from xrayprep.dataset import Sample
from xrayprep.errors import UsageError
from xrayprep_detector.checkpoints.appearance import Reference
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.seen import all_marks
from xrayprep_detector.models.config import ModelConfig


class TrainingInfo(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """How a model came about.

    Attributes:
        xrayprep: The release that trained it.
        seed: The run's seed.
        steps: Batches that these weights had seen.
        allow_leaks: The splits were not checked for leaks, so `ap50` may flatter.
        validated_on: `val`, or `train` if no validation image had a defect. If no image of either
            had one, `planted val` or `planted train`: `ap50` is then no score on real defects.
        false_calls: The rate per sound image that chose the threshold, if defects were planted.
        ap50: The score on those images when the threshold was chosen.
        images: `all_marks` of the images that it, or a model that it started from, trained on.
        sketches: Those of the same images, by which it knows them under any name and encoding.
        val_images: `all_marks` of its own validation images.
        val_sketches: Their sketches.
        long_sides: The least and the greatest long side of its own images, in pixels.
        corrected: All its frames were corrected with dark or flat frames, so any other must be.
        raw_frames: The appearance of its training frames as they were taken, if it is known.
        enhanced_frames: That of its enhanced training images, at the network's scale.
    """

    xrayprep: str = ""
    seed: int = 0
    steps: int = 0
    allow_leaks: bool = False
    validated_on: str = "val"
    false_calls: float | None = None
    ap50: float | None = None
    images: tuple[str, ...] = ()
    sketches: tuple[bytes, ...] = ()
    val_images: tuple[str, ...] = ()
    val_sketches: tuple[bytes, ...] = ()
    long_sides: tuple[int, int] | None = None
    corrected: bool = False
    raw_frames: Reference | None = None
    enhanced_frames: Reference | None = None

    def __repr__(self) -> str:
        counted = "images", "sketches", "val_images", "val_sketches"
        shown = msgspec.structs.asdict(self) | {name: len(getattr(self, name)) for name in counted}
        known = {name: value for name, value in shown.items() if value is not None}
        return f"<TrainingInfo {known}>"

    @property
    def validated_on_planted(self) -> bool:
        """Whether its `ap50` and its threshold come from no real defect."""
        return self.validated_on.startswith("planted")

    @property
    def validation_split(self) -> str:
        """The split whose images it was validated on."""
        return self.validated_on.removeprefix("planted ")

    def has_seen(self, sample: Sample, digest: str, sketch: bytes | None = None) -> bool:
        """Return whether it trained on this image, in any form, or on another view of its part.

        Only with the `sketch` of its pixels is a renamed and re-encoded image known.
        """
        if not self._marks.isdisjoint(all_marks(sample, digest)):
            return True
        return sketch is not None and sketch in self._pictures

    def with_val(self) -> TrainingInfo:
        """Return a copy that has seen its validation images too."""
        images, sketches = self.images + self.val_images, self.sketches + self.val_sketches
        return msgspec.structs.replace(self, images=images, sketches=sketches)

    @cached_property
    def _marks(self) -> frozenset[str]:
        return frozenset(self.images)

    @cached_property
    def _pictures(self) -> copies.Sketches:
        return copies.Sketches(self.sketches)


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
    training: TrainingInfo = TrainingInfo()

    def threshold_or_own(self, asked: float | None) -> float:
        """Return the threshold that was asked for, or else its own, or raise `UsageError`."""
        if asked is not None and not 0 <= asked <= 1:
            raise UsageError(f"--threshold must be from 0 to 1, not {asked}")
        return self.threshold if asked is None else float(asked)
