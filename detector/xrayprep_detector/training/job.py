"""Training a detector, from a dataset to a run folder."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from time import monotonic

import msgspec
import torch
from msgspec.structs import replace

from xrayprep import __version__
from xrayprep.dataset import MANIFEST_NAME, SPLITS, Dataset, Sample, read_manifest
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, Src, absolute
from xrayprep.images import JPEG_QUALITY
from xrayprep.loading import load, refuse_bad
from xrayprep.store import RunOptions, check_apart
from xrayprep.text import StrPath
from xrayprep.validation import Rules
from xrayprep_detector.backends.engine import Precision
from xrayprep_detector.checkpoints.card import ModelCard, TrainingInfo, marks
from xrayprep_detector.checkpoints.weights import read_checkpoint, unpack
from xrayprep_detector.evaluation.metrics import Scores, ground_truth
from xrayprep_detector.evaluation.reports import json_bytes
from xrayprep_detector.inference.preprocessing import check_one_recipe, preprocessing_for
from xrayprep_detector.training import run_folder as files
from xrayprep_detector.training.distributed import Distributed, join_processes
from xrayprep_detector.training.image_store import DEFAULT_CACHE_BYTES, ImageStore
from xrayprep_detector.training.loop import Loop
from xrayprep_detector.training.settings import TrainingPlan, TrainOptions, make_plan
from xrayprep_detector.training.splits import check_trainable, divide, in_split
from xrayprep_detector.training.state import Callbacks, RunState
from xrayprep_detector.training.trainer import Trainer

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
        validated_on: `val`, or `train` if no validation image had a defect.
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
        source: Labelled images in any format. Splits that are there are used.
        output: The run's folder.
        options: The model, the length of the run and so on.
        resume: Continue the run in `output`, if there is one.
        device: `cpu`, `cuda` and so on; `auto` prefers CUDA.
        precision: `auto` is bfloat16 where the hardware has it, and otherwise float32.
        cache_bytes: Memory for decoded images; those beyond it go to a temporary file.
        rules: What counts as a leak, and which images show one part.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
        callbacks: Callbacks that follow the run.
        started: The `time.monotonic()` from which a time limit counts; by default, now.

    Returns:
        The result; under `torchrun`, None in all but the first process.

    Raises:
        InputError: The data are bad, leak, mix recipes or differ from the resumed run's.
        OutputError: The folder holds files that may not be replaced.
    """
    started = monotonic() if started is None else started
    options, run, root = options or TrainOptions(), run or RunOptions(), absolute(output)
    check_apart(source, output)
    if options.weights and absolute(options.weights).resolve().parent == root.resolve():
        raise UsageError(f"{options.weights} would be replaced; fine-tune into another folder")
    dataset = load(source, read, skip_bad=True)
    with (
        join_processes(device, precision) as distributed,
        files.open_run(root, resume=resume, run=run)
        if distributed.is_main
        else nullcontext() as folder,
        torch.random.fork_rng(devices=[]),
    ):
        callbacks = callbacks if callbacks and distributed.is_main else Callbacks()
        saved = distributed.broadcast_bytes(folder.saved_state() if folder and resume else b"")
        earlier, tensors = unpack(saved, RunState, root / files.RESUME) if saved else (None, {})
        options = options.continuing(earlier.plan.options) if earlier else options
        if earlier and precision == "auto":
            distributed = dataclasses.replace(
                distributed,
                runtime=dataclasses.replace(distributed.runtime, precision=earlier.precision),
            )
        dataset, remarks = divide(
            dataset,
            seed=options.seed or 0,
            allow_leaks=bool(options.allow_leaks),
            rules=rules or Rules(),
            run=run,
        )
        plan = earlier.plan if earlier else _plan(options, dataset, distributed)
        state, stores, findings = _start(dataset, plan, cache_bytes, run)
        if earlier:
            state = _continued(earlier, state, root, distributed)
            remarks.append(f"resuming after step {state.steps}, at {state.progress:.0%}")
        elif resume:
            remarks.append(f"there is nothing to resume in {root}; starting anew")
        state.precision = distributed.runtime.precision
        for line in (*remarks, *_choices(state, dataset, distributed)):
            callbacks.note(line)

        on_cpu = distributed.runtime.device.type == "cpu"
        trainer = Trainer(state.plan, state.card.classes, distributed, fresh=not earlier)
        began = started - state.seconds
        workers = run.workers or max(1 if on_cpu else 2, run.runner.count // 2)
        loop = Loop(state, trainer, stores, distributed, folder, callbacks, workers, began)
        if earlier:
            loop.restore(tensors)
        del saved, tensors
        test = loop.run()
        if not (folder and state.best):
            return None
        if options.time and state.steps < _FEW_STEPS and not options.epochs:
            callbacks.note(f"warning: --time left room for only {counted(state.steps, 'step')}")
        if not state.best.scores.ap50:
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
            findings=findings,
        )
        names = {split: [each.name for each in in_split(dataset, split)] for split in SPLITS}
        folder.write(files.SPLITS, json_bytes(names))
        folder.write(files.SUMMARY, json_bytes(result))
        return result


