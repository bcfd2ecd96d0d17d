"""Keypoints: places in an image that survive resizing, rotation, flips, tone curves and JPEG.

A keypoint is a pair of nearby peaks of the band-passed image. One peak in noise has no size or
direction that could be measured twice alike, but two fix both. The descriptor is the signs of the
band at 128 places in the frame that they span.
"""

from __future__ import annotations

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.images.pixels import Pixels

Points = NDArray[np.complex64]
"""Places as x + iy, with the centre of the top left pixel at zero."""

KEYPOINT = np.dtype(
    [
        ("descriptor", np.uint64, 2),
        ("peaks", np.uint16, (2, 2)),  # x and y of each, in 65,536ths of the image's sides
        ("mirrored", np.bool_),  # whether the frame was mirrored to read the descriptor
        ("dark", np.bool_),  # whether the first peak is, and so the signs were inverted
    ]
)

# A level's size is the square root of its area. The sizes are the same for all images, so that a
# resized copy has the levels of its source.
_KEYPOINTS_BY_SIZE = {512: 36, 362: 36, 256: 40, 181: 36, 128: 48, 90: 48, 64: 24}
_SMALL_SIZE = 145
_MIN_SIDE = 24
_SIGMA = 1.2
_BACKGROUND = (9, 9)
_SURROUNDINGS = (15, 15)
_PEAK_WINDOW = np.ones((5, 5), np.uint8)
_MARGIN = 4
RIPPLE = 2e-6  # of the grey value: what float32 leaves on a flat area
_MIN_CURVATURE = 0.1  # of a peak's height
_OUTLINE_SIZE = 100  # smaller levels keep peaks on ridges too
_FLOOR = 0.12
_LOUDNESS_PENALTY = 0.3
_BASELINE = (7, 13)  # pixels between a keypoint's peaks
_SPACING = 0.21  # baselines between samples: about where the band stops resembling itself


def _sample_grid() -> tuple[Points, NDArray[np.intp]]:
    """Return 128 places around peaks at 0 and 1, and the position of each one's mirror image.

    The four at the first peak are left out, since it dictates their sign. The nearer half comes
    first. Each half is shuffled so that any run of bits, which the search uses as a key, comes
    from places far apart.
    """
    axis = (np.arange(14) - 6.5) * _SPACING
    grid = (axis + 2 * _SPACING + 1j * axis[:, None]).ravel()
    grid = grid[(abs(grid) > _SPACING) & (grid.imag > 0)]
    upper = grid[np.argsort(abs(grid - 0.5), kind="stable")[:64]]
    places = np.stack([upper, upper.conj()], axis=1).reshape(2, 64)[:, np.arange(64) * 27 % 64]
    flat = places.ravel().astype(np.complex64)
    return flat, abs(flat[:, None] - flat.conj()).argmin(axis=1)


_PLACES, _MIRROR = _sample_grid()
_SIDE = np.sign(_PLACES.imag) * (
    abs(_PLACES.imag) < _SPACING
)  # one side of the baseline minus the other
_ROWS, _COLUMNS = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)


def find_keypoints(pixels: Pixels) -> NDArray[np.void]:
    """Return the `KEYPOINT` records of a finite uint8, uint16 or float32 image."""
    native = math.sqrt(pixels.size)
    # A large image's finest noise is the first thing that JPEG erases.
    finest = max(64, min(1.25 * native, 256), native / 1.4)
    # A small image has few levels, and makes up for it with a coarser one and more keypoints.
    coarsest, density = (64, 2) if native < _SMALL_SIZE else (90, 1)
    found = [np.empty(0, KEYPOINT)]
    plane = pixels.astype(np.float32) if pixels.dtype == np.uint8 else pixels
    for size, count in _KEYPOINTS_BY_SIZE.items():
        shape = [round(side * size / native) for side in pixels.shape[::-1]]
        if not coarsest <= size <= finest or min(*shape, *pixels.shape) < _MIN_SIDE:
            continue
        while plane.shape[1] >= 1.9 * shape[0]:
            plane = halve(plane)
        # After the first level, the plane has part of the blur already.
        sigma = _SIGMA * (1 if len(found) > 1 else plane.shape[1] / shape[0])
        window = (2 * round(2 * sigma) + 1,) * 2
        plane = cv2.GaussianBlur(plane.astype(np.float32, copy=False), window, sigma)
        plane = cv2.resize(plane, shape)
        found.append(_level_keypoints(plane, density * count))
    return np.concatenate(found, dtype=KEYPOINT)


