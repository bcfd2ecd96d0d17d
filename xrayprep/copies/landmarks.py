"""Landmarks: spots of a picture's grain that survive shifts, flips, tone curves and JPEG.

A landmark is a peak of the band-passed picture that stands out from its own surroundings. Peaks
near edges are marked down, so most landmarks lie in noise, which no other exposure shares. Each
is described by the signs of the band at 128 places around it, read in an orientation and polarity
that the spot itself decides.
"""

from __future__ import annotations

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.copies.symmetry import MATRICES
from xrayprep.images.pixels import Pixels

LANDMARK = np.dtype(
    [
        ("code", np.uint64, 2),
        ("xy", np.float32, 2),  # pixels from the picture's centre
        ("level", np.uint8),  # how many times the picture was halved
        ("symmetry", np.uint8),  # turns the surroundings to the orientation of `code`
        ("dark", np.bool_),
        ("bold", np.bool_),  # of the thumbnail's shapes rather than the grain
    ]
)

MIN_SIDE = 24
"""Pictures with a shorter side, in pixels, have no landmarks."""

_FULL_SIZE_AREA = 400**2  # larger pictures are halved first
_HALVED_AREA = 1300**2  # and again, until they are no larger than this
_SEARCHED_AREA = 720**2
_COUNT_RANGE = (24, 128)  # landmarks per level
_OVERVIEW_SIDE = 110
_SIGMA = 1.2
_SPACING = 2.75  # pixels between samples: about where the band stops resembling itself
_SURROUNDINGS = (15, 15)
_MARGIN = 10
_BOLD = 12  # landmarks of the thumbnail, chosen by strength alone
_FLOOR = 0.3
_MIN_PROMINENCE = 0.1
_STRUCTURE_PENALTY = 3
_PEAK_WINDOW = np.ones((5, 5), np.uint8)


def _sample_places() -> NDArray[np.float32]:
    """Return 128 offsets (x, y) on a grid, the nearer half first.

    The innermost four are left out, since the peak dictates their sign. Each half is shuffled so
    that any run of bits, which the search uses as a key, comes from places far apart.
    """
    axis = np.arange(12) - 5.5
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    ring = grid[np.argsort((grid**2).sum(axis=1), kind="stable")[4:132]]
    shuffled = ring.reshape(2, 64, 2)[:, np.arange(64) * 27 % 64]
    return np.asarray(shuffled.reshape(128, 2) * _SPACING, dtype=np.float32)


_PLACES = _sample_places()
_PLACES_XY = _PLACES.view(np.complex64).ravel()
_TURNED_XY = np.ascontiguousarray(_PLACES @ MATRICES).view(np.complex64)[..., 0]
_MOMENTS = _PLACES / np.linalg.norm(_PLACES, axis=1, keepdims=True)


def find_landmarks(pixels: Pixels) -> NDArray[np.void]:
    """Return the landmarks of a finite uint8, uint16 or float32 picture, as `LANDMARK` records.

    Two scales are searched, so that pictures of somewhat different size have one in common. A
    thumbnail adds a few landmarks of the picture's shapes, for copies whose noise was erased.
    """
    height, width = pixels.shape
    finest = _finest_level(height, width)
    rows, columns = _searched_part(height, width, _SEARCHED_AREA * 4**finest)
    corner = complex(columns.start - (width - 1) / 2, rows.start - (height - 1) / 2)
    plane = pixels[rows, columns]
    found = [np.empty(0, LANDMARK)]
    level = 0
    while min(plane.shape) >= MIN_SIDE:
        in_grain = finest <= level <= finest + 1
        overview = level > finest and min(plane.shape) < _OVERVIEW_SIDE
        if level >= finest:
            plane = plane.astype(np.float32, copy=False)
        if in_grain or overview:
            count = int(np.clip(math.sqrt(plane.size) / 4, *_COUNT_RANGE))
            found.append(_level_landmarks(plane, count * in_grain, _BOLD * overview, level, corner))
        if overview:
            break
        plane, level = cv2.pyrDown(plane), level + 1
    return np.concatenate(found, dtype=LANDMARK)


def _finest_level(height: int, width: int) -> int:
    if height * width <= _FULL_SIZE_AREA:
        return 0
    level = max(1, math.ceil(math.log(height * width / _HALVED_AREA, 4)))
    while level and min(height, width) >> level < 2 * MIN_SIDE:
        level -= 1
    return level