def _plan(options: TrainOptions, dataset: Dataset, distributed: Distributed) -> TrainingPlan:
    return make_plan(
        options,
        in_split(dataset, "train"),
        on_cpu=distributed.runtime.device.type == "cpu",
        processes=distributed.world_size,
        start=read_checkpoint(options.weights)[0] if options.weights else None,
    )


def _start(
    dataset: Dataset, plan: TrainingPlan, cache_bytes: int, run: RunOptions
) -> tuple[RunState, dict[str, ImageStore], tuple[Finding, ...]]:
    """Read every image, and return the state before the first step."""
    check_one_recipe(dataset.samples)
    images = in_split(dataset, "train")
    if plan.options.simulate and images[0].header.recipe:
        raise InputError(
            f"{images[0].path}: --simulate follows the attenuation law, which enhanced images do "
            "not; train on the raw ones, such as those of `prepare --no-enhance`"
        )
    canvas, tiling = plan.framing.canvas, plan.framing.tiling
    preprocessing = preprocessing_for(images, canvas, tiling, _jpeg_quality(images[0]))
    stores, findings = {}, list(dataset.findings)
    for split in SPLITS:
        stores[split] = store = ImageStore(
            in_split(dataset, split),
            preprocessing,
            encoding=dataset.encoding,
            run=run,
            cache_bytes=cache_bytes,
        )
        cache_bytes -= store.cached_bytes
        findings += store.findings
    refuse_bad(findings, skip_bad=run.skip_bad)
    check_trainable(replace(dataset, samples=tuple(stores["train"].samples)))
    validated_on = "val" if _has_scored_defects(stores["val"], dataset.classes) else "train"
    stores["val"] = stores[validated_on]
    trained = stores["train"].samples
    sides = [max(each.width, each.height) for each in trained]
    training = TrainingInfo(
        xrayprep=__version__,
        seed=plan.seed,
        allow_leaks=bool(plan.options.allow_leaks),
        validated_on=validated_on,
        images=tuple(sorted(set().union(*map(marks, trained, stores["train"].digests)))),
        long_sides=(min(sides), max(sides)),
    )
    card = ModelCard(
        name=plan.name,
        config=plan.config,
        classes=dataset.classes,
        preprocessing=preprocessing,
        training=training,
    )
    data = stores["train"].fingerprint() + stores["val"].fingerprint()
    return RunState(plan=plan, card=card, data=data), stores, tuple(dict.fromkeys(findings))


def _has_scored_defects(store: ImageStore, classes: Sequence[str]) -> bool:
    return any(not ground_truth(sample, classes).ignored.all() for sample in store.samples)


def _continued(
    earlier: RunState, fresh: RunState, root: Path, distributed: Distributed
) -> RunState:
    if (earlier.data, earlier.card.classes) != (fresh.data, fresh.card.classes):
        raise InputError(
            f"cannot resume {root}: its images, labels or splits have changed since; "
            "repeat any --group-by, --rename or other reading flags that it began with"
        )
    if earlier.plan.batch % distributed.world_size:
        raise InputError(f"cannot resume {root}: the processes cannot share its batch evenly")
    return earlier


def _jpeg_quality(sample: Sample) -> int:
    """Return the quality that an enhanced image was saved at, if its manifest is still there."""
    for parent in sample.path.parents if sample.header.recipe else ():
        if (parent / MANIFEST_NAME).is_file():
            records = read_manifest(parent / MANIFEST_NAME).records
            if record := records.get(sample.path.relative_to(parent).as_posix()):
                return int((record.steps or {}).get("quality", JPEG_QUALITY))
    return JPEG_QUALITY


def _choices(state: RunState, dataset: Dataset, distributed: Distributed) -> list[str]:
    """Describe the run for whoever watches it."""
    plan, card, options = state.plan, state.card, state.plan.options
    width, height = card.preprocessing.canvas
    counts = ", ".join(f"{len(in_split(dataset, split))} {split}" for split in dataset.splits)
    kind = "enhanced" if card.preprocessing.enhancement else "raw"
    limits = (options.epochs and f"{options.epochs} epochs", options.time and f"{options.time:g} s")
    processes = f", {distributed.world_size} processes" if distributed.world_size > 1 else ""
    lines = [
        f"images: {counts}; {kind}; {counted(len(card.classes), 'class')}",
        f"model: {plan.name}, {width}×{height}, at most "
        f"{(plan.framing.tiling or plan.config).max_detections} detections per image",
        *plan.framing.describe(in_split(dataset, "train")),
        f"device: {distributed.runtime.device}, {distributed.runtime.precision}{processes}",
        f"recipe: {plan.recipe.name}, batch {plan.batch}, learning rate {options.learning_rate:g}, "
        + " or ".join(str(limit) for limit in limits if limit),
    ]
    if options.weights or options.pretrained:
        lines.append(f"first weights: {options.weights or options.pretrained}")
    if options.simulate:
        lines.append("defects: the real ones, and simulated and moved ones in the training images")
    if unchecked := sum("model-labelled" in each.provenance for each in dataset.samples):
        lines.append(
            f"warning: the labels of {counted(unchecked, 'image')} are a model's, and unchecked; "
            "scores on them say how alike two models are"
        )
    if options.allow_leaks:
        lines.append("warning: the splits are not checked for leaks, so scores may flatter")
    if card.training.validated_on == "train":
        lines.append("warning: no validation image has a defect; scoring on the training images")
    return lines
