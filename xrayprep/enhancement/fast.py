"""Enhancing an image at speed."""

import numpy as np
from numpy.typing import DTypeLike

from xrayprep.enhancement.adaptive import AdaptiveEnhancer
from xrayprep.enhancement.fixed import FixedEnhancer
from xrayprep.enhancement.pyramid import Plane
from xrayprep.enhancement.recipe import RECIPES, Recipe
from xrayprep.enhancement.stages import enhance_stages, quantise, white_level
from xrayprep.enhancement.strips import strips
from xrayprep.enhancement.window import Window, check_image, recipe_window

# A narrower image has too few octaves to treat any as coarse.
_LEAST_SIDE = 32


def enhance_image(
    image: Plane,
    recipe: Recipe = RECIPES["default"],
    *,
    dtype: DTypeLike = np.uint8,
    window: Window | None = None,
) -> Plane:
    """Enhance a radiograph: window, fusion, emphasis, unsharp mask and blend.

    The result depends only on the arguments. Threads may call this at the same time.

    Args:
        image: 2-D array of any integer or float type, which is left unchanged. NaN and minus
            infinity count as black, and plus infinity as white.
        recipe: The stages and their settings.
        dtype: `np.uint8` or `np.uint16`.
        window: The values to show; by default those of the part, as `find_window` finds them.

    Returns:
        A new array of the image's shape, scaled to the full range of `dtype`.

    Raises:
        ValueError: The image is empty or not grey, or `dtype` is another type.
    """
    image = check_image(image)
    white_level(dtype)  # Refuse a wrong type before the work.
    window = window or recipe_window(image, recipe)
    if min(image.shape) < _LEAST_SIDE:
        return quantise(enhance_stages(image, recipe, window=window)["blend"], dtype)
    enhancer = (AdaptiveEnhancer if recipe.emphasis_noise else FixedEnhancer)(image, recipe, window)
    enhanced = np.empty(image.shape, dtype)
    for rows in strips(image.shape):
        enhancer.render(rows, enhanced[rows])
    return enhanced
