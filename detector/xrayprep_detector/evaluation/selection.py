"""Which of a dataset's images and classes are scored, and which part each image shows."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from xrayprep.dataset import Dataset, Sample
from xrayprep.errors import FileError, InputError, UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats import in_split, take_split
from xrayprep.splitting import find_parts, testable
from xrayprep.store import input_name, unlabelled_findings
from xrayprep.text import parse_json, read_text


def as_trained(dataset: Dataset, path: Path) -> Dataset:
    """Return the dataset with the `train` and `val` that a run made of it, if the run did."""
    if not os.path.isfile(path):
        return dataset
    try:
        names = parse_json(read_text(path), path, msgspec.json.Decoder(dict[str, list[str]]))
    except FileError as error:
        raise InputError("cannot tell which images the run held out", [error.finding]) from None
    splits = {name: split for split in ("train", "val") for name in names.get(split, ())}
    pool = "train" if "train" in dataset.splits else None
    if not splits.keys() <= {each.name for each in dataset.samples if each.split == pool}:
        return dataset
    samples = [
        replace(each, split=splits.get(each.name)) if each.split == pool else each
        for each in dataset.samples
    ]
    return replace(dataset, samples=tuple(samples))


def labelled_in(dataset: Dataset, split: str) -> tuple[list[Sample], list[Finding]]:
    """Return a split's labelled images, and the findings so far."""
    if split not in (known := (*dataset.splits, "all")):
        raise UsageError(f"{dataset.root} has no split {split!r}; choose {' or '.join(known)}")
    chosen = tuple(each for each in dataset.samples if split in (each.split, "all"))
    part = replace(dataset, samples=chosen)
    # A fault in another split changes no score here.
    own = set(map(str, part.files))
    others = set(map(str, dataset.files)) - own

    def concerns(item: Finding) -> bool:
        folder = take_split(input_name(Path(item.path), dataset.root))[0]
        return (
            split == "all"
            or item.path in own
            or (item.path not in others and folder in (None, split))
        )

    findings = [*filter(concerns, dataset.findings), *unlabelled_findings(part, "it is not scored")]
    if not (samples := [each for each in chosen if each.labelled]):
        raise InputError(f"{dataset.root}: no labelled image to score", findings)
    return samples, findings


def classes_to_score(
    samples: Sequence[Sample], known: Sequence[str], root: Path, findings: list[Finding]
) -> list[str]:
    """Return the model's classes, then any others, whose defects all count as missed."""
    used = {each.label: sample for sample in reversed(samples) for each in sample.defects}
    unknown = sorted(used.keys() - set(known))
    if unknown and len(unknown) == len(used):
        raise InputError(
            f"{root}: the model knows none of the classes {', '.join(unknown)}; "
            f"its own are {', '.join(known)}, and --rename OLD=NEW maps them"
        )
    for name in unknown:
        message = f"the model has no class {name!r}{near_match(name, known)}; it counts as missed"
        item = finding("class-unknown", used[name].label_path or used[name].path, message)
        fix = "Map it with --rename OLD=NEW, or leave it out with --drop."
        findings.append(replace(item, severity="warning", fix=fix))
    return [*known, *unknown]


def real_and_checked(
    samples: Sequence[Sample], root: Path, findings: list[Finding]
) -> list[Sample]:
    """Return the images that can be a test, and add the others to `findings`.

    Raises:
        InputError: There is none.
    """
    kept = []
    for sample, is_fit in zip(samples, testable(samples), strict=True):
        if is_fit:
            kept.append(sample)
        else:
            findings.append(left_out(sample, f"it is {' and '.join(sample.provenance)}"))
    if not kept:
        raise InputError(f"{root}: no image is real and has checked labels", findings)
    return kept


def left_out(sample: Sample, cause: str) -> Finding:
    """Return the warning for an image that is no test."""
    return finding("not-a-test", sample.path, f"{cause}, so it is not scored")


def parts_of(dataset: Dataset, samples: Sequence[Sample], group_by: str | None = None) -> list[str]:
    """Return a name for the part that each sample shows; an image that stands alone is its own.

    Raises:
        UsageError: The parts cannot be told without `group_by`, or it matches no image.
    """
    home = dataset.scanned.name if dataset.scanned else ""
    told = find_parts(dataset.samples, group_by, home=home)
    parts = {(each.path, each.name): part for each, part in zip(dataset, told, strict=True)}

    def alone(sample: Sample) -> str:
        copies = None if group_by == "none" else sample.group
        return copies or (sample.source and sample.source.digest) or in_split(sample)

    return [parts.get((each.path, each.name)) or alone(each) for each in samples]
