"""Check one proposed alignment on the pixels, from coarse to fine."""

from __future__ import annotations

import math

import cv2
import numpy as np

from xrayprep.copies.alignment import Alignment
from xrayprep.copies.fingerprints import filterable
from xrayprep.copies.noise import TILE, same_noise, same_scene
from xrayprep.copies.rounding import rounded_from
from xrayprep.images.pixels import Pixels

_SCENE_SIZE = 100  # the square root of a thumbnail's area
_FINE_SIZE = 400
_ON_GRID = 0.4  # pixels
_NEAR_GRID = 2
_CAMERA_SHAKE = 2  # pixels by which the frames of a fixed camera may differ


def confirm(first: Pixels, second: Pixels, proposed: Alignment) -> Alignment | None:
    """Return the exact alignment if the images come from one exposure, or else None.

    The one that shows more detail is brought into the frame of the other.
    """
    if proposed.scale < 0.98:
        found = confirm(second, first, proposed.reversed())
        return found and found.reversed()
    if min(*first.shape, *second.shape) < TILE:
        return None
    one, step = _in_steps(first, 1)
    other, other_step = _in_steps(second, -1 if proposed.inverted else 1)
    small = _reduced(one, other, proposed.scale, _SCENE_SIZE)
    alignment = proposed.refined(*small)
    if not same_scene(small[0], alignment.resized(small[0].shape, small[1].shape).warp(small[1])):
        return None
    if one.size > (1.5 * _SCENE_SIZE) ** 2:
        alignment = alignment.refined(*_reduced(one, other, alignment.scale, _FINE_SIZE))
    alignment = alignment.snapped(max(_ON_GRID, max(first.shape) / 2000))
    resampled = abs(alignment.scale - 1) > 0.003 or alignment.degrees > 0.1
    moved = (
        resampled or alignment.symmetry != 0 or abs(alignment.matrix[:2, 2]).max() > _CAMERA_SHAKE
    )
    gain = None if moved or proposed.inverted else other_step / step
    if same_noise(one, alignment.warp(other), gain=gain, resampled=not alignment.on_grid):
        return alignment
    alignment = alignment.snapped(_NEAR_GRID)  # Without noise to go by, it is less exact.
    if not alignment.on_grid:
        return None
    a, b = alignment.shared_parts(first, second)
    rounded = any(rounded_from(*pair, inverted=proposed.inverted) for pair in ((a, b), (b, a)))
    return alignment if rounded else None


def _in_steps(pixels: Pixels, sign: int) -> tuple[Pixels, float]:
    """Return finite float32 values, in units of the step to which they were rounded, and it."""
    values, step = filterable(pixels)
    return np.asarray(np.multiply(values, sign / step, dtype=np.float32)), step


def _reduced(one: Pixels, other: Pixels, scale: float, size: int) -> tuple[Pixels, Pixels]:
    """Return both images at one scale, at which the first is no larger than `size` squared."""

    def reduce(pixels: Pixels, factor: float) -> Pixels:
        shape = [max(1, round(side / factor)) for side in pixels.shape[::-1]]
        return cv2.resize(pixels, shape, interpolation=cv2.INTER_AREA)

    factor = max(1, math.sqrt(one.size) / size)
    return reduce(one, factor), reduce(other, factor * scale)
