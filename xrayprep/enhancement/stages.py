"""The stages after fusion, and the plain chain of all stages at full resolution.

Stages take and return 2-D float brightness, nominally from 0 to 1. They do not clip, since a
defect in an overshoot would be lost; `quantise` clips once, at the end.
"""

import cv2
import numpy as np
from numpy.typing import DTypeLike

from xrayprep.enhancement.fusion import detail_curve, fuse_virtual_exposures
from xrayprep.enhancement.gains import coarse_detail, fine_curve, second_gain
from xrayprep.enhancement.noise import fine_noise, fine_samples, without_specks
from xrayprep.enhancement.pyramid import (
    Plane,
    blur,
    collapse,
    expand,
    gaussian_pyramid,
    laplacian_pyramid,
    reduce,
)
from xrayprep.enhancement.recipe import RECIPES, Recipe
from xrayprep.enhancement.window import Window, normalise, recipe_window


def emphasise(image: Plane, recipe: Recipe = RECIPES["default"]) -> Plane:
    """Add a multiple of the image's high frequencies to it.

    Each octave is limited on its own, so that a wall's edge, which is strong in the coarse
    octaves, neither grows a wide halo nor takes the gain from a small pore beside it.

    Args:
        image: Float brightness.
        recipe: Supplies the `emphasis_*` settings.
    """
    emphasised: Plane = image + _detail(image, 1.0, recipe)
    return emphasised


def _detail(image: Plane, white: float, recipe: Recipe) -> Plane:
    """Return what emphasis adds to an image whose brightness runs from 0 to `white`."""
    if not recipe.emphasis_noise:
        finest, *coarser = laplacian_pyramid(image, recipe.emphasis_levels)[:-1]
        amplified = (amplify(octave, recipe) for octave in coarser)
        return collapse([recipe.emphasis_fine_gain * finest, *amplified])
    image = image.astype(np.float32)
    tones = np.linspace(0, white, 1024)
    noise = fine_noise(fine_samples(image), tones)
    curved = np.interp(image, tones, fine_curve(tones, noise, recipe) - tones)
    finest, second = laplacian_pyramid(curved.astype(np.float32), 2)[:-1]
    _, half, quarter, eighth = gaussian_pyramid(without_specks(image, noise.max(), white), 3)
    octave = half - expand(quarter, half.shape)
    gain = second_gain(octave, cv2.convertScaleAbs(eighth, alpha=255 / white), np.ones(256), recipe)
    second += octave * expand(expand(gain, quarter.shape), half.shape)
    return collapse([finest, second, coarse_detail(quarter, white, recipe)])


def amplify(octave: Plane, recipe: Recipe) -> Plane:
    """Return what a fixed gain adds for one octave of detail, other than the finest.

    The gain falls where the octave is strong in the neighbourhood, so the halo of an edge is
    bounded. Clipping the octave would bound it too, but would flatten a pore that lies on it.
    """
    strength = reduce(np.abs(octave))
    strength += recipe.emphasis_limit
    np.divide(recipe.emphasis_gain * recipe.emphasis_limit, strength, out=strength)
    added = expand(strength, octave.shape)
    added *= octave
    return added


def unsharp_mask(image: Plane, recipe: Recipe = RECIPES["default"]) -> Plane:
    """Sharpen by adding a multiple of the difference between the image and its blur.

    Args:
        image: Float brightness.
        recipe: Supplies the `unsharp_*` settings.
    """
    sharp: Plane = image + recipe.unsharp_amount * (image - blur(image, recipe.unsharp_sigma))
    return sharp


def blend(original: Plane, result: Plane, alpha: float = RECIPES["default"].alpha) -> Plane:
    """Mix two float images at 1 : `alpha`, with weights that add up to 1."""
    return (original + alpha * result) / (1 + alpha)


def white_level(dtype: DTypeLike) -> int:
    """Return the value of white in an output type, which must be uint8 or uint16."""
    if np.dtype(dtype) not in (np.uint8, np.uint16):
        raise ValueError(f"dtype must be uint8 or uint16, not {np.dtype(dtype)}")
    return 255 if np.dtype(dtype) == np.uint8 else 65535


def quantise(image: Plane, dtype: DTypeLike = np.uint8) -> Plane:
    """Clip float brightness to 0 and 1, and round it to the range of uint8 or uint16."""
    rounded: Plane = np.rint(np.clip(image, 0, 1) * white_level(dtype))
    return rounded.astype(dtype)


def enhance_stages(
    image: Plane, recipe: Recipe = RECIPES["default"], *, window: Window | None = None
) -> dict[str, Plane]:
    """Run a recipe step by step and keep every intermediate image.

    This is for inspection: `enhance_image` reaches the last of them in far less time and memory.

    Args:
        image: 2-D array of any integer or float type.
        recipe: The stages and their settings.
        window: The values to show; by default those of the part, as `find_window` finds them.

    Returns:
        Float32 brightness under `original`, then those of `fusion`, `emphasis` and `unsharp`
        that are switched on, then `blend`.
    """
    result = original = normalise(image, window or recipe_window(image, recipe))
    stages = {"original": original}
    if recipe.fusion:
        result = stages["fusion"] = fuse_virtual_exposures(result, recipe)
    if recipe.emphasis and recipe.fusion and recipe.emphasis_noise:
        # Fusion leaves faint fringes beside walls, which gains this high would take for defects.
        knots = np.linspace(0, 1, 1024)
        tones = detail_curve(knots, recipe)
        detail = _detail(np.interp(original, knots, tones), float(tones[-1]), recipe)
        result = stages["emphasis"] = result + detail
    elif recipe.emphasis:
        result = stages["emphasis"] = emphasise(result, recipe)
    if recipe.unsharp:
        result = stages["unsharp"] = unsharp_mask(result, recipe)
    stages["blend"] = blend(original, result, recipe.alpha)
    return stages
