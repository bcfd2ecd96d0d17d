"""What a user may set for a run, and how the rest is chosen from the data and the device."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from xrayprep.dataset.model import Sample
from xrayprep.errors import UsageError, near_match
from xrayprep_detector.models.config import (
    PRESETS,
    STRIDE,
    DeimConfig,
    ModelConfig,
    with_max_detections,
)
from xrayprep_detector.preprocessing import MAX_IMAGE_SIZE, boxes_of, round_up
from xrayprep_detector.training.recipe import TrainingRecipe, recipe_for

_UNITS = {"h": 3600, "m": 60, "s": 1}
_DURATION = r"(\d+(?:\.\d+)?)([hms])"
_DEFAULT_STEPS = 6000
_DEFAULT_EPOCHS = (24, 300)
_CLEAR_DEFECT = 16
"""Pixels across at which a network sees a defect well: two cells of its finest level."""
_LEAST_SIZE = 192
_MOST_SIZE = {True: 512, False: 640}
_LEAST_QUERIES = 50
_FEW_DENOISING = 20
_DENSE_WEIGHT = 4.0
"""Few queries seldom land on a small defect by chance, so selection is taught on every token."""


class TrainOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that decide a run's result. What is None is chosen, or on resuming, kept.

    Attributes:
        model: A preset's name, or a model's settings.
        recipe: `default`, `paper`, or a recipe.
        epochs: Passes over the training images.
        time: Seconds for the whole call. With `epochs` too, the nearer limit sets the pace.
        image_size: The long side of the network's input, a multiple of 32.
        batch: Images per step, over all processes.
        learning_rate: The peak rate, instead of the recipe's.
        seed: Decides the split, the first weights, the order and the augmentation.
        allow_leaks: Train without checking that the splits are apart.

    Raises:
        UsageError: A setting is out of range or unknown.
    """

    model: str | ModelConfig | None = None
    recipe: str | TrainingRecipe | None = None
    epochs: int | None = None
    time: float | None = None
    image_size: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    seed: int | None = None
    allow_leaks: bool | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "time", "batch", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"{_flag(name)} must be above 0, not {value}")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise UsageError(f"--seed must be from 0 to 2^63 - 1, not {self.seed}")
        size = self.image_size
        if size is not None and (size % STRIDE or not STRIDE <= size <= MAX_IMAGE_SIZE):
            limits = f"a multiple of {STRIDE} from {STRIDE} to {MAX_IMAGE_SIZE}"
            raise UsageError(f"--image-size must be {limits}, not {size}")
        recipe_for(_config(self.model or "wheel-n"), self.recipe or "default")

    def continuing(self, earlier: TrainOptions) -> TrainOptions:
        """Return the options of the run that is resumed, or refuse those that contradict them."""
        for name, value in asdict(self).items():
            if value is not None and value != (before := getattr(earlier, name)):
                was = f"without {_flag(name)}" if before is None else f"with {_flag(name)} {before}"
                raise UsageError(f"cannot resume with {_flag(name)} {value}: the run began {was}")
        return earlier


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """A run's options with every choice made.

    Attributes:
        options: The options, of which only `epochs` or `time` may still be None.
        name: The model's preset, or `custom`.
        config: The network.
        recipe: The optimiser, schedule and augmentation.
        image_size: The long side of the network's input.
        batch: Images per step, over all processes.
        seed: The run's seed.
        grid: Cells a side in a mosaic.
    """

    options: TrainOptions
    name: str
    config: ModelConfig
    recipe: TrainingRecipe
    image_size: int
    batch: int
    seed: int
    grid: int


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as `90s`, `15m` or `1h30m`."""
    if not re.fullmatch(f"(?:{_DURATION})+", text):
        raise UsageError(f"--time takes a duration such as 90s, 15m or 1h30m, not {text!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION, text))


def make_plan(
    options: TrainOptions, samples: Sequence[Sample], *, on_cpu: bool, processes: int = 1
) -> Plan:
    """Choose whatever the options leave open, from the training images alone."""
    model = options.model or ("wheel-n" if on_cpu else "wheel-s")
    config = _config(model)
    recipe = recipe_for(config, options.recipe or "default")
    # Each defect's width and height, as shares of its image's long side.
    sides = np.concatenate(
        [
            np.diff(boxes_of(s).reshape(-1, 2, 2), axis=1)[:, 0] / max(s.width, s.height)
            for s in samples
        ]
    )
    size = options.image_size or recipe.image_size or _image_size(samples, sides, on_cpu=on_cpu)
    per_process = recipe.cpu_batch if on_cpu else 16
    batch = options.batch or recipe.batch or min(len(samples), per_process * processes)
    batch = -(-batch // processes) * processes
    epochs = options.epochs
    if epochs is None and options.time is None:
        enough = np.clip(round(_DEFAULT_STEPS * batch / len(samples)), *_DEFAULT_EPOCHS)
        epochs = recipe.epochs or int(enough)
    # A cell is to hold a large defect with as much again around it.
    cells = 1 / (2 * np.quantile(sides.max(1), 0.75))
    grid = int(np.clip(cells, 2, recipe.augmentation.max_grid))
    if recipe.fit_queries and isinstance(config, DeimConfig):
        needed = max(_LEAST_QUERIES, 2 * max(len(sample.defects) for sample in samples))
        few = min(config.denoising, _FEW_DENOISING) if on_cpu else config.denoising
        config = replace(
            config, queries=min(config.queries, needed), denoising=few, dense=_DENSE_WEIGHT
        )
    # An image with more defects than detections could never be learnt or found in full.
    most = max(config.max_detections, *(len(sample.defects) for sample in samples))
    config = with_max_detections(config, most)
    rate = options.learning_rate or recipe.optimiser.learning_rate
    optimiser, schedule = replace(recipe.optimiser, learning_rate=rate), recipe.schedule
    warmup = max(schedule.warmup_steps, schedule.warmup_epochs * math.ceil(len(samples) / batch))
    seed = options.seed or 0
    chosen = TrainOptions(
        model=model,
        recipe=options.recipe or "default",
        epochs=epochs,
        time=options.time,
        image_size=size,
        batch=batch,
        learning_rate=rate,
        seed=seed,
        allow_leaks=bool(options.allow_leaks),
    )
    return Plan(
        options=chosen,
        name=model if isinstance(model, str) else "custom",
        config=config,
        recipe=replace(
            recipe, optimiser=optimiser, schedule=replace(schedule, warmup_steps=warmup)
        ),
        image_size=size,
        batch=batch,
        seed=seed,
        grid=grid,
    )


def _image_size(samples: Sequence[Sample], sides: np.ndarray, *, on_cpu: bool) -> int:
    """Return the smallest size that shows nine defects in ten well, without enlarging images."""
    native = np.median([max(sample.width, sample.height) for sample in samples])
    needed = _CLEAR_DEFECT / np.quantile(np.sqrt(sides.prod(1)), 0.1)
    wanted = round_up(int(np.clip(needed, _LEAST_SIZE, _MOST_SIZE[on_cpu])))
    nearest = max(2, round(float(native) / STRIDE)) * STRIDE
    return min(nearest, wanted if on_cpu else _MOST_SIZE[on_cpu])


def _config(model: str | ModelConfig) -> ModelConfig:
    if not isinstance(model, str):
        return model
    if model not in PRESETS:
        choices = ", ".join(PRESETS)
        raise UsageError(f"no model {model!r}{near_match(model, PRESETS)}: choose from {choices}")
    return PRESETS[model]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
