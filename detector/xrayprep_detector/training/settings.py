"""What a user may set for a run, and how the rest is chosen from the data and the device."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from xrayprep.dataset import Sample
from xrayprep.errors import UsageError, near_match
from xrayprep.simulation import kind_named
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.input_settings import MAX_IMAGE_SIZE
from xrayprep_detector.models.config import (
    PRESETS,
    STRIDE,
    DeimConfig,
    ModelConfig,
    with_max_detections,
)
from xrayprep_detector.models.fcn_config import FcnConfig
from xrayprep_detector.training.framing import (
    Framing,
    choose_framing,
    has_plain_boxes,
    whole_frames,
)
from xrayprep_detector.training.recipe import Augmentation, TrainingRecipe, recipe_for

DEFAULT_BACKBONE = "resnet18.a1_in1k"

_UNITS = {"h": 3600, "m": 60, "s": 1}
_DURATION = r"(\d+(?:\.\d+)?)([hms])"
_DEFAULT_STEPS = 6000
_DEFAULT_EPOCHS = (24, 300)
_MIN_QUERIES = 50
_FEW_DENOISING = 20
_QUICK = {"dense": 4.0, "auxiliary": 2.0, "nms_iou": 0.5}
_FEWER_MOSAICS = 0.35
_PLANTED_WITHOUT_DEFECTS = 0.9
_ENOUGH_BOXES = 10
_UPRIGHT = 0.25
"""The mean logarithm of a class's aspect ratio from which it has a direction."""


class TrainOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that decide a run's result. What is None is chosen, or on resuming, kept.

    Attributes:
        model: A preset's name, or a model's settings.
        recipe: `default`, `paper`, or a recipe.
        epochs: Passes over the training images.
        time: Seconds for the whole call. With `epochs` too, the nearer limit sets the pace.
        image_size: The long side of the network's input, a multiple of 32.
        tile: Work on tiles at native scale, or else on whole images scaled to `image_size`.
        batch: Images per step, over all processes.
        learning_rate: The peak rate, instead of the recipe's.
        seed: Decides the split, the first weights, the order and the augmentation.
        allow_leaks: Train without checking that the splits are apart.
        pretrained: The timm name of a backbone to start from, such as `DEFAULT_BACKBONE`.
        pretrained_file: Its weights as a safetensors file; otherwise they are downloaded.
        weights: One of our checkpoints to fine-tune; it decides the model.
        simulate: Plant defects in the training images.
        kinds: The kinds of defect that must be found.
        defect_size: Their least and greatest length in millimetres.
        pixel_size: Millimetres per pixel, if the files do not say.
        negative: Thick metal is bright, as on film.
        false_calls: Per sound image at the threshold, if no real defect is there to choose it by.

    Raises:
        UsageError: A setting is out of range or unknown.
    """

    model: str | ModelConfig | None = None
    recipe: str | TrainingRecipe | None = None
    epochs: int | None = None
    time: float | None = None
    image_size: int | None = None
    tile: bool | None = None
    batch: int | None = None
    learning_rate: float | None = None
    seed: int | None = None
    allow_leaks: bool | None = None
    pretrained: str | None = None
    pretrained_file: str | None = None
    weights: str | None = None
    simulate: bool | None = None
    kinds: tuple[str, ...] | None = None
    defect_size: tuple[float, float] | None = None
    pixel_size: float | None = None
    negative: bool | None = None
    false_calls: float | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "time", "batch", "learning_rate", "pixel_size", "false_calls"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"{_flag(name)} must be above 0, not {value}")
        if self.seed is not None and not 0 <= self.seed < 2**63:
            raise UsageError(f"--seed must be from 0 to 2^63 - 1, not {self.seed}")
        if self.image_size is not None:
            check_image_size(self.image_size)
        if self.weights and (self.model or self.pretrained):
            raise UsageError("--weights decides the model; leave out --model and --pretrained")
        if self.pretrained_file and not self.pretrained:
            raise UsageError("pretrained_file needs the name of its backbone as pretrained")
        recipe_for(_config(self.model or "wheel-n"), self.recipe or "default")

    def continuing(self, earlier: TrainOptions) -> TrainOptions:
        """Return the options of the run that is resumed, or refuse those that contradict them."""
        for name, value in asdict(self).items():
            if value is not None and value != (before := getattr(earlier, name)):
                was = f"without {_flag(name)}" if before is None else f"with {_flag(name)} {before}"
                raise UsageError(f"cannot resume with {_flag(name)} {value}: the run began {was}")
        return earlier


class TrainingPlan(msgspec.Struct, frozen=True, kw_only=True):
    """A run's options with every choice made.

    Attributes:
        options: The options, of which only `epochs` or `time` may still be None.
        name: The model's preset, or `custom`.
        config: The network.
        recipe: The optimiser, schedule and augmentation.
        framing: The network's input size, and its tiles.
        batch: Images per step, over all processes.
        seed: The run's seed.
        grid: Cells a side in a mosaic.
        per_epoch: Steps in which the network is shown as many pixels as the images have.
    """

    options: TrainOptions
    name: str
    config: ModelConfig
    recipe: TrainingRecipe
    framing: Framing
    batch: int
    seed: int
    grid: int
    per_epoch: int


def check_image_size(size: int) -> None:
    """Raise `UsageError` unless a network takes inputs with this long side."""
    if size % STRIDE or not STRIDE <= size <= MAX_IMAGE_SIZE:
        limits = f"a multiple of {STRIDE} from {STRIDE} to {MAX_IMAGE_SIZE}"
        raise UsageError(f"--image-size must be {limits}, not {size}")


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as `90s`, `15m` or `1h30m`."""
    if not re.fullmatch(f"(?:{_DURATION})+", text):
        raise UsageError(f"--time takes a duration such as 90s, 15m or 1h30m, not {text!r}")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION, text))


