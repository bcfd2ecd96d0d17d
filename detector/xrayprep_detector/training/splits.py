"""Deciding which images train, which validate and which test, and that they are apart."""

from __future__ import annotations

from msgspec.structs import replace

from xrayprep import split_dataset, validate
from xrayprep.dataset import Dataset, Sample
from xrayprep.errors import InputError
from xrayprep.findings import finding
from xrayprep.store import RunOptions, unlabelled_findings
from xrayprep.validation import Rules

_RATIOS = "8:2:0"


def in_split(dataset: Dataset, split: str | None) -> list[Sample]:
    """Return the samples of one split."""
    return [sample for sample in dataset.samples if sample.split == split]


def divide(
    dataset: Dataset, *, seed: int, allow_leaks: bool, rules: Rules, run: RunOptions
) -> tuple[Dataset, list[str]]:
    """Return the labelled images, each in a split, and remarks on how they were divided.

    Splits that are there are kept. Without a `val`, a fifth of the training images become it,
    in whole groups; the test split is never drawn on.

    Raises:
        InputError: There is nothing to train on, or the splits leak.
    """
    findings = [*dataset.findings, *unlabelled_findings(dataset, "training leaves it out")]
    samples = [sample for sample in dataset.samples if sample.labelled]
    if any(sample.split == "train" for sample in samples):
        message = "it is in none of the dataset's splits; training leaves it out"
        findings += [finding("file-ignored", s.path, message) for s in samples if not s.split]
        samples = [sample for sample in samples if sample.split]
    samples = [replace(sample, split=sample.split or "train") for sample in samples]
    dataset = replace(dataset, samples=tuple(samples), findings=tuple(findings))
    check_trainable(dataset)
    if len(dataset.splits) > 1 and not allow_leaks:
        _refuse_leaks(dataset, rules, run)
    if "val" in dataset.splits:
        return dataset, []
    pool = tuple(replace(sample, split=None) for sample in in_split(dataset, "train"))
    divided, report = split_dataset(
        replace(dataset, samples=pool), ratios=_RATIOS, seed=seed, group_by=rules.group_by, run=run
    )
    held = in_split(divided, "val")
    if not any(sample.defects for sample in in_split(divided, "train")):
        return dataset, report.hints
    remarks = [f"there is no val split, so {len(held)} of {len(pool)} images are held out as one"]
    kept = (*divided.samples, *in_split(dataset, "test"))
    return replace(divided, samples=kept), [*remarks, *report.unmet, *report.hints]


def check_trainable(dataset: Dataset) -> None:
    """Raise `InputError` unless a training image has a defect."""
    samples = in_split(dataset, "train")
    if not any(not each.crowd for sample in samples for each in sample.defects):
        sound = "no training image has a defect; `xrayprep simulate --onto` can add some"
        lack = sound if samples else "no labelled image to train on"
        raise InputError(f"{dataset.root}: {lack}", dataset.findings)


def _refuse_leaks(dataset: Dataset, rules: Rules, run: RunOptions) -> None:
    errors = validate(dataset, rules=rules, run=run).errors
    if leaks := [item for item in errors if item.code == "leak"]:
        raise InputError(
            f"{len(leaks)} leak{'s' * (len(leaks) > 1)} between the splits would flatter the "
            "scores; divide the images anew with `xrayprep split`, or pass --allow-leaks",
            leaks,
        )
