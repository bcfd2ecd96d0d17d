"""Making valid shapes, and cutting them to an image."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from operator import mul
from typing import Any

import numpy as np
import shapely
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from xrayprep import limits
from xrayprep.dataset.model import LINE_WIDTH, Annotation, Box, Kind, Shape
from xrayprep.dataset.regions import fill, polygons_of, region, ring_of

_ELLIPSE_VERTICES = 64
_POINT_COUNTS: dict[Kind, tuple[int, float]] = {
    "polygon": (3, math.inf),
    "oriented_rectangle": (4, 4),
    "rectangle": (2, 4),
    "circle": (2, 2),
    "line": (2, 2),
    "linestrip": (2, math.inf),
    "point": (1, 1),
    "mask": (1, 2),
}


class ShapeError(ValueError):
    """A shape is unusable; `code` is the finding's."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def make_shape(
    kind: Kind,
    points: Sequence[float],
    *,
    mask: NDArray[np.bool_] | None = None,
    width: float = LINE_WIDTH,
    extra: dict[str, Any] | None = None,
) -> Shape:
    """Return a shape that has an area, from flat x, y coordinates.

    A rectangle may be two opposite corners in any order, or all four. A mask lies at its first
    point, rounded, and is trimmed to its set pixels.

    Raises:
        ShapeError: It has the wrong number of points, an impossible one, or no area.
    """
    fewest, most = _POINT_COUNTS[kind]
    count, odd = divmod(len(points), 2)
    if count < fewest:
        raise ShapeError("shape-empty", f"a {kind} needs {fewest} points, and this has {count}")
    if odd or count > most or (kind == "rectangle" and count == 3):
        raise ShapeError("shape-malformed", f"a {kind} cannot have {len(points) / 2:g} points")
    # One quick call settles it for any usual shape. NaN fails every comparison.
    far = not math.hypot(*points) <= limits.MAX_COORDINATE
    if far and not all(abs(value) <= limits.MAX_COORDINATE for value in points):
        raise ShapeError("shape-malformed", f"the {kind} has a coordinate that is not a position")
    if mask is not None:
        shape = _trimmed(Shape(kind, points, extra=extra), mask, round(points[0]), round(points[1]))
    else:
        corners = _extent(points) if kind == "rectangle" else points
        shape = Shape(kind, corners, None, width, extra)
    if shape is None or not _has_area(shape):
        raise ShapeError("shape-empty", f"the {kind} has no area")
    return shape


def ring_shape(ring: Sequence[float]) -> Shape:
    """Return a polygon, or a rectangle if the ring is a box's corners clockwise from top left."""
    if len(ring) == 8:
        left, top, _, _, right, bottom = ring[:6]
        corners = [left, top, right, top, right, bottom, left, bottom]
        if left < right and top < bottom and list(ring) == corners:
            return make_shape("rectangle", ring)
    return make_shape("polygon", ring)


def turned_box(box: Shape, degrees: float, pivot: Sequence[float] | None = None) -> Shape:
    """Return a rectangle turned clockwise about a point, by default its centre."""
    if degrees % 360 == 0:
        return box
    left, top, right, bottom = box.points
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    turned = _turned(corners, degrees, corners.mean(axis=0) if pivot is None else pivot)
    return make_shape("oriented_rectangle", turned)


def ellipse_shape(x: float, y: float, across: float, down: float, degrees: float) -> Shape:
    """Return a circle or a polygon, from a centre, two radii and a clockwise turn."""
    if across == down:
        return make_shape("circle", (x, y, x + across, y))
    make_shape("rectangle", (x, y, x + across, y + down))  # Refuses what is no position or size.
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTICES, endpoint=False)
    rim = np.column_stack([x + across * np.cos(angles), y + down * np.sin(angles)])
    return make_shape("polygon", _turned(rim, degrees, (x, y)))


def _turned(points: NDArray[Any], degrees: float, pivot: ArrayLike) -> list[float]:
    if not math.isfinite(degrees):
        raise ShapeError("shape-malformed", "its rotation is not an angle")
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    moved = (points - np.asarray(pivot)) @ np.array([[cos, sin], [-sin, cos]]) + pivot
    flat: list[float] = (moved.round(6) + 0.0).ravel().tolist()
    return flat


def annotate(label: str, shapes: Sequence[Shape], **fields: Any) -> Annotation:
    """Return one defect made of `shapes`, with their bounds as its box."""
    return Annotation(label, _bounds_of(shapes), tuple(shapes), **fields)


def _bounds_of(shapes: Sequence[Shape]) -> Box:
    return bounds(shapes[0]) if len(shapes) == 1 else _union([bounds(each) for each in shapes])


def bounds(shape: Shape) -> Box:
    """Return the smallest box around a shape."""
    if shape.kind in ("line", "linestrip"):
        return region(shape).bounds
    if shape.kind in ("circle", "point"):
        x, y = shape.points[:2]
        radius = shape.width / 2 if shape.kind == "point" else math.dist((x, y), shape.points[2:])
        return x - radius, y - radius, x + radius, y + radius
    return _extent(shape.points)


