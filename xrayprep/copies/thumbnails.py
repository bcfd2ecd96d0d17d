"""Propose unmoved copies by their thumbnails, for when JPEG has erased the grain.

Among castings of one design, landmarks then have nothing to go by. But a picture's thumbnail is
still far closer to its copy's than to any other casting's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from xrayprep.images.pixels import Pixels

_SIDE = 24
_SAMPLED_SIDE = 384
_MAX_DISTANCE = 0.05  # root mean square, in standard deviations of the thumbnail
_MAX_RATIO = 0.7  # of the distance to the nearest over that to the next
_BLOCK = 1024


def thumbnail(pixels: Pixels) -> bytes:
    """Return a finite picture reduced to a small square, of mean 0 and deviation 1, as float16."""
    rows, columns = (max(1, side // _SAMPLED_SIDE) for side in pixels.shape)
    sampled = pixels[::rows, ::columns].astype(np.float32)
    small = cv2.resize(sampled, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    mean, deviation = (each.item() for each in cv2.meanStdDev(small))
    return ((small - mean) / (deviation or 1)).astype(np.float16).tobytes()


def near_twins(
    thumbnails: Sequence[bytes], shapes: Sequence[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Yield pairs of one shape in which one is much closer to the other than to any third.

    Each picture is compared with a bounded number of others, those nearest in one projection.
    """
    by_shape = defaultdict(list)
    for index, shape in enumerate(shapes):
        by_shape[shape].append(index)
    for members in by_shape.values():
        if len(members) > 1:
            data = b"".join(thumbnails[index] for index in members)
            vectors = np.frombuffer(data, np.float16).reshape(len(members), -1)
            yield from sorted({(members[a], members[b]) for a, b in map(sorted, _closest(vectors))})


def _closest(vectors: Pixels) -> Iterator[tuple[int, int]]:
    order = np.argsort(vectors[:, : _SIDE**2 // 3].sum(axis=1, dtype=np.float32), kind="stable")
    for start in range(0, len(order), _BLOCK):
        first = max(0, start - _BLOCK // 2)
        around = order[first : start + _BLOCK + _BLOCK // 2]
        others = vectors[around].astype(np.float32)
        others -= others.mean(axis=0)  # What all share would swamp float32's digits.
        lengths = np.einsum("ij,ij->i", others, others)
        own = np.arange(start, min(start + _BLOCK, len(order))) - first
        squares = (lengths[own, None] + lengths - 2 * others[own] @ others.T) / _SIDE**2
        rows = np.arange(len(own))
        squares[rows, own] = np.inf
        nearest = squares.argmin(axis=1)
        least = squares[rows, nearest]
        squares[rows, nearest] = np.inf
        close = (least < _MAX_DISTANCE**2) & (least < _MAX_RATIO**2 * squares.min(axis=1))
        yield from zip(around[own[close]].tolist(), around[nearest[close]].tolist(), strict=True)
