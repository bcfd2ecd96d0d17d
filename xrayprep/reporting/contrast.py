"""How far a defect stands out from the pixels around it, in units of their noise."""

from __future__ import annotations

import math
from collections.abc import Iterable

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from xrayprep.dataset.buffering import buffer
from xrayprep.dataset.model import Annotation
from xrayprep.dataset.regions import defect_region
from xrayprep.images.pixels import Pixels

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_GAP = 2.0
"""Pixels between a defect and its ring, which keep its blurred edge out of the background."""
_MIN_RING_WIDTH = 6.0
_MIN_RING_PIXELS = 30
_GRID_SIDE = 160
_OUTLIER = 3.5
_MAX_EXTRAPOLATION = 25.0
"""The most that a surface's variance under the defect may be, over that of the ring's mean."""
_ROUNDING_NOISE = 12**-0.5


def contrast_to_noise(
    pixels: Pixels, defect: Annotation, others: Iterable[Annotation] = ()
) -> float | None:
    """Return a defect's contrast-to-noise ratio, or None if it has no measurable background.

    A quadratic surface is fitted to a ring around the defect; a plane serves where the ring is
    too one-sided for that. Contrast is the defect's mean distance from that surface, and noise
    is the ring's standard deviation about it. Gain, offset and polarity do not change the ratio.

    Args:
        pixels: A grey image of any type. NaN and infinity are passed over.
        defect: What to measure. If it is only a box, its pixels are searched for inside it.
        others: The image's other defects, which are kept out of the ring.
    """
    area = defect_region(defect)
    if area.is_empty:
        return None
    reach = _GAP + max(_MIN_RING_WIDTH, math.sqrt(area.area / math.pi))
    left, top, right, bottom = np.add(defect.box, (-reach, -reach, reach, reach))
    xs, ys = _grid(left, right, pixels.shape[1]), _grid(top, bottom, pixels.shape[0])
    values = pixels[np.ix_(ys, xs)].astype(np.float64)

    def within(geometry: BaseGeometry) -> Mask:
        shapely.prepare(geometry)
        return np.asarray(shapely.intersects_xy(geometry, xs[None] + 0.5, ys[:, None] + 0.5))

    finite = np.isfinite(values)
    inside = within(area) & finite
    ring = within(buffer(area, reach)) & ~within(buffer(area, _GAP)) & finite
    for other in others:
        x0, y0, x1, y1 = other.box
        itself = other.index == defect.index and other.box == defect.box
        if not itself and x0 < right and x1 > left and y0 < bottom and y1 > top:
            near = shapely.box(left - _GAP, top - _GAP, right + _GAP, bottom + _GAP)
            ring &= ~within(buffer(defect_region(other).intersection(near), _GAP))
    if not inside.any() or np.count_nonzero(ring) < _MIN_RING_PIXELS:
        return None
    # In units of the local range, no float image is too large or too small to square.
    values = np.where(inside | ring, values - np.median(values[ring]), 0)
    unit = float(np.abs(values).max()) or 1.0
    fit = _subtract_background(values / unit, inside, ring)
    if fit is None:
        return None
    residual, noise = fit
    if pixels.dtype.kind != "f":
        noise = max(noise, _ROUNDING_NOISE / unit)
    if not noise > 1e-6:
        return None
    contrast = _contrast_in_box(residual, inside) if defect.box_only else residual[inside].mean()
    return abs(float(contrast)) / noise


def _grid(start: float, stop: float, size: int) -> NDArray[np.intp]:
    """Thin out a large defect's pixels. Averaging them instead would lower the noise."""
    first, last = max(0, math.floor(start)), min(size, math.ceil(stop))
    return np.arange(first, last, max(1, math.ceil((last - first) / _GRID_SIDE)))


def _subtract_background(values: Floats, inside: Mask, ring: Mask) -> tuple[Floats, float] | None:
    """Return the values less a surface through the ring, and the ring's deviation from it."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in values.shape), indexing="ij")
    quadratic = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    # Products this thin are summed by `einsum`: BLAS would spend far longer waking its threads.
    for terms in (quadratic, quadratic[:3]):
        design, centre = np.ascontiguousarray(terms[:, ring]), terms[:, inside].mean(axis=1)
        moments = np.einsum("in,jn", design, design) / design.shape[1] + 1e-9 * np.eye(len(terms))
        if centre @ np.linalg.solve(moments, centre) <= _MAX_EXTRAPOLATION:
            break
    else:
        return None
    levels = values[ring]
    kept = np.ones(len(levels), np.bool_)
    for _ in range(3):  # Hot pixels and unlabelled specks drop out.
        used = design * kept
        normal = np.einsum("in,jn", used, design), np.einsum("in,n", used, levels)
        weights = np.linalg.lstsq(*normal)[0]
        errors = levels - np.einsum("i,in", weights, design)
        noise = math.sqrt(np.square(errors[kept]).sum() / (np.count_nonzero(kept) - len(weights)))
        kept = np.abs(errors) <= _OUTLIER * noise + 1e-12
    return values - np.einsum("i,iyx->yx", weights, terms), noise


def _contrast_in_box(residual: Floats, box: Mask) -> float:
    """Return the mean of the part of a box that the defect fills.

    Choosing pixels by their own values would find a defect in pure noise. So each colour of a
    chessboard chooses the region, and the other colour is measured in it.
    """
    black = np.indices(box.shape).sum(axis=0) % 2 == 0
    measured = []
    for half in (black, ~black):
        if (box & half).any():
            sign, region = _strongest_region(residual, box, box & half)
            measured.append(sign * residual[region & ~half])
    values = np.concatenate(measured)
    return max(0.0, float(values.mean())) if values.size else float(residual[box].mean())


def _strongest_region(residual: Floats, box: Mask, known: Mask) -> tuple[int, Mask]:
    """Return the sign and extent of whatever in a box is least likely to be noise."""
    shorter = min(np.count_nonzero(box.any(axis=axis)) for axis in (0, 1))
    candidates = [box]
    for sigma in (each for each in (0.7, 1.4, 2.8, 5.6) if 6 * each <= shorter):
        smooth = cv2.GaussianBlur(np.where(known, residual, 0), (0, 0), sigma)
        for signed in (smooth, -smooth):
            peak = signed[box].max()
            candidates += [box & (signed >= share * peak) for share in (0.5, 0.65)]

    def score(region: Mask) -> float:
        values = residual[region & known]
        return float(values.sum()) / math.sqrt(max(values.size, 1))

    best = max(candidates, key=lambda region: abs(score(region)))
    return 1 if score(best) >= 0 else -1, best
