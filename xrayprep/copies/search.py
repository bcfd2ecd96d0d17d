"""Propose which pictures may be copies, and how they line up, from their landmarks alone.

All landmark codes are sorted several times, each time starting from another bit, and only
neighbours in each order are compared. The work is therefore a fixed amount per landmark, however
many pictures look alike. Similar codes then vote for an alignment of their two pictures.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.fingerprints import Fingerprint
from xrayprep.copies.landmarks import LANDMARK
from xrayprep.copies.symmetry import MATRICES, RELATIVE

Indices = NDArray[np.integer[Any]]
Weights = NDArray[np.floating[Any]]

_ROTATIONS = range(0, 64, 8)
_MAX_DIFFERING_BITS = 32
_MAX_BOLD_BITS = 16  # edges resemble one another far more than patches of noise do
_BOLD_WEIGHT = 0.4
_MAX_LOOKALIKES = 4
_MIN_VOTES = 2
_MIN_WEIGHT = 0.99


@dataclass(frozen=True, slots=True)
class Candidate:
    """A way in which two pictures may line up.

    Attributes:
        first: Index of one picture.
        second: Index of the other.
        symmetry: Turns the second picture to the orientation of the first.
        inverted: Whether dark in one is bright in the other.
        shift: Pixels (x, y) from the first picture's centre to that of the turned second.
        weight: How many landmarks agree, those that many pictures share counting for little.
    """

    first: int
    second: int
    symmetry: int
    inverted: bool
    shift: tuple[float, float]
    weight: float


def find_candidates(fingerprints: Sequence[Fingerprint], groups: Sequence[int]) -> list[Candidate]:
    """Return the likely alignments between pictures of different groups, the weightiest first."""
    landmarks = np.frombuffer(b"".join(each.landmarks for each in fingerprints), LANDMARK)
    if not len(landmarks):
        return []
    counts = [len(each.landmarks) // LANDMARK.itemsize for each in fingerprints]
    owner = np.repeat(np.arange(len(fingerprints)), counts)
    group = np.asarray(groups, dtype=np.int32)[owner]
    votes = []
    kinds = 2 * landmarks["level"] + landmarks["bold"]
    for kind in np.flatnonzero(np.bincount(kinds)):
        at = np.flatnonzero(kinds == kind).astype(np.int32)
        bits = _MAX_BOLD_BITS if kind % 2 else _MAX_DIFFERING_BITS
        one, other, weight = _similar_codes(landmarks["code"][at], group[at], bits)
        votes.append((at[one], at[other], weight * (_BOLD_WEIGHT if kind % 2 else 1)))
    one, other, weight = map(np.concatenate, zip(*votes, strict=True))
    keep = _enough_votes(owner[one] << 32 | owner[other], weight)
    one, other, weight = one[keep], other[keep], weight[keep]
    found = _vote(landmarks[one], landmarks[other], owner[one], owner[other], weight)
    return sorted(found, key=lambda candidate: -candidate.weight)


def _similar_codes(
    codes: NDArray[np.uint64], group: Indices, bits: int
) -> tuple[Indices, Indices, Weights]:
    """Return pairs of codes that differ in at most `bits`: lower index, higher index, weight.

    What many pictures share is more likely their design than their noise. So a pair weighs 1/n
    if one of its codes resembles n others, unless none of them is as close.
    """
    least = np.full(len(codes), bits, np.uint8)
    lookalikes = np.zeros(len(codes), np.int64)
    pairs = np.empty(0, np.int64)
    for one, other, distance in _sorted_neighbours(codes, bits):
        # In a crowd of look-alikes, keeping only the improvements bounds the memory.
        common = np.minimum(lookalikes[one], lookalikes[other]) >= _MAX_LOOKALIKES
        closer = (distance <= least[one]) & (distance <= least[other])
        keep = (group[one] != group[other]) & (closer | ~common)
        one, other, distance = one[keep], other[keep], distance[keep]
        new = np.sort((one << 28 | other) << 6 | distance)
        if len(pairs):
            new = new[pairs.take(pairs.searchsorted(new), mode="clip") != new]
        pairs = np.concatenate([pairs, new])
        pairs.sort(kind="stable")  # merges the two sorted runs
        for end in _unpack(new)[:2]:
            np.add.at(lookalikes, end, 1)
            np.minimum.at(least, end, _unpack(new)[2])
    one, other, distance = _unpack(pairs)
    rivals = np.maximum(lookalikes[one], lookalikes[other]).astype(np.float32)
    rivals[rivals > _MAX_LOOKALIKES] *= 4  # the count above stopped short
    weight = 1 / rivals
    closest = np.flatnonzero((distance == least[one]) & (distance == least[other]))
    ends = np.stack([one[closest], other[closest]])
    weight[closest] = 1 / np.bincount(ends.ravel())[ends].max(axis=0)
    return one, other, weight


def _unpack(pairs: NDArray[np.int64]) -> tuple[Indices, Indices, Indices]:
    one, other = (pairs >> 34).astype(np.int32), (pairs >> 6 & 2**28 - 1).astype(np.int32)
    return one, other, (pairs & 63).astype(np.uint8)


def _sorted_neighbours(
    codes: NDArray[np.uint64], bits: int
) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Yield each sort order's similar neighbours: lower index, higher index, bits apart."""
    index = np.arange(len(codes), dtype=np.uint64)
    index_mask = np.uint64(2 ** len(codes).bit_length() - 1)
    for word in codes.T:
        for rotation in _ROTATIONS:
            # Sorting keys that carry their index is several times faster than an argsort.
            keys = word << rotation
            keys |= word >> 64 - rotation
            keys &= ~index_mask
            keys |= index
            keys.sort()
            keys &= index_mask
            order = keys.view(np.int64)
            ranked = codes.take(order, axis=0)
            differing = np.bitwise_count(ranked[1:] ^ ranked[:-1])
            distance = differing[:, 0] + differing[:, 1]
            near = np.flatnonzero(distance <= bits)
            one, other = order[near], order[near + 1]
            yield np.minimum(one, other), np.maximum(one, other), distance[near]


