"""Real defects, cut out of their radiographs to be measured and planted elsewhere."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from xrayprep.images.pixels import Pixels
from xrayprep.simulation.backdrop import Mask, fit_part, shrink, to_unit
from xrayprep.simulation.fields import Field, blur, ramp
from xrayprep.simulation.outlines import OUTLINE_LEVEL, Points

# A specimen is held on about this many cells a side at most, however large the defect.
_CUT_CELLS = 56
# A real defect is smoothed until its peak is this many deviations of its surroundings,
# and is of no use if it never reaches the second figure.
_CLEAN = 9.0
_USABLE = 4.5


@dataclass(frozen=True, eq=False)
class Specimen:
    """A defect's shadow, free of the part that it was in.

    Attributes:
        depth: The logarithm of its ratio to the background, H x W, from 0 to a peak of 1.
        zoom: The image's pixels per cell of ``depth``.
        outline: A polygon round its visible extent, N x 2 as x, y in continuous cells.
        dark: Whether it is darker than its surroundings.
        label: The index of its class.
    """

    depth: Field
    zoom: float
    outline: Points
    dark: bool
    label: int


@dataclass(frozen=True, eq=False)
class Cutting:
    """A real defect, and what was measured on it.

    Attributes:
        specimen: Its shadow.
        sides: The width and height of the box that the dataset drew round it, in pixels.
        background: The grey level behind it, with white at 1.
    """

    specimen: Specimen
    sides: Points
    background: float

    @property
    def extent(self) -> Points:
        """The width and height of what can be seen, in pixels."""
        return np.asarray(np.ptp(self.specimen.outline, axis=0) * self.specimen.zoom)


def cut_out(pixels: Pixels, boxes: Points, index: int, label: int) -> Cutting | None:
    """Separate the defect in one of an image's boxes from the part behind it.

    Returns:
        None if it cannot be told from the noise and from the part's own edges, or is cut by the
        image's border.
    """
    box = boxes[index]
    sides = box[2:] - box[:2]
    size = np.array(pixels.shape[::-1])
    if sides.min() < 2 or box.min() < 1 or (box[2:] > size - 1).any():
        return None
    margin = max(8.0, 0.4 * math.sqrt(sides.prod()))
    left, top = np.maximum(box[:2] - margin, 0).astype(int)
    right, bottom = np.minimum(box[2:] + margin, size).astype(int)
    patch = shrink(to_unit(pixels[top:bottom, left:right]), _CUT_CELLS)
    zoom = max(right - left, bottom - top) / max(patch.shape)
    local = (boxes - (left, top, left, top)) / zoom
    inside = _covered(patch.shape, local[index : index + 1], 0)
    sound = ~_covered(patch.shape, local, 1.5)
    if min(patch.shape) < 8 or not inside.any() or sound.mean() < 0.25:
        return None

    # A loose box holds sound metal too, which pins the background down in a second round.
    others = _covered(patch.shape, np.delete(local, index, axis=0), 1.5) & ~inside
    for _ in range(2):
        background = fit_part(patch, sound)
        found = _spot(patch - background, inside, sound)
        if found is None:
            return None
        signal, support, dark = found
        sound = ~others & (_distance(support) > 3)
    level = float(background[support].mean())
    distance = _distance(support)
    if level <= 0 or (support & ~_covered(patch.shape, local[index : index + 1], 3.5)).any():
        return None
    change = np.maximum(signal, 0) * (1 - ramp(distance, 3.5))
    ratio = 1 + (-change if dark else change) / np.maximum(background, level / 2)
    depth = np.abs(np.log(np.maximum(ratio, 0.05)))
    exponent = float(depth.max())
    if exponent <= 0:
        return None
    x, y, width, height = cv2.boundingRect((depth > 0).astype(np.uint8))
    depth = (depth[y : y + height, x : x + width] / exponent).astype(np.float32)
    rows, columns = np.nonzero(depth >= OUTLINE_LEVEL)
    corners = [np.column_stack([columns + dx, rows + dy]) for dx in (0, 1) for dy in (0, 1)]
    outline = cv2.convexHull(np.concatenate(corners).astype(np.int32))[:, 0].astype(np.float64)
    return Cutting(Specimen(depth, zoom, outline, dark, label), sides, level)


def pose(specimen: Specimen, scale: float, rng: np.random.Generator) -> Field:
    """Turn, mirror, stretch and resize a specimen, and return its depth in pixels."""
    angle, lean, growth, stretch, mirror = rng.random(5).tolist()
    size = specimen.zoom * scale * 1.35 ** (2 * growth - 1)
    stretch = 1.3**stretch
    axes = np.diag([size * stretch, math.copysign(size / stretch, mirror - 0.5)])
    matrix = _turn(angle) @ axes @ _turn(lean)
    depth = specimen.depth
    if size < 0.7:
        depth = blur(depth, 0.4 / size)
    rows, columns = depth.shape
    corners = np.array([[0, 0], [columns, 0], [0, rows], [columns, rows]]) @ matrix.T
    pad = 3 + size
    shift = pad - corners.min(axis=0)
    width, height = (corners.max(axis=0) + shift + pad).astype(int).tolist()
    # OpenCV counts from the centre of a pixel, and outlines from its corner.
    warp = np.column_stack([matrix, shift + matrix.sum(axis=1) / 2 - 0.5])
    posed = np.asarray(cv2.warpAffine(depth, warp, (width, height)), np.float32)
    return blur(posed, 0.35 * size) if size > 1.6 else posed


def _turn(share: float) -> Points:
    cos, sin = math.cos(share * math.tau), math.sin(share * math.tau)
    return np.array([[cos, -sin], [sin, cos]])


def _covered(shape: tuple[int, ...], boxes: Points, margin: float) -> Mask:
    mask = np.zeros(shape, bool)
    grown = np.rint(boxes + np.array([-margin, -margin, margin, margin]))
    for left, top, right, bottom in np.maximum(grown, 0).astype(int).tolist():
        mask[top:bottom, left:right] = True
    return mask


def _distance(mask: Mask) -> Field:
    return np.asarray(cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 5), np.float32)


def _spot(residue: Field, inside: Mask, sound: Mask) -> tuple[Field, Mask, bool] | None:
    """Return a spot's smoothed signal, its support, and whether it is dark."""
    if sound.sum() < 40:
        return None
    best = 0.0, residue, False, 0.0
    for sigma in (0.6, 0.9, 1.3, 1.8, 2.4):
        smooth = blur(residue, sigma)
        spread = float(np.sqrt(np.mean(smooth[sound] ** 2))) + 1e-7
        low, high = float(smooth[inside].min()), float(smooth[inside].max())
        dark = -low > high
        visibility = max(-low, high) / spread
        # More smoothing must pay for the detail that it takes away.
        if visibility > 1.08 * best[0]:
            best = visibility, -smooth if dark else smooth, dark, spread
        if visibility >= _CLEAN:
            break
    visibility, signal, dark, spread = best
    peak = visibility * spread
    # A misplaced edge leaves a bright and a dark lobe side by side; a defect has one sign.
    if visibility < _USABLE or -signal[inside].min() > 0.65 * peak:
        return None
    above = signal > max(OUTLINE_LEVEL * peak, 1.5 * spread)
    _, pieces = cv2.connectedComponents(above.astype(np.uint8))
    seeds = inside & (signal > max(0.45 * peak, 3.5 * spread))
    return signal, np.isin(pieces, pieces[seeds]), dark
