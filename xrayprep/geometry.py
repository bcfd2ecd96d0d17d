"""The one geometry: turning, flipping, shifting, cropping and scaling images and annotations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from xrayprep.dataset.model import Annotation, Box, Sample, Shape
from xrayprep.dataset.shapes import clip, visible_shapes

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from xrayprep.images.pixels import Pixels

Boxes: TypeAlias = "NDArray[np.float64]"
"""Left, top, right and bottom of N boxes, (N, 4)."""

_FILL_SAMPLES = 64
_LINEAR_SHRINK = 1.5
"""Up to this factor, linear interpolation still gives every pixel a fair weight."""


class Transform(msgspec.Struct, frozen=True, omit_defaults=True):
    """An exact move of whole pixels, made in the order of its fields.

    Attributes:
        transpose: Swap x and y. With one flip, that is a quarter turn.
        flip_x: Mirror left and right.
        flip_y: Mirror top and bottom.
        dx: Shift to the right, in pixels.
        dy: Shift down.
        size: Width and height of the result, if it is to differ from the image's.
    """

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False
    dx: int = 0
    dy: int = 0
    size: tuple[int, int] | None = None

    @classmethod
    def crop(cls, left: int, top: int, width: int, height: int) -> Transform:
        """Return the transform that cuts out this window."""
        return cls(dx=-left, dy=-top, size=(width, height))

    def size_after(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height of the result."""
        return self.size or ((height, width) if self.transpose else (width, height))


def transform_image(pixels: Pixels, transform: Transform) -> Pixels:
    """Return the moved image, of the same type.

    The uncovered border takes the image's median. A mirrored or smeared border would repeat
    defects where no label follows them.
    """
    width, height = transform.size_after(pixels.shape[1], pixels.shape[0])
    result = np.empty((height, width, *pixels.shape[2:]), pixels.dtype)
    moved = _orient(pixels, transform)
    left, top = min(max(transform.dx, 0), width), min(max(transform.dy, 0), height)
    right = max(left, min(width, transform.dx + moved.shape[1]))
    bottom = max(top, min(height, transform.dy + moved.shape[0]))
    result[top:bottom, left:right] = moved[
        top - transform.dy : bottom - transform.dy, left - transform.dx : right - transform.dx
    ]
    if (left, top, right, bottom) != (0, 0, width, height):
        result[:top] = result[bottom:] = result[:, :left] = result[:, right:] = _median(pixels)
    return result


def _orient(pixels: Pixels, transform: Transform) -> Pixels:
    if not (transform.transpose or transform.flip_x):
        return pixels[::-1] if transform.flip_y else pixels
    import cv2

    # OpenCV reorders columns many times faster than NumPy. Seen as channels of 16 or 8 bits,
    # every pixel type is one that it takes.
    unit = np.uint8 if pixels.dtype.itemsize == 1 else np.uint16
    moved: Pixels = np.ascontiguousarray(pixels).view(unit).reshape(*pixels.shape[:2], -1)
    if transform.transpose:
        moved = cv2.transpose(moved)
    if transform.flip_x:
        moved = cv2.flip(moved, 1)
    moved = (
        moved.reshape(len(moved), -1).view(pixels.dtype).reshape(len(moved), -1, *pixels.shape[2:])
    )
    return moved[::-1] if transform.flip_y else moved


def _median(pixels: Pixels) -> Any:
    rows, columns = (max(1, side // _FILL_SAMPLES) for side in pixels.shape[:2])
    values = np.nan_to_num(pixels[::rows, ::columns]).reshape(-1, *pixels.shape[2:])
    return np.sort(values, axis=0)[len(values) // 2]


def transform_points(
    points: Sequence[float], transform: Transform, width: int, height: int
) -> list[float]:
    """Return flat x, y coordinates as they lie after moving a `width`×`height` image."""
    xs, ys = points[0::2], points[1::2]
    if transform.transpose:
        xs, ys, width, height = ys, xs, height, width
    moved = [0.0] * len(points)
    dx, dy = transform.dx, transform.dy
    moved[0::2] = [width + dx - x for x in xs] if transform.flip_x else [x + dx for x in xs]
    moved[1::2] = [height + dy - y for y in ys] if transform.flip_y else [y + dy for y in ys]
    return moved


def transform_box(box: Sequence[float], transform: Transform, width: int, height: int) -> Box:
    """Return a moved box, not clipped."""
    x0, y0, x1, y1 = transform_points(box, transform, width, height)
    return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)


def transform_annotations(
    annotations: Iterable[Annotation], transform: Transform, width: int, height: int
) -> tuple[Annotation, ...]:
    """Return the moved annotations, clipped. Any part that is still visible keeps its label."""

    def move(shape: Shape) -> Shape:
        if shape.kind not in ("rectangle", "mask"):
            return replace(shape, points=transform_points(shape.points, transform, width, height))
        mask = None if shape.mask is None else _orient(shape.mask, transform)
        return replace(
            shape, points=transform_box(shape.points, transform, width, height), mask=mask
        )

    size = transform.size_after(width, height)
    moved = (
        replace(
            annotation,
            box=transform_box(annotation.box, transform, width, height),
            # An overhanging circle is cut first, or a shift would let it label the border fill.
            shapes=tuple(map(move, visible_shapes(annotation, width, height))),
        )
        for annotation in annotations
    )
    return tuple(kept for annotation in moved if (kept := clip(annotation, *size)))


def transform_sample(sample: Sample, transform: Transform) -> Sample:
    """Return the sample with the size and annotations of its moved image."""
    before = sample.width, sample.height
    width, height = transform.size_after(*before)
    annotations = transform_annotations(sample.defects, transform, *before)
    return replace(
        sample,
        header=replace(sample.header, width=width, height=height),
        annotations=annotations if sample.labelled else None,
        reserved=transform_annotations(sample.reserved, transform, *before),
    )


def transform_boxes(boxes: Boxes, transform: Transform, width: int, height: int) -> Boxes:
    """Return moved boxes, not clipped."""
    moved = [transform_box(box, transform, width, height) for box in boxes.tolist()]
    return np.array(moved, np.float64).reshape(-1, 4)


def scale_image(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Return an 8-bit, 16-bit or float image at another width and height, of the same type.

    Strong shrinking averages over areas, so that a small pore fades but is never skipped.
    """
    height, width = pixels.shape[:2]
    if size == (width, height):
        return pixels
    import cv2

    skips = width > _LINEAR_SHRINK * size[0] or height > _LINEAR_SHRINK * size[1]
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if skips else cv2.INTER_LINEAR)


def scale_boxes(boxes: Boxes, before: tuple[int, int], after: tuple[int, int]) -> Boxes:
    """Return boxes as they lie after scaling their image from one width and height to another."""
    return np.asarray(boxes * np.tile(np.divide(after, before), 2))


def rotate(pixels: Pixels, boxes: Boxes, degrees: float) -> tuple[Pixels, Boxes]:
    """Turn a grey image anticlockwise about its centre; boxes grow to hold their corners."""
    import cv2

    height, width = pixels.shape
    # OpenCV counts from pixel centres, and boxes from pixel corners.
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    turned = cv2.warpAffine(pixels, matrix, (width, height), borderValue=float(_median(pixels)))
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] - 0.5
    corners = corners @ matrix[:, :2].T + matrix[:, 2] + 0.5
    return turned, np.concatenate([corners.min(1), corners.max(1)], 1)


def clip_boxes(boxes: Boxes, width: int, height: int) -> Boxes:
    """Return boxes cut to an image; one that lies outside it is left without area."""
    return boxes.clip(0, (width, height, width, height))
