"""From fingerprints to confirmed copies, decoding as few pictures as possible."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from xrayprep.copies.alignment import Alignment
from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.copies.fingerprints import Fingerprint
from xrayprep.copies.grain import TILE, same_grain
from xrayprep.copies.search import Candidate, find_candidates
from xrayprep.copies.symmetry import RELATIVE, orient
from xrayprep.copies.thumbnails import near_twins
from xrayprep.images.pixels import Pixels
from xrayprep.parallel.runner import map_ordered

_OVERLAP_SLACK = 0.02
_CAMERA_SHAKE = 2  # pixels by which the frames of a fixed camera may differ
_MAX_REFUSALS = 3
_STRONG_WEIGHT = 4
_GUESSED_PIXELS = 16 * 2048**2  # small pictures are cheap to decode, and so get more guesses
_CACHED_PER_WORKER = 3
_TURNS = {0: "", 3: "turned", 5: "turned", 6: "turned", 1: "flipped", 2: "flipped"}


@dataclass(frozen=True, slots=True)
class Match:
    """Two pictures that come from one exposure.

    Attributes:
        first: Index of one picture.
        second: Index of the other, always the higher.
        overlap: The share of the smaller picture's frame that lies within the other's, 0 to 1.
        identical: Whether shape, dtype and every pixel are equal.
        symmetry: Turns the second picture to the orientation of the first: bit 0 mirrors left
            and right, bit 1 mirrors top and bottom, and bit 2 then swaps the axes.
        shifted: Whether the frames differ in position or size.
        inverted: Whether dark in one is bright in the other.
        retouched: Whether the grey values of the shared part differ.
    """

    first: int
    second: int
    overlap: float = 1.0
    identical: bool = False
    symmetry: int = 0
    shifted: bool = False
    inverted: bool = False
    retouched: bool = False

    def describe(self) -> str:
        """Return a phrase such as "flipped and shifted, 91% shared"."""
        if self.identical:
            return "identical"
        tone = "inverted" if self.inverted else "re-encoded or enhanced" * self.retouched
        turn = _TURNS.get(self.symmetry, "flipped diagonally")
        *most, last = [word for word in (turn, "shifted" * self.shifted, tone) if word] or [
            "the same values at another depth"
        ]
        phrase = f"{', '.join(most)} and {last}" if most else last
        return f"{phrase}, {self.overlap:.0%} shared" if self.shifted else phrase


def find_copies(
    fingerprints: Sequence[Fingerprint],
    load: Callable[[int], Pixels],
    *,
    workers: int,
    min_overlap: float = 0.8,
    related: Sequence[Hashable] | None = None,
    known: int = 0,
) -> list[Match]:
    """Return enough matches to connect every group of copies, sorted by index.

    A group of n pictures gets n - 1 matches. The groups depend neither on the order of the
    pictures nor on the number of workers.

    Args:
        fingerprints: One for each picture.
        load: Decodes the picture of an index again. It is called from several threads, and only
            for likely copies. Its errors pass through.
        workers: Threads that confirm candidates.
        min_overlap: The least share of the smaller picture, 0 to 1, that the other must cover.
            Matches up to 0.02 below it are returned too.
        related: A key for each picture. Pictures with equal keys are known copies: they count as
            connected and are not reported. None, as a key, relates a picture to nothing.
        known: How many pictures, from the first, are not to be compared with each other.

    Raises:
        ValueError: If `related` has another length than `fingerprints`.
    """
    keyed = () if related is None else zip(fingerprints, related, strict=True)
    groups = DisjointSets(pairs_sharing(key for _, key in keyed))

    matches = []
    distinct: dict[bytes, int] = {}
    for index, each in enumerate(fingerprints):
        leader = distinct.setdefault(each.digest, index)
        if groups.join(leader, index):
            matches.append(Match(leader, index, identical=True))
    # Digest order makes every later choice independent of the order of the input.
    indices = [distinct[digest] for digest in sorted(distinct)]
    matches += _exact_turns(fingerprints, indices, groups)

    least = min_overlap - _OVERLAP_SLACK
    candidates = []
    sets = [groups.find(index) for index in indices]
    marks = [fingerprints[index] for index in indices]
    twins = near_twins([each.thumbnail for each in marks], [each.shape for each in marks])
    unmoved = [Candidate(*pair, 0, False, (0, 0), _STRONG_WEIGHT) for pair in twins]
    for found in (*unmoved, *find_candidates(marks, sets)):
        candidate = replace(found, first=indices[found.first], second=indices[found.second])
        shapes = fingerprints[candidate.first].shape, fingerprints[candidate.second].shape
        new = max(candidate.first, candidate.second) >= known
        if new and Alignment.of(candidate, *shapes).overlap >= least:
            candidates.append(candidate)
    confirm = partial(_confirm, load=lru_cache(_CACHED_PER_WORKER * workers)(load), least=least)
    area = sum(math.prod(fingerprints[index].shape) for index in indices) // max(1, len(indices))
    guesses = len(indices) // 10 + max(16, min(512, _GUESSED_PIXELS // max(1, area)))
    matches += _connect(candidates, confirm, groups, workers, guesses)
    return sorted(map(_lower_first, matches), key=lambda match: (match.first, match.second))


def _exact_turns(
    fingerprints: Sequence[Fingerprint], indices: list[int], groups: DisjointSets
) -> Iterator[Match]:
    leaders: dict[bytes, tuple[int, int]] = {}
    for index in indices:
        if upright := fingerprints[index].upright:
            digest, symmetry = upright
            leader, leader_symmetry = leaders.setdefault(digest, (index, symmetry))
            if groups.join(leader, index):
                yield Match(leader, index, symmetry=int(RELATIVE[leader_symmetry, symmetry]))


def _connect(
    candidates: list[Candidate],
    confirm: Callable[[Candidate], Match | None],
    groups: DisjointSets,
    workers: int,
    guesses: int,
) -> Iterator[Match]:
    """Confirm candidates in rounds, each of which tries only those that could join two groups.

    Two limits bound the decoding in a set of look-alikes. A candidate is dropped once better ones
    of both its pictures were refused. And each weak candidate uses up one of `guesses`, while
    each that is confirmed earns two.
    """
    refusals: Counter[int] = Counter()
    while candidates:
        hoped = DisjointSets()
        batch: list[Candidate] = []
        waiting: list[Candidate] = []
        for candidate in candidates:
            ends = groups.find(candidate.first), groups.find(candidate.second)
            refused = min(refusals[candidate.first], refusals[candidate.second])
            if ends[0] == ends[1] or refused >= _MAX_REFUSALS:
                continue
            weak = candidate.weight < _STRONG_WEIGHT
            if (guesses > 0 or not weak) and hoped.join(*ends):
                batch.append(candidate)
                guesses -= weak
            else:
                waiting.append(candidate)
        if not batch:
            return
        # Neighbours in the batch then tend to share a picture, which the cache still holds.
        batch.sort(
            key=lambda candidate: (hoped.find(groups.find(candidate.first)), candidate.first)
        )
        results = map_ordered(confirm, batch, workers=workers)
        for match, candidate in zip(results, batch, strict=True):
            if match:
                groups.join(match.first, match.second)
                guesses += 2 * (candidate.weight < _STRONG_WEIGHT)
                yield match
            else:
                refusals.update((candidate.first, candidate.second))
        candidates = waiting


def _confirm(candidate: Candidate, load: Callable[[int], Pixels], least: float) -> Match | None:
    """Compare pixels where the landmarks say, and failing that, where the pixels themselves do."""
    first, second = load(candidate.first), load(candidate.second)
    turned = orient(second, candidate.symmetry)
    proposed = Alignment.of(candidate, first.shape, second.shape)
    if min(proposed.shared_parts(first, turned)[0].shape) < TILE:
        return None
    if match := _compare(candidate, proposed, first, turned):
        return match
    refined = proposed.refined(first, turned, inverted=candidate.inverted)
    if refined == proposed or refined.overlap < least:
        return None
    return _compare(candidate, refined, first, turned)


def _compare(
    candidate: Candidate, alignment: Alignment, first: Pixels, second: Pixels
) -> Match | None:
    one, other = alignment.shared_parts(first, second)
    if min(one.shape) < TILE:
        return None
    shifted = not first.size == second.size == one.size
    equal = np.array_equal(one[::16], other[::16], equal_nan=True) and np.array_equal(
        one, other, equal_nan=True
    )
    lost = max(side - part for side, part in zip(first.shape, one.shape, strict=True))
    moved = lost > _CAMERA_SHAKE or candidate.symmetry != 0
    whole = equal and not shifted
    if not (whole or same_grain(one, other, inverted=candidate.inverted, moved=moved)):
        return None
    return Match(
        candidate.first,
        candidate.second,
        alignment.overlap,
        symmetry=candidate.symmetry,
        shifted=shifted,
        inverted=candidate.inverted,
        retouched=not equal,
    )


def _lower_first(match: Match) -> Match:
    if match.first < match.second:
        return match
    undone = int(RELATIVE[match.symmetry, 0])
    return replace(match, first=match.second, second=match.first, symmetry=undone)
