"""Small pixel operations that every decoder shares."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]
"""(height, width) grey or (height, width, 3) RGB, of any integer or float type."""

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def drop_channels(pixels: Pixels, *, grey: bool) -> Pixels:
    """Drop alpha, and reduce colour to one channel if asked or if all three are equal."""
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] < 3:
        return pixels[..., 0]
    red, green, blue = (pixels[..., channel] for channel in range(3))
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return red
    return cast_like(pixels[..., :3] @ _LUMA, pixels.dtype) if grey else pixels[..., :3]


def cast_like(values: Pixels, dtype: np.dtype[Any]) -> Pixels:
    """Return floats as `dtype`, rounded and clipped if that is an integer type."""
    if dtype.kind == "f":
        return values.astype(dtype)
    bounds = np.iinfo(dtype)
    # The bounds of wider integers have no exact float32.
    rounded = np.rint(values, dtype=np.float64 if dtype.itemsize > 2 else None)
    return np.clip(rounded, bounds.min, bounds.max, out=rounded).astype(dtype)


def invert(pixels: Pixels, bits: int) -> Pixels:
    """Swap black and white within the range of `bits` bits; for floats, within their own."""
    if pixels.dtype.kind == "u":
        return np.subtract((1 << bits) - 1, pixels, dtype=pixels.dtype)
    if pixels.dtype.kind == "i":
        return ~pixels
    finite = pixels[np.isfinite(pixels)]
    return np.subtract(finite.max() + finite.min(), pixels) if finite.size else pixels


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF or TIFF orientation, 1 to 8."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def mean_of(pages: Iterator[Pixels], count: int) -> Pixels:
    """Average pages one at a time. Several give float32, which keeps the depth gained."""
    first = next(pages)
    if count == 1:
        return first
    total = first.astype(np.float64)
    for page in pages:
        total += page
    return (total / count).astype(np.float32)


def fill_smoothly(pixels: Pixels, missing: NDArray[np.bool_]) -> Pixels:
    """Return a copy whose missing pixels continue the others, without an edge or a new extreme."""
    known = (~missing).astype(np.float32)
    if missing.all() or not missing.any():
        return pixels
    spread = _spread(np.where(missing, 0, pixels).astype(np.float32), known)
    filled = pixels.copy()
    filled[missing] = cast_like(spread[missing], pixels.dtype)
    return filled


def _spread(weighted: Pixels, weight: Pixels) -> Pixels:
    """Return `weighted / weight`, made up from ever coarser means where the weight is short."""
    import cv2

    if weight.size == 1:
        return np.asarray(weighted / weight)
    coarse = _spread(cv2.pyrDown(weighted), cv2.pyrDown(weight))
    trust = np.minimum(4 * weight, 1)
    own = weighted * (trust / np.maximum(weight, np.float32(1e-30)))
    return np.asarray(own + (1 - trust) * cv2.pyrUp(coarse, dstsize=weight.shape[::-1]))
