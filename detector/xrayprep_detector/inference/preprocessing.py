"""From an image's pixels to a network's input: the one path of train, evaluate and detect."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep import enhancement
from xrayprep.dataset import Sample
from xrayprep.enhancement import StoredRecipe, stored_recipe
from xrayprep.errors import InputError, UsageError
from xrayprep.geometry import Boxes, Transform, scale_image, transform_image
from xrayprep.images import JPEG_QUALITY, Pixels, decode_image, encode_image
from xrayprep_detector.checkpoints.appearance import Appearance, measure
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Enhancement, Preprocessing, Tiling
from xrayprep_detector.inference.tiling import Size, View, scaled

WHITE = 65535

_RESAVED = 2
"""The distance from the training images up to which a picture may be one that was saved again."""

Levels: TypeAlias = NDArray[np.uint8 | np.uint16]
"""A grey image from 0 (black) to its type's largest value."""


class Prepared(NamedTuple):
    """An image at a network's scale, and the width and height that it had before.

    `raw` is what it looked like before, if that had to be measured on the way.
    """

    levels: Levels
    original: tuple[int, int]
    raw: Appearance | None = None

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height now."""
        return self.levels.shape[1], self.levels.shape[0]

    def appearance(self) -> Appearance:
        """Return what it looks like, whether it is held in 8 bits or in 16."""
        return measure(deepened(self.levels))


def prepare_frame(
    pixels: Pixels, preprocessing: Preprocessing, training: TrainingInfo, *, enhanced: bool
) -> tuple[Prepared, bool]:
    """Return `prepare_image`'s result, and whether the image was enhanced already.

    Saving a picture again drops its recipe. It is known by being unlike the raw training frames,
    and more like the enhanced ones as it is than when it is enhanced once more.
    """
    prepared = prepare_image(pixels, preprocessing, enhanced=enhanced)
    stored, known = preprocessing.enhancement, training.enhanced_frames
    if enhanced or not (known and stored) or pixels.dtype != stored.dtype:
        return prepared, enhanced
    if training.raw_frames:
        prepared = prepared._replace(raw=(raw := measure(pixels)))
        if training.raw_frames.fits(raw):
            return prepared, False
    as_it_is = prepare_image(pixels, preprocessing, enhanced=True)
    distance = known.distance(as_it_is.appearance())
    if distance <= _RESAVED and distance < known.distance(prepared.appearance()):
        return as_it_is, True
    return prepared, False


def prepare_image(pixels: Pixels, preprocessing: Preprocessing, *, enhanced: bool) -> Prepared:
    """Enhance a grey image if it needs it, then window and scale it."""
    if preprocessing.enhancement and not enhanced:
        pixels, enhanced = _as_saved(pixels, preprocessing.enhancement), True
    original = pixels.shape[1], pixels.shape[0]
    size = scaled(original, preprocessing.scale(original))
    if pixels.dtype == np.uint8 and (enhanced or not preprocessing.window):
        levels = pixels if size == original else deepened(pixels)
    elif pixels.dtype == np.uint16 and enhanced:
        levels = pixels
    else:
        window = enhancement.find_window(pixels, close_gaps=preprocessing.close_gaps)
        levels = np.rint(enhancement.normalise(pixels, window) * WHITE).astype(np.uint16)
    return Prepared(scale_image(levels, size), original)


def _as_saved(pixels: Pixels, settings: Enhancement) -> Pixels:
    """Return a raw image as `enhance` would have saved it, compression included."""
    enhanced = enhancement.enhance_image(pixels, settings.recipe, dtype=settings.dtype)
    if settings.jpeg_quality is None:
        return enhanced
    data = encode_image(enhanced, ".jpg", quality=settings.jpeg_quality)
    return decode_image(data, "enhanced.jpg", grey=True).pixels


def network_inputs(image: Prepared, views: Sequence[View]) -> Iterator[NDArray[np.float32]]:
    """Yield the network's input for each view, (1, H, W) from 0 to 1."""
    levels = image.levels
    for view in views:
        if view.size != levels.shape[::-1]:
            levels = scale_image(deepened(image.levels), view.size)
        if view.continued:
            part = levels[view.top :, view.left :][: view.canvas[1], : view.canvas[0]]
            spare = np.subtract(view.canvas[::-1], part.shape)
            window = np.pad(part, [(0, each) for each in spare], "edge") if spare.any() else part
        else:
            window = transform_image(levels, Transform.crop(view.left, view.top, *view.canvas))
        yield fractions(window[None])


def deepened(levels: Levels) -> Levels:
    """Return an image in 16 bits, so that scaling it rounds nothing away."""
    return levels * np.uint16(WHITE // 255) if levels.dtype == np.uint8 else levels


def fractions(levels: Levels) -> NDArray[np.float32]:
    """Return an image from 0 to 1."""
    return np.asarray(np.divide(levels, np.iinfo(levels.dtype).max, dtype=np.float32))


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
        deep = any(each.header.bits > 8 for each in samples)
        return Preprocessing(canvas, deep, None, tiling, close_gaps=True)
    try:
        recipe = msgspec.convert(stored_recipe(header.recipe).settings, StoredRecipe)
    except UsageError as error:
        raise InputError(
            f"{samples[0].path}: its enhancement cannot be repeated: {error}"
        ) from None
    quality = jpeg_quality if header.format == "jpeg" else None
    return Preprocessing(
        canvas, False, Enhancement(recipe, header.bits, quality), tiling, close_gaps=True
    )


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
