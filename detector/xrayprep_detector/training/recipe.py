"""How a model family is trained: optimiser, schedule and augmentation.

Positions in a run are shares of it, from 0 to 1, so that a run of any length, counted in epochs
or in minutes, goes through the whole schedule.
"""

from __future__ import annotations

import math
from typing import Literal

import msgspec
from msgspec.structs import replace

from xrayprep.errors import UsageError, near_match
from xrayprep_detector.models.config import DeimConfig, ModelConfig
from xrayprep_detector.models.fcn_config import FcnConfig
from xrayprep_detector.models.lmhd_config import LmhdConfig


class Optimiser(msgspec.Struct, frozen=True, kw_only=True):
    """The update rule.

    Attributes:
        kind: `adamw` or Nesterov's `sgd` for every parameter, or `muon` for the hidden matrices and
            AdamW for the rest.
        learning_rate: The peak rate.
        betas: AdamW's averaging factors; the first is also the others' momentum.
        weight_decay: It spares norms and the scan's dynamics. Only SGD adds it to the gradient.
        decay_biases: Whether biases decay.
        clip: The largest norm of the whole gradient.
        summed_images: If given, an update waits for about this many images and sums their
            gradients. Warm-up starts from one batch.
        first_momentum: What SGD's momentum warms up from.
        first_bias_rate: What the biases' rate warms up from, as a multiple of the peak.
        pretrained_share: A pretrained backbone's rate, as a share of the others'.
        frozen_stride: Its layers up to the map at this stride do not learn; 0 freezes none.
    """

    kind: Literal["adamw", "muon", "sgd"]
    learning_rate: float
    betas: tuple[float, float]
    weight_decay: float
    decay_biases: bool = False
    clip: float
    summed_images: int | None = None
    first_momentum: float = 0.8
    first_bias_rate: float = 0
    pretrained_share: float = 0.24
    frozen_stride: int = 4


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    """The course of the learning rate, and of the average of the weights.

    Attributes:
        warmup_steps: Steps of warm-up, unless `warmup_share` of the run comes first.
        warmup_epochs: Warm-up has at least the steps of this many epochs, with the same proviso.
        warmup_share: The most of a run that warm-up may take.
        warmup_power: 1 for a linear rise, 2 for a quadratic one.
        cosine: Where the rate starts to fall, and where it has reached `floor`.
        straight: Fall along a straight line instead of a cosine.
        floor: The last rate, as a share of the peak.
        settle_steps: Past this step the rate also falls as 1/√step, so that the high rate that
            suits a short run does not unsettle a long one.
        ema_decay: The average's decay in the long run.
        ema_ramp: The time constant, in steps, with which it approaches that.
        ema_share: The average never looks back over more than this share of the steps so far.
    """

    warmup_steps: int
    warmup_epochs: int = 0
    warmup_share: float
    warmup_power: float = 1
    cosine: tuple[float, float]
    straight: bool = False
    floor: float
    settle_steps: int | None = None
    ema_decay: float = 0.9999
    ema_ramp: float = 1
    ema_share: float

    def warmth(self, step: int, progress: float) -> float:
        """Return how far warm-up has come at a step, from 0 to 1."""
        return min(1, max(step / self.warmup_steps, progress / self.warmup_share))

    def rate(self, step: int, progress: float) -> float:
        """Return the share of the peak rate for a step, counted from 1."""
        warm = self.warmth(step, progress)
        start, end = self.cosine
        fallen = min(1, max(0, (progress - start) / (end - start)))
        left = 1 - fallen if self.straight else (1 + math.cos(math.pi * fallen)) / 2
        settled = min(1, math.sqrt((self.settle_steps or step) / step))
        return math.pow(warm, self.warmup_power) * (self.floor + (1 - self.floor) * left) * settled

    def decay(self, step: int) -> float:
        """Return the weight that the average keeps at a step, counted from 1."""
        span = self.ema_share * step
        return min(self.ema_decay * -math.expm1(-step / self.ema_ramp), span / (1 + span))


