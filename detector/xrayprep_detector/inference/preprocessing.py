"""From an image's pixels to a network's input: the one path of train, evaluate and detect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep import enhancement
from xrayprep.dataset import Sample
from xrayprep.enhancement import Recipe, changed
from xrayprep.errors import InputError, UsageError
from xrayprep.geometry import Boxes, Transform, scale_image, transform_image
from xrayprep.images import JPEG_QUALITY, Pixels, decode_image, encode_image
from xrayprep_detector.inference.tiling import Size, Tiling, View, cover, scaled
from xrayprep_detector.models.config import STRIDE

WHITE = 65535
MAX_IMAGE_SIZE = 8192

Levels: TypeAlias = NDArray[np.uint8 | np.uint16]
"""A grey image from 0 (black) to its type's largest value."""

_Side = Annotated[int, msgspec.Meta(ge=STRIDE, le=MAX_IMAGE_SIZE, multiple_of=STRIDE)]


class Enhancement(msgspec.Struct, frozen=True):
    """How the training images were enhanced.

    Attributes:
        recipe: The settings.
        bits: The depth at which they were saved, 8 or 16.
        jpeg_quality: The quality, if they were saved as JPEG.
    """

    recipe: Recipe
    bits: int = 8
    jpeg_quality: int | None = None

    def apply(self, pixels: Pixels) -> Pixels:
        """Return a raw image as `enhance` would have saved it, compression included."""
        dtype = np.uint8 if self.bits <= 8 else np.uint16
        enhanced = enhancement.enhance_image(pixels, self.recipe, dtype=dtype)
        if self.jpeg_quality is None:
            return enhanced
        data = encode_image(enhanced, ".jpg", quality=self.jpeg_quality)
        return decode_image(data, "enhanced.jpg", grey=True).pixels


class Prepared(NamedTuple):
    """An image at a network's scale, and the width and height that it had before."""

    levels: Levels
    original: tuple[int, int]

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height now."""
        return self.levels.shape[1], self.levels.shape[0]


class Preprocessing(msgspec.Struct, frozen=True):
    """What is done to an image before the network sees it.

    Attributes:
        canvas: Width and height of every input of the network.
        window: Whether 8-bit raw images are windowed too. Deeper ones always are.
        enhancement: What raw images go through, if the training images were enhanced.
        tiling: How tiles cover an image. Without it, an image keeps its aspect ratio and is
            scaled until its long side equals the canvas's.
    """

    canvas: tuple[_Side, _Side]
    window: bool = False
    enhancement: Enhancement | None = None
    tiling: Tiling | None = None

    @property
    def overlap(self) -> int:
        """Pixels that neighbouring views share at least."""
        return self.tiling.overlap if self.tiling else min(self.canvas) // 4

    def scale(self, original: Size) -> float:
        """Return the network's pixels per pixel of an image of this size."""
        return self.tiling.scale if self.tiling else max(self.canvas) / max(original)

    def views(self, original: Size) -> list[View]:
        """Return where the network looks in an image of this size.

        A model without tiling also needs several views, if the image's shape is not the canvas's.
        """
        size = scaled(original, self.scale(original))
        views = cover(size, self.canvas, self.overlap)
        if self.tiling and len(views) > 1:
            fitting = min(tile / side for tile, side in zip(self.canvas, size, strict=True))
            smaller = scaled(size, max(self.tiling.reduction, fitting))
            views += cover(smaller, self.canvas, self.overlap, reduced=True)
        return views

    def prepare(self, pixels: Pixels, *, enhanced: bool) -> Prepared:
        """Enhance a grey image if it needs it, then window and scale it."""
        if self.enhancement and not enhanced:
            pixels, enhanced = self.enhancement.apply(pixels), True
        original = pixels.shape[1], pixels.shape[0]
        size = scaled(original, self.scale(original))
        if pixels.dtype == np.uint8 and (enhanced or not self.window):
            levels = pixels if size == original else deepened(pixels)
        elif pixels.dtype == np.uint16 and enhanced:
            levels = pixels
        else:
            levels = np.rint(enhancement.normalise(pixels) * WHITE).astype(np.uint16)
        return Prepared(scale_image(levels, size), original)

    def expects(self, recipe: dict[str, Any]) -> bool:
        """Return whether these are the settings that enhanced the training images."""
        own = self.enhancement and self.enhancement.recipe
        return own is not None and all(getattr(own, k, None) == v for k, v in recipe.items())

    def inputs(self, image: Prepared, views: Sequence[View]) -> Iterator[NDArray[np.float32]]:
        """Yield the network's input for each view, (1, H, W) from 0 to 1."""
        levels = image.levels
        for view in views:
            if view.size != levels.shape[::-1]:
                levels = scale_image(deepened(image.levels), view.size)
            window = transform_image(levels, Transform.crop(view.left, view.top, *self.canvas))
            yield fractions(window[None])


def deepened(levels: Levels) -> Levels:
    """Return an image in 16 bits, so that scaling it rounds nothing away."""
    return levels * np.uint16(WHITE // 255) if levels.dtype == np.uint8 else levels


def fractions(levels: Levels) -> NDArray[np.float32]:
    """Return an image from 0 to 1."""
    return np.asarray(np.divide(levels, np.iinfo(levels.dtype).max, dtype=np.float32))


def round_up(side: int) -> int:
    """Return the next length that a network takes."""
    return -(-side // STRIDE) * STRIDE


def boxes_of(sample: Sample) -> Boxes:
    """Return the boxes of a sample's defects."""
    return np.array([each.box for each in sample.defects], np.float64).reshape(-1, 4)


def preprocessing_for(
    samples: Sequence[Sample],
    canvas: Size,
    tiling: Tiling | None = None,
    jpeg_quality: int = JPEG_QUALITY,
) -> Preprocessing:
    """Return the pre-processing that suits these training images.

    Raises:
        InputError: They were not all enhanced alike.
    """
    check_one_recipe(samples)
    header = samples[0].header
    if header.recipe is None:
        return Preprocessing(canvas, any(each.header.bits > 8 for each in samples), tiling=tiling)
    try:
        recipe = changed(Recipe(), header.recipe)
    except UsageError as error:
        raise InputError(
            f"{samples[0].path}: its enhancement cannot be repeated: {error}"
        ) from None
    quality = jpeg_quality if header.format == "jpeg" else None
    return Preprocessing(canvas, False, Enhancement(recipe, header.bits, quality), tiling)


def check_one_recipe(samples: Sequence[Sample]) -> None:
    """Raise `InputError` unless the images are all raw, or all enhanced by one recipe."""
    kinds = defaultdict(list)
    for sample in samples:
        kinds[msgspec.json.encode(sample.header.recipe, order="sorted")].append(sample)
    if len(kinds) > 1:
        parts = "; ".join(
            f"{len(alike)} {'enhanced' if alike[0].header.recipe else 'raw'} like {alike[0].path}"
            for alike in kinds.values()
        )
        raise InputError(
            f"the images mix enhancement recipes ({parts}); a model has one, "
            "so run `xrayprep prepare` or `enhance` on all the raw images together"
        )
