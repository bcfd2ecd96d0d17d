"""The area, length and diameter of a defect, for detections and labels alike.

They are those of its shadow, in pixels, or in millimetres if a pixel size is given.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike
from shapely.geometry.base import BaseGeometry

from xrayprep.dataset import Annotation, outlines
from xrayprep.images import Spacing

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
