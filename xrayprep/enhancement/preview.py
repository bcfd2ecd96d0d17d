"""A contact sheet of the stages, for choosing settings by eye."""

from collections.abc import Iterator

import cv2
import numpy as np
from msgspec.structs import replace

from xrayprep.enhancement.fast import enhance_image
from xrayprep.enhancement.pyramid import Plane
from xrayprep.enhancement.recipe import MAX_ALPHA, RECIPES, Recipe

_PANEL_SIDE = 512
_LEAST_PANEL_WIDTH = 256
_CAPTION_HEIGHT = 30
_GAP = 6
_TITLES = {"fusion": "exposure fusion", "emphasis": "+ emphasis", "unsharp": "+ unsharp mask"}


def preview_sheet(image: Plane, recipe: Recipe = RECIPES["default"]) -> Plane:
    """Draw the original, each stage that is switched on, and the blend, side by side.

    Shrinking hides noise and small pores, so under each shrunken panel is its centre at full
    size.

    Args:
        image: 2-D array of any integer or float type.
        recipe: The stages and their settings.

    Returns:
        A grey uint8 picture with captions, at most 2,600 × 1,100 pixels.
    """
    columns = []
    for title, part in _partial_recipes(recipe):
        stage = enhance_image(image, part)
        scale = _PANEL_SIDE / max(stage.shape)
        if scale >= 1:
            columns.append(_captioned(stage, title))
            continue
        height, width = (max(1, round(side * scale)) for side in stage.shape)
        whole = cv2.resize(stage, (width, height), interpolation=cv2.INTER_AREA)
        top, left = (stage.shape[0] - height) // 2, (stage.shape[1] - width) // 2
        centre = stage[top : top + height, left : left + width]
        columns.append(
            np.vstack([_captioned(whole, title), _captioned(centre, "centre at full size")])
        )
    return np.hstack(columns)


def _partial_recipes(recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
    """Yield a title and a recipe that stops there, for each step of `recipe`.

    Going through the fast path keeps memory small for any image. Its largest alpha leaves 1%
    of the original in the middle panels, which the eye does not see.
    """
    part = replace(recipe, fusion=False, emphasis=False, unsharp=False, alpha=MAX_ALPHA)
    yield "original", part
    for switch, title in _TITLES.items():
        if getattr(recipe, switch):
            part = replace(part, **{switch: True})
            yield title, part
    yield f"blend at 1 : {recipe.alpha:g}", recipe


def _captioned(picture: Plane, title: str) -> Plane:
    height, width = picture.shape
    panel = np.zeros((_CAPTION_HEIGHT + height, max(width, _LEAST_PANEL_WIDTH) + _GAP), np.uint8)
    cv2.putText(panel, title, (6, 21), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 1, cv2.LINE_AA)
    panel[_CAPTION_HEIGHT:, :width] = picture
    return panel
