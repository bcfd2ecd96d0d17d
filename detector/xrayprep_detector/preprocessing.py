"""From an image's pixels to a network's input: the one path of train, evaluate and detect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep import enhancement
from xrayprep.dataset.model import Sample
from xrayprep.enhancement.recipe import Recipe, changed
from xrayprep.errors import InputError, UsageError
from xrayprep.geometry import Boxes, Transform, scale_image, transform_image
from xrayprep.images.pixels import Pixels
from xrayprep.images.reading import decode_image
from xrayprep.images.writing import JPEG_QUALITY, encode_image
from xrayprep_detector.models.config import STRIDE

WHITE = 65535
MAX_IMAGE_SIZE = 8192

Levels: TypeAlias = NDArray[np.uint16]
"""A grey image from 0 (black) to `WHITE`."""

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
        canvas: Width and height of the training batches. An image keeps its aspect ratio and
            is scaled until its long side equals the longer of the two.
        window: Whether 8-bit raw images are windowed too. Deeper ones always are.
        enhancement: What raw images go through, if the training images were enhanced.
    """

    canvas: tuple[_Side, _Side]
    window: bool = False
    enhancement: Enhancement | None = None

    def prepare(self, pixels: Pixels, *, enhanced: bool) -> Prepared:
        """Enhance a grey image if it needs it, then window and scale it."""
        if self.enhancement and not enhanced:
            pixels, enhanced = self.enhancement.apply(pixels), True
        if pixels.dtype == np.uint8 and (enhanced or not self.window):
            levels = pixels * np.uint16(WHITE // 255)
        elif pixels.dtype == np.uint16 and enhanced:
            levels = pixels
        else:
            levels = np.rint(enhancement.normalise(pixels) * WHITE).astype(np.uint16)
        original = pixels.shape[1], pixels.shape[0]
        return Prepared(scale_image(levels, scaled_size(original, max(self.canvas))), original)

    def expects(self, recipe: dict[str, Any]) -> bool:
        """Return whether these are the settings that enhanced the training images."""
        own = self.enhancement and self.enhancement.recipe
        return own is not None and all(getattr(own, k, None) == v for k, v in recipe.items())

    def pad(self, image: Prepared) -> NDArray[np.float32]:
        """Return the network's input, (1, H, W) from 0 to 1, with the image at its top left."""
        sides = zip(self.canvas, image.size, strict=True)
        width, height = (max(least, round_up(side)) for least, side in sides)
        padded = transform_image(image.levels, Transform(size=(width, height)))
        return np.divide(padded[None], WHITE, dtype=np.float32)


def round_up(side: int) -> int:
    """Return the next length that a network takes."""
    return -(-side // STRIDE) * STRIDE


def scaled_size(size: tuple[int, int], long_side: int) -> tuple[int, int]:
    """Return a width and height of the same aspect ratio, of which the longer is `long_side`."""
    width, height = (max(1, round(side * long_side / max(size))) for side in size)
    return width, height


def boxes_of(sample: Sample) -> Boxes:
    """Return the boxes of a sample's defects."""
    return np.array([each.box for each in sample.defects], np.float64).reshape(-1, 4)


def preprocessing_for(
    samples: Sequence[Sample], image_size: int, jpeg_quality: int = JPEG_QUALITY
) -> Preprocessing:
    """Return the pre-processing that suits these training images.

    Raises:
        InputError: They were not all enhanced alike.
    """
    sizes = {scaled_size((sample.width, sample.height), image_size) for sample in samples}
    width, height = (round_up(max(sides)) for sides in zip(*sizes, strict=True))
    check_one_recipe(samples)
    header = samples[0].header
    if header.recipe is None:
        return Preprocessing((width, height), window=any(s.header.bits > 8 for s in samples))
    try:
        recipe = changed(Recipe(), header.recipe)
    except UsageError as error:
        raise InputError(
            f"{samples[0].path}: its enhancement cannot be repeated: {error}"
        ) from None
    quality = jpeg_quality if header.format == "jpeg" else None
    return Preprocessing((width, height), enhancement=Enhancement(recipe, header.bits, quality))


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
