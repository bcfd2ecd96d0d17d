"""Detections for every image, each from a model that was trained without its part."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from xrayprep.dataset import Dataset, Sample
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.findings import Finding
from xrayprep.splitting import make_folds
from xrayprep.store import RunOptions
from xrayprep_detector.backends.engine import Precision
from xrayprep_detector.evaluation.outputs import ImageOutput, ModelOutput, run_model

if TYPE_CHECKING:
    from xrayprep_detector.training.settings import TrainOptions

DEFAULT_SECONDS = 900

_VAL_IMAGES = 6
_DETECTING_SHARE = 0.1
"""Of the first fold's time. The others keep back what it really took."""
_CLOSING_SECONDS = 4.0
_FEW_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Folds:
    """How `review` trains its own models.

    Attributes:
        count: The models. Each is trained on all folds but one, and judges that one.
        options: As for `train`, but `time` is for the whole review. Without `time` or `epochs`,
            it is 15 minutes.
        device: `cpu`, `cuda` and so on; `auto` prefers CUDA.
        precision: `auto` is bfloat16 where the hardware has it, and otherwise float32.
        note: Takes a line about each fold.
        started: The `time.monotonic()` from which the time counts; by default, the call.

    Raises:
        UsageError: There would be fewer than two, or they would start from a trained model.
    """

    count: int = 3
    options: TrainOptions | None = None
    device: str = "auto"
    precision: Precision = "auto"
    note: Callable[[str], None] = lambda _: None
    started: float | None = None

    def __post_init__(self) -> None:
        if self.count < 2:
            raise UsageError(f"--folds must be at least 2, not {self.count}")
        if self.options and self.options.weights:
            raise UsageError("folds cannot start from weights, which may have seen their images")


def cross_validate(
    dataset: Dataset,
    training: Sequence[Sample],
    samples: Sequence[Sample],
    settings: Folds,
    group_by: str | None,
    seed: int,
    run: RunOptions,
    findings: list[Finding],
) -> tuple[ModelOutput, int]:
    """Return the detections in each sample, and the number of models that were trained.

    The folds are made of `training`, which includes the labelled samples. The unlabelled ones are
    shared out among the models.

    Raises:
        InputError: The labelled images show a single part.
        UsageError: The parts cannot be told.
    """
    started = settings.started or monotonic()
    from xrayprep_detector.inference.detector import Detector
    from xrayprep_detector.training.job import train
    from xrayprep_detector.training.settings import TrainOptions

    options = settings.options or TrainOptions()
    limit = options.time or (None if options.epochs else DEFAULT_SECONDS)
    before = monotonic()
    labelled = replace(dataset, samples=tuple(training), findings=())
    folds, faults = make_folds(labelled, settings.count, group_by, seed, run)
    findings += faults
    wanted = {each.path for each in samples}
    needed = [fold for fold in folds if any(each.path in wanted for each in fold)]
    if len(folds) < 2 or not needed:
        raise InputError(
            f"{dataset.root}: the labelled images show one part, so no model can be trained "
            "without it; if they show more, say so with --group-by REGEX or --group-by none"
        )
    # Ranking and copying read every image again, as making the folds has just done.
    end = limit and started + limit - 1.5 * (monotonic() - before) - _CLOSING_SECONDS
    unlabelled = [each for each in samples if not each.labelled]
    outputs: dict[Path, ImageOutput | None] = {}
    classes, detecting = dataset.classes, None
    for at, held in enumerate(needed):
        seconds = None
        if end:
            share = (end - monotonic()) / (len(needed) - at)
            seconds = max(1.0, share - (detecting or _DETECTING_SHARE * share))
        rest = [each for fold in folds if fold is not held for each in fold]
        settings.note(f"fold {at + 1} of {len(needed)}: training on {counted(len(rest), 'image')}")
        own = replace(options, time=seconds, seed=seed, allow_leaks=True)
        with tempfile.TemporaryDirectory(prefix="xrayprep-") as folder:
            trained = train(
                _training_set(labelled, rest, held),
                folder,
                own,
                device=settings.device,
                precision=settings.precision,
                run=run,
            )
            if trained is None:
                raise UsageError("review runs in one process, and not under torchrun")
            before = monotonic()
            # Not the best weights: the labels that are to be judged would have chosen those.
            model = Detector.load(
                trained.last, device=settings.device, precision=settings.precision
            )
        if limit and not options.epochs and trained.steps < _FEW_STEPS:
            settings.note(f"warning: --time left room for only {counted(trained.steps, 'step')}")
        judged = [*(each for each in held if each.path in wanted), *unlabelled[at :: len(needed)]]
        output = run_model(model, dataset, judged, run.runner_for(judged), findings)
        # A model that had no defect to learn from has the classes of those that it planted.
        classes = tuple(dict.fromkeys((*classes, *output.classes)))
        output = output.with_classes(classes)
        outputs |= {each.path: image for each, image in zip(judged, output.images, strict=True)}
        detecting = monotonic() - before
    # Names and boxes can be alike by chance, but the folds are apart by construction.
    images = [outputs.get(each.path) for each in samples]
    unseen = [each and each._replace(seen_in_training=False) for each in images]
    return ModelOutput(output.name, classes, unseen), len(needed)


def _training_set(dataset: Dataset, rest: Sequence[Sample], held: Sequence[Sample]) -> Dataset:
    """Return a fold's images. Training wants a `val`, but that decides nothing, so it is small."""
    val = sorted(held, key=lambda each: not each.defects)[:_VAL_IMAGES]
    samples = (*(replace(s, split="train") for s in rest), *(replace(s, split="val") for s in val))
    return replace(dataset, samples=samples, scanned=None)
