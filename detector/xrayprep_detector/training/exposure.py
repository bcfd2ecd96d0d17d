"""What another exposure would change in a training image: its tones and its noise."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

_NOISY_SHARE = 0.5
_ROW_STEP = 4


def toned(
    pixels: NDArray[np.float32], amount: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Change gamma, contrast and brightness in place, each by up to a logarithmic amount."""
    if not amount:
        return pixels
    gamma, contrast, brightness = rng.uniform(-amount, amount, 3).tolist()
    pixels **= math.exp(gamma)
    gain = math.exp(contrast)
    offset = float(pixels.mean()) * (1 - gain) + brightness / 4
    pixels *= gain
    pixels += offset
    return pixels.clip(0, 1, out=pixels)


def noised(
    pixels: NDArray[np.float32], amount: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Add noise to half of the images, in place: up to `amount` times their own.

    A fixed strength would drown the faint defects of a clean 16-bit image.
    """
    if not amount or min(pixels.shape) < 3 or rng.random() > _NOISY_SHARE:
        return pixels
    # A second difference takes away the shading, and has six times the noise's variance.
    own = float(np.median(abs(np.diff(pixels[::_ROW_STEP], 2)))) / (0.6745 * math.sqrt(6))
    pixels += rng.standard_normal(pixels.shape, np.float32) * (own * amount * rng.random())
    return pixels.clip(0, 1, out=pixels)
