"""Giving each new image a split, around those that have one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from xrayprep.copies.disjoint import DisjointSets
from xrayprep.dataset.model import SPLITS, Sample
from xrayprep.errors import InputError, UsageError, counted
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import fold
from xrayprep.images.header import split_suffix
from xrayprep.splitting.assigning import assign, unmet_requests
from xrayprep.splitting.parts import is_part, testable
from xrayprep.splitting.ties import History, Ties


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
        leaking: The groups that lie in several splits, because the source's own were kept.
    """

    groups: int
    largest_group: int
    joined: dict[str, int]
    parts: dict[str, list[str]] = field(repr=False)
    unmet: list[str]
    hints: list[str]
    leaking: int


class Division(NamedTuple):
    """The result of `divide`.

    Attributes:
        samples: Every image that has a place, old or new, with its split and group.
        placed: `History.placed`, with these.
        findings: The source's, and the images that were held out.
        report: The same in brief.
    """

    samples: list[Sample]
    placed: dict[str, list[str]]
    findings: tuple[Finding, ...]
    report: SplitReport


def divide(ties: Ties, history: History, shares: Sequence[float], seed: int) -> Division:
    """Place each new image where it is stated or tied to be, or else so as to fill the shares.

    Raises:
        UsageError: The parts are too few for the splits.
    """
    groups, joined = ties.groups()
    placing = _Placing(ties, history)
    placing.fill(ties.names(groups), shares, seed)
    # A source's own splits may part a group. Whether that is a leak is for `validate` to say.
    pieces = [
        inside
        for members in groups
        for split in SPLITS
        if (inside := [at for at in members if placing.splits[at] == split])
    ]
    findings = (*ties.findings, *placing.held_out.values())
    if not pieces:
        raise InputError("no image is usable", findings)
    samples = []
    placed = {split: set(history.placed.get(split, ())) for split in SPLITS}
    parts: dict[str, set[str]] = {split: set() for split in SPLITS}
    for at, name in sorted(ties.names(pieces).items()):
        sample, split = ties.samples[at], placing.splits[at] or ""
        # Without a group, `validate` tries the names again and repeats the doubt.
        samples.append(replace(sample, split=split, group=name if ties.parts else sample.group))
        placed[split].add(ties.origins[at])
        if is_part(name):
            parts[split].add(name)
    unmet = placing.unmet(pieces, shares)
    if torn := sum(map(placing.leaks, groups)):
        where = f"{counted(torn, 'group')} of views or copies"
        unmet.append(f"the splits that are kept leak in {where}; --resplit divides anew")
    report = SplitReport(
        groups=len(pieces),
        largest_group=max(map(len, pieces)),
        joined=joined,
        parts={split: sorted(names) for split, names in parts.items()},
        unmet=unmet,
        hints=_hints(ties),
        leaking=torn,
    )
    return Division(samples, {s: sorted(placed[s] | parts[s]) for s in SPLITS}, findings, report)


def pooled(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples with names that are unique without their split's folder."""
    parts = [split_suffix(sample.name) for sample in samples]
    places = Counter(
        stem for stem, _ in {(fold(p[0]), s.split) for p, s in zip(parts, samples, strict=True)}
    )
    return [
        replace(sample, name=f"{stem}_{sample.split}{suffix}")
        if sample.split and places[fold(stem)] > 1
        else sample
        for sample, (stem, suffix) in zip(samples, parts, strict=True)
    ]


class _Placing:
    """The splits of the new images, as they are decided; the others keep theirs.

    Attributes:
        splits: Each image's split, or None while it has none.
        held_out: Why an image gets none, by position.
    """

    def __init__(self, ties: Ties, history: History) -> None:
        samples, count, links = ties.samples, ties.count, ties.links()
        self.splits = [None if at < count else each.split for at, each in enumerate(samples)]
        self.held_out: dict[int, Finding] = {}
        self._samples, self._links, self._history = samples, links, history
        self._testable = testable(samples)
        self._filled = False
        self._held: dict[Hashable, set[str]] = defaultdict(set)
        for split, keys in history.placed.items():
            for key in keys:
                self._held[key].add(split)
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
        firsts: dict[Hashable, int] = {}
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
            fewer = ", or else ask for fewer splits with --ratios" if len(wanted) > 2 else ""
            raise UsageError(
                f"the images show only {counted(len(free), 'part')} ({found}), too few for "
                f"{', '.join(wanted)}; if they show more, say so with --group-by REGEX or "
                f"--group-by none{fewer}"
            )

    def unmet(self, groups: Iterable[list[int]], shares: Sequence[float]) -> list[str]:
        """Return how the splits fall short of the ratios, or lack a class."""
        if not any(self._testable):
            kinds = sorted({word for each in self._samples for word in each.provenance})
            return [f"there is no val or test, since all images are {' or '.join(kinds)}"]
        if not self._filled:
            empty = shares[1] and not self._in("val")
            return ["no image is in val; --resplit divides them anew"] if empty else []
        contents = [(SPLITS.index(self.splits[at[0]] or ""), self._content(at)) for at in groups]
        return unmet_requests(contents, shares)

    def leaks(self, members: Iterable[int]) -> bool:
        """Return whether images in different splits are tied. One that is held out ties none."""
        splits = defaultdict(set)
        for at in members:
            for link in self._links[at]:
                splits[link].add(self.splits[at])
        return any(len(each - {None}) > 1 for each in splits.values())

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


def _hints(ties: Ties) -> list[str]:
    hints, new = [], ties.samples[: ties.count]
    if stated := [split for split in SPLITS if any(each.split == split for each in new)]:
        hints.append(f"the source's splits ({', '.join(stated)}) are kept; --resplit divides anew")
    if ties.runs:
        first, *_, last = (ties.samples[at].name for at in ties.runs[0])
        hints.append(
            f"numbered images such as {first} and {last} look like views of one part, and stay "
            "together; if each is a part of its own, pass --group-by none with --resplit"
        )
    alone = sum(not (part or each.group) for each, part in zip(new, ties.parts or (), strict=False))
    if alone and ties.group_by not in (None, "auto", "none"):
        hints.append(f"--group-by does not match {counted(alone, 'image')}; each stands alone")
    return hints
