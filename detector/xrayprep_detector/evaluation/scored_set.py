"""A source's labelled images, with their parts and what one or more models made of them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xrayprep.dataset import Dataset, Sample
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, Src
from xrayprep.loading import load, refuse_bad
from xrayprep.store import RunOptions
from xrayprep.text import StrPath
from xrayprep_detector.evaluation.matching import GroundTruth, ground_truth
from xrayprep_detector.evaluation.outputs import Model, ModelOutput, run_model
from xrayprep_detector.evaluation.selection import (
    as_trained,
    classes_to_score,
    labelled_in,
    left_out,
    parts_of,
    real_and_checked,
)

RUN_SPLITS = "splits.json"


class ScoredSet(NamedTuple):
    """The images to score. `samples`, `truths`, `parts` and each output's images run parallel.

    Attributes:
        dataset: The whole source.
        split: `train`, `val`, `test` or `all`. It is `train` whenever a test turns out to hold
            only images that a model was trained on.
        classes: The name of each class index, in the truths and the detections alike.
        samples: The images.
        truths: Their defects.
        parts: The part that each shows, or None if the parts cannot be told; a finding says why.
        outputs: What each model made of them; no image is missing.
        seen_in_training: For each model, the images that it was trained on, scored or left out.
        model_labelled: Images whose labels are a model's, scored or left out.
        findings: Warnings, and the bad files that were left out.
    """

    dataset: Dataset
    split: str
    classes: list[str]
    samples: list[Sample]
    truths: list[GroundTruth]
    parts: list[str] | None
    outputs: list[ModelOutput]
    seen_in_training: list[int]
    model_labelled: int
    findings: list[Finding]


def run_models(
    source: Src,
    models: Sequence[Model],
    *,
    split: str | None = None,
    for_tuning: bool = False,
    group_by: str | None = None,
    run_folder: StrPath | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> ScoredSet:
    """Run models on the same labelled images.

    Args:
        source: Labelled images in any format, raw or enhanced.
        models: Detectors, their paths, `Predictions` or functions.
        split: Unless it is `train` or `all`, only real, checked images that are new to every
            model are kept. A model that was trained with `--allow-leaks` keeps those that it knows.
        for_tuning: Without `split`, take `val` and never `test`. Otherwise take `test`, or else
            `val`. A source with neither is taken whole.
        group_by: What names a part: `folder`, `none` or a regular expression.
        run_folder: A training run, which knows the `val` that it held out of a source without one.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input.

    Raises:
        InputError: An image is bad, none can be a test, or a model does not fit the labels.
        UsageError: There is no such split, or `group_by` matches no image.
    """
    run = run or RunOptions()
    dataset, is_test = load(source, read, skip_bad=True), split not in ("train", "all")
    held_out = split in ("train", "val") or (for_tuning and not split and "test" in dataset.splits)
    if run_folder and held_out and "val" not in dataset.splits:
        dataset = as_trained(dataset, Path(run_folder, RUN_SPLITS))
    split = split or _default_split(dataset, for_tuning=for_tuning)
    labelled, findings = labelled_in(dataset, split)
    samples = real_and_checked(labelled, dataset.root, findings) if is_test else labelled
    # COCO ranks equal scores by image id.
    samples.sort(key=lambda each: each.image_id if isinstance(each.image_id, int) else 0)
    parts = _parts(dataset, samples, group_by, findings)

    runner = run.runner_for(samples)
    outputs: list[ModelOutput] = []
    classes: dict[str, None] = {}
    for model in models:
        outputs.append(output := run_model(model, dataset, samples, runner, findings, read))
        classes |= dict.fromkeys(classes_to_score(samples, output.classes, dataset.root, findings))
    findings = list(dict.fromkeys(findings))
    refuse_bad(findings, skip_bad=run.skip_bad)
    kept = [at for at in range(len(samples)) if all(each.images[at] for each in outputs)]
    if not kept:
        raise InputError(f"{dataset.root}: no usable image", findings)

    # Only an image's bytes tell whether it was trained on, so this comes after the models ran.
    seen = [
        {at for at in kept if (image := each.images[at]) and image.seen_in_training}
        for each in outputs
    ]
    unfair: set[int] = set()
    for output, own in zip(outputs, seen, strict=True):
        if is_test and output.detector and not output.detector.card.training.allow_leaks:
            unfair |= own
    if len(unfair) == len(kept):
        split = "train"
    else:
        cause = f"{'a' if models[1:] else 'the'} model was trained on it or its part"
        findings += [left_out(samples[at], cause) for at in sorted(unfair)]
        kept = [at for at in kept if at not in unfair]

    names = list(classes)
    return ScoredSet(
        dataset=dataset,
        split=split,
        classes=names,
        samples=[samples[at] for at in kept],
        truths=[ground_truth(samples[at], names) for at in kept],
        parts=parts and [parts[at] for at in kept],
        outputs=[
            each._replace(images=[each.images[at] for at in kept]).with_classes(names)
            for each in outputs
        ],
        seen_in_training=list(map(len, seen)),
        model_labelled=sum("model-labelled" in each.provenance for each in labelled),
        findings=findings,
    )


def _default_split(dataset: Dataset, *, for_tuning: bool) -> str:
    if "test" in dataset.splits and not for_tuning:
        return "test"
    if "val" in dataset.splits:
        return "val"
    if "test" in dataset.splits:
        raise UsageError(
            f"{dataset.root} has no val, and a threshold that is picked on test spoils the test; "
            "give other images, or pass --split test"
        )
    return "all"


def _parts(
    dataset: Dataset, samples: Sequence[Sample], group_by: str | None, findings: list[Finding]
) -> list[str] | None:
    try:
        return parts_of(dataset, samples, group_by)
    except UsageError as error:
        if group_by not in (None, "auto"):
            raise
        findings.append(finding("parts-unclear", dataset.root, str(error)))
        return None