def peaks_of(keypoints: NDArray[np.void], shape: tuple[int, int]) -> Points:
    """Return the two peaks of each keypoint, in the pixels of an image of this shape."""
    xy = keypoints["peaks"] * (np.array(shape[::-1], np.float32) / 2**16) - np.float32(0.5)
    return np.asarray(xy.view(np.complex64)[..., 0])


def halve(pixels: Pixels) -> Pixels:
    """Return the means of 2x2 blocks, leaving out an odd last row or column."""
    rows, columns = (side // 2 for side in pixels.shape)
    return cv2.resize(
        pixels[: 2 * rows, : 2 * columns], (columns, rows), interpolation=cv2.INTER_AREA
    )


def _level_keypoints(smooth: Pixels, count: int) -> NDArray[np.void]:
    """Pair each of the most prominent peaks with the most prominent one at a baseline from it."""
    band = smooth - cv2.blur(smooth, _BACKGROUND)
    peaks, dark = _peaks(band, smooth, max(3 * count, band.size // 400))
    x, y = peaks.real.copy(), peaks.imag.copy()
    squares = (x[: 2 * count, None] - x) ** 2 + (y[: 2 * count, None] - y) ** 2
    near = (squares > _BASELINE[0] ** 2) & (squares < _BASELINE[1] ** 2)
    first = np.flatnonzero(near.any(axis=1))[:count]
    keypoints = np.empty(len(first), KEYPOINT)
    if len(first):
        ends = peaks[np.array([first, near[first].argmax(axis=1)]).T.copy()]
        places = ends[:, :1] + (ends[:, 1:] - ends[:, :1]) * _PLACES
        xy = places.view(np.float32).reshape(len(first), -1, 2)
        values = cv2.remap(band, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        values[dark[first]] *= -1
        mirrored = values @ _SIDE > 0
        signs = values > 0
        signs[mirrored] = signs[mirrored].take(_MIRROR, axis=1)
        keypoints["descriptor"] = np.packbits(signs, axis=1).view(np.uint64)
        sides = np.array(band.shape[::-1])
        keypoints["peaks"] = (ends.view(np.float32).reshape(-1, 2, 2) + 0.5) * (2**16 / sides)
        keypoints["mirrored"], keypoints["dark"] = mirrored, dark[first]
    return keypoints


def _peaks(band: Pixels, smooth: Pixels, count: int) -> tuple[Points, NDArray[np.bool_]]:
    """Return the most prominent extrema, best first, to a fraction of a pixel, and the dark ones.

    Prominence is height and the curvature in the flattest direction, which an edge lacks, against
    the activity around.
    """
    width = band.shape[1]
    strength = np.abs(band)
    is_peak = strength >= cv2.dilate(strength, _PEAK_WINDOW)
    is_peak &= strength > 0
    is_peak[:_MARGIN] = is_peak[-_MARGIN:] = is_peak[:, :_MARGIN] = is_peak[:, -_MARGIN:] = False
    at = np.flatnonzero(is_peak)
    at = at[strength.take(at) > RIPPLE * abs(smooth.take(at))]
    if not len(at):
        return np.empty(0, np.complex64), np.empty(0, np.bool_)
    around = band.take(_ROWS * width + _COLUMNS + at)
    dark = around[4] < 0
    around *= np.sign(around[4])
    up_left, up, up_right, left, centre, right, down_left, down, down_right = around
    xx, yy = 2 * centre - left - right, 2 * centre - up - down
    xy = (up_right + down_left - up_left - down_right) / 4
    flattest = xx + yy - np.hypot(xx - yy, 2 * xy)
    # Without a floor, the lone blips that JPEG leaves in flat areas would win. Without the penalty,
    # lettering and the corners of a design would crowd out the noise.
    activity = cv2.blur(strength, _SURROUNDINGS).take(at)
    activity = activity / (np.partition(activity, len(at) // 2)[len(at) // 2] or 1)
    prominence = (flattest + centre / 2) / (_FLOOR + activity * (1 + _LOUDNESS_PENALTY * activity))
    # Peaks slide along a ridge, but an image whose noise was erased may have no others.
    least = _MIN_CURVATURE if band.size > _OUTLINE_SIZE**2 else 1e-3
    (best,) = (flattest > least * centre).nonzero()
    best = best[(-prominence[best]).argsort()[:count]]
    shape = np.array([xx, yy, xy, right - left, down - up]).take(best, axis=1)
    xx, yy, xy, dx, dy = shape / centre[best]
    offset = (yy * dx - xy * dy + 1j * (xx * dy - xy * dx)) / (2 * (xx * yy - xy * xy))
    row, column = np.divmod(at[best], width)
    places = column + 1j * row + offset / np.maximum(1, abs(offset))
    return places.astype(np.complex64), dark[best]