def _searched_part(height: int, width: int, area: int) -> tuple[slice, slice]:
    """Return the middle of a large picture: the part that a shifted copy is surest to keep."""
    dropped = max(0.0, 1 - math.sqrt(area / (height * width))) / 2
    top, left = int(height * dropped), int(width * dropped)
    return slice(top, height - top), slice(left, width - left)


def _level_landmarks(
    plane: Pixels, count: int, bold: int, level: int, corner: complex
) -> NDArray[np.void]:
    smooth = cv2.GaussianBlur(plane, (7, 7), _SIGMA)
    smoother = cv2.blur(smooth, (7, 7))
    band = cv2.subtract(smooth, smoother, dst=smooth)
    spots, dark, is_bold = _peaks(band, _structure(smoother), count, bold)
    landmarks = np.empty(len(spots), LANDMARK)
    if len(spots):
        landmarks["code"], landmarks["symmetry"] = _describe(band, spots, dark)
        landmarks["xy"] = (spots * 2**level + corner).view(np.float32).reshape(-1, 2)
        landmarks["level"] = level
        landmarks["dark"] = dark
        landmarks["bold"] = is_bold
    return landmarks


def _structure(smoother: Pixels) -> Pixels:
    """Return how much coarse shape lies around each fourth pixel."""
    coarse = cv2.Laplacian(smoother[::4, ::4], cv2.CV_32F, borderType=cv2.BORDER_REPLICATE)
    return cv2.blur(np.abs(coarse), (5, 5))


def _peaks(
    band: Pixels, structure: Pixels, count: int, bold: int
) -> tuple[NDArray[np.complex64], NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the `count` most prominent and `bold` strongest extrema.

    Each has a place x + iy, to a fraction of a pixel, and flags for being dark and being bold.
    """
    height, width = band.shape
    strength = np.abs(band)
    is_peak = strength > 0
    is_peak &= strength >= cv2.dilate(strength, _PEAK_WINDOW)
    margin = min(_MARGIN, min(height, width) // 6)
    is_peak[:margin] = is_peak[-margin:] = is_peak[:, :margin] = is_peak[:, -margin:] = False
    at = np.flatnonzero(is_peak)
    strongest = _greatest(strength.ravel()[at], bold)
    prominent = np.zeros_like(strongest)
    if count and len(at):
        activity = cv2.blur(strength, _SURROUNDINGS).ravel()[at]
        usual = np.partition(activity, len(at) // 2)[len(at) // 2] or 1
        # Lone blips that JPEG leaves in flat areas are too quiet to trust, and lettering too loud.
        surroundings = _FLOOR * usual + activity * (1 + activity / usual)
        surroundings += _STRUCTURE_PENALTY * structure[at // width // 4, at % width // 4]
        prominence = strength.ravel()[at] / surroundings
        prominent = _greatest(prominence, count) & (prominence > _MIN_PROMINENCE)
    chosen = strongest | prominent
    at = at[chosen]
    cross = band.ravel()[at[:, None] + np.array([0, -1, -width, 1, width])]
    centre, before, after = cross[:, :1], cross[:, 1:3], cross[:, 3:]
    curvature = 2 * centre - before - after
    curvature[curvature == 0] = np.inf
    xy = np.ascontiguousarray((after - before) / (2 * curvature))
    row, column = np.divmod(at, width)
    xy[:, 0] += column
    xy[:, 1] += row
    return xy.view(np.complex64)[:, 0], centre[:, 0] < 0, ~prominent[chosen]


def _greatest(values: Pixels, count: int) -> NDArray[np.bool_]:
    """Return a mask of the `count` greatest values."""
    mask = np.full(len(values), count >= len(values))
    if 0 < count < len(values):
        mask[np.argpartition(values, -count)[-count:]] = True
    return mask


def _describe(
    band: Pixels, spots: NDArray[np.complex64], dark: NDArray[np.bool_]
) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
    """Return each spot's 128 sign bits, and the symmetry under which they were read."""
    polarity = np.where(dark, np.float32(-1), np.float32(1))[:, None]
    lean = _sample(band, spots[:, None] + _PLACES_XY) @ _MOMENTS * polarity
    size = np.abs(lean)
    symmetry = (lean[:, 0] < 0) + 2 * (lean[:, 1] < 0) + 4 * (size[:, 0] < size[:, 1])
    signs = _sample(band, spots[:, None] + _TURNED_XY[symmetry]) * polarity > 0
    return np.packbits(signs, axis=1).view(np.uint64), symmetry.astype(np.uint8)


def _sample(band: Pixels, places: NDArray[np.complex64]) -> Pixels:
    xy = places.view(np.float32).reshape(*places.shape, 2)
    return cv2.remap(band, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
