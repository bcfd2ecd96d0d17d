"""Propose which pictures may be copies, and how they line up, from their landmarks alone.

All landmark codes are sorted several times, each time starting from another bit, and only
neighbours in each order are compared. The work is therefore a fixed amount per landmark, however
many pictures look alike. Similar codes then vote for an alignment of their two pictures.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.fingerprints import Fingerprint
from xrayprep.copies.landmarks import LANDMARK
from xrayprep.copies.symmetry import MATRICES, RELATIVE

_ROTATIONS = range(0, 64, 8)
_MAX_DIFFERING_BITS = 30
_MIN_VOTES = 2


@dataclass(frozen=True, slots=True)
class Candidate:
    """A way in which two pictures may line up.

    Attributes:
        first: Index of one picture.
        second: Index of the other.
        symmetry: Turns the second picture to the orientation of the first.
        inverted: Whether dark in one is bright in the other.
        shift: Pixels (x, y) from the first picture's centre to that of the turned second.
        votes: How many landmarks agree.
    """

    first: int
    second: int
    symmetry: int
    inverted: bool
    shift: tuple[float, float]
    votes: int


def find_candidates(fingerprints: Sequence[Fingerprint]) -> list[Candidate]:
    """Return the likely alignments among the pictures, those with most votes first."""
    landmarks = np.frombuffer(b"".join(each.landmarks for each in fingerprints), LANDMARK)
    counts = [len(each.landmarks) // LANDMARK.itemsize for each in fingerprints]
    owner = np.repeat(np.arange(len(fingerprints), dtype=np.int32), counts)
    one, other = _similar_codes(landmarks["code"])
    keep = (owner[one] != owner[other]) & (landmarks["level"][one] == landmarks["level"][other])
    one, other = one[keep], other[keep]
    if not len(one):
        return []
    candidates = _vote(landmarks[one], landmarks[other], owner[one], owner[other])
    return sorted(candidates, key=lambda candidate: -candidate.votes)


def _similar_codes(codes: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return index pairs, the lower first, of codes that differ in few bits."""
    codes = np.ascontiguousarray(codes)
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
            near = np.flatnonzero(differing[:, 0] + differing[:, 1] <= _MAX_DIFFERING_BITS)
            one, other = order[near], order[near + 1]
            pairs.append(np.minimum(one, other) << 32 | np.maximum(one, other))
    packed = np.sort(np.concatenate(pairs))
    packed = packed[np.diff(packed, prepend=-1) != 0]
    return packed >> 32, packed & 0xFFFFFFFF


def _vote(
    ones: NDArray[np.void],
    others: NDArray[np.void],
    first: NDArray[np.int32],
    second: NDArray[np.int32],
) -> list[Candidate]:
    """Gather pairs of similar landmarks that imply the same alignment of the same pictures."""
    symmetry = RELATIVE[ones["symmetry"], others["symmetry"]]
    inverted = ones["dark"] != others["dark"]
    shift = ones["xy"] - np.einsum("nij,nj->ni", MATRICES[symmetry], others["xy"])
    tolerance = np.exp2(ones["level"], dtype=np.float32)
    key = (first.astype(np.int64) << 29 | second) << 4 | symmetry << 1 | inverted
    # Splitting sorted values at gaps, one axis after the other, has no bin edges to straddle.
    for axis in (0, 1):
        order = np.lexsort((shift[:, axis], key))
        apart = np.diff(shift[order, axis], prepend=-np.inf) > tolerance[order]
        starts = apart | (np.diff(key[order], prepend=-1) != 0)
        key[order] = np.cumsum(starts) - 1
    votes = np.bincount(key)
    weight = tolerance**-2
    mean = [np.bincount(key, weight * values) / np.bincount(key, weight) for values in shift.T]
    member = order[starts]
    return [
        Candidate(
            int(first[at]),
            int(second[at]),
            int(symmetry[at]),
            bool(inverted[at]),
            (float(mean[0][group]), float(mean[1][group])),
            int(votes[group]),
        )
        for group in np.flatnonzero(votes >= _MIN_VOTES)
        for at in (member[group],)
    ]
