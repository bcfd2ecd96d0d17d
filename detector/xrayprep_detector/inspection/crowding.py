"""How defects lie to one another: their clusters, and the square that they fill most."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from xrayprep_detector.measures import pieces

_TINY = 1e-12
_STEPS = 256
"""Positions that are tried for the square along each of its sides."""


def gaps(regions: Sequence[BaseGeometry], reach: float) -> list[tuple[int, int, float]]:
    """Return each pair of regions less than `reach` apart, and their gap.

    Both are multiples of the diameter of the smaller region of the pair.
    """
    shapes = np.array(regions, object)
    diameters = 2 * np.sqrt(shapely.area(shapes).clip(min=_TINY) / math.pi)
    tree = shapely.STRtree(shapes)
    first, second = tree.query(shapes, "dwithin", reach * diameters)
    first, second = first[first < second], second[first < second]
    smaller = np.minimum(diameters[first], diameters[second])
    apart = (shapely.distance(shapes[first], shapes[second]) / smaller).round(6)
    pairs = zip(first.tolist(), second.tolist(), apart.tolist(), strict=True)
    return [pair for pair in pairs if pair[2] < reach]


def clusters(members: Iterable[int], links: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the groups that chains of links make; a member without a link is a group alone."""
    group = {member: [member] for member in members}
    for first, second in links:
        smaller, larger = sorted((group[first], group[second]), key=len)
        if smaller is not larger:
            larger += smaller
            group.update(dict.fromkeys(smaller, larger))
    return [sorted(each) for member, each in group.items() if each[0] == member]


def worst_square(regions: Sequence[BaseGeometry], side: float) -> tuple[float, shapely.Polygon]:
    """Return the largest share of an upright square that regions cover, and that square.

    Any position of the square lies in a block of twice its side, on a grid of its side. What a
    block holds bounds what its squares do, so only the fullest few blocks are searched.
    """
    parts = np.array(pieces(shapely.union_all(regions)), object)
    if not len(parts):
        return 0, shapely.Polygon()
    tree = shapely.STRtree(parts)
    corners = {
        (column * side, row * side)
        for left, top, right, bottom in shapely.bounds(parts) // side
        for column in range(int(left) - 1, int(right) + 1)
        for row in range(int(top) - 1, int(bottom) + 1)
    }
    lefts, tops = np.array(sorted(corners)).T
    blocks = shapely.box(lefts, tops, lefts + 2 * side, tops + 2 * side)
    in_block, part = tree.query(blocks, "intersects")
    cuts = shapely.intersection(blocks[in_block], parts[part])
    held = np.bincount(in_block, shapely.area(cuts)).clip(max=side**2)
    most, worst = 0.0, shapely.Polygon()
    for block in np.argsort(-held, kind="stable"):
        if held[block] <= most * (1 + 1e-9):
            break
        inside = shapely.GeometryCollection(list(cuts[in_block == block]))
        square = _fullest(pieces(inside), lefts[block], tops[block], side)
        if (area := shapely.area(shapely.intersection(square, pieces(inside))).sum()) > most:
            most, worst = float(area), square
    return most / side**2, worst


def _fullest(
    parts: Sequence[shapely.Polygon], left: float, top: float, side: float
) -> shapely.Polygon:
    """Return the fullest square of a block, going by a fine raster of it."""
    step = side / _STEPS
    owners = np.zeros((2 * _STEPS, 2 * _STEPS), np.int32)
    for number, part in enumerate(parts, 1):
        rings = (shapely.get_coordinates(ring) for ring in shapely.get_rings(part))
        cells = [((ring - (left, top)) // step).clip(0, 2 * _STEPS - 1) for ring in rings]
        cv2.fillPoly(owners, [each.astype(np.int32) for each in cells], number)
    # A raster fattens small parts most, so each one's true area is spread over its cells.
    counts = np.bincount(owners.ravel(), minlength=len(parts) + 1).clip(min=1)
    sums = cv2.integral((np.append(0, shapely.area(parts)) / counts)[owners])
    rows = sums[_STEPS:] - sums[:-_STEPS]
    filled = rows[:, _STEPS:] - rows[:, :-_STEPS]
    # Of equal positions, the middle one leaves a margin around the defects.
    best = np.pad(filled >= filled.max() * (1 - 1e-9), 1).astype(np.uint8)
    *_, (column, row) = cv2.minMaxLoc(cv2.distanceTransform(best, cv2.DIST_L2, 3))
    x, y = left + (column - 1) * step, top + (row - 1) * step
    return shapely.box(x, y, x + side, y + side)
