"""Training a detector, from a dataset to a run folder."""

from __future__ import annotations

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import monotonic

import msgspec
import torch

from xrayprep.dataset import SPLITS, Dataset
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, Src, absolute
from xrayprep.loading import load
from xrayprep.store import RunOptions, check_apart
from xrayprep.text import StrPath, ascii_json
from xrayprep.validation import Rules
from xrayprep_detector.backends.engine import Precision
from xrayprep_detector.checkpoints.weights import unpack
from xrayprep_detector.evaluation.metrics import Scores
from xrayprep_detector.extras import environment_kept
from xrayprep_detector.training import run_folder as files
from xrayprep_detector.training.distributed import Distributed, join_processes
from xrayprep_detector.training.image_store import DEFAULT_CACHE_BYTES
from xrayprep_detector.training.loop import Loop
from xrayprep_detector.training.run_setup import new_run, resumed_run
from xrayprep_detector.training.settings import TrainingPlan, TrainOptions
from xrayprep_detector.training.splits import in_split, usable
from xrayprep_detector.training.state import Callbacks, RunState
from xrayprep_detector.training.trainer import Trainer

PLANTED_SCORE = (
    "a score on planted defects is not one on real defects; "
    "run `xrayprep evaluate` on real ones before relying on the model"
)

_FEW_STEPS = 100


class TrainResult(msgspec.Struct, frozen=True, kw_only=True):
    """What a run made.

    Attributes:
        best: The checkpoint that did best on the validation images.
        last: The checkpoint after the last step.
        plan: The settings, with every choice made.
        epochs: Epochs trained.
        steps: Batches trained.
        skipped: Steps that were dropped for a loss that was not finite.
        seconds: The time that it took.
        validated_on: `val`, or `train` if no validation image had a defect. If no image of either
            had one, `planted val` or `planted train`: the scores are then of planted defects, and
            the false calls per image are those on the images without them.
        val: The best checkpoint's scores on those images.
        test: Its scores on the test split, which chose nothing; None without one.
        findings: Warnings, and the bad files that were left out.
    """

    best: Path
    last: Path
    plan: TrainingPlan
    epochs: int
    steps: int
    skipped: int
    seconds: float
    validated_on: str
    val: Scores
    test: Scores | None
    findings: tuple[Finding, ...]

    def __repr__(self) -> str:
        score = f"AP50 {self.val.ap50:.3f} on {self.validated_on}"
        return f"<TrainResult {str(self.best)!r}: {counted(self.epochs, 'epoch')}, {score}>"


