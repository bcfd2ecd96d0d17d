"""Deciding which images train, which validate and which test, and that they are apart."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from xrayprep import split_dataset, validate
from xrayprep.copies import sketch
from xrayprep.dataset import Dataset, Sample, digest_of
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.findings import finding
from xrayprep.loading import decode_sample, sample_bytes
from xrayprep.splitting import find_parts
from xrayprep.store import RunOptions, unlabelled_findings
from xrayprep.validation import Rules
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.seen import all_marks, marks
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.settings import TrainOptions
from xrayprep_detector.training.state import RunState
from xrayprep_detector.training.validation import DEFAULT_FALSE_CALLS
from xrayprep_detector.training.wanted import has_defects

_HELD_PERCENT, _LEAST_HELD_PERCENT = 20, 10


def in_split(dataset: Dataset, split: str | None) -> list[Sample]:
    """Return the samples of one split."""
    return [sample for sample in dataset.samples if sample.split == split]


def usable(dataset: Dataset) -> Dataset:
    """Return the labelled images, each in a split; without a `train`, the loose ones become it.

    Raises:
        InputError: There is nothing to train on.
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
    return dataset


def hold_out(
    dataset: Dataset, options: TrainOptions, parent: ModelCard | None, rules: Rules, run: RunOptions
) -> tuple[Dataset, list[str]]:
    """Return a dataset with up to a fifth of its training images as `val`, and remarks on that.

    They go in whole parts. What the parent model trained on stays in `train`, and `test` is never
    drawn on.

    Raises:
        InputError: The parent has trained on every part.
        UsageError: The parts cannot be told, or are too few.
    """
    pool = in_split(dataset, "train")

    def known(sample: Sample, data: bytes) -> bool:
        assert parent
        picture = sketch(decode_sample(sample, data).pixels) if parent.training.sketches else None
        return parent.training.has_seen(sample, digest_of(data), picture)

    seen = _seen(pool, dataset, run, known) if parent else [False] * len(pool)
    pool = [replace(s, split="train" if old else None) for s, old in zip(pool, seen, strict=True)]
    percent = _HELD_PERCENT
    if not has_defects(pool):
        # Sound images only have to show the rate of false calls, which two such calls do.
        enough = 2 / (options.false_calls or DEFAULT_FALSE_CALLS)
        percent = round(min(max(100 * enough / len(pool), _LEAST_HELD_PERCENT), percent))
    divided, report = split_dataset(
        replace(dataset, samples=tuple(pool)),
        ratios=f"{100 - percent}:{percent}:0",
        seed=options.seed or 0,
        group_by=rules.group_by,
        run=run,
    )
    held = in_split(divided, "val")
    if any(seen) and not (held or options.allow_leaks):
        raise InputError(
            f"{options.weights} has trained on these images or their parts, so any val would leak; "
            "add images of new parts, or pass --allow-leaks"
        )
    if not held or (has_defects(held) and not has_defects(in_split(divided, "train"))):
        return dataset, [*report.unmet, *report.hints]
    remarks = [f"there is no val split, so {len(held)} of {len(pool)} images are held out as one"]
    kept = (*divided.samples, *in_split(dataset, "test"))
    return replace(divided, samples=kept), [*remarks, *report.unmet, *report.hints]


def hold_out_again(dataset: Dataset, earlier: RunState, run: RunOptions) -> Dataset:
    """Return a dataset with the `val` that a resumed run held out, whatever would be chosen now."""
    pool = in_split(dataset, "train")
    known = set(earlier.card.training.images)
    seen = _seen(pool, dataset, run, lambda s, data: bool(known & marks(s, digest_of(data))))
    if all(seen):
        return dataset
    held = None if earlier.val is None else set(earlier.val)
    samples = [
        sample if trained else replace(sample, split="val")
        for sample, trained in zip(pool, seen, strict=True)
        # Derived images of a part in `val` were left out. Any other stranger changes the hash.
        if trained or held is None or sample.name in held or not sample.provenance
    ]
    return replace(dataset, samples=(*samples, *in_split(dataset, "test")))


def _seen(
    samples: Sequence[Sample],
    dataset: Dataset,
    run: RunOptions,
    known: Callable[[Sample, bytes], bool],
) -> list[bool]:
    """Return whether each image is `known` by its file. Unreadable ones are named later."""

    def has_seen(sample: Sample) -> bool:
        return known(sample, sample_bytes(sample, dataset.encoding))

    return [each is True for each in run.runner_for(samples).map("read", has_seen, samples)]


def trained_marks(store: ImageStore, dataset: Dataset, rules: Rules) -> set[str]:
    """Return the marks of a store's images and of their parts, recorded or told by name."""
    told = {}
    home = dataset.scanned.name if dataset.scanned else ""
    # With --allow-leaks, a run may go on although its parts cannot be told.
    with contextlib.suppress(UsageError):
        parts = find_parts(dataset.samples, rules.group_by, home=home)
        told = {each.path: part for each, part in zip(dataset.samples, parts, strict=True)}
    known = set()
    for sample, digest in zip(store.samples, store.digests, strict=True):
        known |= all_marks(sample, digest)
        known |= all_marks(replace(sample, group=told.get(sample.path)), digest)
    return known


def check_trainable(dataset: Dataset) -> None:
    """Raise `InputError` unless there is an image to train on."""
    if not in_split(dataset, "train"):
        bare = any(item.code == "unlabelled" for item in dataset.findings)
        hint = "; if they are all free of defects, pass --unlabelled-as-sound" if bare else ""
        raise InputError(f"{dataset.root}: no labelled image to train on{hint}", dataset.findings)


def refuse_leaks(
    dataset: Dataset, stores: Mapping[str, ImageStore], rules: Rules, run: RunOptions
) -> None:
    """Raise `InputError` if splits share a picture or a part, or a test image is not real."""
    scans = {
        sample.path: scan
        for store in stores.values()
        for sample, scan in zip(store.samples, store.scans, strict=True)
    }
    read = dataset.filter(lambda sample: sample.path in scans)
    errors = validate(
        read, rules=rules, run=run, scans=[scans[s.path] for s in read.samples]
    ).errors
    if leaks := [item for item in errors if item.code in ("leak", "test-not-real")]:
        raise InputError(
            f"{counted(len(leaks), 'leak')} between the splits would flatter the scores; "
            "divide the images anew with `xrayprep split --resplit`, or pass --allow-leaks",
            leaks,
        )


def refuse_seen(stores: Mapping[str, ImageStore], parent: ModelCard, path: str | None) -> None:
    """Raise `InputError` if the model to fine-tune has trained on an image of `val` or `test`."""
    fix = "Move it to train, with the rest of its part."
    leaks = [
        replace(
            finding("leak", sample.path, f"it is in {split}, but {path} has seen it or its part"),
            fix=fix,
        )
        for split, store in ((each, stores[each]) for each in ("val", "test"))
        for sample, digest, picture in zip(
            store.samples, store.digests, store.sketches, strict=True
        )
        if parent.training.has_seen(sample, digest, picture)
    ]
    if leaks:
        raise InputError(
            f"{path} or an ancestor has trained on {counted(len(leaks), 'image')} of val or test, "
            "and that leak would flatter the scores; "
            "move them to train, or pass --allow-leaks",
            leaks,
        )
