"""Putting labelled defects into a real radiograph, or a window of one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep.images.pixels import Pixels
from xrayprep.simulation.canvas import Canvas
from xrayprep.simulation.fields import Field
from xrayprep.simulation.habits import Habits
from xrayprep.simulation.outlines import Points, trace
from xrayprep.simulation.specimens import pose
from xrayprep.simulation.synthetic import draw_defect, draw_exactly, finish

_SHAPE_TRIES = 3
# Any detector blurs by this much, in its own pixels.
_PIXEL_BLUR = 0.5
_LEAST_LENGTH = 3.0
# The share of small defects that have another beside them, as pores do in a cluster.
_CLUSTERED = 0.15
_CLUSTERED_SIDE = 28


@dataclass(frozen=True, eq=False)
class Planted:
    """An image with new defects. Every attribute but ``pixels`` has one entry for each.

    Attributes:
        pixels: A copy of the image, of the same type.
        boxes: N x 4 as left, top, right, bottom, drawn the way the dataset's are.
        labels: Class indices.
        outlines: Polygons at a fifth of each defect's peak, each M x 2 as x, y.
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
    count: int | None = None,
    moved_share: float = 0.5,
    scale: float = 1.0,
    spacing: float = 100.0,
    length: float | None = None,
    contrast_to_noise: tuple[float, float] | None = None,
) -> Planted:
    """Put defects into the metal of a radiograph; fewer if they would not show or find no room.

    Args:
        pixels: Grey, H x W, integers or floats from 0 to 1, as bright as the images that
            ``habits`` were learnt from. It is not changed.
        boxes: What to keep clear of, N x 4 as left, top, right, bottom.
        habits: From `learn_habits`.
        rng: The source of randomness.
        count: The most defects to add; by default one for each square of metal.
        moved_share: The share that are real ones moved here, if ``habits`` has both sorts.
        scale: The factor by which the image was resized since ``habits`` were learnt.
        spacing: The side of those squares in pixels.
        length: Plant only synthetic defects whose outlines are this many of these pixels long.
            None is shorter than the image's blur makes a point, which is 3 to 4 pixels.
        contrast_to_noise: The range of a defect's peak, in deviations of a pixel's noise at its
            place, whether or not it then shows. By default, from barely visible to glaring.
    """
    if (count or 0) < 0 or not 0 <= moved_share <= 1 or not 0 < scale < math.inf:
        raise UsageError("count must be at least 0, moved_share from 0 to 1, and scale above 0")
    if not all(0 < each < math.inf for each in (spacing, *(contrast_to_noise or ()))) or (
        length is not None and not 0 < length < math.inf
    ):
        raise UsageError("spacing, length and contrast_to_noise must be above 0")
    canvas = Canvas(pixels, boxes, habits, rng, contrast_to_noise)
    if count is None:
        count = int(canvas.metal_area / spacing**2 + rng.random())
    movable = bool(habits.real) and length is None
    planted: list[tuple[Points, int, Points, bool]] = []
    beside = None
    for _ in range(count if canvas.metal_area and (movable or habits.drawn) else 0):
        real = movable and (rng.random() < moved_share or not habits.drawn)
        for _ in range(_SHAPE_TRIES):
            room = max(pixels.shape)
            shape = (
                _moved(habits, scale, room, rng)
                if real
                else _drawn(habits, scale, room, length, rng)
            )
            if shape is None:
                continue
            box = habits.style.around(shape.outline, scale)
            corner = canvas.place(shape.depth, box, dark=shape.dark, beside=beside)
            beside = None
            if corner is not None:
                planted.append((box + corner * 2, shape.label, shape.outline + corner, real))
                if max(shape.depth.shape) < _CLUSTERED_SIDE * scale and rng.random() < _CLUSTERED:
                    beside = planted[-1][0]
                break
    new, labels, outlines, moved = zip(*planted, strict=True) if planted else ((), (), (), ())
    new_boxes = np.clip(np.reshape(new, (-1, 4)), 0, pixels.shape[::-1] * 2).astype(np.float32)
    return Planted(canvas.pixels, new_boxes, np.array(labels, np.int64), outlines, moved)


class _Shape(NamedTuple):
    depth: Field
    outline: Points
    label: int
    dark: bool


def _moved(habits: Habits, scale: float, room: int, rng: np.random.Generator) -> _Shape | None:
    specimen = habits.real[rng.integers(len(habits.real))]
    if not 1 < min(specimen.depth.shape) * specimen.zoom * scale < room:
        return None
    posed = pose(specimen, scale, rng)
    if not posed.any():
        return None
    depth = finish(posed, _PIXEL_BLUR)
    return _Shape(depth, trace(depth), specimen.label, specimen.dark)


def _drawn(
    habits: Habits, scale: float, room: int, length: float | None, rng: np.random.Generator
) -> _Shape | None:
    odds = np.cumsum([each.odds for each in habits.drawn])
    which, size, unsharp = rng.random(3).tolist()
    sort = habits.drawn[int(odds.searchsorted(which * odds[-1]))]
    # What lies further from the detector is blurred more.
    sigma = max(_PIXEL_BLUR, scale * habits.blur * (0.85 + unsharp**2))
    at = size * (len(sort.lengths) - 1)
    usual = scale * float(np.interp(at, np.arange(len(sort.lengths)), sort.lengths))
    if (length or usual) > room:
        return None
    if length:
        return _Shape(*draw_exactly(sort.kind, length, sigma, rng), sort.label, sort.dark)
    shadow = draw_defect(sort.kind, max(usual, _LEAST_LENGTH), sigma, rng)
    return _Shape(*shadow, sort.label, sort.dark)
