"""Detections as a user gets them: named, in the image's pixels, and able to show themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from xrayprep import reporting
from xrayprep.dataset import Annotation, BoxXYWH, annotate, make_shape
from xrayprep.geometry import scale_image
from xrayprep.images import Pixels, decode_image, encode_image
from xrayprep_detector.inference.preprocessing import Prepared
from xrayprep_detector.inference.tiling import Size, scaled

_LISTED = 5
_KEPT_PIXELS = 720**2


class Detection(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """One defect that a model found.

    Attributes:
        label: The class name.
        score: From 0 to 1.
        bbox: Left, top, width and height, in the pixels of the image that was given.
        size_mm: The width and height of its box, if the pixel size is known.
        runners_up: The other classes under which it reached the threshold, best first.
    """

    label: str
    score: float
    bbox: BoxXYWH
    size_mm: tuple[float, float] | None = None
    runners_up: tuple[Detection, ...] = ()

    @property
    def caption(self) -> str:
        """Its class, score and size, as pictures show them."""
        size = f", {max(self.size_mm):.3g} mm" if self.size_mm else ""
        return f"{self.label} {self.score:.2f}{size}"

    def row(self) -> dict[str, Any]:
        """Return those cells of a CSV table for which it has a value."""
        keys = ("label", "score", "x", "y", "width", "height", "width_mm", "height_mm")
        values = self.label, self.score, *self.bbox, *(self.size_mm or ())
        row = dict(zip(keys, values, strict=False))
        for second in self.runners_up[:1]:
            row |= {"runner_up": second.label, "runner_up_score": second.score}
        return row

    def as_annotation(self, extra: dict[str, Any] | None = None) -> Annotation:
        """Return it as a rectangle, with further keys for its label file."""
        left, top, width, height = self.bbox
        box = left, top, round(left + width, 6), round(top + height, 6)
        return annotate(self.label, [make_shape("rectangle", box, extra=extra)])


class DetectionList(list[Detection]):
    """One image's detections, best first. A notebook shows them drawn on the image."""

    def __init__(
        self, detections: Iterable[Detection], classes: Sequence[str], image: Callable[[], Pixels]
    ) -> None:
        super().__init__(detections)
        self._classes, self._image = classes, image

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each, as `pandas.DataFrame` takes them, with the keys of a CSV table."""
        return [each.row() for each in self]

    def __repr__(self) -> str:
        more = [f"... {len(self) - _LISTED} more"] if len(self) > _LISTED else []
        return f"[{', '.join([*map(repr, self[:_LISTED]), *more])}]"

    def _repr_png_(self) -> bytes:
        boxes, captions = [each.as_annotation() for each in self], [each.caption for each in self]
        return reporting.annotated_png(self._image(), boxes, self._classes, captions=captions)


def snapshot(image: Prepared) -> Callable[[], Pixels]:
    """Return a function that gives an image back, from a small JPEG.

    Results outlive their frames, which are large, and which a camera may overwrite.
    """
    scale = min(1, math.sqrt(_KEPT_PIXELS / image.levels.size))
    levels = scale_image(image.levels, scaled(image.size, scale))
    grey = (levels >> 8).astype(np.uint8) if levels.dtype == np.uint16 else levels
    return functools.partial(_restored, encode_image(grey, ".jpg"), image.original)


def _restored(jpeg: bytes, size: Size) -> Pixels:
    return scale_image(decode_image(jpeg, "snapshot", grey=True).pixels, size)
