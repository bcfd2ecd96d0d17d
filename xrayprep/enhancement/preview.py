"""A contact sheet of the stages, for choosing settings by eye."""

import cv2
import numpy as np

from xrayprep.enhancement.pyramid import Plane
from xrayprep.enhancement.recipe import RECIPES, Recipe
from xrayprep.enhancement.stages import enhance_stages, quantise

_PANEL_SIDE = 768
_LEAST_PANEL_WIDTH = 256
_CAPTION_HEIGHT = 32
_GAP = 6


def preview_sheet(image: Plane, recipe: Recipe = RECIPES["default"]) -> Plane:
    """Draw the stages side by side under captions."""
    panels = []
    for name, stage in enhance_stages(image, recipe).items():
        scale = min(1, _PANEL_SIDE / max(stage.shape))
        height, width = (max(1, round(side * scale)) for side in stage.shape)
        panel = np.zeros(
            (_CAPTION_HEIGHT + height, max(width, _LEAST_PANEL_WIDTH) + _GAP), np.uint8
        )
        panel[_CAPTION_HEIGHT:, :width] = cv2.resize(
            quantise(stage), (width, height), interpolation=cv2.INTER_AREA
        )
        cv2.putText(panel, name, (8, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 1, cv2.LINE_AA)
        panels.append(panel)
    return np.hstack(panels)