def box_differs(annotation: Annotation) -> bool:
    """Return whether a defect's stated box is over a pixel off its outline, as COCO allows."""
    if any(shape.kind in ("circle", "line", "linestrip", "point") for shape in annotation.shapes):
        return False  # These are cut by their box at the image's edge.
    own = _bounds_of(annotation.shapes)
    return any(abs(a - b) > 1 for a, b in zip(own, annotation.box, strict=True))


def clip(annotation: Annotation, width: int, height: int) -> Annotation | None:
    """Return the part of a defect inside an image, or None if there is none.

    A circle, line or point keeps its kind and is cut by its box; other shapes are cut themselves.
    """
    frame = (0.0, 0.0, float(width), float(height))
    if _within(annotation.box, frame) and (
        annotation.box_only or _within(_bounds_of(annotation.shapes), frame)
    ):
        return annotation
    parts = [part for shape in annotation.shapes for part in _clip_shape(shape, frame)]
    if not parts:
        return None
    box = _union([box for _, box in parts])
    return replace(annotation, box=box, shapes=tuple(shape for shape, _ in parts))


def visible_shapes(annotation: Annotation, width: int, height: int) -> Iterator[Shape]:
    """Yield a clipped defect's shapes, with those that overhang the image cut into polygons."""
    frame = (0.0, 0.0, float(width), float(height))
    for shape in annotation.shapes:
        if _within(bounds(shape), frame):
            yield shape
        else:
            yield from _cut(shape, frame)


def _cut(shape: Shape, frame: Box) -> list[Shape]:
    pieces = polygons_of(region(shape).intersection(shapely.box(*frame)))
    return [part for piece in pieces if (part := _as_shape(piece, shape))]


def _clip_shape(shape: Shape, frame: Box) -> list[tuple[Shape, Box]]:
    box = bounds(shape)
    if _within(box, frame):
        return [(shape, box)]
    left, top = max(box[0], frame[0]), max(box[1], frame[1])
    right, bottom = min(box[2], frame[2]), min(box[3], frame[3])
    if left >= right or top >= bottom:
        return []
    if shape.kind == "rectangle":
        return [(replace(shape, points=(left, top, right, bottom)), (left, top, right, bottom))]
    if shape.mask is not None:
        rows = slice(int(top - box[1]), int(bottom - box[1]))
        columns = slice(int(left - box[0]), int(right - box[0]))
        cut = _trimmed(shape, shape.mask[rows, columns], int(left), int(top))
        return [(cut, bounds(cut))] if cut else []
    parts = [(part, bounds(part)) for part in _cut(shape, frame)]
    if not parts or shape.kind in ("polygon", "oriented_rectangle"):
        return parts
    return [(shape, _union([box for _, box in parts]))]


def _as_shape(piece: shapely.Polygon, like: Shape) -> Shape | None:
    if not piece.interiors:
        return Shape("polygon", ring_of(piece), extra=like.extra)
    left, top, mask = fill(piece, piece.bounds)
    return _trimmed(Shape("mask", (), extra=like.extra), mask, left, top)


def _trimmed(shape: Shape, mask: NDArray[np.bool_], left: int, top: int) -> Shape | None:
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not rows.size:
        return None
    x0, y0, x1, y1 = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
    box = (float(left + x0), float(top + y0), float(left + x1), float(top + y1))
    return replace(shape, points=box, mask=mask[y0:y1, x0:x1].copy())


def _has_area(shape: Shape) -> bool:
    points = shape.points
    if shape.kind == "rectangle":
        return points[0] < points[2] and points[1] < points[3]
    if shape.kind in ("point", "mask"):
        return shape.kind == "point" or shape.mask is not None
    x0, y0 = points[:2]
    dx = dy = 0.0
    for index in range(2, len(points), 2):
        x, y = points[index] - x0, points[index + 1] - y0
        if not (dx or dy):
            dx, dy = x, y
        elif abs(dx * y - dy * x) > 1e-9:
            return shape.kind != "polygon" or _encloses(shape)
    # All points lie on one line, which is an area only for what is drawn thick or round.
    return shape.kind in ("circle", "line", "linestrip") and bool(dx or dy)


def _encloses(shape: Shape) -> bool:
    """Tell a polygon from a path that retraces itself; a signed area of 0 may be a bow tie."""
    points = shape.points
    xs, ys = points[0::2], points[1::2]
    twice = sum(map(mul, xs, points[3::2]), xs[-1] * ys[0] - xs[0] * ys[-1])
    return abs(twice - sum(map(mul, ys, points[2::2]))) > 1e-6 or region(shape).area > 0


def _extent(points: Sequence[float]) -> Box:
    # Sorting compares floats natively, so it beats `min` and `max` on all but huge outlines.
    xs, ys = sorted(points[0::2]), sorted(points[1::2])
    return xs[0], ys[0], xs[-1], ys[-1]


def _union(boxes: Sequence[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _within(box: Box, frame: Box) -> bool:
    return box[0] >= frame[0] and box[1] >= frame[1] and box[2] <= frame[2] and box[3] <= frame[3]
