"""Gaussian blurs, even sampling, and the image pyramids of Burt and Adelson."""

import functools
import math
from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

Plane: TypeAlias = NDArray[Any]
"""A 2-D array of grey values."""


_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@functools.lru_cache(maxsize=32)
def lattice(shape: tuple[int, ...], count: int) -> tuple[Plane, Plane]:
    """Return the rows and columns of `count` places in a plane.

    A golden-ratio lattice covers it evenly, yet unlike a grid it gives a dead row or column no
    more than its true share.
    """
    index = np.arange(count)
    turns = index * _GOLDEN_RATIO
    return index * shape[0] // count, ((turns - np.floor(turns)) * shape[1]).astype(np.intp)


def reduce(plane: Plane) -> Plane:
    """Blur and halve a plane; odd sizes round up."""
    return cv2.pyrDown(plane)


def expand(plane: Plane, shape: tuple[int, ...]) -> Plane:
    """Interpolate a reduced plane back to the `shape` that it had."""
    return cv2.pyrUp(plane, dstsize=(shape[1], shape[0]))


def gaussian_pyramid(plane: Plane, levels: int) -> list[Plane]:
    """Return the plane itself and `levels` successive reductions."""
    pyramid = [plane]
    for _ in range(levels):
        pyramid.append(reduce(pyramid[-1]))
    return pyramid


def laplacian_pyramid(plane: Plane, levels: int) -> list[Plane]:
    """Split a plane into `levels` octaves of detail, finest first, and the smooth remainder."""
    pyramid = gaussian_pyramid(plane, levels)
    for level in range(levels):
        pyramid[level] = pyramid[level] - expand(pyramid[level + 1], pyramid[level].shape)
    return pyramid


def collapse(pyramid: list[Plane]) -> Plane:
    """Add up the octaves of a Laplacian pyramid."""
    total = pyramid[-1]
    for octave in reversed(pyramid[:-1]):
        total = expand(total, octave.shape)
        total += octave
    return total


def blur_radius(sigma: float) -> int:
    """Return how many pixels `blur` reaches to each side."""
    return round(3 * sigma)


def blur(plane: Plane, sigma: float) -> Plane:
    """Blur with a Gaussian of `sigma` pixels, mirroring at the borders."""
    size = 2 * blur_radius(sigma) + 1
    return cv2.GaussianBlur(plane, (size, size), sigma)


def wide_blur(plane: Plane, sigma: float) -> Plane:
    """Blur about as `blur` does, at half the resolution; `sigma` is 2 or more."""
    # Reducing and expanding each blur with a variance of 1.
    return expand(blur(reduce(plane), math.sqrt(sigma**2 - 2) / 2), plane.shape)
