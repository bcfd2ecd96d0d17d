"""Putting labelled defects into a real radiograph, or a window of one."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep.images.pixels import Pixels, cast_like
from xrayprep.simulation.backdrop import (
    Levels,
    fit_part,
    full_scale,
    levels_of,
    overview,
    roughness,
    shrink,
    to_unit,
)
from xrayprep.simulation.fields import Field, blur
from xrayprep.simulation.habits import Habits
from xrayprep.simulation.shapes import OUTLINE_LEVEL
from xrayprep.simulation.specimens import Points, pose

_SHAPE_TRIES = 3
_PLACE_TRIES = 6
# The surroundings of a place are judged on at most this many cells a side.
_SITE_CELLS = 32
# A defect's peak is at least this many grey steps, and this many deviations of a pixel's noise.
_LEAST_STEPS = 4.0
_LEAST_OVER_NOISE = 1.6
# On a slope, it is at least this share of the rise across its own width.
_OVER_SLOPE = 0.45
# A place with less than this share of the image's roughness was not exposed: it is padding.
_GRAINLESS = 0.05
_ROW = np.ones((1, 6), np.uint8)


@dataclass(frozen=True, eq=False)
class Planted:
    """An image with new defects. Every attribute but ``pixels`` has one entry for each.

    Attributes:
        pixels: A copy of the image, of the same type.
        boxes: N x 4 as left, top, right, bottom, drawn the way the dataset's are.
        labels: Class indices.
        outlines: Polygons round what can be seen, each M x 2 as x, y.
        moved: Whether each is a real defect and not a synthetic one.
    """

    pixels: Pixels
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    outlines: tuple[Points, ...]
    moved: tuple[bool, ...]


def plant(
    pixels: Pixels,
    boxes: NDArray[np.floating],
    habits: Habits,
    rng: np.random.Generator,
    *,
    count: int,
    moved_share: float = 0.5,
    scale: float = 1.0,
) -> Planted:
    """Put defects into the metal of a radiograph; fewer if they would not show or find no room.

    Args:
        pixels: Grey, H x W, integers or floats from 0 to 1, as bright as the images that
            ``habits`` were learnt from. It is not changed.
        boxes: What to keep clear of, N x 4 as left, top, right, bottom.
        habits: From `learn_habits`.
        rng: The source of randomness.
        count: The most defects to add.
        moved_share: The share that are real ones moved here, if ``habits`` has both sorts.
        scale: The factor by which the image was resized since ``habits`` were learnt.
    """
    if count < 0 or not 0 <= moved_share <= 1 or not 0 < scale < math.inf:
        raise UsageError("count must be at least 0, moved_share from 0 to 1, and scale above 0")
    canvas = _Canvas(pixels, boxes, habits, scale, rng)
    first = len(canvas.taken)
    labels, outlines, moved = [], [], []
    for _ in range(count if canvas.sites.size and (habits.real or habits.drawn) else 0):
        real = bool(habits.real) and (rng.random() < moved_share or not habits.drawn)
        stock = habits.real if real else habits.drawn
        for _ in range(_SHAPE_TRIES):
            specimen = stock[rng.integers(len(stock))]
            if min(specimen.depth.shape) * specimen.zoom * scale > min(pixels.shape):
                continue
            outline = canvas.place(*pose(specimen, scale, rng), dark=specimen.dark)
            if outline is not None:
                labels.append(specimen.label)
                outlines.append(outline)
                moved.append(real)
                break
    new = np.array(canvas.taken[first:], np.float32).reshape(-1, 4)
    return Planted(canvas.pixels, new, np.array(labels, np.int64), tuple(outlines), tuple(moved))


class _Canvas:
    """A copy of an image, with the places in it that are metal and the boxes that are taken."""

    def __init__(
        self,
        pixels: Pixels,
        boxes: NDArray[np.floating],
        habits: Habits,
        scale: float,
        rng: np.random.Generator,
    ) -> None:
        self.full_scale = full_scale(pixels)
        self.pixels = pixels.copy()
        self.taken: list[list[float]] = np.reshape(boxes, (-1, 4)).tolist()
        self.habits, self.scale, self.rng = habits, scale, rng
        cells, self.stride = overview(pixels)
        # Whatever is clearly darker than something else is behind metal. A window that shows
        # nothing brighter is judged by the dataset's images; likewise at the dark end.
        own = levels_of(cells)
        usual = habits.levels or own
        self.levels = Levels(min(own.dark, usual.dark), max(own.bright, usual.bright))
        low, high = self.metal = self.levels.metal(negative=habits.negative)
        self.sites = np.flatnonzero((cells > low) & (cells < high))
        self.columns = cells.shape[1]
        self.least_noise = _GRAINLESS * roughness(pixels, self.stride)
        if pixels.itemsize > 1 and pixels.dtype.kind != "f":
            # Most of the image may be padding, whose only grain is that of rounding.
            self.least_noise = max(self.least_noise, 0.5 / self.full_scale)

    def place(self, depth: Field, outline: Points, *, dark: bool) -> Points | None:
        """Cast a shadow at the first of a few places that suits it, and return its outline."""
        height, width = depth.shape
        rows, columns = self.pixels.shape
        if not depth.size or height > rows or width > columns:
            return None
        box = self.habits.style.around(outline, self.scale)
        claim = np.minimum(box[:2], 0).tolist() + np.maximum(box[2:], (width, height)).tolist()
        faint, plain = self.habits.visibility
        visibility = faint * (plain / faint) ** self.rng.random()
        for site, across, down in self.rng.random((_PLACE_TRIES, 3)).tolist():
            row, column = divmod(int(self.sites[int(site * self.sites.size)]), self.columns)
            left = min(max(int((column + across) * self.stride - width / 2), 0), columns - width)
            top = min(max(int((row + down) * self.stride - height / 2), 0), rows - height)
            if any(
                claim[0] + left < other[2]
                and other[0] < claim[2] + left
                and claim[1] + top < other[3]
                and other[1] < claim[3] + top
                for other in self.taken
            ):
                continue
            if self._cast(depth, left, top, visibility, dark=dark):
                size = (columns, rows)
                self.taken.append(np.clip(box + (left, top) * 2, 0, size * 2).tolist())
                return np.asarray(np.clip(outline + np.array([left, top]), 0, size))
        return None

    def _cast(self, depth: Field, left: int, top: int, visibility: float, *, dark: bool) -> bool:
        """Multiply the intensity by ``exp(k * depth)``, if some likely k makes that show."""
        height, width = depth.shape
        pad = 4 + min(height, width) // 4
        x, y = min(pad, left), min(pad, top)
        around = to_unit(self.pixels[top - y : top + height + pad, left - x : left + width + pad])
        here = slice(y, y + height), slice(x, x + width)
        smooth = blur(around, 1.2)
        covered = depth >= OUTLINE_LEVEL * depth.max()
        behind = smooth[here][covered]
        low, high = self.metal
        black, white = self.levels.dark, self.levels.bright
        level = float(behind.mean())
        # Its rim may come closer to the air and the surround than its middle: defects hug edges.
        if not max(low, 0) < level < high:
            return False
        if behind.min() <= (low + 3 * black) / 4 or behind.max() >= (high + white) / 2:
            return False
        grain = around - smooth
        noise = 1.25 * float(np.abs(grain).mean())
        own_noise = 1.25 * float(np.abs(grain[here][covered]).mean())
        if min(noise, own_noise) < self.least_noise or _has_lettering(around):
            return False

        # Thick metal stands further from the detector and scatters more.
        thickness = (level - black if self.habits.negative else white - level) / (white - black)
        depth = blur(depth, self.scale * (0.3 + 0.45 * thickness**2))
        depth /= depth.max()
        unit, floor = _masking(around, depth, self.habits.step)
        floor = max(floor, _LEAST_OVER_NOISE * noise, _LEAST_STEPS * self.habits.step)
        # No cavity lets more through than no metal at all.
        most = self.habits.exponent
        room = (
            min(-level * math.expm1(-most), level - black)
            if dark
            else min(level * math.expm1(most), white - level)
        )
        faint = self.habits.visibility[0]
        least = max(faint * unit, floor)
        if not 0 < least <= room:
            return False
        # Where the part itself calls for a strong defect, a multiple of that would be glaring.
        contrast = min(max(visibility * unit, floor * math.sqrt(visibility / faint)), room)
        exponent = math.log1p((-contrast if dark else contrast) / level)

        # Photon noise grows with the root of the intensity, so by half as much.
        old = around[here]
        new = old + (old - grain[here] / 2) * np.expm1(exponent * depth)
        np.clip(new, np.minimum(old, black), np.maximum(old, white), out=new)
        target = self.pixels[top : top + height, left : left + width]
        change = (new - old) * self.full_scale
        if target.dtype.kind != "f":
            # Rounding at random leaves no contour lines in a smooth image.
            change = np.floor(change + self.rng.random(change.shape, np.float32) * 0.999)
        target[:] = cast_like(target + change, target.dtype)
        return True


def _has_lettering(patch: Field) -> bool:
    """Whether a patch has steps as sharp as burnt-in text has. What the beam draws is blurred."""
    # Along rows only: the two fields of a video frame differ sharply where the part moved.
    jumps = np.abs(patch[:, 1:] - patch[:, :-1])
    noisy = jumps[jumps > 0]
    if not noisy.size:
        return False
    middle = noisy.size // 2
    large = jumps > 10 * np.partition(noisy, middle)[middle]
    if not large.any():
        return False
    swing = cv2.morphologyEx(patch, cv2.MORPH_GRADIENT, _ROW)[:, 1:]
    return bool((large & (jumps > 0.7 * swing)).any())


def _masking(around: Field, depth: Field, step: float) -> tuple[float, float]:
    """Return the peaks at which a shadow equals the clutter round it, and shows on the slope."""
    small = shrink(around, _SITE_CELLS)
    if min(small.shape) < 4:
        return math.inf, math.inf
    zoom = max(around.shape) / max(small.shape)
    # Area over outline length: the half width of a line, or the radius of a spot, roughly.
    rim = float(np.abs(cv2.Sobel(depth, -1, 1, 0)).sum() + np.abs(cv2.Sobel(depth, -1, 0, 1)).sum())
    radius = 20 * float(depth.sum()) / rim
    sigma = min(max(0.5 * radius / zoom, 0.6), 2.4)
    part = fit_part(small)
    clutter = max(float(blur(small - part, sigma).std()), 0.25 * step)
    kept = float(blur(shrink(depth, max(2, round(max(depth.shape) / zoom))), sigma).max())
    rows, columns = part.shape
    middle = part[rows // 4 : rows - rows // 4, columns // 4 : columns - columns // 4]
    slope = float(np.ptp(middle)) / (zoom * max(middle.shape))
    # The eye follows a line or a sponge over its whole length, so each piece may be fainter.
    pieces = max(1.0, float(depth.sum()) / (math.pi * radius**2))
    return clutter / kept / pieces**0.2, _OVER_SLOPE * slope * 2 * radius
