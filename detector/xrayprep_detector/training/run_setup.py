"""From a dataset to the state before a run's next step: the splits, the plan and the images."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from xrayprep import __version__
from xrayprep.dataset import SPLITS, Dataset, Sample
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.images import JPEG_QUALITY
from xrayprep.loading import refuse_bad
from xrayprep.simulation import kind_named
from xrayprep.store import RunOptions
from xrayprep.validation import Rules
from xrayprep_detector.checkpoints.card import ModelCard, TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.seen import MAX_VAL_SKETCHES, remembered
from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.evaluation.matching import ground_truth
from xrayprep_detector.inference.preprocessing import check_one_recipe, preprocessing_for
from xrayprep_detector.models.fcn_config import FcnConfig
from xrayprep_detector.training.distributed import Distributed
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.planted import Planter
from xrayprep_detector.training.raw_frames import record_finder
from xrayprep_detector.training.references import frames_to_measure, references, were_corrected
from xrayprep_detector.training.settings import TrainingPlan, TrainOptions, make_plan
from xrayprep_detector.training.splits import (
    check_trainable,
    hold_out,
    hold_out_again,
    in_split,
    refuse_leaks,
    refuse_seen,
    trained_marks,
)
from xrayprep_detector.training.state import RunState
from xrayprep_detector.training.validation import DEFAULT_FALSE_CALLS, Labelled, PlantedIn
from xrayprep_detector.training.wanted import (
    classes_for,
    has_defects,
    wanted_lengths,
    with_planting,
    with_stand_ins,
)


class Setup(NamedTuple):
    """What the training loop starts from.

    Attributes:
        state: The run's settings, and what is done.
        dataset: The images, each in its split, and all findings.
        train: The decoded training images.
        planter: What plants defects in them, if any are planted.
        val: What chooses the best weights and the threshold.
        test: What the best weights are scored on at the end.
        remarks: How the images were divided and what is planted, or where the run resumes.
    """

    state: RunState
    dataset: Dataset
    train: ImageStore
    planter: Planter | None
    val: Labelled
    test: Labelled
    remarks: list[str]


def new_run(
    given: Dataset,
    options: TrainOptions,
    distributed: Distributed,
    rules: Rules,
    run: RunOptions,
    cache_bytes: int,
) -> Setup:
    """Divide the images, choose the settings, read the images and check that they do not leak."""
    parent = read_checkpoint(options.weights)[0] if options.weights else None
    options = with_planting(options, in_split(given, "train"))
    dataset, remarks = given, list[str]()
    if "val" not in given.splits:
        dataset, remarks = hold_out(given, options, parent, rules, run)
    images = in_split(dataset, "train")
    dataset = replace(dataset, classes=classes_for(dataset, images, options, parent))
    sound, images = not has_defects(images), with_stand_ins(dataset, images, options)
    plan = make_plan(
        options,
        images,
        on_cpu=distributed.runtime.device.type == "cpu",
        processes=distributed.world_size,
        start=parent,
        sound=sound,
    )
    preprocessing = _preprocessing(dataset, plan)
    compared = len(given.splits) > 1 and not options.allow_leaks
    dataset, stores = _read_images(dataset, preprocessing, run, cache_bytes, compared=compared)
    if compared:
        refuse_leaks(given, stores, rules, run)
    if parent and not options.allow_leaks:
        refuse_seen(stores, parent, options.weights)
    card = ModelCard(
        name=plan.name,
        config=plan.config,
        classes=dataset.classes,
        preprocessing=preprocessing,
        training=_training_info(stores, dataset, plan, parent, rules, run),
    )
    data, test = _fingerprints(stores, card)
    val = [sample.name for sample in in_split(dataset, "val")]
    state = RunState(plan=plan, card=card, data=data, test=test, val=val)
    if not card.training.raw_frames:
        remarks.append(
            "warning: the raw frames or their calibration are gone, so `detect` can check a frame "
            "only after enhancement, which hides a wrong exposure"
        )
    return _setup(state, dataset, stores, [*remarks, *plan.framing.describe(images)], run)


def resumed_run(
    dataset: Dataset, earlier: RunState, root: Path, run: RunOptions, cache_bytes: int
) -> Setup:
    """Read the images again, and raise `InputError` unless they are those of the earlier run."""
    if "val" not in dataset.splits:
        dataset = hold_out_again(dataset, earlier, run)
    dataset, stores = _read_images(dataset, earlier.card.preprocessing, run, cache_bytes)
    images, options = in_split(dataset, "train"), earlier.plan.options
    dataset = replace(dataset, classes=classes_for(dataset, images, options, earlier.card))
    data, test = _fingerprints(stores, earlier.card)
    if (data, test, dataset.classes) != (earlier.data, earlier.test or test, earlier.card.classes):
        raise InputError(
            f"cannot resume {root}: its images, labels or splits have changed since; "
            "repeat any --rename, --dark or other reading flags that it began with"
        )
    remark = f"resuming after step {earlier.steps}, at {earlier.progress:.0%}"
    views = earlier.plan.framing.describe(with_stand_ins(dataset, images, options))
    return _setup(earlier, dataset, stores, [remark, *views], run)


def _setup(
    state: RunState,
    dataset: Dataset,
    stores: Mapping[str, ImageStore],
    remarks: list[str],
    run: RunOptions,
) -> Setup:
    """Add what plants defects, and what the run is scored on."""
    options, classes, info = state.plan.options, state.card.classes, state.card.training
    train, held = stores["train"], stores[info.validation_split]
    val, test = Labelled(held, classes), Labelled(stores["test"], classes)
    if not options.simulate:
        return Setup(state, dataset, train, None, val, test, remarks)
    planter = Planter(
        train,
        classes,
        kinds=options.kinds,
        lengths=wanted_lengths(options, train.samples),
        negative=bool(options.negative),
        moved_share=state.plan.recipe.augmentation.moved,
        run=run,
    )
    missing = planter.missing
    if info.false_calls is not None:
        own = planter if held is train else planter.for_other(held, run)
        missing = list(dict.fromkeys(missing + own.missing))
        val = PlantedIn(held, classes, own, info.false_calls)
    if missing and not has_defects(train.samples):
        raise InputError(
            f"{dataset.root}: defects are planted before enhancement, but the raw frames of "
            f"{counted(len(missing), 'image')} cannot be had; put them back, or train on raw "
            "images, such as those of `prepare --no-enhance`",
            missing,
        )
    if isinstance(val, PlantedIn) and not val.defects:
        raise InputError(
            f"{dataset.root}: no image has a defect, and none shows metal in which to plant one"
        )
    remarks = [*remarks, *_planting_remarks(state, train, planter, val)]
    return Setup(
        state, dataset, train, planter if planter.has_defects else None, val, test, remarks
    )


def _planting_remarks(
    state: RunState, train: ImageStore, planter: Planter, val: Labelled
) -> list[str]:
    options, card = state.plan.options, state.card
    real = has_defects(train.samples)
    lines = []
    if planter.has_defects:
        lengths = wanted_lengths(options, train.samples)
        sizes = "; mostly {:.0f} to {:.0f} pixels long".format(*lengths) if lengths else ""
        kinds = f" ({', '.join(planter.kinds)}{sizes})" if planter.kinds else ""
        lines.append(f"defects: {'the real ones, and' if real else 'only'} planted ones{kinds}")
    if planter.missing:
        lines.append(
            f"warning: the raw frames of {counted(len(planter.missing), 'image')} cannot be had, "
            "so their defects are planted after enhancement, and look less like real ones"
        )
    unlearnt = [name for name in card.classes if kind_named(name) not in planter.kinds]
    if not real and unlearnt and len(card.classes) > 1:
        lines.append(f"warning: nothing is planted for {unlearnt}, so they will not be found")
    if (rate := card.training.false_calls) is not None:
        images = counted(len(val.sound), "sound image")
        lines.append(f"threshold: for at most {rate:g} false calls per image, on {images}")
        if rate * len(val.sound) < 1:
            lines.append(
                f"warning: that rate takes {math.ceil(1 / rate)} validation images to show; "
                "expect more false calls"
            )
    return lines


def _preprocessing(dataset: Dataset, plan: TrainingPlan) -> Preprocessing:
    check_one_recipe(dataset.samples)
    images = in_split(dataset, "train")
    canvas, tiling = plan.framing.canvas, plan.framing.tiling
    return preprocessing_for(images, canvas, tiling, _jpeg_quality(images[0]))


def _jpeg_quality(sample: Sample) -> int:
    """Return the quality that an enhanced image was saved at, if its manifest is still there."""
    record = record_finder()(sample)[0] if sample.header.recipe else None
    steps = record.steps if record else None
    return int((steps or {}).get("quality", JPEG_QUALITY))


def _read_images(
    dataset: Dataset,
    preprocessing: Preprocessing,
    run: RunOptions,
    cache_bytes: int,
    *,
    compared: bool = False,
) -> tuple[Dataset, dict[str, ImageStore]]:
    """Return the dataset with the findings of reading it, and each split's images."""
    stores, findings = {}, list(dataset.findings)
    for split in SPLITS:
        stores[split] = store = ImageStore(
            in_split(dataset, split),
            preprocessing,
            encoding=dataset.encoding,
            run=run,
            cache_bytes=cache_bytes,
            compared=compared,
            measured=frames_to_measure(in_split(dataset, split)) if split == "train" else (),
        )
        cache_bytes -= store.cached_bytes
        findings += store.findings
    refuse_bad(findings, skip_bad=run.skip_bad)
    return replace(dataset, findings=tuple(dict.fromkeys(findings))), stores


