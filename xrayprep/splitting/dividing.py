"""Giving each new image a split, around those that have one."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import SPLITS, Dataset, Sample
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import fold
from xrayprep.loading.source import refuse_bad
from xrayprep.splitting.assigning import Ratios, assign, parse_ratios, unmet_requests
from xrayprep.splitting.guessing import UnclearPartsError
from xrayprep.splitting.parts import find_parts, is_part, origin_of, shared_keys, testable
from xrayprep.splitting.survey import survey
from xrayprep.store.run_options import RunOptions

_GROUPED_OVERLAP = 0.7
"""Below the share that `validate` calls a copy, so that no borderline pair fails it later."""

_Link = tuple[str, Hashable]
"""A kind and a key. Images that have a link in common belong in one split."""


@dataclass(frozen=True)
class SplitOptions:
    """How to divide images; see `xrayprep.split`."""

    ratios: Ratios = "7:2:1"
    seed: int = 0
    group_by: str | None = None
    resplit: bool = False
    prune: bool = False


@dataclass(frozen=True)
class SplitReport:
    """How a dataset was divided.

    Attributes:
        groups: The number of groups, each of which lies in one split.
        largest_group: Images in the largest.
        joined: How many images each reason brought into another's group.
        parts: The names of the parts in each split. Images that stand alone are not listed.
        unmet: Each way in which the request could not be met.
        hints: Remarks, such as that the source's own splits were kept.
    """

    groups: int
    largest_group: int
    joined: dict[str, int]
    parts: dict[str, list[str]] = field(repr=False)
    unmet: list[str]
    hints: list[str]


@dataclass(frozen=True)
class History:
    """What a dataset already holds.

    Attributes:
        samples: Its images, which keep their splits.
        fingerprints: Their stored fingerprints, by `Sample.digest`.
        placed: By split, every original's hash and part's name that has ever been in it.
        successors: The split of the image that was once made from a new image's path.
    """

    samples: Sequence[Sample] = ()
    fingerprints: Mapping[str, bytes] = field(default_factory=dict)
    placed: Mapping[str, list[str]] = field(default_factory=dict)
    successors: Mapping[Path, str] = field(default_factory=dict)


class Division(NamedTuple):
    """The result of `divide`.

    Attributes:
        history: Every image that has a place, old or new, with its split and group.
        findings: The source's, and the images that were held out.
        report: The same in brief.
    """

    history: History
    findings: tuple[Finding, ...]
    report: SplitReport


def divide(dataset: Dataset, history: History, options: SplitOptions, run: RunOptions) -> Division:
    """Find copies and parts, then place each image of `dataset` that has no split.

    Raises:
        InputError: An image does not decode, and `run.skip_bad` is not set.
        UsageError: The parts cannot be told, or are too few for the splits.
    """
    shares = parse_ratios(options.ratios)
    old = history.samples
    compared = list({origin_of(old[at]): at for at in reversed(range(len(old)))}.values())[::-1]
    seen = survey(
        dataset,
        run.runner_for(dataset.samples, portable=True),
        min_overlap=_GROUPED_OVERLAP,
        earlier=[(old[at], history.fingerprints.get(old[at].digest or "", b"")) for at in compared],
    )
    refuse_bad((*dataset.findings, *seen.findings), skip_bad=run.skip_bad)
    samples, count = [*seen.samples, *old], len(seen.samples)
    origins = [*seen.origins, *map(origin_of, old)]
    copies = [(match.first, match.second) for match in seen.copies]
    copies += [(new, count + compared[at]) for new, at in seen.earlier_copies]

    parts = _parts(seen.samples, old, dataset, options.group_by)
    keys = shared_keys(samples, origins, parts or [None] * len(samples), options.group_by)
    sets, joined = _join(keys, copies)
    groups = sets.members(len(samples))
    names = _group_names(samples, groups, origins, parts or [], options.group_by)
    placing = _Placing(samples, count, _links(keys, copies, len(samples)), history)
    placing.fill(names, shares, options.seed)

    # Without a group, `validate` tries the names again and repeats the doubt.
    samples = [
        replace(sample, split=placing.splits[at], group=names[at] if parts else sample.group)
        for at, sample in enumerate(samples)
    ]
    findings = (*dataset.findings, *seen.findings, *placing.held_out.values())
    if not any(placing.splits):
        raise InputError(f"{dataset.root}: no usable image", findings)
    digests = [*seen.digests, *(old[at].digest or "" for at in compared)]
    fingerprints = dict(zip(digests, (*seen.fingerprints, *seen.earlier_fingerprints), strict=True))
    placed = {split: set(history.placed.get(split, ())) for split in SPLITS}
    for sample, origin in zip(samples, origins, strict=True):
        if sample.split:
            placed[sample.split].add(origin)
            placed[sample.split].update(filter(is_part, filter(None, [sample.group])))
    inside = [sample for sample in samples if sample.split]
    report = SplitReport(
        groups=len(groups),
        largest_group=max(map(len, groups)),
        joined=joined,
        parts={
            split: sorted({s.group or "" for s in inside if s.split == split and is_part(s.group)})
            for split in SPLITS
        },
        unmet=placing.unmet(groups, shares),
        hints=_hints(seen.samples, parts or [], options.group_by),
    )
    after = History(inside, fingerprints, {split: sorted(placed[split]) for split in SPLITS})
    return Division(after, findings, report)


def pooled(samples: Sequence[Sample]) -> list[Sample]:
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


def _parts(
    new: Sequence[Sample], old: Sequence[Sample], dataset: Dataset, group_by: str | None
) -> list[str | None] | None:
    """Return each image's part, or None if that is unclear but no image is waiting for a split."""
    home = dataset.scanned.name if dataset.scanned else ""
    try:
        return find_parts(new, group_by, earlier=old, home=home)
    except UnclearPartsError:
        if all(sample.split for sample in new):
            return None
        raise


