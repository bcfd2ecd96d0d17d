"""A trained model, ready to look at images."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.dataset import Sample
from xrayprep.errors import UsageError, XrayprepError
from xrayprep.geometry import (
    Transform,
    clip_boxes,
    scale_boxes,
    scale_image,
    transform_boxes,
    transform_image,
)
from xrayprep.images import Page, Pixels, drop_channels, read_image
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Engine, Heatmap, Precision
from xrayprep_detector.backends.loading import load_engine
from xrayprep_detector.boxes import Detections, centred_in, sides, suppress
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.inference.images import load_image
from xrayprep_detector.inference.merging import (
    SAME_IOU,
    average_mirrors,
    best_of_each,
    join_masks,
    join_tiles,
)
from xrayprep_detector.inference.outlines import with_outlines
from xrayprep_detector.inference.preprocessing import Prepared, network_inputs, prepare_frame
from xrayprep_detector.inference.results import Detection, DetectionList, snapshot
from xrayprep_detector.inference.tiling import Size, View, views_of
from xrayprep_detector.models.fcn_config import FcnConfig

_MIRRORS = [Transform(flip_x=x, flip_y=y) for y in (False, True) for x in (False, True)]
_PIXELS_PER_RUN = 1 << 19
_LEAST_OUTLINED = 0.05
_SHARE = 0.9
"""Of a detection's score. The network that gives gradients rounds differently."""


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
    sha256: str | None = None

    def __repr__(self) -> str:
        card, engine = self.card, self.engine.description
        return f"<Detector {card.name}: {card.classes}, threshold {card.threshold:.3g}, {engine}>"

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
            path: A `.safetensors` file that `train` wrote, or an `.onnx` file from `export`.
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
        card, engine = load_engine(path, device, precision, max_detections)
        with open(path, "rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(card, engine, max_detections, flips, sha256)

    @property
    def max_detections(self) -> int:
        """The most detections that an image can get."""
        return self.limit or (self.card.preprocessing.tiling or self.card.config).max_detections

    def detect(
        self,
        image: StrPath | Sample | Pixels,
        *,
        threshold: float | None = None,
        enhanced: bool = False,
        page: Page = None,
        raw: str | None = None,
        dark: StrPath | None = None,
        flat: StrPath | None = None,
    ) -> DetectionList:
        """Return the defects in an image, best first. A notebook shows them as a picture.

        Args:
            image: A file, a dataset's sample, or a (H, W) grey or (H, W, 1 to 4) array of any
                integer or float type.
            threshold: The lowest score to report; by default the model's own.
            enhanced: The image is already enhanced. A file that xrayprep enhanced says so itself.
            page: The page of a stack, or `"mean"`.
            raw: The layout of a file without a header, as `WxH[:DTYPE[:OFFSET]]`.
            dark: A file or a folder of dark frames, to correct a file with.
            flat: Likewise, of flat frames.

        Raises:
            FileError: The file cannot be read.
            UsageError: The array is no image, or the threshold is not from 0 to 1.
        """
        threshold = self.card.threshold_or_own(threshold)
        prepared = self.prepare(image, enhanced=enhanced, page=page, raw=raw, dark=dark, flat=flat)
        [found] = self.find_by_class([prepared], threshold=threshold)
        return DetectionList(self.describe(found, threshold), self.card.classes, snapshot(prepared))

    def prepare(
        self, image: StrPath | Sample | Pixels, *, enhanced: bool = False, **reading: Any
    ) -> Prepared:
        """Return an image as `find` and `heatmap` take it; the arguments are those of `detect`."""
        preprocessing, training = self.card.preprocessing, self.card.training
        if isinstance(image, str | os.PathLike):
            pixels, header = read_image(image, grey=True, **reading)
            enhanced = enhanced or header.recipe is not None
        elif any(reading.get(name) is not None for name in ("raw", "dark", "flat")):
            raise UsageError("raw, dark and flat say how to read a file, but this is no path")
        elif isinstance(image, Sample):
            return load_image(
                image, preprocessing, None, enhanced=enhanced, training=training
            ).prepared
        else:
            pixels = _grey(np.asarray(image))
        return prepare_frame(pixels, preprocessing, training, enhanced=enhanced)[0]

    def heatmap(
        self, image: Prepared, *, threshold: float | None = None, kind: Heatmap = "sharp"
    ) -> NDArray[np.float32]:
        """Return a Grad-CAM map of the image's original size, from 0 to 1.

        It explains the detections that reach the threshold, and is 1 at its hottest. If there are
        none it explains the best candidate, and is as much cooler as that one's score falls short.
        """
        if kind not in get_args(Heatmap):
            raise UsageError(f"a heat map is {' or '.join(get_args(Heatmap))}, not {kind!r}")
        least, preprocessing = self.card.threshold_or_own(threshold), self.card.preprocessing
        views = views_of(image.original, preprocessing)
        outputs = self._run(network_inputs(image, views), 1)
        by_view = [self._in_view(outputs, view, _MIRRORS[:1]) for view in views]
        joined = self._joined(by_view, views, image.original)
        reported = self._outlined(joined, by_view, views, image.original, least)
        chosen = joined.scores >= min(least, joined.scores.max(initial=0))
        # A long indication may reach the threshold though its best piece does not.
        for box in reported.boxes[reported.scores >= least]:
            chosen[centred_in(joined.boxes, box).argmax()] = True
        shown, top = joined.where(chosen), reported.scores.max(initial=0)
        heat = np.zeros(image.original[::-1], np.float32)
        for found, view in zip(by_view, views, strict=True):
            if _part_of(found, view, shown, image.original).any():
                self._add_heat(heat, image, view, shown, kind)
        peak = min(1, top / least) if least else 1
        return np.asarray(heat / (heat.max() or 1) * peak, np.float32)

    def _add_heat(
        self,
        heat: NDArray[np.float32],
        image: Prepared,
        view: View,
        shown: Detections,
        kind: Heatmap,
    ) -> None:
        def choose(candidates: Detections) -> NDArray[np.intp]:
            found, kept = self._select(candidates, view)
            return kept[_part_of(found, view, shown, image.original)]

        [pixels] = network_inputs(image, [view])
        width, height = view.remaining
        own = self.engine.heat(pixels, choose, kind)[:height, :width]
        window = view.to_image(np.array((0, 0, *own.shape[::-1])), image.original)
        left, top, right, bottom = map(round, window)
        if (part := heat[top:bottom, left:right]).size:
            np.maximum(part, scale_image(own, (part.shape[1], part.shape[0])), out=part)

    def find(self, images: Iterable[Prepared], batch: int = 1) -> Iterator[Detections]:
        """Yield each image's defects, once each and whatever their score, in its own pixels."""
        for found in self.find_by_class(images, batch):
            yield found.where(np.unique(best_of_each(found)))

    def find_by_class(
        self, images: Iterable[Prepared], batch: int = 1, threshold: float | None = None
    ) -> Iterator[Detections]:
        """Yield what `find` does, but with a defect under every class that the network gives it.

        With a threshold, exactly those that reach it are outlined. Without, all but the faintest.
        """
        least = min(_LEAST_OUTLINED, self.card.threshold) if threshold is None else threshold
        preprocessing, images = self.card.preprocessing, iter(images)
        mirrors = _MIRRORS if self.flips else _MIRRORS[:1]
        # A tiled image fills batches by itself, and must not wait for the next.
        while chunk := list(itertools.islice(images, 1 if preprocessing.tiling else batch)):
            planned = [(image, views_of(image.original, preprocessing)) for image in chunk]
            inputs = (
                transform_image(pixels[0], mirror)[None] if self.flips else pixels
                for image, views in planned
                for pixels in network_inputs(image, views)
                for mirror in mirrors
            )
            tiles = _PIXELS_PER_RUN // math.prod(planned[0][1][0].canvas)
            outputs = self._run(inputs, max(1, tiles) if preprocessing.tiling else batch)
            for image, views in planned:
                by_view = [self._in_view(outputs, view, mirrors) for view in views]
                found = self._joined(by_view, views, image.original)
                yield self._outlined(found, by_view, views, image.original, least)

    def _run(self, inputs: Iterator[NDArray[np.float32]], batch: int) -> Iterator[Detections]:
        while chunk := list(itertools.islice(inputs, batch)):
            yield from self.engine.run(np.stack(chunk))

    def _in_view(
        self, outputs: Iterator[Detections], view: View, mirrors: Sequence[Transform]
    ) -> Detections:
        """Return a view's detections, from the next output for each mirror image."""
        found, masks = [], []
        for mirror, output in zip(mirrors, outputs, strict=False):
            found.append(self._select(output, view, mirror)[0])
            if output.mask is not None:
                masks.append(transform_image(output.mask, mirror) if self.flips else output.mask)
        if len(found) == 1:
            return found[0]._replace(mask=masks[0] if masks else None)
        return average_mirrors(found)._replace(mask=np.mean(masks, 0) if masks else None)

    def _select(
        self, candidates: Detections, view: View, mirror: Transform = _MIRRORS[0]
    ) -> tuple[Detections, NDArray[np.intp]]:
        """Return the detections among an output, in the view's pixels, and their indices in it."""
        # NaN reaches no threshold, so a broken model would pass every part.
        numbers = candidates.scores, candidates.boxes, candidates.mask
        if not all(each is None or np.isfinite(each).all() for each in numbers):
            raise XrayprepError("the model's output is not finite; its weights are unusable")
        config, boxes = self.card.config, candidates.boxes
        if mirror != _MIRRORS[0]:
            boxes = transform_boxes(boxes, mirror, 1, 1)
        boxes = scale_boxes(boxes, (1, 1), view.canvas)
        boxes = clip_boxes(boxes, *view.remaining)
        found = candidates._replace(boxes=boxes)
        (kept,) = np.nonzero((sides(boxes).min(1) > 0.01) & (found.scores > 0))
        if config.nms_iou is not None:
            kept = kept[suppress(found.where(kept), config.nms_iou, config.max_detections)]
        return found.where(kept), kept

    def _joined(
        self, by_view: Sequence[Detections], views: Sequence[View], original: Size
    ) -> Detections:
        config, preprocessing = self.card.config, self.card.preprocessing
        limit = self.max_detections
        if isinstance(config, FcnConfig) and config.exact_outlines:
            # The pieces of one indication must not use up a low limit, and hide other defects.
            limit = max(limit, config.max_detections)
        if len(views) == 1:
            found = by_view[0]._replace(boxes=views[0].to_image(by_view[0].boxes, original))
            kept = np.arange(min(limit, len(found.scores)))
        else:
            found = join_tiles(by_view, views, preprocessing, original, limit)
            kept = suppress(found, config.nms_iou or SAME_IOU, limit)
        return found._replace(boxes=clip_boxes(found.boxes, *original)).where(kept)

    def _outlined(
        self,
        found: Detections,
        by_view: Sequence[Detections],
        views: Sequence[View],
        original: Size,
        least: float,
    ) -> Detections:
        """Return an image's detections with their outlines, if the network gave masks."""
        config, size = self.card.config, views[0].size
        if not isinstance(config, FcnConfig):
            return found
        traced = with_outlines(
            found._replace(boxes=scale_boxes(found.boxes, original, size)),
            join_masks(by_view, views),
            least,
            follow=config.exact_outlines,
        )
        factors = np.divide(original, size)
        outlines = tuple(None if each is None else each * factors for each in traced.outlines or ())
        boxes = clip_boxes(scale_boxes(traced.boxes, size, original), *original)
        kept = np.arange(min(self.max_detections, len(boxes)))
        return traced._replace(boxes=boxes, outlines=outlines).where(kept)

    def describe(self, found: Detections, threshold: float) -> list[Detection]:
        """Return the defects that reach the threshold, each under the name of its best class."""
        found = found.where(found.scores >= threshold)
        defects: dict[int, dict[str, Detection]] = {}
        for at, best in enumerate(best_of_each(found)):
            label = self.card.classes[found.labels[at]]
            outline = found.outlines[at] if found.outlines else None
            detection = Detection.from_arrays(label, found.scores[at], found.boxes[at], outline)
            defects.setdefault(best, {}).setdefault(label, detection)
        by_class = (each.values() for each in defects.values())
        return [replace(first, runners_up=tuple(others)) for first, *others in by_class]


def _part_of(found: Detections, view: View, shown: Detections, original: Size) -> NDArray[np.bool_]:
    """Return which of a view's detections have a share in those that an image shows."""
    within = centred_in(view.to_image(found.boxes, original)[:, None], shown.boxes)
    return np.asarray((within & (found.scores[:, None] >= _SHARE * shown.scores)).any(1))


def _grey(pixels: Pixels) -> Pixels:
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
    if not (shaped and pixels.size and pixels.dtype.kind in "uif"):
        raise UsageError(
            f"an image is (H, W) or (H, W, 1 to 4) numbers, not {pixels.dtype} {pixels.shape}"
        )
    return drop_channels(pixels, grey=True)
