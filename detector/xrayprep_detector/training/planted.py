"""A run's images with defects planted in them, for training and for validation."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep import geometry
from xrayprep.dataset import Sample
from xrayprep.enhancement import enhance_image
from xrayprep.findings import Finding
from xrayprep.geometry import Boxes, Transform
from xrayprep.images import Pixels, decode_image, encode_image
from xrayprep.loading import sample_pixels
from xrayprep.simulation import DEFECT_KINDS, Habits, Planted, learn_habits, plant
from xrayprep.store import RunOptions
from xrayprep_detector.inference.preprocessing import Prepared, prepare_image
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.raw_frames import RawFrame, raw_frame, record_finder

SPACING = 100.0
"""The side, in the network's pixels, of the square of metal that gets one defect."""

_LEARNT_PIXELS = 6e7
_LEARNT_FRAMES = (8, 160)
_CACHED_RAW_PIXELS = 1.3e8


class PlantedFrame(NamedTuple):
    """An image at the network's scale, and its new defects in its pixels.

    Attributes:
        image: A whole frame, or a window of one.
        boxes: Drawn as loosely as the dataset's, (N, 4).
        labels: Class indices.
        outlines: The exact shapes, each (K, 2).
    """

    image: Prepared
    boxes: Boxes
    labels: NDArray[np.int64]
    outlines: tuple[NDArray[np.float64], ...]


