"""Recognise the source of a JPEG that was compressed so hard that its noise is gone.

JPEG rounds the mean of each 8x8 block. Where a picture is almost flat, the noise that was there
decided which blocks went up and which went down. Rounding and tone curves keep order, so in the
true source every such step points the same way. In another exposure it is a matter of chance.
"""

from __future__ import annotations

import cv2
import numpy as np

from xrayprep.copies.symmetry import Pixels

_BLOCK = 8
_MIN_BLOCKINESS = 1.1
_STEP_RANGE = (0.6, 3.0)  # in 8-bit grey levels; quality 50 rounds a mean to steps of 2
_FLAT_RANGE = 5.0  # grey levels that 4x4 blocks may span
_MIN_CHECKERS = 12
_MIN_AGREEMENT = 0.92


def rounded_from(compressed: Pixels, source: Pixels, *, inverted: bool = False) -> bool:
    """Return whether the noise of `source` explains the blocks of a decoded JPEG.

    Args:
        compressed: Grey values. Only uint8 with a visible block grid can give True.
        source: A picture of the same shape, aligned to the pixel, of any real dtype.
        inverted: Whether dark in one is expected to be bright in the other.
    """
    if compressed.dtype != np.uint8 or min(compressed.shape) < 8 * _BLOCK:
        return False
    top, left = _grid_start(compressed.T), _grid_start(compressed)
    if top is None or left is None:
        return False
    means = _block_means(compressed[top:, left:])
    spread = cv2.morphologyEx(means, cv2.MORPH_GRADIENT, np.ones((4, 4), np.uint8))
    steps = _steps_around(means)
    # A ramp also makes steps, in any exposure, but only noise makes a 2x2 checkerboard.
    size = np.abs(steps)
    checker = (np.abs(np.sign(steps).sum(axis=0)) == 4) & (spread[1:, 1:] < _FLAT_RANGE)
    checker &= (size.min(axis=0) > _STEP_RANGE[0]) & (size.max(axis=0) < _STEP_RANGE[1])
    if np.count_nonzero(checker) < _MIN_CHECKERS:
        return False
    with np.errstate(all="ignore"):
        true_steps = _steps_around(_block_means(source[top:, left:]))[:, checker]
    agreeing = np.sign(true_steps) * np.sign(steps[:, checker]) == (-1 if inverted else 1)
    return bool(agreeing.mean() >= _MIN_AGREEMENT)


def _steps_around(means: Pixels) -> Pixels:
    """Return the four steps within each 2x2 group of blocks, from one diagonal to the other."""
    a, b, c, d = means[:-1, :-1], means[:-1, 1:], means[1:, :-1], means[1:, 1:]
    return np.stack([a - b, a - c, d - b, d - c])


def _grid_start(pixels: Pixels) -> int | None:
    """Return the column, 0 to 7, at which blocks begin, or None if no grid shows."""
    rows = pixels[:: max(1, len(pixels) // 64)].astype(np.int16)
    changes = np.count_nonzero(np.diff(rows), axis=0)
    by_phase = changes[: len(changes) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).sum(axis=0)
    if by_phase.max() <= _MIN_BLOCKINESS * np.median(by_phase):
        return None
    return (int(by_phase.argmax()) + 1) % _BLOCK


def _block_means(pixels: Pixels) -> Pixels:
    rows, columns = (side // _BLOCK for side in pixels.shape)
    whole = pixels[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, -1)
    strips = whole.sum(axis=1, dtype=np.result_type(pixels.dtype, np.float32))
    return np.asarray(
        strips.reshape(rows, columns, _BLOCK) @ np.full(_BLOCK, _BLOCK**-2, strips.dtype)
    )
