"""Propose which images may be copies, and how they line up, from their keypoints alone.

All descriptors are sorted several times, each time starting from another bit, and only
neighbours in each order are compared. The work is therefore a fixed amount per keypoint, however
many images look alike. Similar descriptors then vote for an alignment of their two images.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.alignment import Alignment, similarity
from xrayprep.copies.fingerprints import Fingerprint
from xrayprep.copies.keypoints import KEYPOINT, Points, peaks_of

Indices = NDArray[np.integer[Any]]
Weights = NDArray[np.floating[Any]]

_ROTATIONS = range(0, 64, 8)  # the bits of each word at which a sort order starts
_MAX_DIFFERING_BITS = 30
_CHANCE_BITS = 34  # the distance of the best rival that a descriptor is assumed to have
_SOFTNESS = 4  # bits over which a descriptor's likeness to another falls by e
_MAX_LOOKALIKES = 4
_TOLERANCE = 0.1  # the relative error of one keypoint's size and direction
_MIN_WEIGHT = 0.6  # of two votes; three make a candidate whatever they weigh
_MAX_VOTES = 48
_MAX_CANDIDATES = 6  # for each image


@dataclass(frozen=True, slots=True)
class Candidate:
    """A way in which two images may line up.

    Attributes:
        first: Index of one image.
        second: Index of the other.
        alignment: Where the first lies on the second.
        weight: How many keypoints agree, those that many images share counting for little.
    """

    first: int
    second: int
    alignment: Alignment
    weight: float


def find_candidates(fingerprints: Sequence[Fingerprint], groups: Sequence[int]) -> list[Candidate]:
    """Return the likely alignments between images of different groups."""
    keypoints = np.frombuffer(b"".join(each.keypoints for each in fingerprints), KEYPOINT)
    if not len(keypoints):
        return []
    counts = [len(each.keypoints) // KEYPOINT.itemsize for each in fingerprints]
    owner = np.repeat(np.arange(len(fingerprints)), counts)
    group = np.asarray(groups, dtype=np.int32)[owner]
    one, other, weight = _similar(keypoints["descriptor"].copy(), group)
    mirrored = keypoints["mirrored"][one] != keypoints["mirrored"][other]
    inverted = keypoints["dark"][one] != keypoints["dark"][other]
    key = (owner[one] << 30 | owner[other]) << 2 | mirrored << 1 | inverted
    found = []
    for votes in _supported(key, weight):
        lead = votes[0]
        pair = int(owner[one[lead]]), int(owner[other[lead]])
        shapes = fingerprints[pair[0]].shape, fingerprints[pair[1]].shape
        source = peaks_of(keypoints[one[votes]], shapes[0])
        target = peaks_of(keypoints[other[votes]], shapes[1])
        agree = _consensus(source.conj() if mirrored[lead] else source, target, weight[votes])
        total = float(weight[votes[agree]].sum())
        if _enough(np.count_nonzero(agree), total):
            matrix = similarity(source[agree], target[agree], mirrored=mirrored[lead])
            found.append(Candidate(*pair, Alignment(*shapes, matrix, bool(inverted[lead])), total))
    return found


def _similar(descriptors: NDArray[np.uint64], group: Indices) -> tuple[Indices, Indices, Weights]:
    """Return pairs of similar descriptors: lower index, higher index, weight.

    What many images share is more likely their design than their noise. So a pair weighs 1 if it
    is much closer than any rival, and 1/n² if one of its descriptors resembles n others as well.
    """
    least = np.full(len(descriptors), _MAX_DIFFERING_BITS, np.uint8)
    lookalikes = np.zeros(len(descriptors), np.int64)
    pairs = np.empty(0, np.int64)
    for one, other, distance in _sorted_neighbours(descriptors):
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
    likeness = np.exp(distance / np.float32(-_SOFTNESS))
    total = np.bincount(one, likeness, len(descriptors)) + np.bincount(
        other, likeness, len(descriptors)
    )
    total = total + np.exp(-_CHANCE_BITS / _SOFTNESS)
    return one, other, (likeness / np.maximum(total[one], total[other])) ** 2


def _unpack(pairs: NDArray[np.int64]) -> tuple[Indices, Indices, Indices]:
    one, other = (pairs >> 34).astype(np.int32), (pairs >> 6 & 2**28 - 1).astype(np.int32)
    return one, other, (pairs & 63).astype(np.uint8)


def _sorted_neighbours(
    descriptors: NDArray[np.uint64],
) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Yield each sort order's similar neighbours: lower index, higher index, bits apart."""
    index = np.arange(len(descriptors), dtype=np.uint64)
    index_mask = np.uint64(2 ** len(descriptors).bit_length() - 1)
    for word in descriptors.T:
        for rotation in _ROTATIONS:
            # Sorting keys that carry their index is several times faster than an argsort.
            keys = word << rotation
            keys |= word >> 64 - rotation
            keys &= ~index_mask
            keys |= index
            keys.sort()
            keys &= index_mask
            order = keys.view(np.int64)
            ranked = descriptors.take(order, axis=0)
            differing = np.bitwise_count(ranked[1:] ^ ranked[:-1])
            distance = differing[:, 0] + differing[:, 1]
            near = np.flatnonzero(distance <= _MAX_DIFFERING_BITS)
            one, other = order[near], order[near + 1]
            yield np.minimum(one, other), np.maximum(one, other), distance[near]


def _enough(votes: Any, weight: Any) -> Any:
    # In a large family of copies, no vote weighs much.
    return (votes > 2) | ((votes == 2) & (weight >= _MIN_WEIGHT))


def _supported(key: Indices, weight: Weights) -> Iterator[Indices]:
    """Yield the positions of the weightiest votes for each image's best keys."""
    if not len(key):
        return
    order = np.lexsort((-weight, key))
    starts = np.flatnonzero(np.diff(key[order], prepend=-1))
    counts = np.diff(starts, append=len(key))
    total = np.add.reduceat(weight[order], starts)
    enough = np.flatnonzero(_enough(counts, total))
    enough = enough[np.argsort(-total[enough], kind="stable")]
    tried: Counter[int] = Counter()
    for start, count in zip(starts[enough], counts[enough], strict=True):
        pair = divmod(int(key[order[start]]) >> 2, 2**30)
        if min(tried[pair[0]], tried[pair[1]]) < _MAX_CANDIDATES:
            tried.update(pair)
            yield order[start : start + min(count, _MAX_VOTES)]


def _consensus(source: Points, target: Points, weight: Weights) -> NDArray[np.bool_]:
    """Return the weightiest set of keypoints, as rows of two peaks, that one similarity maps.

    Each keypoint proposes its own, which is the less exact the farther from it.
    """
    baseline = target[:, 1] - target[:, 0]
    factor = baseline / (source[:, 1] - source[:, 0])
    reach = target[:, 0] - target[:, :1]
    error = abs(factor[:, None] * (source[:, 0] - source[:, :1]) - reach)
    agree = error < _TOLERANCE * (abs(reach) + abs(baseline))
    agree &= abs(factor / factor[:, None] - 1) < 2 * _TOLERANCE
    return np.asarray(agree[(agree @ weight).argmax()])
