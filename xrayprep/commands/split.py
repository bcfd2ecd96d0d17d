"""Splitting a dataset into train, val and test."""

from __future__ import annotations

import posixpath
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.dataset.model import SPLITS, Dataset, Sample
from xrayprep.errors import InputError, counted
from xrayprep.formats.listing import fold
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.loading.source import load, refuse_bad
from xrayprep.splitting.assigning import Ratios, assign, parse_ratios
from xrayprep.splitting.grouping import (
    check_group_by,
    group_samples,
    suggest_group_by,
)
from xrayprep.splitting.survey import survey
from xrayprep.store.plan import Plan, Task, for_format, format_to_write, unchanged
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import check_apart, write_plan
from xrayprep.text import StrPath

_SOUND = ""
"""The stratum of sound images; no class has an empty name."""
_GROUPED_OVERLAP = 0.7
"""Below the share that `validate` calls a copy, so that no borderline pair fails it later."""
_TOLERATED_MISS = 0.05
"""By how much a split's share of the images may miss its ratio without remark."""


@dataclass(frozen=True)
class SplitReport:
    """How a dataset was divided.

    Attributes:
        groups: The number of groups.
        largest_group: Images in the largest.
        joined: How many images each reason brought into another's group.
        unmet: Each way in which the request could not be met.
        hints: Advice, such as a `--group-by` that the names suggest.
        suggested_group_by: That `--group-by`.
    """

    groups: int
    largest_group: int
    joined: dict[str, int]
    unmet: list[str]
    hints: list[str]
    suggested_group_by: str | None


@dataclass(frozen=True, kw_only=True)
class SplitResult(Result):
    """What `split` wrote, and how it divided the images."""

    split: SplitReport


