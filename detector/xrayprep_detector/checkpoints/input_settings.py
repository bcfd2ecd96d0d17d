"""How a model's input is made, as its card stores it. `inference` carries this out."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
import numpy as np

from xrayprep.enhancement import StoredRecipe, stored_recipe
from xrayprep.errors import UsageError
from xrayprep_detector.models.config import STRIDE

MAX_IMAGE_SIZE = 8192

_Side = Annotated[int, msgspec.Meta(ge=STRIDE, le=MAX_IMAGE_SIZE, multiple_of=STRIDE)]
_Scale = Annotated[float, msgspec.Meta(gt=0, le=1)]


class Enhancement(msgspec.Struct, frozen=True):
    """How the training images were enhanced.

    Attributes:
        recipe: The settings.
        bits: The depth at which they were saved, 8 or 16.
        jpeg_quality: The quality, if they were saved as JPEG.
    """

    recipe: StoredRecipe
    bits: int = 8
    jpeg_quality: int | None = None

    @property
    def dtype(self) -> type[np.uint8 | np.uint16]:
        """The type of their pixels."""
        return np.uint8 if self.bits <= 8 else np.uint16


class Tiling(msgspec.Struct, frozen=True, kw_only=True):
    """How a model covers an image of any size at one pixel scale.

    Attributes:
        scale: Network pixels per image pixel; 1 is native.
        overlap: Network pixels that neighbouring tiles share at least. A defect up to this
            long is whole in some tile.
        reduction: The scale of the reduced view, for longer defects, as a share of `scale`.
        max_detections: The most detections per image.
        max_side: If given, the network takes inputs of any size, and gets the image in as few
            tiles as this side allows, with no reduced view. The canvas is then only what it was
            trained on.
    """

    scale: _Scale = 1.0
    overlap: Annotated[int, msgspec.Meta(ge=1)]
    reduction: _Scale
    max_detections: Annotated[int, msgspec.Meta(ge=1)] = 300
    max_side: _Side | None = None


class Preprocessing(msgspec.Struct, frozen=True):
    """What is done to an image before the network sees it.

    Attributes:
        canvas: Width and height of every input of the network.
        window: Whether 8-bit raw images are windowed too. Deeper ones always are.
        enhancement: What raw images go through, if the training images were enhanced.
        tiling: How tiles cover an image. Without it, an image keeps its aspect ratio and is
            scaled until its long side equals the canvas's.
        close_gaps: As in `find_window`. The default is for files that do not state it, so that
            their models keep the window that they were trained with.
    """

    canvas: tuple[_Side, _Side]
    window: bool = False
    enhancement: Enhancement | None = None
    tiling: Tiling | None = None
    close_gaps: bool = False

    @property
    def overlap(self) -> int:
        """Pixels that neighbouring views share at least."""
        return self.tiling.overlap if self.tiling else min(self.canvas) // 4

    def scale(self, original: tuple[int, int]) -> float:
        """Return the network's pixels per pixel of an image of this size."""
        return self.tiling.scale if self.tiling else max(self.canvas) / max(original)

    def expects(self, recipe: dict[str, Any]) -> bool:
        """Return whether these are the settings that enhanced the training images."""
        own = self.enhancement and self.enhancement.recipe.settings
        try:
            return own == stored_recipe(recipe).settings
        except UsageError:
            return False
