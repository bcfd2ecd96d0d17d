"""The stages after fusion, and the plain chain of all stages at full resolution.

Stages take and return 2-D float brightness, nominally from 0 to 1. They do not clip, since a
defect in an overshoot would be lost; `quantise` clips once, at the end.
"""

import numpy as np
from numpy.typing import DTypeLike

from xrayprep.enhancement.fusion import fuse_virtual_exposures
from xrayprep.enhancement.pyramid import Plane, blur, collapse, expand, laplacian_pyramid, reduce
from xrayprep.enhancement.recipe import RECIPES, Recipe
from xrayprep.enhancement.window import Window, find_window, normalise


def emphasise(image: Plane, recipe: Recipe = RECIPES["default"]) -> Plane:
    """Add a multiple of the image's high frequencies to it.

    Each octave is limited on its own, so that a wall's edge, which is strong in the coarse
    octaves, neither grows a wide halo nor takes the gain from a small pore beside it.

    Args:
        image: Float brightness.
        recipe: Supplies the `emphasis_*` settings.
    """
    finest, *coarser = laplacian_pyramid(image, recipe.emphasis_levels)[:-1]
    added = [recipe.emphasis_fine_gain * finest, *(amplify(octave, recipe) for octave in coarser)]
    emphasised: Plane = image + collapse(added)
    return emphasised


def amplify(octave: Plane, recipe: Recipe) -> Plane:
    """Return what emphasis adds for one octave of detail, other than the finest.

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
        window: The values to show; by default `find_window(image, recipe.headroom)`.

    Returns:
        Float32 brightness under `original`, then those of `fusion`, `emphasis` and `unsharp`
        that are switched on, then `blend`.
    """
    result = original = normalise(image, window or find_window(image, recipe.headroom))
    stages = {"original": original}
    if recipe.fusion:
        result = stages["fusion"] = fuse_virtual_exposures(result, recipe)
    if recipe.emphasis:
        result = stages["emphasis"] = emphasise(result, recipe)
    if recipe.unsharp:
        result = stages["unsharp"] = unsharp_mask(result, recipe)
    stages["blend"] = blend(original, result, recipe.alpha)
    return stages