def _join(
    keys: Mapping[str, Sequence[Hashable]], copies: Iterable[tuple[int, int]]
) -> tuple[DisjointSets, dict[str, int]]:
    sets = DisjointSets()
    reasons = {"source": (), "picture": copies} | {k: pairs_sharing(v) for k, v in keys.items()}
    joined = {reason: sum(sets.join(*pair) for pair in pairs) for reason, pairs in reasons.items()}
    return sets, {reason: count for reason, count in joined.items() if count}


def _links(
    keys: Mapping[str, Sequence[Hashable]], copies: Iterable[tuple[int, int]], count: int
) -> list[set[_Link]]:
    # A recorded group and a part of one name are the same thing.
    links: list[set[_Link]] = [
        {("key", each[at]) for each in keys.values() if each[at]} for at in range(count)
    ]
    for pair in copies:
        for at in pair:
            links[at].add(("picture", pair))
    return links


def _group_names(
    samples: Sequence[Sample],
    groups: Iterable[list[int]],
    origins: Sequence[str],
    parts: Sequence[str | None],
    group_by: str | None,
) -> dict[int, str]:
    """Name each image's group after its own part, or after a part or image that it is tied to."""
    names: dict[int, str] = {}
    for members in groups:
        stated = {at: None if group_by == "none" else samples[at].group for at in members}
        own = {at: (parts[at] if parts else None) or stated[at] for at in members}
        first = min(members, key=lambda at: (samples[at].name, origins[at]))
        # The hash keeps the images of unrelated batches apart.
        alone = f"{samples[first].name}@{digest_of(origins[first].encode())[:8]}"
        common = min(filter(None, own.values()), default=alone)
        names |= {at: own[at] or common for at in members}
    return names