def split(
    source: Src,
    output: StrPath,
    *,
    ratios: Ratios = "7:2:1",
    seed: int = 0,
    group_by: str | None = None,
    to: str | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> SplitResult:
    """Write a dataset divided into train, val and test, stratified by class, with groups whole.

    Args:
        source: What to read. Splits that it already has are pooled first.
        output: The folder to write; an earlier dataset there is replaced as a whole.
        ratios: The shares of train, val and test.
        seed: Decides among equally good splits.
        group_by: `folder`, or a regular expression whose captures name an image's part. Copies of
            one picture stay together in any case.
        to: The label format to write; by default the source's.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
    """
    run = run or RunOptions()
    check_apart(source, output)
    dataset = load(source, read, skip_bad=True)
    layout = format_to_write(dataset, to)
    dataset, report = split_dataset(
        for_format(dataset, layout), ratios=ratios, seed=seed, group_by=group_by, run=run
    )
    tasks = [Task(sample, [unchanged(sample, layout)]) for sample in dataset.samples]
    result = write_plan(Plan(dataset, layout, tasks, replaces=True, decoded=True), output, run)
    return SplitResult(**vars(result), split=report)


def split_dataset(
    dataset: Dataset,
    *,
    ratios: Ratios = "7:2:1",
    seed: int = 0,
    group_by: str | None = None,
    run: RunOptions | None = None,
) -> tuple[Dataset, SplitReport]:
    """Like `split`, but only set each sample's `split` and `group`; nothing is written."""
    run = run or RunOptions()
    shares = parse_ratios(ratios)
    check_group_by(dataset.samples, group_by)
    runner = run.runner_for(dataset.samples, portable=True)
    seen = survey(dataset, runner, min_overlap=_GROUPED_OVERLAP)
    findings = (*dataset.findings, *seen.findings)
    refuse_bad(findings, skip_bad=run.skip_bad)
    if not seen.samples:
        raise InputError(f"{dataset.root}: no usable image", findings)
    pairs = [(match.first, match.second) for match in seen.copies]
    grouping = group_samples(seen.samples, seen.origins, pairs, group_by)
    samples = _pooled(seen.samples)
    groups = {name: [samples[index] for index in at] for name, at in grouping.members.items()}
    contents = {name: (len(members), _strata(members)) for name, members in groups.items()}
    chosen = assign(contents, shares, seed)
    divided = [
        replace(
            sample,
            split=SPLITS[chosen[name]],
            group=name if len(members) > 1 or group_by or sample.group else None,
        )
        for name, members in groups.items()
        for sample in members
    ]
    hints = []
    if dataset.splits:
        hints.append(f"the source's own splits ({', '.join(dataset.splits)}) were pooled")
    if grouping.unmatched:
        hints.append(f"--group-by does not match {grouping.unmatched} images; each stands alone")
    suggestion = None if group_by else suggest_group_by([each[0] for each in groups.values()])
    if suggestion:
        hints.append(
            f"the names look like several views of each of {suggestion[1]} parts; if so, pass "
            f"--group-by {shlex.quote(suggestion[0])}, or scores on val and test will flatter"
        )
    report = SplitReport(
        groups=len(groups),
        largest_group=max(map(len, groups.values())),
        joined=grouping.joined,
        unmet=_unmet(contents, chosen, shares),
        hints=hints,
        suggested_group_by=suggestion and suggestion[0],
    )
    return replace(dataset, samples=_in_order(divided), findings=findings), report


def joined(dataset: Dataset, pairs: Sequence[tuple[Path, Path]]) -> tuple[Dataset, int]:
    """Return a split dataset in which each pair of images shares a group, and how many moved.

    A joined group goes to the earliest split of its members, so train before val before test.
    """
    samples = list(dataset.samples)
    at = {sample.path: index for index, sample in enumerate(samples)}
    links = [*pairs_sharing([s.group for s in samples]), *((at[a], at[b]) for a, b in pairs)]
    moved = 0
    for members in DisjointSets(links).members(len(samples)) if pairs else ():
        first = samples[members[0]]
        if strays := sum(samples[index].split != first.split for index in members):
            moved += strays
            for index in members:
                samples[index] = replace(
                    samples[index], split=first.split, group=first.group or first.name
                )
    return replace(dataset, samples=_in_order(samples)), moved


def _in_order(samples: Iterable[Sample]) -> tuple[Sample, ...]:
    return tuple(sorted(samples, key=lambda each: (SPLITS.index(each.split or "train"), each.name)))


def _pooled(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples with names that are unique without their split's folder."""
    parts = [posixpath.splitext(sample.name) for sample in samples]
    places = Counter(
        stem for stem, _ in {(fold(p[0]), s.split) for p, s in zip(parts, samples, strict=True)}
    )
    return [
        replace(sample, name=f"{stem}_{sample.split}{suffix}")
        if sample.split and places[fold(stem)] > 1
        else sample
        for sample, (stem, suffix) in zip(samples, parts, strict=True)
    ]


def _strata(members: Sequence[Sample]) -> Counter[Hashable]:
    """Count the images that show each class, and the sound ones."""
    return Counter(
        stratum
        for sample in members
        if sample.labelled
        for stratum in {each.label for each in sample.defects} or {_SOUND}
    )


def _unmet(
    contents: dict[str, tuple[int, Counter[Hashable]]],
    chosen: dict[str, int],
    shares: Sequence[float],
) -> list[str]:
    total, largest = (
        sum(size for size, _ in contents.values()),
        max(size for size, _ in contents.values()),
    )
    sizes: Counter[int] = Counter()
    held: dict[Hashable, Counter[int]] = {}
    for name, (size, strata) in contents.items():
        sizes[chosen[name]] += size
        for stratum in strata:
            held.setdefault(stratum, Counter())[chosen[name]] += 1
    unmet = []
    for index, share in enumerate(shares):
        miss = abs(sizes[index] - share * total)
        if (share and not sizes[index]) or miss > max(1, _TOLERATED_MISS * total):
            unmet.append(
                f"the ratios cannot be met: {SPLITS[index]} has {sizes[index]} of {total} images, "
                f"not {share:.0%}; they form {counted(len(contents), 'group')}, "
                f"the largest of {largest}"
            )
    for stratum, counts in sorted(held.items(), key=repr):
        if missing := [SPLITS[index] for index in sorted(sizes) if not counts[index]]:
            what = "sound images are" if stratum == _SOUND else f"class {stratum!r} is"
            unmet.append(
                f"{what} in only {counted(counts.total(), 'group')}, "
                f"and missing from {' and '.join(missing)}"
            )
    return unmet
