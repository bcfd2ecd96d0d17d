"""Recognise the source of a JPEG that was compressed so hard that its noise is gone.

JPEG rounds the mean of each 8x8 block, and the noise that was there decided which way. Rounding
and tone curves keep order, so sorting the blocks by their means in the true source also sorts the
JPEG's. A control shows what disorder to expect otherwise: the same means, disturbed by as much
noise as they already hold. Another exposure sorts the blocks little better than the control does.
"""

from __future__ import annotations

import numpy as np

from xrayprep.images.pixels import Pixels

_BLOCK = 8
_MAX_BLOCKS = 8192
_MIN_BLOCKINESS = 1.1
_FLAT_RANGE = 12  # grey levels within a block; on edges a tone curve would change the order
_MIN_STEP = 0.6  # grey levels; quality 80 rounds a mean to steps of 0.75, and quality 50 to 2
_MIN_DISORDER = 10
_MAX_DISORDER_RATIO = 0.4  # copies stay below about 0.35, and other exposures above 0.6

# Blind to ramps and curvature, this pattern draws noise as strong as that of a block's mean.
_SIGNS = np.array([1, -1, -1, 1, 1, -1, -1, 1])
_NOISE_PROBE = np.outer(_SIGNS, _SIGNS).ravel() / _BLOCK**2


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
    blocks, originals = _blocks(compressed[top:, left:]), _blocks(source[top:, left:])
    darkest, brightest = blocks.min(axis=1), blocks.max(axis=1)
    flat = (brightest - darkest <= _FLAT_RANGE) & (darkest > 0) & (brightest < 255)
    flat &= np.isfinite(originals).all(axis=1)
    rounded = blocks[flat].mean(axis=1) * (-1 if inverted else 1)
    originals = originals[flat].astype(np.float64)
    means, noise = originals.mean(axis=1), originals @ _NOISE_PROBE

    def disorder(keys: Pixels) -> int:
        return int(np.count_nonzero(np.diff(rounded[np.argsort(keys, kind="stable")]) < -_MIN_STEP))

    control = (disorder(means + noise) + disorder(means - noise)) / 2
    return control >= _MIN_DISORDER and disorder(means) < _MAX_DISORDER_RATIO * control


def _grid_start(pixels: Pixels) -> int | None:
    """Return the column, 0 to 7, at which blocks begin, or None if no grid shows."""
    rows = pixels[:: max(1, len(pixels) // 64)]
    changes = np.count_nonzero(rows[:, 1:] != rows[:, :-1], axis=0)
    by_phase = changes[: len(changes) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).sum(axis=0)
    if by_phase.max() <= _MIN_BLOCKINESS * np.median(by_phase):
        return None
    return (int(by_phase.argmax()) + 1) % _BLOCK


def _blocks(pixels: Pixels) -> Pixels:
    """Return evenly spread whole blocks, shape (blocks, 64)."""
    rows, columns = (side // _BLOCK for side in pixels.shape)
    grid = pixels[: rows * _BLOCK, : columns * _BLOCK].reshape(rows, _BLOCK, columns, _BLOCK)
    return grid[:: rows * columns // _MAX_BLOCKS + 1].swapaxes(1, 2).reshape(-1, _BLOCK**2)
