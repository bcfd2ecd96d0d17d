"""Choosing the random flips and shifts of an image's copies."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

from xrayprep.dataset.model import Sample
from xrayprep.errors import UsageError
from xrayprep.geometry import Transform, transform_box

_TRIES = 64


@dataclass(frozen=True)
class Augmentation:
    """How copies differ from their source.

    Attributes:
        copies: Copies of each image, besides the original.
        max_shift: The longest shift, as a share of each side.
        flips: Mirror left and right, and top and bottom.
        quarter_turns: Also turn by multiples of 90 degrees.
    """

    copies: int = 2
    max_shift: float = 0.1
    flips: bool = True
    quarter_turns: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.copies <= 1000:
            raise UsageError(f"--copies must be from 0 to 1000, not {self.copies}")
        if not 0 <= self.max_shift <= 0.5:
            raise UsageError(f"--max-shift must be from 0 to 0.5, not {self.max_shift}")

    @property
    def orientations(self) -> list[Transform]:
        """The allowed turns and flips, starting with none."""
        both = (False, True)
        every = [Transform(t, x, y) for t in both for x in both for y in both]
        if self.flips:
            return [each for each in every if self.quarter_turns or not each.transpose]
        turns = [each for each in every if not (each.transpose + each.flip_x + each.flip_y) % 2]
        return turns if self.quarter_turns else turns[:1]


def draw_transforms(sample: Sample, augmentation: Augmentation, seed: int) -> list[Transform]:
    """Return distinct moves for a sample's copies, which depend only on its name and the seed.

    Each copy gets a different flip while there are unused ones. Shifts keep every defect whole;
    only when that leaves no new copy is a defect cut, and its visible part stays labelled.
    Fewer come back only if the image allows no more.
    """
    rng = random.Random(f"{seed}:{sample.name}")
    upright, *others = augmentation.orientations
    rng.shuffle(others)
    orientations = [*others, upright]
    chosen = {Transform(): None}
    for number in range(augmentation.copies):
        for attempt in range(2 * _TRIES):
            orientation = orientations[(number + attempt) % len(orientations)]
            move = _shifted(orientation, sample, augmentation, rng, keep_whole=attempt < _TRIES)
            if move not in chosen:
                chosen[move] = None
                break
    return list(chosen)[1:]


def _shifted(
    orientation: Transform,
    sample: Sample,
    augmentation: Augmentation,
    rng: random.Random,
    *,
    keep_whole: bool,
) -> Transform:
    size = sample.width, sample.height
    boxes = [transform_box(each.box, orientation, *size) for each in sample.defects if keep_whole]
    shift = []
    for axis, side in enumerate(orientation.size_after(*size)):
        reach = int(side * augmentation.max_shift)
        lowest = max([-reach, *(math.ceil(-box[axis]) for box in boxes)])
        highest = min([reach, *(math.floor(side - box[axis + 2]) for box in boxes)])
        shift.append(rng.randint(min(lowest, 0), max(highest, 0)))
    return Transform(
        orientation.transpose, orientation.flip_x, orientation.flip_y, shift[0], shift[1]
    )
