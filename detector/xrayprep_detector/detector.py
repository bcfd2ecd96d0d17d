"""A trained model, ready to look at images."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from xrayprep.dataset.model import Box
from xrayprep.errors import UsageError, XrayprepError
from xrayprep.geometry import clip_boxes, scale_boxes
from xrayprep.images.header import Page
from xrayprep.images.pixels import Pixels, drop_channels
from xrayprep.images.reading import read_image
from xrayprep.sources.options import StrPath
from xrayprep_detector.card import ModelCard
from xrayprep_detector.engine import Engine, Found, Precision
from xrayprep_detector.preprocessing import Prepared


class Detection(msgspec.Struct, frozen=True):
    """One defect that a model found.

    Attributes:
        label: The class name.
        score: From 0 to 1.
        bbox: Left, top, width and height, in the pixels of the image that was given.
    """

    label: str
    score: float
    bbox: Box


@dataclass(frozen=True)
class Detector:
    """A model's settings and the engine that runs its network.

    Example:
        `Detector.load("run/best.safetensors").detect("wheel.tif")`
    """

    card: ModelCard
    engine: Engine

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        device: str = "auto",
        precision: Precision = "auto",
        max_detections: int | None = None,
    ) -> Detector:
        """Load a checkpoint.

        Args:
            path: A `.safetensors` file that `train` wrote.
            device: `cpu`, `cuda`, `cuda:1` and so on; `auto` prefers CUDA.
            precision: `auto` is bfloat16 where the hardware has it, and otherwise float32.
            max_detections: The most detections per image, if not as in training.

        Raises:
            InputError: The file is missing, damaged or not one of ours.
            UsageError: The device or a setting cannot be used.
        """
        from xrayprep_detector.runtime import load_engine

        if max_detections is not None and max_detections < 1:
            raise UsageError(f"--max-detections must be at least 1, not {max_detections}")
        return cls(*load_engine(path, device, precision, max_detections))

    def detect(
        self,
        image: StrPath | Pixels,
        *,
        threshold: float | None = None,
        enhanced: bool = False,
        page: Page = None,
    ) -> list[Detection]:
        """Return the defects in an image, best first.

        Args:
            image: A file, or a (H, W) grey or (H, W, 1 to 4) array of any integer or float type.
            threshold: The lowest score to report; by default the model's own.
            enhanced: The image is already enhanced. A file that xrayprep enhanced says so itself.
            page: The page of a stack, or `"mean"`.

        Raises:
            FileError: The file cannot be read.
            UsageError: The array is no image, or the threshold is not from 0 to 1.
        """
        threshold = self.threshold(threshold)
        if isinstance(image, str | os.PathLike):
            pixels, header = read_image(image, grey=True, page=page)
            enhanced = enhanced or header.recipe is not None
        else:
            pixels = _grey(np.asarray(image))
        [found] = self.find([self.card.preprocessing.prepare(pixels, enhanced=enhanced)])
        return self.describe(found, threshold)

    def threshold(self, asked: float | None) -> float:
        """Return the threshold that was asked for, or else the model's own."""
        if asked is not None and not 0 <= asked <= 1:
            raise UsageError(f"--threshold must be from 0 to 1, not {asked}")
        return self.card.threshold if asked is None else asked

    def find(self, images: Iterable[Prepared], batch: int = 1) -> Iterator[Found]:
        """Yield all of each image's detections, whatever their score, in its original pixels."""
        inputs = ((image, self.card.preprocessing.pad(image)) for image in images)
        for (_, height, width), alike in itertools.groupby(inputs, lambda pair: pair[1].shape):
            while chunk := list(itertools.islice(alike, batch)):
                results = self.engine.run(np.stack([padded for _, padded in chunk]))
                for (image, _), found in zip(chunk, results, strict=True):
                    yield _restored(found, image, (width, height))

    def describe(self, found: Found, threshold: float) -> list[Detection]:
        """Return the detections that reach the threshold, with their class names."""
        boxes, scores, labels = found.where(found.scores >= threshold)
        corners = boxes.round(2)
        corners[:, 2:] = (corners[:, 2:] - corners[:, :2]).round(2)
        return [
            Detection(self.card.classes[label], round(score, 6), tuple(box))
            for box, score, label in zip(corners.tolist(), scores.tolist(), labels, strict=True)
        ]


def _restored(found: Found, image: Prepared, padded: tuple[int, int]) -> Found:
    # NaN reaches no threshold, so a broken model would pass every part.
    if not (np.isfinite(found.scores).all() and np.isfinite(found.boxes).all()):
        raise XrayprepError("the model's output is not finite; its weights are unusable")
    boxes = scale_boxes(scale_boxes(found.boxes, (1, 1), padded), image.size, image.original)
    boxes = clip_boxes(boxes, *image.original)
    return found._replace(boxes=boxes).where((boxes[:, 2:] - boxes[:, :2]).min(1) > 0.01)


def _grey(pixels: Pixels) -> Pixels:
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not (shaped and pixels.size and pixels.dtype.kind in "uif"):
        raise UsageError(
            f"an image is (H, W) or (H, W, 1 to 4) numbers, not {pixels.dtype} {pixels.shape}"
        )
    return drop_channels(pixels, grey=True)
