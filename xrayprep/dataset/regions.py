"""The area that a shape or an annotation covers: as outlines, as a mask and as a number."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from xrayprep.dataset.buffering import buffer
from xrayprep.dataset.model import Annotation, Box, Shape

_BATCH = 512
_LEAST_TURN = 1e-6
_ARC_TOLERANCE = 0.05
"""Pixels by which a circle's polygon may fall short of the arc."""


def region(shape: Shape) -> BaseGeometry:
    """Return a shape as valid geometry. A self-crossing polygon keeps all its lobes."""
    points = shape.points
    if shape.mask is not None:
        return _mask_region(shape.mask, points[0], points[1])
    if shape.kind == "rectangle":
        return shapely.box(points[0], points[1], points[2], points[3])
    if shape.kind in ("circle", "point"):
        radius = shape.width / 2 if shape.kind == "point" else math.dist(points[:2], points[2:])
        steps = math.ceil(math.pi / 4 * math.sqrt(radius / (2 * _ARC_TOLERANCE)))
        return shapely.Point(points[:2]).buffer(radius, quad_segs=min(max(steps, 8), 64))
    vertices = np.reshape(points, (-1, 2))
    if shape.kind in ("line", "linestrip"):
        return buffer(shapely.LineString(vertices), shape.width / 2, quad_segs=4, cap_style="flat")
    return shapely.make_valid(shapely.Polygon(vertices))


def _mask_region(mask: NDArray[np.bool_], left: float, top: float) -> BaseGeometry:
    """Join each row's runs, so that the outline follows pixel edges exactly."""
    rows, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = shapely.box(left + edges[::2], top + rows[::2], left + edges[1::2], top + rows[::2] + 1)
    return shapely.union_all(runs).simplify(0)


def defect_region(annotation: Annotation, shapes: Sequence[Shape] | None = None) -> BaseGeometry:
    """Return the area that a defect's shapes, or just some of them, cover inside its box."""
    shapes = annotation.shapes if shapes is None else shapes
    whole = shapely.union_all([piece for shape in shapes for piece in polygons_of(region(shape))])
    frame = shapely.box(*annotation.box)
    return whole if frame.covers(whole) else whole.intersection(frame)


def polygons_of(geometry: BaseGeometry) -> list[shapely.Polygon]:
    """Return the pieces of a geometry that have an area."""
    if isinstance(geometry, shapely.Polygon):
        return [geometry] if geometry.area > 0 else []
    return [piece for part in getattr(geometry, "geoms", ()) for piece in polygons_of(part)]


def ring_of(polygon: shapely.Polygon) -> list[float]:
    """Return a polygon's outer ring as flat x, y coordinates, not closed."""
    ring: list[float] = shapely.get_coordinates(polygon.exterior)[:-1].round(9).ravel().tolist()
    return ring


def box_ring(left: float, top: float, right: float, bottom: float) -> list[float]:
    """Return a box's corners, clockwise from top left."""
    return [left, top, right, top, right, bottom, left, bottom]


def outlines(annotation: Annotation) -> tuple[list[Sequence[float]], bool]:
    """Return a defect's outer rings as flat x, y lists, and whether they leave out holes.

    Polygons keep the vertices that were drawn.
    """
    rings: list[Sequence[float]] = []
    holes = False
    for shape in annotation.shapes:
        if shape.kind in ("polygon", "oriented_rectangle"):
            rings.append(shape.points)
        elif shape.kind == "rectangle":
            rings.append(box_ring(*shape.points))
        else:
            pieces = polygons_of(defect_region(annotation, [shape]))
            rings.extend(map(ring_of, pieces))
            holes = holes or any(piece.interiors for piece in pieces)
    return rings, holes


def fill(geometry: BaseGeometry, box: Box) -> tuple[int, int, NDArray[np.bool_]]:
    """Return left, top and the pixels of `box` whose centres lie in the geometry."""
    left, top = math.floor(box[0]), math.floor(box[1])
    xs, ys = np.arange(left, math.ceil(box[2])) + 0.5, np.arange(top, math.ceil(box[3])) + 0.5
    shapely.prepare(geometry)
    return left, top, np.asarray(shapely.intersects_xy(geometry, xs[None], ys[:, None]))