class Augmentation(msgspec.Struct, frozen=True, kw_only=True):
    """How training images vary.

    Attributes:
        flip_x: Mirror half of them left to right.
        flip_y: Mirror half of them top to bottom.
        turn: Swap x and y in half of them, which with the flips gives all quarter turns.
            Not if a class of defects mostly lies one way, as scratches on a rolled strip do.
        upright: If some windows get planted defects, the share of the others that keeps its pose,
            at the start and at the end of the run. A line shows its parts in the same poses, which
            are worth knowing by heart.
        varied: The part of the run with changes of zoom, tone and batch size.
        dense: The part of the run with mosaics and mixup (Dense O2O).
        ramp_epochs: Zoom and tone reach full strength after this many passes over the images.
            Until an image has been seen a few times there is nothing to overfit.
        zoom: The least and the most magnification.
        tone: The largest change of contrast and gamma, as a logarithm; brightness moves by a
            quarter of it.
        noise: The most noise that is added, as a multiple of the image's own.
        stretch: The largest change of the aspect ratio, as a factor.
        mosaic: The probability that an image is a 2×2 grid of windows into several. With each
            further cell a side, the share of plain images shrinks by the same factor again.
        mosaic_zoom: The magnification of those windows.
        max_grid: The most cells a side. Smaller defects get more cells, from 2 up to this.
        focus: The probability that a window is put on a defect.
        rotation: The largest turn of a mosaic, in degrees.
        mixup: The probability that a batch's images are blended in pairs.
        batch_scales: Factors on the canvas, of which each batch draws one.
        reduced: With tiles, the probability that a window shows the reduced view.
        planted: With `simulate`, the probability that a window gets new defects.
        planted_focus: `focus` for those windows. It is lower, so that the few real defects are
            not learnt by heart and more of the sound structure is seen.
        moved: The share of those that are real defects from elsewhere.
        spacing: The side of the square of metal that gets one planted defect, in network pixels.
    """

    flip_x: bool = True
    flip_y: bool = False
    turn: bool = False
    upright: tuple[float, float] = (0, 0)
    varied: tuple[float, float] = (0, 0)
    dense: tuple[float, float] = (0, 0)
    ramp_epochs: float = 0
    zoom: tuple[float, float] = (1, 1)
    tone: float = 0
    noise: float = 0
    stretch: float = 1
    mosaic: float = 0
    mosaic_zoom: tuple[float, float] = (1, 1)
    max_grid: int = 2
    focus: float = 0
    rotation: float = 0
    mixup: float = 0
    batch_scales: tuple[float, ...] = (1,)
    reduced: float = 0.12
    planted: float = 0.6
    planted_focus: float = 0.3
    moved: float = 0.5
    spacing: float = 100


class TrainingRecipe(msgspec.Struct, frozen=True, kw_only=True):
    """All of a family's training settings. Those that are None are chosen from the data.

    Attributes:
        name: What reports call it.
        optimiser: The update rule.
        schedule: The course of the learning rate.
        augmentation: How images vary.
        epochs: The length of a run for which none is given.
        batch: Images per step.
        cpu_batch: Images per step and process on a CPU, if `batch` is None.
        image_size: The long side of the network's input.
        quick: Adapt a DEIM model to short runs: no more queries than the images need, dense
            losses, and suppression of the duplicates that the decoder has yet to unlearn.
    """

    name: str = "custom"
    optimiser: Optimiser
    schedule: Schedule
    augmentation: Augmentation
    epochs: int | None = None
    batch: int | None = None
    cpu_batch: int = 8
    image_size: int | None = None
    quick: bool = True


_DEIM_DEFAULT = TrainingRecipe(
    name="default",
    optimiser=Optimiser(
        kind="muon", learning_rate=2.5e-3, betas=(0.9, 0.99), weight_decay=0.05, clip=1.0
    ),
    schedule=Schedule(
        warmup_steps=100,
        warmup_share=0.05,
        cosine=(0.3, 1),
        floor=0.03,
        settle_steps=2000,
        ema_share=0.03,
    ),
    augmentation=Augmentation(
        flip_y=True,
        turn=True,
        varied=(0, 1),
        dense=(0, 0.85),
        ramp_epochs=10,
        zoom=(0.75, 1.33),
        tone=0.4,
        noise=1,
        stretch=1.3,
        mosaic=0.5,
        mosaic_zoom=(0.7, 1.3),
        max_grid=3,
        focus=0.6,
    ),
)