def _enough_votes(key: Indices, weight: Weights) -> NDArray[np.bool_]:
    """Return which votes have a key with enough support to make a candidate."""
    order = np.argsort(key)
    starts = np.flatnonzero(np.diff(key[order], prepend=-1))
    votes = np.diff(starts, append=len(key))
    enough = (votes >= _MIN_VOTES) & (np.add.reduceat(weight[order], starts) >= _MIN_WEIGHT)
    supported = np.empty(len(key), np.bool_)
    supported[order] = np.repeat(enough, votes)
    return supported


def _vote(
    ones: NDArray[np.void],
    others: NDArray[np.void],
    first: Indices,
    second: Indices,
    weight: Weights,
) -> Iterator[Candidate]:
    """Gather pairs of similar landmarks that imply the same alignment of the same pictures."""
    symmetry = RELATIVE[ones["symmetry"], others["symmetry"]]
    inverted = ones["dark"] != others["dark"]
    shift = ones["xy"] - np.einsum("nij,nj->ni", MATRICES[symmetry], others["xy"])
    tolerance = np.exp2(ones["level"], dtype=np.float32)
    key = (first << 29 | second) << 4 | symmetry << 1 | inverted
    # Splitting sorted values at gaps, one axis after the other, has no bin edges to straddle.
    for axis in (0, 1):
        order = np.lexsort((shift[:, axis], key))
        apart = np.diff(shift[order, axis], prepend=-np.inf) > tolerance[order]
        starts = apart | (np.diff(key[order], prepend=-1) != 0)
        key[order] = np.cumsum(starts) - 1
    total = np.bincount(key, weight)
    trust = tolerance**-2
    x, y = (np.bincount(key, trust * values) / np.bincount(key, trust) for values in shift.T)
    leaders = order[starts]
    for at in leaders[_enough_votes(key, weight)[leaders]]:
        yield Candidate(
            int(first[at]),
            int(second[at]),
            int(symmetry[at]),
            bool(inverted[at]),
            (float(x[key[at]]), float(y[key[at]])),
            float(total[key[at]]),
        )
