"""Knowing a picture again when the earlier one is no longer at hand, as a trained model must.

A sketch holds the signs of an image's fine detail, and marks the quiet places, where that detail is
mostly noise. The places are fixed shares of the frame, so a resized copy has the same signs there.
Other castings of the design, and other frames of the detector, share some of them too. A copy must
therefore agree far better with one sketch than with that one's rivals.

`benchmarks/sketches_accuracy.py` measures the effect of the thresholds here.
"""

from __future__ import annotations

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.fingerprints import filterable
from xrayprep.copies.keypoints import RIPPLE, halve
from xrayprep.copies.symmetry import SYMMETRIES, orient
from xrayprep.images.pixels import Pixels

# By the side of the square to which the frame is reduced. The coarser, the more the design shows.
_MIN_AGREEMENT = {256: 0.5, 128: 0.6, 64: 0.75}
_GRID = 32
_SHAPE = (2, len(_MIN_AGREEMENT), _GRID, _GRID)  # the signs, then the places that count
_BYTES = int(np.prod(_SHAPE)) // 8
_WEAK_SHARE = 0.4  # of the quiet places; JPEG may turn their signs
_MIN_PLACES = 40  # of each sign
_RIVAL_RANK = 3  # the second best may be another copy
_MIN_LEAD = 0.15


def sketch(pixels: Pixels) -> bytes:
    """Return 768 bytes by which `Sketches` knows a grey image of any real dtype."""
    bits = np.zeros(_SHAPE, np.bool_)
    plane: Pixels = filterable(pixels)[0].astype(np.float32)
    for level, side in enumerate(_MIN_AGREEMENT):
        if side**2 > pixels.size and side > min(_MIN_AGREEMENT):
            continue
        while min(plane.shape) >= 2 * side and not any(each % 2 for each in plane.shape):
            plane = halve(plane)
        plane = cv2.resize(plane, (side, side), interpolation=cv2.INTER_AREA)
        bits[:, level] = _signs_and_places(plane)
    return np.packbits(bits).tobytes()


def _signs_and_places(plane: Pixels) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    coarse = halve(plane)
    # The grid is its own mirror image, so that a flipped copy is read at the same places.
    half = np.linspace(0, len(coarse) - 1, _GRID).round().astype(int)[: _GRID // 2]
    grid = np.ix_(*[np.concatenate([half, len(coarse) - 1 - half[::-1]])] * 2)
    # This difference is blind to ramps, and to whatever runs along an axis.
    detail = (plane[::2, ::2] - plane[1::2, ::2] - plane[::2, 1::2] + plane[1::2, 1::2])[grid]
    activity = cv2.blur(abs(cv2.Laplacian(coarse, -1)), (3, 3))[grid]
    places = abs(detail) > RIPPLE * abs(coarse[grid])
    if places.any():
        places &= activity <= np.median(activity[places])
        places &= abs(detail) >= np.quantile(abs(detail[places]), _WEAK_SHARE)
    return detail > 0, places


class Sketches:
    """The sketches of some pictures. Those of another size than `sketch` gives are passed over."""

    def __init__(self, sketches: Iterable[bytes]) -> None:
        data = b"".join(each for each in sketches if len(each) == _BYTES)
        words = np.frombuffer(data, np.uint64).reshape(-1, *_SHAPE[:2], _GRID**2 // 64)
        signs, places = words[:, 0], words[:, 1]
        self._places = np.stack([places & signs, places & ~signs])  # sign x sketch x level x word
        counts = np.bitwise_count(self._places).sum(axis=-1)
        self._weights = (counts.min(axis=0) >= _MIN_PLACES) / np.maximum(counts, 1)

    def __contains__(self, other: bytes) -> bool:
        """Return whether a sketch is that of a copy of one of the pictures.

        The copy must show the whole frame. It may be resized, flipped, turned, inverted, enhanced
        and encoded anew.
        """
        signs = np.unpackbits(np.frombuffer(other, np.uint8)).reshape(_SHAPE)[0]
        agreement = np.zeros(self._weights.shape[1:])
        for symmetry in SYMMETRIES:
            turned = np.array([orient(level, symmetry) for level in signs])
            words = np.packbits(turned).view(np.uint64).reshape(len(signs), -1)
            shares = np.einsum("...w->...", np.bitwise_count(self._places & words), dtype=np.uint16)
            positive, negative = shares * self._weights
            agreement = np.maximum(agreement, abs(positive - negative))
        ranked = np.sort(np.pad(agreement, ((_RIVAL_RANK, 0), (0, 0))), axis=0)
        best, rival = ranked[-1], ranked[-_RIVAL_RANK]
        stands_out = best - rival >= np.maximum(_MIN_LEAD, (1 - rival) / 2)
        return bool((stands_out & (best >= list(_MIN_AGREEMENT.values()))).any())
