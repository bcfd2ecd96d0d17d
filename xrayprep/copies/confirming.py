"""Check one proposed alignment on the pixels, from coarse to fine."""

from __future__ import annotations

import math
from dataclasses import replace

import cv2
import numpy as np

from xrayprep.copies.alignment import Alignment
from xrayprep.copies.fingerprints import filterable
from xrayprep.copies.noise import TILE, same_noise, same_scene
from xrayprep.copies.rounding import rounded_from
from xrayprep.images.pixels import Pixels

_THUMBNAIL_SIZE = 100  # the square root of the area
_FINE_SIZE = 400
_MAX_SIDE = 2**15 - 2  # of what OpenCV warps
_ALIASING_SCALE = 1.4
_ON_GRID = 0.4  # pixels
_NEAR_GRID = 2
_CAMERA_SHAKE = 2.5  # pixels by which the frames of a fixed camera may differ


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
    size = math.sqrt(one.size)
    coarse, fine = (max(1, size / each) for each in (_THUMBNAIL_SIZE, _FINE_SIZE))
    reduced = _reduced(one, fine), _reduced(other, fine * proposed.scale)
    thumbnails = _reduced(reduced[0], coarse / fine), _reduced(reduced[1], coarse / fine)
    alignment = proposed.refined(*thumbnails)
    if coarse > 2.5:
        alignment = alignment.refined(*reduced, proposed)  # Clipping can mislead a thumbnail.
    other = other[:_MAX_SIDE, :_MAX_SIDE]
    if fine == 1 and alignment.scale > _ALIASING_SCALE:
        # Shrunk without a filter, a copy agrees with its source only when sampled just as it was.
        sampled = np.nan_to_num(alignment.warp(other), nan=float(reduced[1].mean()))
        rest = Alignment(one.shape, one.shape, np.eye(3)).refined(one, sampled)
        alignment = replace(alignment, matrix=alignment.matrix @ rest.matrix)
    alignment = alignment.snapped(max(_ON_GRID, max(first.shape) / 2000))
    still = abs(alignment.matrix - np.eye(3)) @ (size, size, 1) < _CAMERA_SHAKE
    gain = other_step / step if still.all() and not proposed.inverted else None
    if same_noise(one, other, alignment, gain):
        # Reduced after warping, it has the aliasing that a careless resize gave the copy.
        scenes = (_reduced(each, coarse) for each in (one, alignment.warp(other)))
        return alignment if same_scene(*scenes) else None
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


def _reduced(pixels: Pixels, factor: float) -> Pixels:
    shape = [max(1, round(side / factor)) for side in pixels.shape[::-1]]
    while pixels.shape[0] >= 2 * shape[1] and pixels.shape[1] >= 2 * shape[0]:
        pixels = cv2.resize(pixels, [side // 2 for side in pixels.shape[::-1]])  # much faster
    return cv2.resize(pixels, shape, interpolation=cv2.INTER_AREA)