_DEIM_PAPER = TrainingRecipe(
    name="paper",
    optimiser=Optimiser(
        kind="adamw",
        learning_rate=2e-4,
        betas=(0.9, 0.999),
        weight_decay=1e-4,
        decay_biases=True,
        clip=0.1,
    ),
    schedule=Schedule(
        warmup_steps=2000,
        warmup_share=0.1,
        warmup_power=2,
        cosine=(58 / 120, 108 / 120),
        floor=0.5,
        ema_ramp=1000,
        ema_share=0.3,
    ),
    augmentation=Augmentation(
        varied=(4 / 120, 108 / 120),
        dense=(4 / 120, 58 / 120),
        zoom=(0.4, 2),
        tone=0.5,
        mosaic=0.5,
        mosaic_zoom=(0.25, 0.75),
        rotation=10,
        mixup=0.5,
        batch_scales=(*(side / 640 for side in range(480, 801, 32) if side != 640), *(1.0,) * 20),
    ),
    epochs=120,
    batch=16,
    image_size=640,
    quick=False,
)

_LMHD_DEFAULT = replace(
    _DEIM_DEFAULT,
    optimiser=replace(_DEIM_DEFAULT.optimiser, learning_rate=3e-3, weight_decay=0.1, clip=10.0),
    schedule=replace(_DEIM_DEFAULT.schedule, ema_share=0.05),
    augmentation=replace(_DEIM_DEFAULT.augmentation, dense=(0, 0.9), zoom=(0.67, 1.5)),
    cpu_batch=16,
)

_LMHD_PAPER = TrainingRecipe(
    name="paper",
    optimiser=Optimiser(
        kind="sgd",
        learning_rate=0.01,
        betas=(0.937, 0),
        weight_decay=5e-4,
        clip=10.0,
        summed_images=64,
        first_bias_rate=10,
    ),
    schedule=Schedule(
        warmup_steps=100,
        warmup_epochs=3,
        warmup_share=0.1,
        cosine=(0, 1),
        straight=True,
        floor=0.01,
        ema_ramp=2000,
        ema_share=1,
    ),
    augmentation=Augmentation(
        varied=(0, 1),
        dense=(0, 205 / 220),
        zoom=(0.5, 1.9),
        tone=0.4,
        mosaic=1,
        mosaic_zoom=(0.5, 1.9),
        mixup=0.15,
    ),
    epochs=220,
    batch=10,
    image_size=640,
)

_FCN_DEFAULT = replace(
    _DEIM_DEFAULT,
    optimiser=replace(
        _LMHD_DEFAULT.optimiser,
        learning_rate=5e-3,
        weight_decay=0.05,
        pretrained_share=0.7,
        frozen_stride=0,
    ),
    schedule=replace(_LMHD_DEFAULT.schedule, cosine=(0.5, 1)),
    augmentation=replace(
        _DEIM_DEFAULT.augmentation,
        upright=(0.3, 1),
        ramp_epochs=3,
        dense=(0, 0.9),
        noise=0.3,
        mosaic=0.9,
        max_grid=2,
        focus=0.7,
        reduced=0,
        planted=0.55,
        moved=0,
        spacing=60,
    ),
)

RECIPES: dict[type[ModelConfig], dict[str, TrainingRecipe]] = {
    DeimConfig: {"default": _DEIM_DEFAULT, "paper": _DEIM_PAPER},
    LmhdConfig: {"default": _LMHD_DEFAULT, "paper": _LMHD_PAPER},
    FcnConfig: {"default": _FCN_DEFAULT},
}
"""Each model family's recipes by name."""


def recipe_for(config: ModelConfig, recipe: str | TrainingRecipe) -> TrainingRecipe:
    """Return the named recipe of a model's family, or raise `UsageError`."""
    if isinstance(recipe, TrainingRecipe):
        return recipe
    known = RECIPES[type(config)]
    if recipe not in known:
        choices = " or ".join(known)
        raise UsageError(f"--recipe must be {choices}, not {recipe!r}{near_match(recipe, known)}")
    return known[recipe]
