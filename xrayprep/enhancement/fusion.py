"""Multi-scale exposure fusion, of a real stack or of virtual exposures of one image.

The method is that of Mertens, Kautz and Van Reeth, "Exposure Fusion" (2007), for grey images.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from xrayprep.enhancement.pyramid import Plane, collapse, gaussian_pyramid, laplacian_pyramid
from xrayprep.enhancement.recipe import RECIPES, Recipe
from xrayprep.enhancement.window import Window, check_image, normalise

_WELL_EXPOSED_SIGMA = 0.2
# Where no exposure has any merit, this makes them count equally.
_LEAST_WEIGHT = 1e-12


def fuse_exposures(
    stack: Sequence[Plane] | Plane,
    *,
    window: Window | None = None,
    contrast_weight: float = 1.0,
    exposure_weight: float = 1.0,
) -> Plane:
    """Merge exposures of one scene, taking each region from those that show it best.

    Args:
        stack: Aligned 2-D images of one size, or a 3-D array with the exposures first.
        window: The detector's range, such as `Window(0, 4095)` for 12 bits. By default it is
            the type's range for integers and 0 to 1 for floats.
        contrast_weight: Exponent of the preference for local contrast; 0 or more.
        exposure_weight: Exponent of the preference for mid-grey; 0 or more.

    Returns:
        Float32 brightness, which can pass 0 and 1 beside strong edges; `quantise` clips it.
    """
    images = [check_image(image) for image in stack]
    shapes = {image.shape for image in images}
    if len(shapes) != 1:
        raise ValueError(f"expected one or more exposures of one size, not {sorted(shapes)}")
    if not (0 <= contrast_weight < math.inf and 0 <= exposure_weight < math.inf):
        raise ValueError("contrast_weight and exposure_weight must be finite and at least 0")
    exposures = [normalise(image, window or _full_scale(image)) for image in images]
    merits = [
        np.abs(cv2.Laplacian(exposure, -1)) ** contrast_weight
        * _well_exposedness(exposure) ** exposure_weight
        for exposure in exposures
    ]
    return _blend_octaves(exposures, merits)


def virtual_exposures(image: Plane, recipe: Recipe = RECIPES["default"]) -> list[Plane]:
    """Render an image as films of different speeds would have recorded it.

    Each exposure is an S-curve over the logarithm of the brightness, on which equal steps of
    thickness are about equal. The first is centred on the darkest part and the last on the
    brightest.

    Args:
        image: Float brightness from 0 to 1, as from `normalise`.
        recipe: Supplies the `fusion_*` settings.
    """
    level = np.log1p(image / recipe.fusion_toe) / math.log1p(1 / recipe.fusion_toe)
    count = recipe.fusion_exposures
    return [
        0.5 + 0.5 * np.tanh(recipe.fusion_contrast / 2 * (level - index / (count - 1)))
        for index in range(count)
    ]


def fuse_virtual_exposures(image: Plane, recipe: Recipe = RECIPES["default"]) -> Plane:
    """Even out thick and thin sections by fusing the image's `virtual_exposures`.

    Exposures are weighted by their nearness to mid-grey alone. In a radiograph, local contrast
    is mostly noise.

    Args:
        image: Float brightness from 0 to 1, as from `normalise`.
        recipe: Supplies the `fusion_*` settings.
    """
    exposures = virtual_exposures(image, recipe)
    return _blend_octaves(exposures, [_well_exposedness(exposure) for exposure in exposures])


def detail_curve(brightness: Plane, recipe: Recipe) -> Plane:
    """Return the tone curve that treats fine detail as `fuse_virtual_exposures` does.

    Fusion scales a small ripple by the weighted mean of the exposures' slopes. This curve is
    the integral of that mean, over the ascending 1-D samples in `brightness`.
    """
    exposures = virtual_exposures(brightness, recipe)
    weights = _shares([_well_exposedness(exposure) for exposure in exposures])
    steps = sum(
        np.diff(exposure) * (weight[1:] + weight[:-1]) / 2
        for exposure, weight in zip(exposures, weights, strict=True)
    )
    return np.concatenate([[0], np.cumsum(steps)])


def _full_scale(image: Plane) -> Window:
    if image.dtype.kind in "ui":
        limits = np.iinfo(image.dtype)
        return Window(limits.min, limits.max)
    return Window(0, 1)


def _well_exposedness(exposure: Plane) -> Plane:
    merit: Plane = np.exp(np.square(exposure - 0.5) * (-0.5 / _WELL_EXPOSED_SIGMA**2))
    return merit


def _shares(merits: list[Plane]) -> list[Plane]:
    total = sum(merits, len(merits) * _LEAST_WEIGHT)
    return [(merit + _LEAST_WEIGHT) / total for merit in merits]


def _blend_octaves(exposures: list[Plane], merits: list[Plane]) -> Plane:
    """Mix each octave of the exposures with weights that are blurred to that octave's scale."""
    levels = int(math.log2(min(exposures[0].shape)))
    first, *others = exposures
    if not others:
        return first
    # The weights add up to 1, so mixing differences from one exposure saves its two pyramids.
    mixed: list[Plane] = []
    for exposure, weight in zip(others, _shares(merits)[1:], strict=True):
        octaves = laplacian_pyramid(exposure - first, levels)
        for octave, blurred in zip(octaves, gaussian_pyramid(weight, levels), strict=True):
            octave *= blurred
        for octave, earlier in zip(octaves, mixed, strict=False):
            octave += earlier
        mixed = octaves
    fused: Plane = first + collapse(mixed)
    return fused
