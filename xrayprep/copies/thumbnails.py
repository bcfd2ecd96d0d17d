"""Propose copies of a whole frame by their thumbnails, for when JPEG has erased the noise.

Among castings of one design, keypoints then have nothing to go by. But an image's thumbnail is
still far closer to its copy's than to any other casting's. That also finds copies that were
stretched to another shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from xrayprep.images.pixels import Pixels

_SIDE = 24
THUMBNAIL_BYTES = 2 * _SIDE**2
_SAMPLED_SIDE = 384
_MAX_DISTANCE = 0.15  # root mean square, in standard deviations of the thumbnail
_TWIN_DISTANCE = 0.05
_MAX_RATIO = 0.7  # of the distance to the nearest over that to the next
_NEIGHBOURS = 3
_BLOCK = 1024


def thumbnail(pixels: Pixels) -> bytes:
    """Return a finite image reduced to a small square, of mean 0 and deviation 1, as float16."""
    rows, columns = (max(1, side // _SAMPLED_SIDE) for side in pixels.shape)
    sampled = pixels[::rows, ::columns].astype(np.float32)
    small = cv2.resize(sampled, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    mean, deviation = (each.item() for each in cv2.meanStdDev(small))
    return ((small - mean) / (deviation or 1)).astype(np.float16).tobytes()


def nearest_thumbnails(thumbnails: Sequence[bytes]) -> dict[tuple[int, int], bool]:
    """Pair each image with the few that look almost the same; True if one is much the closest.

    Each image is compared with a bounded number of others, those nearest in one projection.
    """
    vectors = np.frombuffer(b"".join(thumbnails), np.float16).reshape(-1, _SIDE**2)
    found = sorted((clear, min(pair), max(pair)) for *pair, clear in _closest(vectors))
    return {(first, second): bool(clear) for clear, first, second in found}


def _closest(vectors: Pixels) -> Iterator[tuple[int, int, bool]]:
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
        for rank in range(_NEIGHBOURS):
            nearest = squares.argmin(axis=1)
            least = squares[rows, nearest]
            squares[rows, nearest] = np.inf
            close = np.flatnonzero(least < _MAX_DISTANCE**2)
            limit = np.minimum(_TWIN_DISTANCE**2, _MAX_RATIO**2 * squares[close].min(axis=1))
            clear = (least[close] < limit) & (rank == 0)
            pairs = around[own[close]].tolist(), around[nearest[close]].tolist()
            yield from zip(*pairs, clear.tolist(), strict=True)
