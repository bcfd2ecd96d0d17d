"""Growing a region or a line by a distance, in time that follows its number of points."""

from __future__ import annotations

from typing import Any

import shapely
from shapely.geometry.base import BaseGeometry

_MAX_POINTS_AT_ONCE = 200
_SEGMENTS_PER_PIECE = 10


def buffer(geometry: BaseGeometry, distance: float, **style: Any) -> BaseGeometry:
    """Return what `geometry.buffer(distance, **style)` does, for a distance above 0.

    GEOS crosses each segment's offset with all the others nearby, which is quadratic on a rough
    outline. Short pieces are cheap, and their union sheds the inner detail as it goes.
    """
    if shapely.get_num_coordinates(geometry) <= _MAX_POINTS_AT_ONCE:
        return geometry.buffer(distance, **style)
    parts = shapely.get_parts(shapely.get_parts(geometry))  # A collection may hold multi-parts.
    pieces = [part for part in parts if part.area]
    for line in (*shapely.get_rings(parts), *(part for part in parts if not part.area)):
        points = shapely.get_coordinates(line)
        # Pieces share a segment, so that every corner is inside one of them.
        for start in range(0, len(points) - 1, _SEGMENTS_PER_PIECE):
            piece = shapely.LineString(points[start : start + _SEGMENTS_PER_PIECE + 2])
            pieces.append(piece.buffer(distance, **style))
    return shapely.union_all(pieces)