class Planter:
    """Plants defects in the images of a store; in enhanced ones, before the enhancement.

    Args:
        store: The images.
        classes: The names that labels index. Each gets the kind that it names, an only class gets
            every kind, and any other gets its own real defects, moved.
        kinds: The kinds to plant; by default all.
        lengths: The range of lengths that must be found, in the images' own pixels.
        negative: Thick metal is bright, also where no header says so.
        moved_share: The share of real defects, where there are both sorts.
        learnt: By polarity, the sizes and boxes to use, instead of learning them from `store`.
        run: The workers that read the images.

    Attributes:
        missing: Why the raw frames of some enhanced images cannot be had. These images get their
            defects as they are, without the halos that enhancement gives real ones.
    """

    def __init__(
        self,
        store: ImageStore,
        classes: Sequence[str],
        *,
        kinds: Sequence[str] | None = None,
        lengths: tuple[float, float] | None = None,
        negative: bool = False,
        moved_share: float = 0.0,
        learnt: Mapping[bool, Habits] | None = None,
        run: RunOptions | None = None,
    ) -> None:
        self._store, self._moved_share = store, moved_share
        self._alike = functools.partial(
            Planter, classes=classes, kinds=kinds, lengths=lengths, negative=negative
        )
        runner = (run or RunOptions()).runner_for(store.samples)
        self._frames = [RawFrame(sample, ()) for sample in store.samples]
        self.missing: list[Finding] = []
        if store.preprocessing.enhancement:
            follow = functools.partial(raw_frame, find=record_finder())
            for index, found in enumerate(runner.map("trace", follow, store.samples)):
                if isinstance(found, Finding):
                    self.missing.append(found)
                else:
                    self._frames[index] = found
        largest = max((each.width * each.height for each in store.samples), default=1)
        self._native = functools.lru_cache(max(2, int(_CACHED_RAW_PIXELS / largest)))(
            functools.partial(_decode, self._frames, store.encoding)
        )
        self._negative = [negative or bool(each.header.negative) for each in store.samples]
        self._learnt = dict(learnt or {})
        # Grey levels that mean metal in a positive mean air in a negative, so each is learnt apart.
        for sign in sorted(set(self._negative) - set(self._learnt)):
            examples = (self._example(index, classes) for index in self._to_learn_from(sign))
            self._learnt[sign] = learn_habits(
                examples, classes, negative=sign, kinds=kinds or DEFECT_KINDS, lengths=lengths
            )
        self._native.cache_clear()
        self._habits: dict[int, Habits] = {}

    @property
    def has_defects(self) -> bool:
        """Whether there is anything to plant for these classes."""
        return any(each.drawn or each.real for each in self._learnt.values())

    @property
    def kinds(self) -> list[str]:
        """The kinds of synthetic defects that it plants."""
        return sorted({each.kind for habits in self._learnt.values() for each in habits.drawn})

    def for_other(self, store: ImageStore, run: RunOptions | None = None) -> Planter:
        """Return a planter of the same synthetic defects in other images."""
        return self._alike(store, learnt=self._learnt, run=run)

    def enhances(self, index: int) -> bool:
        """Return whether an image is enhanced anew, so that a window costs as much as all of it."""
        return self._frames[index].sample is not self._store.samples[index]

    def frame(
        self,
        index: int,
        rng: np.random.Generator,
        where: tuple[int, int, int, int] | None = None,
        *,
        spacing: float = SPACING,
    ) -> PlantedFrame:
        """Return an image with new defects, clear of its labels and ignored regions.

        The result depends on the arguments alone, and threads may call this at once.

        Args:
            index: The image's place in the store.
            rng: The source of randomness.
            where: Left, top, right and bottom of a window, in the network's pixels. Only that is
                returned, padded as `Transform.crop` pads, with the defects in its coordinates.
            spacing: The side of the square of metal that gets one defect.
        """
        image = self._store[index]
        width, height = image.size
        left, top, right, bottom = where or (0, 0, width, height)
        crop = Transform.crop(left, top, right - left, bottom - top)
        if self.enhances(index):
            levels, new, zoom = self._enhanced(index, rng, spacing)
            corner = np.zeros(2)
        else:
            x, y = min(max(left, 0), width - 1), min(max(top, 0), height - 1)
            corner, zoom = np.array([x, y]), np.ones(2)
            taken = _taken(self._store.samples[index])
            new = plant(
                image.levels[y : max(bottom, y + 1), x : max(right, x + 1)],
                geometry.scale_boxes(taken, image.original, image.size) - np.tile(corner, 2),
                self._habits_for(index, image.levels),
                rng,
                moved_share=self._moved_share,
                scale=width / image.original[0],
                spacing=spacing,
            )
            levels = new.pixels
            crop = replace(crop, dx=x - left, dy=y - top)
        shift = corner - (left, top)
        boxes = new.boxes.astype(np.float64) * np.tile(zoom, 2) + np.tile(shift, 2)
        size = right - left, bottom - top
        shown = np.flatnonzero((boxes[:, 2:] > 0).all(1) & (boxes[:, :2] < size).all(1))
        window = Prepared(geometry.transform_image(levels, crop), size if where else image.original)
        outlines = tuple(new.outlines[at] * zoom + shift for at in shown)
        return PlantedFrame(window, boxes[shown], new.labels[shown], outlines)

    def _enhanced(
        self, index: int, rng: np.random.Generator, spacing: float
    ) -> tuple[Pixels, Planted, NDArray[np.float64]]:
        """Plant in a raw frame and do to it what was done to the stored image.

        Returns:
            The network's image, the defects in the stored one's pixels, and the scale between.
        """
        image, (sample, moves) = self._store[index], self._frames[index]
        preprocessing = self._store.preprocessing
        settings = preprocessing.enhancement
        assert settings
        raw, zoom = self._native(index), np.divide(image.size, image.original)
        new = plant(
            raw,
            _unmoved(_taken(self._store.samples[index]), moves, (sample.width, sample.height)),
            self._habits_for(index, raw),
            rng,
            moved_share=self._moved_share,
            spacing=spacing / float(zoom.mean()),
        )
        pixels = enhance_image(new.pixels, settings.recipe, dtype=settings.dtype)
        boxes, outlines = new.boxes.astype(np.float64), new.outlines
        for move in moves:
            size = pixels.shape[1], pixels.shape[0]
            pixels = geometry.transform_image(pixels, move)
            boxes = geometry.transform_boxes(boxes, move, *size)
            outlines = tuple(
                np.reshape(geometry.transform_points(each.ravel().tolist(), move, *size), (-1, 2))
                for each in outlines
            )
        if settings.jpeg_quality is not None:
            data = encode_image(pixels, ".jpg", quality=settings.jpeg_quality)
            pixels = decode_image(data, "planted.jpg", grey=True).pixels
        moved = Planted(pixels, boxes.astype(np.float32), new.labels, outlines, new.moved)
        return prepare_image(pixels, preprocessing, enhanced=True).levels, moved, zoom

    def _habits_for(self, index: int, pixels: Pixels) -> Habits:
        if index not in self._habits:
            learnt = self._learnt[self._negative[index]]
            self._habits[index] = learnt.for_whole(pixels, resized=not self.enhances(index))
        return self._habits[index]

    def _to_learn_from(self, negative: bool) -> list[int]:
        """Return evenly spaced images of one polarity: those with defects, if there are any."""
        samples = self._store.samples
        alike = [at for at, sign in enumerate(self._negative) if sign == negative]
        alike = [at for at in alike if not self._frames[at].moves] or alike
        flawed = [at for at in alike if any(not each.crowd for each in samples[at].defects)]
        pool = flawed or alike
        worth = _LEARNT_PIXELS / np.mean([samples[at].width * samples[at].height for at in pool])
        least, most = _LEARNT_FRAMES
        count = min(max(math.ceil(worth), least), most if flawed else most // 4, len(pool))
        return [pool[at * len(pool) // count] for at in range(count)]

    def _example(
        self, index: int, classes: Sequence[str]
    ) -> tuple[Pixels, Boxes, NDArray[np.int64]]:
        raw, moves = self._frames[index]
        single = [each for each in self._store.samples[index].defects if not each.crowd]
        boxes = np.array([each.box for each in single], np.float64).reshape(-1, 4)
        labels = np.array([classes.index(each.label) for each in single], np.int64)
        return self._native(index), _unmoved(boxes, moves, (raw.width, raw.height)), labels


def _decode(frames: Sequence[RawFrame], encoding: str | None, index: int) -> Pixels:
    return sample_pixels(frames[index].sample, encoding)


def _taken(sample: Sample) -> Boxes:
    """Return the boxes of a sample's defects and ignored regions."""
    regions = sample.ignored_regions
    return np.array([each.box for each in (*sample.defects, *regions)], np.float64).reshape(-1, 4)


def _unmoved(boxes: Boxes, moves: Sequence[Transform], size: tuple[int, int]) -> Boxes:
    """Return boxes as they lay before some moves of an image of this width and height."""
    # Each move is affine, so three points tell the whole of them.
    axes = [0.0, 0.0, 1.0, 0.0, 0.0, 1.0]
    for move in moves:
        axes, size = geometry.transform_points(axes, move, *size), move.size_after(*size)
    origin, *units = np.reshape(axes, (3, 2))
    corners = (boxes.reshape(-1, 2, 2) - origin) @ (units - origin).T
    return np.asarray(np.sort(corners, axis=1).reshape(-1, 4))
