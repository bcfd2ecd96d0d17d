"""Propose which pictures may be copies, and how they line up, from their landmarks alone.

All landmark codes are sorted several times, each time starting from another bit, and only
neighbours in each order are compared. The work is therefore a fixed amount per landmark, however
many pictures look alike. Similar codes then vote for an alignment of their two pictures.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.fingerprints import Fingerprint
from xrayprep.copies.landmarks import LANDMARK
from xrayprep.copies.symmetry import MATRICES, RELATIVE

Indices = NDArray[np.int64]

_ROTATIONS = range(0, 64, 8)
_MAX_DIFFERING_BITS = 32
_MIN_VOTES = 2
_MIN_WEIGHT = 1.0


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
    counts = [len(each.landmarks) // LANDMARK.itemsize for each in fingerprints]
    owner = np.repeat(np.arange(len(fingerprints)), counts)
    group = np.asarray(groups, dtype=np.int64)[owner]
    votes = []
    for level in np.flatnonzero(np.bincount(landmarks["level"])):
        at = np.flatnonzero(landmarks["level"] == level)
        one, other, distance = _similar_codes(landmarks["code"][at], group[at])
        weight = _weights(one, other, distance, len(at))
        votes.append((at[one], at[other], weight))
    if not votes:
        return []
    one, other, weight = map(np.concatenate, zip(*votes, strict=True))
    keep = _enough_votes(owner[one] << 32 | owner[other], weight)
    one, other, weight = one[keep], other[keep], weight[keep]
    found = _vote(landmarks[one], landmarks[other], owner[one], owner[other], weight)
    return sorted(found, key=lambda candidate: -candidate.weight)


def _similar_codes(codes: NDArray[np.uint64], group: Indices) -> tuple[Indices, Indices, Indices]:
    """Return pairs of codes that differ in few bits: lower index, higher index, bits."""
    index = np.arange(len(codes), dtype=np.uint64)
    index_mask = np.uint64(2 ** len(codes).bit_length() - 1)
    pairs = []
    for word in codes.T.copy():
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
            near = np.flatnonzero(distance <= _MAX_DIFFERING_BITS)
            one, other = order[near], order[near + 1]
            packed = (np.minimum(one, other) << 28 | np.maximum(one, other)) << 6 | distance[near]
            pairs.append(packed[group[one] != group[other]])
    packed = np.concatenate(pairs)
    packed.sort()
    packed = packed[np.diff(packed, prepend=-1) != 0]
    return packed >> 34, packed >> 6 & 2**28 - 1, packed & 63


def _weights(one: Indices, other: Indices, distance: Indices, count: int) -> NDArray[np.float64]:
    """Return each vote's weight: 1/n if a landmark resembles n others, or more if none as closely.

    What many pictures share is more likely their design than their noise.
    """

    def share(among: NDArray[np.bool_]) -> NDArray[np.float64]:
        rivals = np.bincount(one[among], minlength=count)
        rivals += np.bincount(other[among], minlength=count)
        return np.asarray(among / np.maximum(rivals[one], rivals[other]).clip(1))

    least = np.full(count, _MAX_DIFFERING_BITS)
    np.minimum.at(least, one, distance)
    np.minimum.at(least, other, distance)
    closest = (distance == least[one]) & (distance == least[other])
    return np.maximum(share(closest), share(np.ones_like(closest)))


def _enough_votes(key: Indices, weight: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which votes have a key with enough support to make a candidate."""
    _, which, votes = np.unique(key, return_inverse=True, return_counts=True)
    return np.asarray(((votes >= _MIN_VOTES) & (np.bincount(which, weight) >= _MIN_WEIGHT))[which])


def _vote(
    ones: NDArray[np.void],
    others: NDArray[np.void],
    first: Indices,
    second: Indices,
    weight: NDArray[np.float64],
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