class _Placing:
    """The splits of the first `count` images, as they are decided; the others keep theirs.

    Attributes:
        splits: Each image's split, or None while it has none.
        held_out: Why an image gets none, by position.
    """

    def __init__(
        self, samples: list[Sample], count: int, links: list[set[_Link]], history: History
    ) -> None:
        self.splits = [None if at < count else each.split for at, each in enumerate(samples)]
        self.held_out: dict[int, Finding] = {}
        self._samples, self._links, self._history = samples, links, history
        self._testable = testable(samples)
        self._filled = False
        self._held: dict[_Link, set[str]] = defaultdict(set)
        for split, keys in history.placed.items():
            for key in keys:
                self._held["key", key].add(split)
        self._settle({at: split for at, split in enumerate(self.splits) if split})
        self._refuse_real_beside_simulated()
        # The source's splits yield to the dataset's. Their leaks among themselves are reported.
        stated = {at: own for at in range(count) if (own := samples[at].split)}
        for at, split in stated.items():
            if (tied := self._tied([at])) and split not in tied:
                self._hold_out([at], tied | {split})
        self._settle({at: split for at, split in stated.items() if at not in self.held_out})
        for at in self._waiting():
            if len(tied := self._tied([at])) > 1:
                self._hold_out([at], tied)

    def fill(self, names: Mapping[int, str], shares: Sequence[float], seed: int) -> None:
        """Put each group of waiting images where it is tied, or else where the ratios need it."""
        waiting = self._waiting()
        firsts: dict[_Link, int] = {}
        sets = DisjointSets(
            (firsts.setdefault(link, at), at) for at in waiting for link in self._links[at]
        )
        groups = defaultdict(list)
        for at in waiting:
            groups[sets.find(at)].append(at)
        free: dict[str, list[int]] = {}
        for members in groups.values():
            name = min(names[at] for at in members)
            tied = self._tied(members)
            if not (tied or is_part(name)):  # A file that was exposed again may show the same part.
                paths = (self._samples[at].path for at in members)
                tied = set([*filter(None, map(self._history.successors.get, paths))][:1])
            if len(tied) > 1:
                self._hold_out(members, tied)
            elif tied or not any(self._testable[at] for at in members):
                self._settle(dict.fromkeys(members, min(tied, default="train")))
            else:
                while name in free:
                    name += "+"
                free[name] = members
        held = [self._content(self._in(split)) for split in SPLITS]
        chosen = assign({name: self._content(at) for name, at in free.items()}, shares, seed, held)
        for name, members in free.items():
            self._settle(dict.fromkeys(members, SPLITS[chosen[name]]))
        self._filled = bool(free)
        wanted = [split for split, share in zip(SPLITS, shares, strict=True) if share]
        images = sum(self._content(members)[0] for members in free.values())
        if len(free) < len(wanted) <= images and not all(map(self._in, wanted)):
            found = ", ".join(map(repr, sorted(free)))
            raise UsageError(
                f"the images show only {counted(len(free), 'part')} ({found}), too few for "
                f"{', '.join(wanted)}; if they show more, say so with --group-by REGEX or "
                "--group-by none, or else ask for fewer splits with --ratios"
            )

    def unmet(self, groups: Iterable[list[int]], shares: Sequence[float]) -> list[str]:
        """Return how the splits fall short of the ratios, or lack a class."""
        if not any(self._testable):
            kinds = sorted({word for each in self._samples for word in each.provenance})
            return [f"there is no val or test, since all images are {' or '.join(kinds)}"]
        if not self._filled:
            empty = shares[1] and not self._in("val")
            return ["no image is in val; --resplit divides them anew"] if empty else []
        pieces = [
            (index, self._content(inside))
            for members in groups
            for index, split in enumerate(SPLITS)
            if (inside := [at for at in members if self.splits[at] == split])
        ]
        return unmet_requests(pieces, shares)

    def _waiting(self) -> list[int]:
        return [at for at, split in enumerate(self.splits) if not (split or at in self.held_out)]

    def _in(self, split: str) -> list[int]:
        return [at for at, own in enumerate(self.splits) if own == split]

    def _tied(self, members: Iterable[int]) -> set[str]:
        links = (link for at in members for link in self._links[at])
        return {split for link in links for split in self._held.get(link, ())}

    def _content(self, members: Iterable[int]) -> tuple[int, Counter[Hashable]]:
        """Count the images that the ratios are about, and those that show each class or none."""
        real = [self._samples[at] for at in members if self._testable[at]]
        labels = ({each.label for each in s.defects} or {""} for s in real if s.labelled)
        return len(real), Counter(label for each in labels for label in each)

    def _settle(self, splits: Mapping[int, str]) -> None:
        for at, split in splits.items():
            sample = self._samples[at]
            if split == "train" or self._testable[at] or self.splits[at]:
                self.splits[at] = split
                for link in self._links[at]:
                    self._held[link].add(split)
            else:
                message = f"it is {' and '.join(sample.provenance)}, and would be in {split}"
                fix = "It is left out, since val and test hold only real, checked images."
                self.held_out[at] = replace(finding("held-out", sample.path, message), fix=fix)

    def _hold_out(self, members: Iterable[int], splits: set[str]) -> None:
        both = " and ".join(split for split in SPLITS if split in splits)
        message = f"it is held out, since its split, its part or a copy would tie {both} together"
        self.held_out |= {
            at: finding("held-out", self._samples[at].path, message) for at in members
        }

    def _refuse_real_beside_simulated(self) -> None:
        old = [each for each, split in zip(self._samples, self.splits, strict=True) if split]
        simulated = all("simulated" in each.provenance for each in old)
        real = any("simulated" not in each.provenance for each in self._samples)
        if simulated and real and any(each.split != "train" for each in old):
            raise UsageError(
                "val and test hold simulated images, which real ones cannot join; --resplit "
                "moves the simulated ones to train, or choose another folder"
            )


def _hints(new: Sequence[Sample], parts: Sequence[str | None], group_by: str | None) -> list[str]:
    hints = []
    if stated := [split for split in SPLITS if any(each.split == split for each in new)]:
        hints.append(f"the source's splits ({', '.join(stated)}) are kept; --resplit divides anew")
    alone = sum(not (part or each.group) for each, part in zip(new, parts, strict=False))
    if alone and group_by not in (None, "auto", "none"):
        hints.append(f"--group-by does not match {counted(alone, 'image')}; each stands alone")
    return hints
