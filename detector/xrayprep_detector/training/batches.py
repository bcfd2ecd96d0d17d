"""Augmented training batches, each a pure function of the seed and its place in the run.

No generator lives from one batch to the next. So a resumed run needs no random state, and the
number of threads or processes that make batches has no bearing on what is in them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep import geometry
from xrayprep.geometry import Boxes, Transform
from xrayprep_detector.boxes import area, sides
from xrayprep_detector.inference.preprocessing import Prepared, fractions
from xrayprep_detector.models.config import STRIDE
from xrayprep_detector.training.exposure import noised, toned
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.labels import Labels, labels_of
from xrayprep_detector.training.planted import PlantedFrame, Planter
from xrayprep_detector.training.settings import TrainingPlan

_ORDER, _BATCH, _IMAGE, _CARRIER = range(4)
_MIN_VISIBLE = 0.2
"""The share of a box that must stay in view for its label to stay."""
_MIN_SIDE = 1.0
_CELL_JITTER = 0.3
_MIXUP_SHARES = (0.45, 0.55)
_LARGE_IN_CELL = (0.5, 0.85)
"""The share of a cell's side to which a larger defect is shrunk."""
_MIN_PLANTED_ZOOM = 0.6
_UPRIGHT_CHANGE = 0.3
"""The strength of zoom and tone in a window that keeps its pose."""


class Example(NamedTuple):
    """An image (H, W) from 0 to 1, its defects' boxes in pixels and classes, and `Target.mask`."""

    pixels: NDArray[np.float32]
    boxes: Boxes
    labels: NDArray[np.int64]
    mask: NDArray[np.float32]


class _Stage(NamedTuple):
    """Where a run is: its step, the strength of changes in tone, and the share left unturned."""

    step: int
    tone: float
    upright: float


