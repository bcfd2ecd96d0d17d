"""Detections as a user gets them: named, in the image's pixels, and able to show themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from xrayprep import reporting
from xrayprep.dataset import Annotation, BoxXYWH, annotate, make_shape
from xrayprep.errors import UsageError
from xrayprep.geometry import scale_image
from xrayprep.images import Pixels, decode_image, encode_image
from xrayprep_detector.boxes import sides
from xrayprep_detector.inference.preprocessing import Prepared
from xrayprep_detector.inference.tiling import Size, scaled
from xrayprep_detector.measures import Ring, measure, outline_region

_MEASURES = "area", "length", "diameter", "area_mm2", "length_mm", "diameter_mm"
_LISTED = 5
_KEPT_PIXELS = 720**2


class Detection(msgspec.Struct, frozen=True, omit_defaults=True):
    """One defect that a model found. Its measures follow from its outline.

    Attributes:
        label: The class name.
        score: From 0 to 1.
        bbox: Left, top, width and height, in the pixels of the image that was given.
        size_mm: The width and height of its box, if the pixel size is known.
        area: What its outline encloses, in square pixels.
        length: The greatest distance between two points of its outline, in pixels.
        diameter: That of a circle of the same area, in pixels.
        area_mm2: Its area, if the pixel size is known.
        length_mm: Likewise, its length.
        diameter_mm: Likewise, its diameter.
        outline: Its x, y points. From a model that draws none they are the corners of the box,
            and its measures are then upper bounds.
        runners_up: The other classes under which it reached the threshold, best first.
    """

    label: str
    score: float
    bbox: BoxXYWH
    size_mm: tuple[float, float] | None = None
    area: float = math.nan
    length: float = math.nan
    diameter: float = math.nan
    area_mm2: float | None = None
    length_mm: float | None = None
    diameter_mm: float | None = None
    outline: Ring = ()
    runners_up: tuple[Detection, ...] = ()

    def __post_init__(self) -> None:
        if not self.outline:
            force_setattr(self, "outline", self._corners)
        if math.isnan(self.area):
            for name, size in measure(self.region)._asdict().items():
                force_setattr(self, name, size)

    @classmethod
    def from_arrays(
        cls, label: str, score: float, box: ArrayLike, outline: ArrayLike | None = None
    ) -> Detection:
        """Return a detection from a model's numbers, rounded to a hundredth of a pixel.

        Args:
            label: The class name.
            score: From 0 to 1.
            box: Left, top, right and bottom, in the image's pixels.
            outline: (K, 2) points, likewise. If they enclose nothing, the box stands in.
        """
        corners = np.asarray(box, np.float64).round(2)
        corners[2:] = sides(corners).round(2)
        points = np.asarray(() if outline is None else outline, np.float64).round(2)
        drawn = len(points) >= 3 and outline_region(points).area > 0
        ring = tuple((x, y) for x, y in points.tolist()) if drawn else ()
        return cls(label, round(float(score), 6), BoxXYWH(tuple(corners.tolist())), outline=ring)

    def __repr__(self) -> str:
        names = "label", "score", "bbox", "size_mm", "runners_up"
        shown = (f"{name}={value!r}" for name in names if (value := getattr(self, name)))
        return f"Detection({', '.join(shown)})"

    @property
    def _corners(self) -> Ring:
        left, top, width, height = self.bbox
        right, bottom = round(left + width, 6), round(top + height, 6)
        return (left, top), (right, top), (right, bottom), (left, bottom)

    @property
    def box_only(self) -> bool:
        """Whether its outline is just its box."""
        return self.outline == self._corners

    @property
    def region(self) -> BaseGeometry:
        """What its outline encloses, as a shapely geometry in pixels."""
        return outline_region(self.outline)

    @property
    def caption(self) -> str:
        """Its class and score, and how long it is if that is known in millimetres."""
        # A box may be much larger than the outline in it.
        return self.caption_with("size" if self.box_only else "length")

    def caption_with(self, kind: Literal["size", "length", "diameter", "area"]) -> str:
        """Return its class and score, and this measure if that is known in millimetres."""
        named = f"{self.label} {self.score:.2f}"
        if not self.size_mm:
            return named
        if kind == "size":
            return f"{named}, {self.size(in_mm=True):.3g} mm"
        unit = "mm2" if kind == "area" else "mm"
        return f"{named}, {kind} {getattr(self, f'{kind}_{unit}'):.3g} {unit}"

    def size(self, *, in_mm: bool = False) -> float:
        """Return the longer side of its box, or the length of a drawn outline if that is more.

        The diagonal of a bare box would make every round pore 1.4 times as large.
        """
        sides, length = (self.size_mm, self.length_mm) if in_mm else (self.bbox[2:], self.length)
        if sides is None or length is None:
            raise UsageError("the pixel size is not known")
        return max(*sides, 0 if self.box_only else length)

    def row(self) -> dict[str, Any]:
        """Return those cells of a CSV table for which it has a value.

        The outline is `x y x y ...`, with spaces, which no locale takes for the end of a cell.
        """
        keys = ("label", "score", "x", "y", "width", "height", "width_mm", "height_mm")
        values = self.label, self.score, *self.bbox, *(self.size_mm or ())
        row = dict(zip(keys, values, strict=False))
        for second in self.runners_up[:1]:
            row |= {"runner_up": second.label, "runner_up_score": second.score}
        row |= {key: size for key in _MEASURES if (size := getattr(self, key)) is not None}
        return row | {"outline": " ".join(map(str, self._flat))}

    def coco(self) -> dict[str, Any]:
        """Return its entry in COCO results, but for the ids of its image and category."""
        outlined = {"segmentation": [self._flat], "area": self.area}
        return {"bbox": self.bbox, "score": self.score} | outlined

    def as_annotation(self, extra: dict[str, Any] | None = None) -> Annotation:
        """Return it as a polygon, or a rectangle, with further keys for its label file."""
        kind: Literal["rectangle", "polygon"] = "rectangle" if self.box_only else "polygon"
        return annotate(self.label, [make_shape(kind, self._flat, extra=extra)])

    @property
    def _flat(self) -> list[float]:
        return [value for point in self.outline for value in point]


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
