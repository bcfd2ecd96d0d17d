"""A YOLO row holds one ring, so a defect's parts are joined by bridges that have no width."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import shapely

from xrayprep.dataset.model import Shape
from xrayprep.dataset.regions import polygons_of, region, ring_of

Ring = Sequence[float]


def join(rings: Sequence[Ring]) -> Ring:
    """Return one ring that covers all of `rings`."""
    if len(rings) > 1 and not _apart(rings):
        # Where parts overlap, a single ring would have a hole.
        rings = [ring_of(piece) for piece in polygons_of(shapely.union_all(_pieces(rings)))]
    if len(rings) == 1:
        return rings[0]
    path = np.reshape(rings[0], (-1, 2))
    for flat in rings[1:]:
        ring = np.reshape(flat, (-1, 2))
        leave = int(np.hypot(*(path - ring.mean(axis=0)).T).argmin())
        enter = int(np.hypot(*(ring - path[leave]).T).argmin())
        path = np.concatenate([path[: leave + 1], ring[enter:], ring[: enter + 1], path[leave:]])
    joined: list[float] = path.ravel().tolist()
    return joined


def part(ring: Ring) -> list[Ring]:
    """Return the parts that a ring joins, or the ring itself if it is not made of such."""
    vertices = list(zip(ring[0::2], ring[1::2], strict=True))
    if len(set(vertices)) >= len(vertices) - 1:
        return [ring]
    loops = []
    walked: dict[tuple[float, float], int] = {}
    for step, vertex in enumerate([*vertices, vertices[0]]):
        if vertex not in walked:
            walked[vertex] = step
            continue
        loop = []
        while next(reversed(walked)) != vertex:
            loop.append(walked.popitem()[0])
        if len(loop) > 1:
            flat = [number for each in (vertex, *reversed(loop)) for number in each]
            loops.append((walked[vertex], flat))
    rings: list[Ring] = [flat for _, flat in sorted(loops) if _pieces([flat])]
    # A loop inside another is a hole, which only the whole ring can express.
    return rings if len(rings) > 1 and _apart(rings) else [ring]


def _pieces(rings: Sequence[Ring]) -> list[shapely.Polygon]:
    return [piece for ring in rings for piece in polygons_of(region(Shape("polygon", ring)))]


def _apart(rings: Sequence[Ring]) -> bool:
    pieces = _pieces(rings)
    return math.isclose(shapely.union_all(pieces).area, sum(piece.area for piece in pieces))