def make_plan(
    options: TrainOptions,
    samples: Sequence[Sample],
    *,
    on_cpu: bool,
    processes: int = 1,
    start: ModelCard | None = None,
    sound: bool = False,
) -> TrainingPlan:
    """Choose whatever the options leave open, from the training images and the model to tune.

    If the images are `sound`, their defects only stand for those that will be planted.
    """
    model = None if start else options.model or _default_model(options, on_cpu)
    name, config = _model(model, options.pretrained) if model else _tuned(start)
    recipe = recipe_for(config, options.recipe or "default")
    tile = False if options.tile is None and recipe.image_size else options.tile
    size = options.image_size or recipe.image_size
    if isinstance(config, FcnConfig):
        framing = whole_frames(samples, size, tile)
        boxed = has_plain_boxes(samples)
        config = replace(config, exact_outlines=not boxed)
        if options.simulate is None and boxed and _are_casting_classes(samples):
            options = replace(options, simulate=True)
    else:
        framing = choose_framing(samples, size, tile, on_cpu=on_cpu)
    counts = framing.tile_counts(samples)
    per_process = recipe.cpu_batch if on_cpu else 16
    batch = options.batch or recipe.batch or min(sum(counts), per_process * processes)
    batch = -(-batch // processes) * processes
    per_epoch = math.ceil(sum(counts) / batch)
    epochs = options.epochs
    if epochs is None and options.time is None:
        least, most = _DEFAULT_EPOCHS
        # A defect is shown once per tile of its image, so tiles need fewer epochs.
        least = math.ceil(least * len(samples) / sum(counts))
        epochs = recipe.epochs or min(max(least, round(_DEFAULT_STEPS / per_epoch)), most)
    # A cell is to hold a large defect with as much again around it.
    cells = max(framing.canvas) / (2 * np.quantile(framing.defect_sides(samples).max(1), 0.75))
    grid = int(np.clip(cells, 2, recipe.augmentation.max_grid))
    crowd = framing.most_in_view(samples)
    if recipe.quick and isinstance(config, DeimConfig):
        denoising = min(config.denoising, _FEW_DENOISING) if on_cpu else config.denoising
        queries = min(config.queries, max(_MIN_QUERIES, 2 * crowd))
        config = replace(config, queries=queries, denoising=denoising, **_QUICK)
    # An image with more defects than detections could never be learnt or found in full.
    config = with_max_detections(config, max(config.max_detections, crowd))
    rate = options.learning_rate or recipe.optimiser.learning_rate
    optimiser, schedule = replace(recipe.optimiser, learning_rate=rate), recipe.schedule
    warmup = max(schedule.warmup_steps, schedule.warmup_epochs * per_epoch)
    varied = _suited(recipe.augmentation, config, samples, large=cells < 1, sound=sound)
    seed = options.seed or 0
    chosen = replace(
        options,
        model=model,
        recipe=options.recipe or "default",
        epochs=epochs,
        image_size=options.image_size or max(framing.canvas),
        tile=framing.tiling is not None,
        batch=batch,
        learning_rate=rate,
        seed=seed,
        allow_leaks=bool(options.allow_leaks),
    )
    return TrainingPlan(
        options=chosen,
        name=name,
        config=config,
        recipe=replace(
            recipe,
            optimiser=optimiser,
            schedule=replace(schedule, warmup_steps=warmup),
            augmentation=varied,
        ),
        framing=framing,
        batch=batch,
        seed=seed,
        grid=grid,
        per_epoch=per_epoch,
    )


def _suited(
    varied: Augmentation,
    config: ModelConfig,
    samples: Sequence[Sample],
    *,
    large: bool,
    sound: bool,
) -> Augmentation:
    """Return a recipe's augmentation, suited to the defects that there are."""
    varied = replace(varied, turn=varied.turn and not _has_direction(samples))
    if sound:
        varied = replace(varied, planted=_PLANTED_WITHOUT_DEFECTS)
    if isinstance(config, FcnConfig) and (large or sound):
        # Mosaics hide where on its part a real defect lies, at the price of cutting large ones up.
        varied = replace(varied, mosaic=varied.mosaic * _FEWER_MOSAICS)
    return varied


def _default_model(options: TrainOptions, on_cpu: bool) -> str:
    if options.recipe == "paper":
        return "wheel-n" if on_cpu else "wheel-s"
    return "fcn"


def _are_casting_classes(samples: Sequence[Sample]) -> bool:
    """Return whether planted defects can stand for every class."""
    classes = {each.label for sample in samples for each in sample.defects}
    return len(classes) == 1 or all(map(kind_named, classes))


def _has_direction(samples: Sequence[Sample]) -> bool:
    """Return whether some class's boxes are clearly, and not by chance, tall or wide."""
    ratios = defaultdict(list)
    for defect in (each for sample in samples for each in sample.defects):
        _, _, width, height = defect.xywh
        ratios[defect.label].append(math.log((width + 1) / (height + 1)))
    return any(
        abs(np.mean(own)) - 2 * np.std(own) / math.sqrt(len(own)) > _UPRIGHT
        for own in ratios.values()
        if len(own) >= _ENOUGH_BOXES
    )


def _model(model: str | ModelConfig, pretrained: str | None) -> tuple[str, ModelConfig]:
    """Return a model's name and settings. With another backbone it is named as a variant."""
    name, config = model if isinstance(model, str) else "custom", _config(model)
    if not pretrained:
        return name, config
    architecture = pretrained.partition(".")[0]
    return f"{name}+{architecture}", replace(config, pretrained=architecture)


def _tuned(start: ModelCard | None) -> tuple[str, ModelConfig]:
    assert start
    return start.name, start.config


def _config(model: str | ModelConfig) -> ModelConfig:
    if not isinstance(model, str):
        return model
    if model not in PRESETS:
        choices = ", ".join(PRESETS)
        raise UsageError(f"no model {model!r}{near_match(model, PRESETS)}: choose from {choices}")
    return PRESETS[model]


def _flag(name: str) -> str:
    return "--kind" if name == "kinds" else "--" + name.replace("_", "-")
