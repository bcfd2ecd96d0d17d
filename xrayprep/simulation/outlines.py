"""The one rule for a simulated defect's outline: where its shadow falls to a fifth of its peak."""

import math
from typing import TypeAlias

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from xrayprep.simulation.fields import Field

Points: TypeAlias = NDArray[np.float64]

# About where a faint defect meets the noise.
OUTLINE_LEVEL = 0.2
# The blur's tail is cut off here, so that a defect changes no pixel far from its outline.
TAIL = 0.04
# Outlines are traced on cells that are finer than pixels: as many as fit this side, within limits.
_FINE_SIDE = 128
_CORNERS = np.ones((2, 2), np.uint8)


def trace(depth: Field) -> Points:
    """Return a simple polygon round a shadow, N x 2 as x, y in the patch's continuous pixels.

    A shadow in several pieces, as a sponge's is, gets one outline that bridges the gaps.
    """
    fine = min(max(_FINE_SIDE // math.isqrt(depth.size), 2), 4)
    padded = cv2.copyMakeBorder(depth, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
    large = cv2.resize(padded, None, fx=fine, fy=fine, interpolation=cv2.INTER_LINEAR)
    # Contours run through the cells' centres. One more cell makes those the corners of the rest.
    mask = cv2.dilate((large >= OUTLINE_LEVEL * depth.max()).view(np.uint8), _CORNERS)
    outline = _contour(mask)
    for gap in (1, 3, 6):
        if outline is None:
            outline = _contour(_bridged(mask, gap * fine))
    if outline is None:
        outline = cv2.convexHull(cv2.findNonZero(mask))[:, 0].astype(np.float64)
    return np.asarray(np.clip(outline / fine - 1, 0, depth.shape[::-1]))


def length_of(outline: Points) -> float:
    """Return the greatest distance between two points of an outline."""
    points = outline[:, 0] + 1j * outline[:, 1]
    return float(np.abs(points[:, None] - points).max())


def _contour(mask: cv2.typing.MatLike) -> Points | None:
    """Return a mask's boundary, if that is one simple polygon."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) != 1:
        return None
    points = cv2.approxPolyDP(contours[0], 0.8, closed=True)[:, 0].astype(np.float64)
    return points if len(points) >= 3 and shapely.is_simple(shapely.linearrings(points)) else None


def _bridged(mask: cv2.typing.MatLike, reach: int) -> cv2.typing.MatLike:
    """Return a mask with the gaps filled that are up to twice ``reach`` wide."""
    padded = cv2.copyMakeBorder(mask, reach, reach, reach, reach, cv2.BORDER_CONSTANT, value=0)
    square = np.ones((2 * reach + 1,) * 2, np.uint8)
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, square, borderValue=0)
    return closed[reach:-reach, reach:-reach]
