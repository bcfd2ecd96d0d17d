"""The area, length and diameter of a defect, for detections and labels alike.

They are those of its shadow, in pixels, or in millimetres if a pixel size is given.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from xrayprep.dataset import Annotation, outlines
from xrayprep.images import Spacing

Ring: TypeAlias = tuple[tuple[float, float], ...]
"""The x, y points of a ring, without the first one again."""

_DECIMALS = 6
"""So that a defect of exactly a limit's size is not over it by a rounding error."""


class Measures(NamedTuple):
    """The size of a region.

    Attributes:
        area: What its outline encloses.
        length: The greatest distance between two of its points.
        diameter: That of a circle of the same area.
    """

    area: float
    length: float
    diameter: float


def outline_region(outline: ArrayLike) -> BaseGeometry:
    """Return what three or more x, y points enclose. A ring that crosses itself loses no lobe."""
    return shapely.make_valid(shapely.Polygon(np.reshape(outline, (-1, 2))))


def label_region(annotation: Annotation) -> BaseGeometry:
    """Return what a label's outlines enclose, which is its box if it has no other shape."""
    rings, _ = outlines(annotation)
    return shapely.union_all([outline_region(ring) for ring in rings])


def pieces(region: BaseGeometry) -> list[shapely.Polygon]:
    """Return the connected parts of a region, without any stray lines and points."""
    parts = shapely.get_parts(shapely.get_parts(region))  # A collection may hold multi-parts.
    return list(parts[shapely.area(parts) > 0])


def rings(region: BaseGeometry) -> tuple[Ring, ...]:
    """Return the edges of a region and of its holes, to a hundredth of a pixel."""
    edges = (ring for piece in pieces(region) for ring in (piece.exterior, *piece.interiors))
    points = (shapely.get_coordinates(ring)[:-1].round(2).tolist() for ring in edges)
    return tuple(tuple((x, y) for x, y in ring) for ring in points)


def in_millimetres(region: BaseGeometry, spacing: Spacing) -> BaseGeometry:
    """Return a region on the part. Oblong pixels change its shape, and so its longest line."""
    return shapely.transform(region, lambda points: points * (spacing.column, spacing.row))


def measure(region: BaseGeometry, spacing: Spacing | None = None) -> Measures:
    """Return the size of a region that is given in pixels: in millimetres, with a pixel size."""
    if spacing:
        region = in_millimetres(region, spacing)
    corners = shapely.get_coordinates(region.convex_hull) @ (1, 1j)
    area, length = region.area, float(abs(corners[:, None] - corners).max(initial=0))
    sizes = area, length, 2 * math.sqrt(area / math.pi)
    return Measures(*(round(size, _DECIMALS) for size in sizes))
