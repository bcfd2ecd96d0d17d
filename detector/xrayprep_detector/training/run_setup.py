"""From a dataset to the state before a run's next step: the splits, the plan and the images."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from xrayprep import __version__
from xrayprep.dataset import SPLITS, Dataset, Sample
from xrayprep.errors import InputError
from xrayprep.images import JPEG_QUALITY
from xrayprep.loading import refuse_bad
from xrayprep.store import RunOptions
from xrayprep.validation import Rules
from xrayprep_detector.checkpoints.card import ModelCard, TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.seen import all_marks
from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.evaluation.metrics import ground_truth
from xrayprep_detector.inference.preprocessing import check_one_recipe, preprocessing_for
from xrayprep_detector.training.distributed import Distributed
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.raw_frames import record_finder
from xrayprep_detector.training.references import frames_to_measure, references
from xrayprep_detector.training.settings import TrainingPlan, TrainOptions, make_plan
from xrayprep_detector.training.splits import (
    check_trainable,
    hold_out,
    hold_out_again,
    in_split,
    refuse_leaks,
    refuse_seen,
)
from xrayprep_detector.training.state import RunState


class Setup(NamedTuple):
    """What the training loop starts from.

    Attributes:
        state: The run's settings, and what is done.
        dataset: The images, each in its split, and all findings.
        stores: Each split's decoded images.
        remarks: How the images were divided, or where the run resumes.
    """

    state: RunState
    dataset: Dataset
    stores: dict[str, ImageStore]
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
    dataset, remarks = given, list[str]()
    if "val" not in given.splits:
        dataset, remarks = hold_out(given, options, parent, rules, run)
    images = in_split(dataset, "train")
    on_cpu = distributed.runtime.device.type == "cpu"
    plan = make_plan(options, images, on_cpu=on_cpu, processes=distributed.world_size, start=parent)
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
        training=_training_info(stores, dataset, plan, parent, run),
    )
    data, test = _fingerprints(stores, card)
    val = [sample.name for sample in in_split(dataset, "val")]
    state = RunState(plan=plan, card=card, data=data, test=test, val=val)
    if not card.training.raw_frames:
        remarks.append(
            "warning: the raw frames are gone or were corrected, so `detect` can check a frame "
            "only after enhancement, which hides a wrong exposure"
        )
    return Setup(state, dataset, stores, remarks)


def resumed_run(
    dataset: Dataset, earlier: RunState, root: Path, run: RunOptions, cache_bytes: int
) -> Setup:
    """Read the images again, and raise `InputError` unless they are those of the earlier run."""
    if "val" not in dataset.splits:
        dataset = hold_out_again(dataset, earlier, run)
    dataset, stores = _read_images(dataset, earlier.card.preprocessing, run, cache_bytes)
    data, test = _fingerprints(stores, earlier.card)
    if (data, test, dataset.classes) != (earlier.data, earlier.test or test, earlier.card.classes):
        raise InputError(
            f"cannot resume {root}: its images, labels or splits have changed since; "
            "repeat any --rename, --dark or other reading flags that it began with"
        )
    remark = f"resuming after step {earlier.steps}, at {earlier.progress:.0%}"
    return Setup(earlier, dataset, stores, [remark])


def _preprocessing(dataset: Dataset, plan: TrainingPlan) -> Preprocessing:
    check_one_recipe(dataset.samples)
    images = in_split(dataset, "train")
    if plan.options.simulate and images[0].header.recipe:
        raise InputError(
            f"{images[0].path}: --simulate follows the attenuation law, which enhanced images do "
            "not; train on the raw ones, such as those of `prepare --no-enhance`"
        )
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
    run: RunOptions,
) -> TrainingInfo:
    trained = stores["train"].samples
    check_trainable(replace(dataset, samples=tuple(trained)))
    truths = (ground_truth(sample, dataset.classes) for sample in stores["val"].samples)
    inherited = set(parent.training.images if parent else ())
    sides = [max(each.width, each.height) for each in trained]
    raw, enhanced = references(stores["train"], run)
    return TrainingInfo(
        xrayprep=__version__,
        seed=plan.seed,
        allow_leaks=bool(plan.options.allow_leaks),
        validated_on="train" if all(each.ignored.all() for each in truths) else "val",
        images=tuple(sorted(inherited.union(*map(all_marks, trained, stores["train"].digests)))),
        long_sides=(min(sides), max(sides)),
        raw_frames=raw,
        enhanced_frames=enhanced,
    )


def _fingerprints(stores: Mapping[str, ImageStore], card: ModelCard) -> tuple[str, str]:
    """Return a hash of what the run trains and validates on, and one of its test split."""
    validated = stores[card.training.validated_on]
    return stores["train"].fingerprint() + validated.fingerprint(), stores["test"].fingerprint()
