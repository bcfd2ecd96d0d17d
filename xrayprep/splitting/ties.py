"""Finding what ties images to one another: a source, a picture or a part."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import InputError
from xrayprep.findings import Finding
from xrayprep.loading.source import refuse_bad
from xrayprep.splitting.guessing import UnclearPartsError
from xrayprep.splitting.parts import find_parts, origin_of, shared_keys
from xrayprep.splitting.series import find_runs, unassigned
from xrayprep.splitting.survey import Survey, survey
from xrayprep.store.run_options import RunOptions

_GROUPED_OVERLAP = 0.7
"""Below the share that `validate` calls a copy, so that no borderline pair fails it later."""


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


@dataclass
class Ties:
    """New images, then those of earlier batches, and what they share. The lists run parallel.

    Attributes:
        samples: The images.
        count: How many of them are new.
        origins: Each one's original.
        parts: Each one's part. None if they are unclear, but no image is waiting for a split.
        copies: Pairs of positions that show one picture.
        group_by: What names a part.
        fingerprints: What to store for a later batch, by file hash.
        findings: The source's, and those met in decoding it.
        runs: Positions that look like successive views of one part.
    """

    samples: list[Sample]
    count: int
    origins: list[str]
    parts: list[str | None] | None
    copies: list[tuple[int, int]]
    group_by: str | None
    fingerprints: dict[str, bytes]
    findings: tuple[Finding, ...]
    runs: Sequence[Sequence[int]] = ()

    def add_copies(self, seen: Survey, earlier: Sequence[Sample]) -> bool:
        """Take over the copies that a survey found among images with these images' paths.

        Returns:
            Whether any pair of them was not known.
        """
        at = {sample.path: index for index, sample in enumerate(self.samples)}
        pairs = [(seen.samples[each.first], seen.samples[each.second]) for each in seen.copies]
        pairs += [(seen.samples[new], earlier[old]) for new, old in seen.earlier_copies]
        found = [(at[a.path], at[b.path]) for a, b in pairs if a.path in at and b.path in at]
        known = set(self.copies)
        self.copies += [pair for pair in found if pair not in known]
        digests = (*seen.digests, *(each.digest or "" for each in earlier))
        self.fingerprints.update(
            zip(digests, (*seen.fingerprints, *seen.earlier_fingerprints), strict=True)
        )
        return not known.issuperset(found)

    def groups(self) -> tuple[list[list[int]], dict[str, int]]:
        """Return the sets of images that are tied, and how many each reason brought into one."""
        sets = DisjointSets()
        sharing = {kind: pairs_sharing(keys) for kind, keys in self._keys().items()}
        reasons = {"source": (), "picture": self.copies} | sharing
        joined = {name: sum(sets.join(*pair) for pair in pairs) for name, pairs in reasons.items()}
        return sets.members(len(self.samples)), {name: n for name, n in joined.items() if n}

    def links(self) -> list[set[Hashable]]:
        """Return each image's keys and pairs of copies. Images with one in common are tied."""
        links = [set(keys) - {None} for keys in zip(*self._keys().values(), strict=True)]
        for pair in self.copies:
            for at in pair:
                links[at].add(pair)
        return links

    def names(self, groups: Iterable[Sequence[int]]) -> dict[int, str]:
        """Name each image's group after its own part, or a part or image that it is tied to."""
        names: dict[int, str] = {}
        for members in groups:
            own = {
                at: (self.parts and self.parts[at]) or self.samples[at].group
                for at in members
                if self.group_by != "none"
            }
            name, origin = min((self.samples[at].name, self.origins[at]) for at in members)
            # The hash keeps the images of unrelated batches apart.
            alone = f"{name}@{digest_of(origin.encode())[:8]}"
            common = min(filter(None, own.values()), default=alone)
            names |= {at: own.get(at) or common for at in members}
        return names

    def _keys(self) -> dict[str, Sequence[Hashable]]:
        parts = self.parts or [None] * len(self.samples)
        runs = {at: ("run", run[0]) for run in self.runs for at in run}
        keys = shared_keys(self.samples, self.origins, parts, self.group_by)
        return keys | {"series": [runs.get(at) for at in range(len(parts))]}


def find_ties(dataset: Dataset, history: History, group_by: str | None, run: RunOptions) -> Ties:
    """Decode a dataset's images, and find their copies and parts, in earlier batches too.

    Raises:
        InputError: An image does not decode, and `run.skip_bad` is not set.
        UsageError: The parts cannot be told.
    """
    old = history.samples
    earlier = list({origin_of(each): each for each in reversed(old)}.values())
    seen = survey(
        dataset,
        run.runner_for(dataset.samples, portable=True),
        min_overlap=_GROUPED_OVERLAP,
        earlier=[(each, history.fingerprints.get(each.digest or "", b"")) for each in earlier],
    )
    findings = (*dataset.findings, *seen.findings)
    refuse_bad(findings, skip_bad=run.skip_bad)
    if not (seen.samples or old):
        raise InputError(f"{dataset.root}: no usable image", findings)
    home = dataset.scanned.name if dataset.scanned else ""
    try:
        parts = find_parts(seen.samples, group_by, earlier=old, home=home)
    except UnclearPartsError:
        if not all(sample.split for sample in seen.samples):
            raise
        parts = None
    samples, origins = [*seen.samples, *old], [*seen.origins, *map(origin_of, old)]
    fingerprints = dict(history.fingerprints)
    ties = Ties(samples, len(seen.samples), origins, parts, [], group_by, fingerprints, findings)
    ties.add_copies(seen, earlier)
    if parts and group_by in (None, "auto"):
        digests = [*seen.digests, *(each.digest or "" for each in old)]
        loose = {
            at: ties.fingerprints.get(digest, b"")
            for at, (sample, digest) in enumerate(zip(samples, digests, strict=True))
            if at >= ties.count or not (sample.split or sample.group)
            if unassigned(sample, parts[at])
        }
        ties.runs = find_runs(samples, loose, ties.count)
    return ties