def _training_info(
    stores: Mapping[str, ImageStore],
    dataset: Dataset,
    plan: TrainingPlan,
    parent: ModelCard | None,
    rules: Rules,
    run: RunOptions,
) -> TrainingInfo:
    trained = stores["train"].samples
    check_trainable(replace(dataset, samples=tuple(trained)))
    truths = (ground_truth(sample, dataset.classes) for sample in stores["val"].samples)
    validated_on, false_calls = "val", None
    if all(each.ignored.all() for each in truths):
        validated_on = "train"
        if not has_defects(trained):
            validated_on = "planted val" if len(stores["val"]) else "planted train"
            false_calls = plan.options.false_calls or DEFAULT_FALSE_CALLS
    if plan.options.false_calls and not false_calls:
        raise UsageError(
            "--false-calls is for images without defects; here, real ones choose the threshold"
        )
    if not (plan.options.simulate or has_defects(trained)):
        raise InputError(
            f"{dataset.root}: no training image with a defect can be read", dataset.findings
        )
    inherited = set(parent.training.images if parent else ())
    sides = [max(each.width, each.height) for each in trained]
    raw, enhanced = references(stores["train"], run)
    return TrainingInfo(
        xrayprep=__version__,
        seed=plan.seed,
        allow_leaks=bool(plan.options.allow_leaks),
        validated_on=validated_on,
        false_calls=false_calls,
        images=tuple(sorted(inherited | trained_marks(stores["train"], dataset, rules))),
        sketches=remembered(stores["train"].sketches, parent.training.sketches if parent else ()),
        val_images=tuple(sorted(trained_marks(stores["val"], dataset, rules))),
        val_sketches=remembered(stores["val"].sketches)[:MAX_VAL_SKETCHES],
        long_sides=(min(sides), max(sides)),
        corrected=were_corrected(trained),
        raw_frames=raw,
        enhanced_frames=enhanced,
    )


def _fingerprints(stores: Mapping[str, ImageStore], card: ModelCard) -> tuple[str, str]:
    """Return a hash of what the run trains and validates on, and one of its test split."""
    outlined = isinstance(card.config, FcnConfig)
    train = stores["train"].fingerprint(outlined=outlined)
    validated = stores[card.training.validation_split].fingerprint(outlined=False)
    return train + validated, stores["test"].fingerprint(outlined=False)