@environment_kept()
def train(
    source: Src,
    output: StrPath,
    options: TrainOptions | None = None,
    *,
    resume: bool = False,
    device: str = "auto",
    precision: Precision = "auto",
    cache_bytes: int = DEFAULT_CACHE_BYTES,
    rules: Rules | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
    callbacks: Callbacks | None = None,
    started: float | None = None,
) -> TrainResult | None:
    """Train a detector and write `output/best.safetensors`.

    Args:
        source: Labelled or sound images in any format. Splits that are there are used.
        output: The run's folder.
        options: The model, the length of the run and so on.
        resume: Continue the run in `output`, if there is one.
        device: `cpu`, `cuda` and so on; `auto` prefers CUDA.
        precision: `auto` is bfloat16 where the hardware has it, and otherwise float32.
        cache_bytes: Memory for decoded images; those beyond it go to a temporary file.
        rules: What counts as a leak, and which images show one part.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
        callbacks: Functions that follow the run.
        started: The `time.monotonic()` from which a time limit counts; by default, now.

    Returns:
        The result; under `torchrun`, None in all but the first process.

    Raises:
        InputError: The data are bad, leak, mix recipes or differ from the resumed run's.
        OutputError: The folder holds files that may not be replaced, such as a trained model.
    """
    started = monotonic() if started is None else started
    options, run, root = options or TrainOptions(), run or RunOptions(), absolute(output)
    check_apart(source, output)
    if options.weights and absolute(options.weights).resolve().parent == root.resolve():
        raise UsageError(f"{options.weights} would be replaced; fine-tune into another folder")
    dataset = usable(load(source, read, skip_bad=True))
    with (
        join_processes(device, precision) as distributed,
        files.open_run(root, resume=resume, run=run)
        if distributed.is_main
        else nullcontext() as folder,
        _own_random_state(distributed.runtime.device),
    ):
        callbacks = callbacks if callbacks and distributed.is_main else Callbacks()
        saved = distributed.broadcast_bytes(folder.saved_state() if folder and resume else b"")
        earlier, tensors = unpack(saved, RunState, root / files.RESUME) if saved else (None, {})
        options = options.continuing(earlier.plan.options) if earlier else options
        if earlier:
            distributed = _as_before(distributed, earlier, precision, root)
            setup = resumed_run(dataset, earlier, root, run, cache_bytes)
        else:
            setup = new_run(dataset, options, distributed, rules or Rules(), run, cache_bytes)
        state, dataset, remarks = setup.state, setup.dataset, setup.remarks
        if resume and not earlier:
            remarks.append(f"there is nothing to resume in {root}; starting anew")
        state.precision = distributed.runtime.precision
        for line in (*remarks, *_choices(state, dataset, distributed)):
            callbacks.note(line)

        on_cpu = distributed.runtime.device.type == "cpu"
        trainer = Trainer(state.plan, state.card.classes, distributed, fresh=not earlier)
        began = started - state.seconds
        workers = run.workers or max(1 if on_cpu else 2, run.runner.count // 2)
        loop = Loop(state, trainer, setup, distributed, folder, callbacks, workers, began)
        if earlier:
            loop.restore(tensors)
        del saved, tensors
        test = loop.run()
        if not (folder and state.best):
            return None
        if options.time and state.steps < _FEW_STEPS and not options.epochs:
            callbacks.note(f"warning: --time left room for only {counted(state.steps, 'step')}")
        if not state.best.scores.recall:
            callbacks.note("warning: the model found no validation defect; do not rely on it")
        result = TrainResult(
            best=root / files.BEST,
            last=root / files.LAST,
            plan=state.plan,
            epochs=len(state.history),
            steps=state.steps,
            skipped=state.skipped,
            seconds=round(monotonic() - began, 1),
            validated_on=state.card.training.validated_on,
            val=state.best.scores,
            test=test,
            findings=dataset.findings,
        )
        names = {split: [each.name for each in in_split(dataset, split)] for split in SPLITS}
        folder.write(files.SPLITS, ascii_json(names, indent=2))
        folder.write(files.SUMMARY, ascii_json(result, indent=2))
        return result


def _own_random_state(device: torch.device) -> AbstractContextManager[object]:
    """Return a context after which the generators that a run seeds are as they were."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    restoring: AbstractContextManager[object] = torch.random.fork_rng(devices=gpus)
    return restoring


def _as_before(
    distributed: Distributed, earlier: RunState, precision: Precision, root: Path
) -> Distributed:
    """Return the processes with a resumed run's precision, unless another is asked for."""
    if earlier.plan.batch % distributed.world_size:
        raise InputError(f"cannot resume {root}: the processes cannot share its batch evenly")
    if precision != "auto":
        return distributed
    runtime = dataclasses.replace(distributed.runtime, precision=earlier.precision)
    return dataclasses.replace(distributed, runtime=runtime)


def _choices(state: RunState, dataset: Dataset, distributed: Distributed) -> list[str]:
    """Describe the run for whoever watches it."""
    plan, card, options = state.plan, state.card, state.plan.options
    width, height = card.preprocessing.canvas
    counts = ", ".join(f"{len(in_split(dataset, split))} {split}" for split in dataset.splits)
    kind = "enhanced" if card.preprocessing.enhancement else "raw"
    epochs = options.epochs and counted(options.epochs, "epoch")
    limits = (epochs, options.time and f"{options.time:g} s")
    processes = f", {distributed.world_size} processes" if distributed.world_size > 1 else ""
    lines = [
        f"images: {counts}; {kind}; {counted(len(card.classes), 'class')}",
        f"model: {plan.name}, {width}×{height}, at most "
        f"{(plan.framing.tiling or plan.config).max_detections} detections per image",
        f"device: {distributed.runtime.device}, {distributed.runtime.precision}{processes}",
        f"recipe: {plan.recipe.name}, batch {plan.batch}, learning rate {options.learning_rate:g}, "
        + " or ".join(str(limit) for limit in limits if limit),
    ]
    if options.weights or options.pretrained:
        lines.append(f"first weights: {options.weights or options.pretrained}")
    if unchecked := sum("model-labelled" in each.provenance for each in dataset.samples):
        lines.append(
            f"warning: the labels of {counted(unchecked, 'image')} are a model's, and unchecked; "
            "the new model will learn its mistakes"
        )
    if options.allow_leaks:
        lines.append("warning: the splits are not checked for leaks, so scores may flatter")
    if card.training.validated_on == "train":
        lines.append("warning: no validation image has a defect; scoring on the training images")
    if card.training.validated_on == "planted train":
        lines.append("warning: no part could be held out; scoring on the training images")
    if card.training.validated_on_planted:
        lines.append(f"warning: {PLANTED_SCORE}")
    return lines
