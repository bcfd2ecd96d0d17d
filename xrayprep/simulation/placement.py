"""Where defects go in a part, and how deep each must be to show above the noise there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xrayprep.simulation.exposure import Exposure
from xrayprep.simulation.fields import Field, Grid
from xrayprep.simulation.shapes import Shadow, draw_shape

# Per kind: the range of lengths in pixels at a size of 2048, and the range that it never falls
# below in smaller images.
_EXTENTS = {
    "crack": ((40, 150), (9, 16)),
    "inclusion": ((6, 22), (4, 6)),
    "pore": ((4, 16), (3, 6)),
    "shrinkage": ((28, 100), (7, 12)),
}
_LEAST_EXTENT = 3.0
_MIN_THICKNESS = 3.0
# A cavity may take this share of the wall; more would be a hole through it.
_MAX_DEPTH_SHARE = 0.6
# A defect's peak is at least this many times the unevenness of the part behind it.
_OVER_CLUTTER = 5.0
# An even slope hides less than a ridge or an edge does.
_SLOPE_WEIGHT = 0.3
_GAP = 2
_SHAPE_TRIES = 24
_PLACE_TRIES = 40


@dataclass(frozen=True, eq=False)
class Defect:
    """One labelled defect.

    Attributes:
        label: One of `DEFECT_KINDS`.
        outline: A simple polygon inside the image, N x 2 as x, y, rounded to 2 decimals.
            Coordinates are continuous and zero-based: pixel (0, 0) covers [0, 1] x [0, 1].
        thickness: The millimetres of sound metal at that place.
    """

    label: str
    outline: NDArray[np.float64]
    thickness: float


@dataclass(frozen=True, eq=False)
class Part:
    """A sound part in the beam.

    Attributes:
        grid: The cells of ``thickness`` and ``primary``.
        thickness: Millimetres of metal per cell.
        primary: The grey level per cell from unscattered photons.
        exposure: The settings that it was taken with.
    """

    grid: Grid
    thickness: Field
    primary: Field
    exposure: Exposure


def add_defects(
    mean: Field,
    part: Part,
    labels: Sequence[str],
    *,
    extents: tuple[float, float] | None,
    contrast_to_noise: tuple[float, float],
    rng: np.random.Generator,
) -> list[Defect]:
    """Cast the shadows of defects into a noiseless image, in place.

    Args:
        mean: The part's mean grey level per pixel.
        part: What lies in the beam.
        labels: The kind of each defect.
        extents: The range of lengths in pixels, or None to suit each kind and the image.
        contrast_to_noise: The range of peak contrasts, in deviations of one pixel's noise.
        rng: The source of randomness.

    Returns:
        The defects, up to the first for which there was no room.
    """
    cells = np.flatnonzero(part.thickness >= _MIN_THICKNESS)
    defects: list[Defect] = []
    taken: list[_Box] = []
    for label in labels if cells.size else ():
        low, high = extents or _default_extents(label, part.grid)
        extent = math.exp(rng.uniform(math.log(low), math.log(high)))
        strength = rng.uniform(*contrast_to_noise)
        for attempt in range(_SHAPE_TRIES):
            # Rather a stronger defect than none, where the whole part is too uneven for this one.
            strengths = strength, strength * 2**attempt
            shape = draw_shape(label, extent, part.exposure.blur, rng)
            box = _place(mean, part, shape, strengths, rng.choice(cells, _PLACE_TRIES), taken, rng)
            if box is not None:
                break
            # A size that the caller chose is kept to; our own gives way as a last resort.
            desperate = extents is None and attempt >= _SHAPE_TRIES // 3
            extent = max(_LEAST_EXTENT if desperate else low, extent * 0.85)
        else:
            break
        taken.append(box)
        outline = np.round(shape.outline + np.array([box.left, box.top]), 2)
        thickness = np.average(part.grid.window(part.thickness, *box.slices), weights=shape.depth)
        defects.append(Defect(label, outline, float(thickness)))
    return defects


@dataclass(frozen=True)
class _Box:
    left: int
    top: int
    right: int
    bottom: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def is_near(self, other: "_Box") -> bool:
        apart_x = max(self.left - other.right, other.left - self.right)
        apart_y = max(self.top - other.bottom, other.top - self.bottom)
        return max(apart_x, apart_y) < _GAP


def _default_extents(label: str, grid: Grid) -> tuple[float, float]:
    (low, high), (least_low, least_high) = _EXTENTS[label]
    scale = math.sqrt(grid.width * grid.height) / 2048
    return max(low * scale, least_low), max(high * scale, least_high)


def _place(
    mean: Field,
    part: Part,
    shape: Shadow,
    strengths: tuple[float, float],
    cells: NDArray[np.intp],
    taken: Sequence[_Box],
    rng: np.random.Generator,
) -> _Box | None:
    """Put a shape into ``mean`` at the first of the cells that suits it, if any does."""
    grid = part.grid
    height, width = shape.depth.shape
    if width > grid.width or height > grid.height:
        return None
    for cell in cells.tolist():
        row, column = divmod(cell, grid.shape[1])
        left = int((column + rng.random()) * grid.step) - width // 2
        top = int((row + rng.random()) * grid.step) - height // 2
        box = _Box(left, top, left + width, top + height)
        if min(left, top) < 0 or box.right > grid.width or box.bottom > grid.height:
            continue
        if any(box.is_near(other) for other in taken):
            continue
        change = _shadow(mean[box.slices], part, box, shape, strengths)
        if change is not None:
            mean[box.slices] += change
            return box
    return None


def _shadow(
    behind: Field, part: Part, box: _Box, shape: Shadow, strengths: tuple[float, float]
) -> Field | None:
    """Return the change in grey levels that a shape makes, or None where it would not show.

    ``strengths`` are the peak contrast that is wanted and the most allowed, in noise deviations.
    """
    covered = shape.depth > 0
    wall = float(part.grid.window(part.thickness, *box.slices)[covered].min())
    if wall < _MIN_THICKNESS:
        return None
    noise = part.exposure.noise(float(np.average(behind, weights=shape.depth)))
    contrast = max(strengths[0] * noise, _OVER_CLUTTER * _clutter(behind, covered))
    if contrast > strengths[1] * noise:
        return None

    # A cavity of depth d multiplies the unscattered beam by exp(mu d); solve that for d.
    primary = part.grid.window(part.primary, *box.slices)
    share = contrast / float(primary[covered].mean())
    if shape.dense:
        share = -share
    if share <= -0.9:
        return None
    exponent = math.log1p(share)
    if exponent > part.exposure.attenuation * wall * _MAX_DEPTH_SHARE:
        return None
    return np.asarray(primary * np.expm1(exponent * shape.depth), np.float32)


def _clutter(behind: Field, covered: NDArray[np.bool_]) -> float:
    """Return how uneven the covered pixels are, in grey levels."""
    rows, columns = np.nonzero(covered)
    residue = behind[covered].astype(np.float64)
    residue -= residue.mean()
    with_slope = float(residue.std())
    x, y = columns - columns.mean(), rows - rows.mean()
    y -= x * ((x * y).sum() / (x * x).sum())
    for axis in (x, y):
        residue -= axis * ((residue * axis).sum() / (axis * axis).sum())
    return max(float(residue.std()), _SLOPE_WEIGHT * with_slope)
