"""A trained model, ready to look at images."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset.model import Box
from xrayprep.errors import UsageError, XrayprepError
from xrayprep.geometry import clip_boxes, scale_boxes, scale_image
from xrayprep.images.header import Page
from xrayprep.images.pixels import Pixels, drop_channels
from xrayprep.images.reading import read_image
from xrayprep.sources.options import StrPath
from xrayprep_detector.card import ModelCard
from xrayprep_detector.engine import Engine, Found, Heatmap, Precision
from xrayprep_detector.loading import load_engine
from xrayprep_detector.preprocessing import Prepared
from xrayprep_detector.suppression import suppress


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
    limit: int | None = None
    flips: bool = False

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        device: str = "auto",
        precision: Precision = "auto",
        max_detections: int | None = None,
        flips: bool = False,
    ) -> Detector:
        """Load a checkpoint.

        Args:
            path: A `.safetensors` file that `train` wrote.
            device: `cpu`, `cuda`, `cuda:1` and so on; `auto` prefers CUDA.
            precision: `auto` is bfloat16 where the hardware has it, and otherwise float32.
            max_detections: The most detections per image, if not as in training.
            flips: Also look at each image mirrored three ways, and pool what is found.

        Raises:
            InputError: The file is missing, damaged or not one of ours.
            UsageError: The device or a setting cannot be used.
        """
        if max_detections is not None and max_detections < 1:
            raise UsageError(f"--max-detections must be at least 1, not {max_detections}")
        return cls(*load_engine(path, device, precision, max_detections), max_detections, flips)

    @property
    def max_detections(self) -> int:
        """The most detections that an image can get."""
        return self.limit or self.card.config.max_detections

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
        [found] = self.find([self.prepare(image, enhanced=enhanced, page=page)])
        return self.describe(found, threshold)

    def prepare(
        self, image: StrPath | Pixels, *, enhanced: bool = False, page: Page = None
    ) -> Prepared:
        """Return an image as `find` and `heatmap` take it; the arguments are those of `detect`."""
        if isinstance(image, str | os.PathLike):
            pixels, header = read_image(image, grey=True, page=page)
            enhanced = enhanced or header.recipe is not None
        else:
            pixels = _grey(np.asarray(image))
        return self.card.preprocessing.prepare(pixels, enhanced=enhanced)

    def heatmap(
        self, image: Prepared, *, threshold: float | None = None, kind: Heatmap = "sharp"
    ) -> NDArray[np.float32]:
        """Return a Grad-CAM map of the image's original size, from 0 to 1.

        It explains the detections that reach the threshold, and is 1 at its hottest. If there are
        none it explains the best candidate, and is as much cooler as that one's score falls short.
        """
        if kind not in get_args(Heatmap):
            raise UsageError(f"a heat map is {' or '.join(get_args(Heatmap))}, not {kind!r}")
        least, padded = self.threshold(threshold), self.card.preprocessing.pad(image)
        peak = 1.0

        def choose(candidates: Found) -> NDArray[np.intp]:
            nonlocal peak
            peak = min(1, candidates.scores[0] / least) if least else 1
            found, kept = self._select(candidates, image, (padded.shape[2], padded.shape[1]))
            return kept[found.scores >= least]

        width, height = image.size
        heat = scale_image(self.engine.heat(padded, choose, kind)[:height, :width], image.original)
        return np.asarray(heat.clip(min=0) / (heat.max() or 1) * peak, np.float32)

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
                    yield self._select(found, image, (width, height))[0]

    def _select(
        self, candidates: Found, image: Prepared, padded: tuple[int, int]
    ) -> tuple[Found, NDArray[np.intp]]:
        """Return the detections among an engine's output, and their indices in it."""
        found, config = _restored(candidates, image, padded), self.card.config
        (kept,) = np.nonzero((found.boxes[:, 2:] - found.boxes[:, :2]).min(1) > 0.01)
        if config.nms_iou is not None:
            kept = kept[suppress(found.where(kept), config.nms_iou, config.max_detections)]
        kept = kept[: self.max_detections]
        return found.where(kept), kept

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
    return found._replace(boxes=clip_boxes(boxes, *image.original))


def _grey(pixels: Pixels) -> Pixels:
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not (shaped and pixels.size and pixels.dtype.kind in "uif"):
        raise UsageError(
            f"an image is (H, W) or (H, W, 1 to 4) numbers, not {pixels.dtype} {pixels.shape}"
        )
    return drop_channels(pixels, grey=True)
