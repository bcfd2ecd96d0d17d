"""From fingerprints to confirmed copies, decoding as few images as possible."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from xrayprep.copies.alignment import Alignment, stretch
from xrayprep.copies.confirming import confirm
from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.copies.fingerprints import Fingerprint
from xrayprep.copies.noise import MIN_BINNED_SIDE
from xrayprep.copies.search import Candidate, find_candidates
from xrayprep.copies.symmetry import RELATIVE
from xrayprep.copies.thumbnails import nearest_thumbnails
from xrayprep.images.pixels import Pixels
from xrayprep.parallel.runner import map_ordered

_OVERLAP_SLACK = 0.02
_MAX_REFUSALS = 3
_STRONG_WEIGHT = 4
_LOOKALIKE_WEIGHT = 0.4
_MIN_GUESSES = 32
_CHEAP_AREA = 900**2  # larger images cost more to decode, and get fewer guesses
_CACHED_PER_WORKER = 3
_TURNS = {0: "", 3: "turned", 5: "turned", 6: "turned", 1: "flipped", 2: "flipped"}


@dataclass(frozen=True, slots=True)
class Match:
    """Two images that come from one exposure.

    Attributes:
        first: Index of one image.
        second: Index of the other, always the higher.
        overlap: The share of the smaller image's frame that lies within the other's, 0 to 1.
        identical: Whether shape, dtype and every pixel are equal.
        symmetry: Turns the second image to the orientation of the first: bit 0 mirrors left
            and right, bit 1 mirrors top and bottom, and bit 2 then swaps the axes.
        shifted: Whether the frames differ in position or size.
        inverted: Whether dark in one is bright in the other.
        retouched: Whether the grey values of the shared part differ.
        scale: How many times larger things are in the second image.
        degrees: The rotation that is left after `symmetry`, 0 to 45.
    """

    first: int
    second: int
    overlap: float = 1.0
    identical: bool = False
    symmetry: int = 0
    shifted: bool = False
    inverted: bool = False
    retouched: bool = False
    scale: float = 1.0
    degrees: float = 0.0

    def describe(self) -> str:
        """Return a phrase such as "flipped and shifted, 91% shared"."""
        if self.identical:
            return "identical"
        tone = "inverted" if self.inverted else "re-encoded or enhanced" * self.retouched
        turn = _TURNS.get(self.symmetry, "flipped diagonally")
        resized = f"resized to {self.scale:.0%}" * (abs(self.scale - 1) >= 0.005)
        rotated = f"rotated by {self.degrees:.0f}°" * (self.degrees > 0.5)
        words = [word for word in (turn, resized, rotated, "shifted" * self.shifted, tone) if word]
        *most, last = words or ["the same values at another depth"]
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

    A group of n images gets n - 1 matches. The groups depend neither on the order of the
    images nor on the number of workers.

    Args:
        fingerprints: One for each image.
        load: Decodes the image of an index again. It is called from several threads, and only
            for likely copies. Its errors pass through.
        workers: Threads that confirm candidates.
        min_overlap: The least share of the smaller image, 0 to 1, that the other must cover.
            Matches up to 0.02 below it are returned too.
        related: A key for each image. Pictures with equal keys are known copies: they count as
            connected and are not reported. None, as a key, relates an image to nothing.
        known: How many images, from the first, are not to be compared with each other.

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
    sets = [groups.find(index) if index >= known else -1 for index in indices]
    candidates = [
        replace(found, first=indices[found.first], second=indices[found.second])
        for found in _candidates([fingerprints[index] for index in indices], sets)
        if sets[found.first] != sets[found.second]
        and found.alignment.overlap >= least - _OVERLAP_SLACK
    ]
    check = partial(_check, load=lru_cache(_CACHED_PER_WORKER * workers)(load), least=least)
    area = np.mean([math.prod(each.shape) for each in fingerprints] or [1])
    guesses = round((_MIN_GUESSES + (len(fingerprints) - known) / 3) * min(1, _CHEAP_AREA / area))
    matches += _connect(candidates, check, groups, workers, guesses)
    return sorted(map(_lower_first, matches), key=lambda match: (match.first, match.second))


def _candidates(fingerprints: Sequence[Fingerprint], sets: Sequence[int]) -> list[Candidate]:
    """Return what keypoints and thumbnails propose, the weightiest first."""
    found = find_candidates(fingerprints, sets)
    for pair, clear in nearest_thumbnails([each.thumbnail for each in fingerprints]).items():
        shapes = fingerprints[pair[0]].shape, fingerprints[pair[1]].shape
        # Keypoints miss a copy whose noise was aliased or erased. Only a large one survives that.
        if clear or shapes[0] != shapes[1] or min(shapes[0]) >= MIN_BINNED_SIDE:
            weight = _STRONG_WEIGHT if clear else _LOOKALIKE_WEIGHT
            found.append(Candidate(*pair, Alignment(*shapes, stretch(*shapes)), weight))
    return sorted(found, key=lambda candidate: -candidate.weight)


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
    check: Callable[[Candidate], Match | None],
    groups: DisjointSets,
    workers: int,
    guesses: int,
) -> Iterator[Match]:
    """Confirm candidates in rounds, each of which tries only those that could join two groups.

    Two limits bound the decoding in a set of look-alikes. A candidate is dropped once better ones
    of both its images were refused. And each weak candidate uses up one of `guesses`, while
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
        # Neighbours in the batch then tend to share an image, which the cache still holds.
        batch.sort(
            key=lambda candidate: (hoped.find(groups.find(candidate.first)), candidate.first)
        )
        results = map_ordered(check, batch, workers=workers)
        for match, candidate in zip(results, batch, strict=True):
            if match:
                groups.join(match.first, match.second)
                guesses += 2 * (candidate.weight < _STRONG_WEIGHT)
                yield match
            else:
                refusals.update((candidate.first, candidate.second))
        candidates = waiting


def _check(candidate: Candidate, load: Callable[[int], Pixels], least: float) -> Match | None:
    first, second = load(candidate.first), load(candidate.second)
    alignment = confirm(first, second, candidate.alignment.resized(first.shape, second.shape))
    if alignment is None or alignment.overlap < least:
        return None
    match = Match(
        candidate.first,
        candidate.second,
        alignment.overlap,
        symmetry=alignment.symmetry,
        inverted=alignment.inverted,
    )
    if alignment.on_grid:
        one, other = alignment.shared_parts(first, second)
        equal = np.array_equal(one, other, equal_nan=True)
        return replace(
            match, shifted=not first.size == second.size == one.size, retouched=not equal
        )
    match = replace(match, scale=alignment.scale, degrees=alignment.degrees)
    return replace(match, retouched=abs(match.scale - 1) < 0.005 and match.degrees <= 0.5)


def _lower_first(match: Match) -> Match:
    if match.first < match.second:
        return match
    undone = int(RELATIVE[match.symmetry, 0])
    return replace(
        match, first=match.second, second=match.first, symmetry=undone, scale=1 / match.scale
    )