def rasterise(annotation: Annotation) -> tuple[int, int, NDArray[np.bool_]]:
    """Return left, top and a mask of the defect that covers its box."""
    drawn = [shape for shape in annotation.shapes if shape.mask is None]
    masks = [shape for shape in annotation.shapes if shape.mask is not None]
    box = annotation.box
    if not drawn and len(masks) == 1 and masks[0].points == box:
        return int(box[0]), int(box[1]), np.array(masks[0].mask)
    for shape in masks:
        x0, y0, x1, y1 = shape.points
        box = min(box[0], x0), min(box[1], y0), max(box[2], x1), max(box[3], y1)
    left, top, patch = fill(defect_region(annotation, drawn), box)
    for shape in masks:
        x0, y0, x1, y1 = map(int, shape.points)
        patch[y0 - top : y1 - top, x0 - left : x1 - left] |= np.asarray(shape.mask)
    return left, top, patch


def areas(annotations: Sequence[Annotation]) -> list[float]:
    """Return each defect's area in square pixels; overlapping parts count once."""
    result = [0.0] * len(annotations)
    simple: list[int] = []
    for index, annotation in enumerate(annotations):
        first, alone = annotation.shapes[0], len(annotation.shapes) == 1
        if alone and first.kind == "polygon":
            simple.append(index)
        elif annotation.box_only:
            result[index] = math.prod(annotation.xywh[2:])
        elif alone and first.mask is not None:
            result[index] = float(np.count_nonzero(first.mask))
        else:
            result[index] = defect_region(annotation).area
    sizes: list[float] = []
    for batch in _in_batches([annotations[index].shapes[0] for index in simple]):
        sizes += polygon_areas(*batch).tolist()
    for index, area in zip(simple, sizes, strict=True):
        result[index] = area
    return result


def polygon_areas(points: NDArray[np.float64], sizes: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the areas of polygons, given all their vertices and how many each has.

    An outline that goes once around its centre and never turns back cannot cross itself. Most
    defects' do, so only the others need GEOS, which is ten times slower.
    """
    ends = sizes.cumsum()
    starts, owners = ends - sizes, np.repeat(np.arange(len(sizes)), sizes)
    after, before = np.arange(1, len(points) + 1), np.arange(-1, len(points) - 1)
    after[ends - 1], before[starts] = starts, ends - 1

    def total(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(owners, values, len(sizes))

    x, y = np.ascontiguousarray(points.T)
    # The terms and their order are GEOS's, so that both ways give the same last digit.
    result: NDArray[np.float64] = (
        np.abs(total((x - x[starts][owners]) * (y[before] - y[after]))) / 2
    )
    x, y = x - (total(x) / sizes)[owners], y - (total(y) / sizes)[owners]
    turns = x * y[after] - y * x[after]
    steady = np.abs(total(np.sign(turns) * (np.abs(turns) > _LEAST_TURN))) == sizes
    others = ~steady | (total((y < 0) & (y[after] >= 0)) != 1)
    if others.any():
        polygons = _polygons(points[others[owners]], sizes[others])
        crossing = ~shapely.is_valid(polygons)
        polygons[crossing] = shapely.make_valid(polygons[crossing])
        result[others] = shapely.area(polygons)
    return result


def self_crossing(shapes: Sequence[Shape]) -> list[bool]:
    """Return, for each polygon, whether its edges cross or touch each other."""
    batches = (shapely.is_valid(_polygons(*each)).tolist() for each in _in_batches(shapes))
    return [not valid for batch in batches for valid in batch]


def _in_batches(shapes: Sequence[Shape]) -> Iterator[tuple[NDArray[Any], NDArray[np.intp]]]:
    """Yield polygons' vertices and sizes: one by one is slow, and all at once takes much memory."""
    for at in range(0, len(shapes), _BATCH):
        rings = [shape.points for shape in shapes[at : at + _BATCH]]
        lengths = np.fromiter(map(len, rings), np.intp, len(rings))
        flat = np.fromiter(itertools.chain.from_iterable(rings), float, lengths.sum())
        yield flat.reshape(-1, 2), lengths // 2


def _polygons(points: NDArray[Any], sizes: NDArray[np.intp]) -> NDArray[Any]:
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return np.asarray(shapely.polygons(shapely.linearrings(points, indices=owners)))