class Batches:
    """The batches of one run. They go through the images again and again, in new orders."""

    def __init__(
        self,
        store: ImageStore,
        classes: Sequence[str],
        plan: TrainingPlan,
        planter: Planter | None = None,
    ) -> None:
        self._store = store
        self._plan = plan
        self._planter = planter
        self._settings = plan.recipe.augmentation
        self._per_pass = math.ceil(len(store) / plan.batch)
        # Small defects get finer grids, and whole images show too little of them.
        self._mosaic_share = 1 - (1 - self._settings.mosaic) ** (plan.grid - 1)
        self._labels = [
            labels_of(store[index], sample, classes) for index, sample in enumerate(store.samples)
        ]
        # However rare defects are, about half of a mosaic's other cells have one.
        flawed = [index for index, known in enumerate(self._labels) if len(known.boxes)]
        extra = itertools.islice(itertools.cycle(flawed), max(0, len(store) - 2 * len(flawed)))
        self._companions = np.array([*range(len(store)), *extra])
        across = np.sqrt(area(np.concatenate([known.boxes for known in self._labels])))
        self._least_reduced = float(np.quantile(across, 0.1)) / 2 if flawed else 0.0
        # People draw outlines in their own way, which exact ones must not blur.
        self._drawn = any(any(known.rings) for known in self._labels)
        # An enhanced image is planted whole, so the windows of a few steps share a few images.
        pixels = np.mean([store[index].levels.size for index in range(len(store))])
        steps = pixels / (math.prod(plan.framing.canvas) * plan.batch * self._settings.planted)
        self._carriers = max(2, math.ceil(1 / steps))
        self._carrier_steps = max(1, int(steps * self._carriers))
        self._carrier = functools.lru_cache(3 * self._carriers)(self._plant_whole)

    def make(self, step: int, progress: float, rank: int = 0, ranks: int = 1) -> list[Example]:
        """Return one process's share of the batch for a step, counted from 0."""
        settings, seed, batch = self._settings, self._plan.seed, self._plan.batch
        epoch, position = divmod(step, self._per_pass)
        order = _order(seed, epoch, len(self._store))
        varied = settings.varied[0] <= progress < settings.varied[1]
        dense = settings.dense[0] <= progress < settings.dense[1]
        strength = varied * min(1, (epoch + 1) / max(1, settings.ramp_epochs))

        stage = _Stage(step, strength, float(np.interp(progress, (0, 1), settings.upright)))

        shared = np.random.default_rng([seed, _BATCH, step])
        scale = shared.choice(settings.batch_scales) if varied else 1
        canvas = self._plan.framing.canvas
        width, height = (max(1, round(side * scale / STRIDE)) * STRIDE for side in canvas)
        examples = []
        for slot in range(position * batch + rank, (position + 1) * batch, ranks):
            rng = np.random.default_rng([seed, _IMAGE, epoch, slot])
            index = int(order[slot % len(order)])
            if dense and rng.random() < self._mosaic_share:
                examples.append(self._mosaic(index, (width, height), scale, stage, rng))
            else:
                zoom = scale * _draw(settings.zoom, rng) ** strength
                examples.append(self._window(index, (width, height), zoom, stage, rng))
        if dense and len(examples) > 1 and shared.random() < settings.mixup:
            share = shared.uniform(*_MIXUP_SHARES)
            return [_blend(each, examples[at - 1], share) for at, each in enumerate(examples)]
        return examples

    def _window(
        self,
        index: int,
        size: tuple[int, int],
        zoom: float,
        stage: _Stage,
        rng: np.random.Generator,
    ) -> Example:
        """Return a view of `size` into an image that is turned, magnified and toned."""
        settings, planter = self._settings, self._planter
        step, tone, upright = stage
        odds = (settings.turn, settings.flip_x, settings.flip_y)
        if planter and rng.random() >= settings.planted:
            planter = None
        # Only where planted windows keep up the variety can the others do without it.
        if upright and self._planter and not planter and rng.random() < upright:
            odds, tone, zoom = (False, False, False), tone * _UPRIGHT_CHANGE, zoom**_UPRIGHT_CHANGE
        transpose, flip_x, flip_y = map(bool, 2 * rng.random(3) < odds)
        turn = Transform(transpose, flip_x, flip_y)
        size = turn.size_after(*size)
        stretch = _draw((1 / settings.stretch, settings.stretch), rng) ** (tone / 2)
        image, known = self._store[index], self._labels[index]
        focus = settings.planted_focus if planter else settings.focus
        if planter and planter.enhances(index):
            carrier = int(rng.integers(self._carriers))
            image, known = self._carrier(step // self._carrier_steps, carrier)
            planter, focus = None, settings.focus

        window, shown, zoom = self._place(image, known.boxes, size, zoom, stretch, focus, rng)
        left, top, width, height = window
        known = known.in_window(window, shown)
        if planter and zoom > _MIN_PLANTED_ZOOM:
            where = left, top, left + width, top + height
            new = planter.frame(index, rng, where, spacing=settings.spacing)
            levels, known = new.image.levels, known.joined(self._labels_in(new))
        else:
            levels = geometry.transform_image(image.levels, Transform.crop(*window))
        known = known.scaled(np.divide(size, (width, height)))

        pixels = geometry.transform_image(geometry.scale_image(fractions(levels), size), turn)
        pixels = noised(toned(pixels, tone * settings.tone, rng), tone * settings.noise, rng)
        boxes = geometry.transform_boxes(known.boxes, turn, *size)
        mask = geometry.transform_image(known.mask(size), turn)
        return _in_view(Example(pixels, boxes, known.classes, mask))

    def _plant_whole(self, period: int, number: int) -> tuple[Prepared, Labels]:
        """Return one of the images that carry the planted defects for a while."""
        assert self._planter
        rng = np.random.default_rng([self._plan.seed, _CARRIER, period, number])
        index = int(rng.integers(len(self._store)))
        new = self._planter.frame(index, rng, spacing=self._settings.spacing)
        return new.image, self._labels[index].joined(self._labels_in(new))

    def _labels_in(self, new: PlantedFrame) -> Labels:
        rings = tuple(() if self._drawn else (each,) for each in new.outlines)
        return Labels(new.boxes, new.labels, rings, np.zeros((0, 4)))

    def _place(
        self,
        image: Prepared,
        boxes: Boxes,
        size: tuple[int, int],
        zoom: float,
        stretch: float,
        on_defect: float,
        rng: np.random.Generator,
    ) -> tuple[tuple[int, int, int, int], NDArray[np.intp], float]:
        """Return a window's corner and size, the boxes that it can show, and its zoom."""
        settings, tiling = self._settings, self._plan.framing.tiling
        across = np.sqrt(area(boxes))
        if tiling and rng.random() < settings.reduced:
            zoom *= tiling.reduction
        # A defect that has faded from a reduced view would teach the network to guess.
        least = np.minimum(across / 2, self._least_reduced) if tiling else 0
        (shown,) = np.nonzero(across * zoom >= least)
        focus = rng.choice(shown) if len(shown) and rng.random() < on_defect else None
        if (
            tiling
            and not tiling.max_side
            and focus is not None
            and size != self._plan.framing.canvas
        ):
            # The inside of a large defect, cut to a mosaic's cell, teaches that any patch is one.
            zoom = min(zoom, rng.uniform(*_LARGE_IN_CELL) * (size / sides(boxes[focus])).min())
            (shown,) = np.nonzero(across * zoom >= least)

        width, height = (
            max(1, round(each)) for each in np.divide(size, zoom) * (stretch, 1 / stretch)
        )
        spare = np.subtract(image.size, (width, height))
        low, high = np.minimum(spare, 0), np.maximum(spare, 0)
        if focus is not None:
            # Between these corners the window holds the whole box, or lies wholly inside it.
            box = boxes[focus]
            low, high = np.sort([box[2:] - (width, height), box[:2]], 0).clip(low, high)
        left, top = (round(each) for each in rng.uniform(low, high))
        return (left, top, width, height), shown, zoom

    def _mosaic(
        self,
        first: int,
        size: tuple[int, int],
        scale: float,
        stage: _Stage,
        rng: np.random.Generator,
    ) -> Example:
        """Return a grid of windows into several images, which gives a step more to learn from."""
        grid, settings = self._plan.grid, self._settings
        columns, rows = (_cuts(side, grid, rng) for side in size)
        pixels, mask = np.empty((2, *size[::-1]), np.float32)
        others = rng.choice(self._companions, size=grid**2 - 1).tolist()
        indices = rng.permutation([first, *others]).tolist()
        boxes, labels = [], []
        cells = itertools.product(columns, rows)
        for index, ((left, right), (top, bottom)) in zip(indices, cells, strict=True):
            zoom = scale * _draw(settings.mosaic_zoom, rng)
            cell = self._window(index, (right - left, bottom - top), zoom, stage, rng)
            pixels[top:bottom, left:right] = cell.pixels
            mask[top:bottom, left:right] = cell.mask
            boxes.append(geometry.transform_boxes(cell.boxes, Transform(dx=left, dy=top), *size))
            labels.append(cell.labels)
        whole = Example(pixels, np.concatenate(boxes), np.concatenate(labels), mask)
        if not settings.rotation:
            return whole
        degrees = rng.uniform(-settings.rotation, settings.rotation)
        pixels, turned = geometry.rotate(pixels, whole.boxes, degrees)
        mask, _ = geometry.rotate(mask, whole.boxes, degrees)
        return _in_view(Example(pixels, turned, whole.labels, mask))


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(count)


def _draw(limits: tuple[float, float], rng: np.random.Generator) -> float:
    """Return a factor between the limits, halving being as likely as doubling."""
    return math.exp(rng.uniform(math.log(limits[0]), math.log(limits[1])))


def _cuts(side: int, cells: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    inner = np.arange(1, cells) + rng.uniform(-_CELL_JITTER, _CELL_JITTER, cells - 1)
    return list(itertools.pairwise([0, *(round(each * side / cells) for each in inner), side]))


def _in_view(example: Example) -> Example:
    """Cut the boxes to the image, and drop those of which the cut leaves only a sliver."""
    height, width = example.pixels.shape
    clipped = geometry.clip_boxes(example.boxes, width, height)
    before, after = (each[:, 2:] - each[:, :2] for each in (example.boxes, clipped))
    # A defect larger than the view is measured against the view.
    most = np.minimum(before, (width, height))
    kept = after.prod(1) > _MIN_VISIBLE * most.prod(1)
    kept &= (after >= np.minimum(before, _MIN_SIDE)).all(1)
    return example._replace(boxes=clipped[kept], labels=example.labels[kept])


def _blend(one: Example, other: Example, share: float) -> Example:
    return Example(
        (one.pixels * share + other.pixels * (1 - share)).astype(np.float32),
        np.concatenate([one.boxes, other.boxes]),
        np.concatenate([one.labels, other.labels]),
        np.where(
            np.minimum(one.mask, other.mask) < 0,
            np.minimum(one.mask, other.mask),
            np.maximum(one.mask, other.mask),
        ),
    )
