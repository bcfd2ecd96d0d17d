"""Planting defects of stepped sizes into sound frames, for a curve before real flaws exist."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xrayprep import simulation
from xrayprep.dataset import Annotation, annotate, make_shape
from xrayprep.errors import UsageError
from xrayprep.images import Pixels, Spacing
from xrayprep_detector.qualification.units import Size

_STEPS = 12
_FLAWS = 240
"""At least. Few frames are each used several times."""
_PER_FRAME = 4
_LENGTHS = (4.0, 32.0)
_SHORTEST = 3.0
"""Pixels. Blur makes a point this long."""
_CONTRAST_PER_PIXEL = 0.5
"""A larger cavity is also a deeper one."""
_FLAG = "--defect-size"


@dataclass(frozen=True)
class Planting:
    """The defects to plant, in steps from the smallest and faintest to the largest and plainest.

    Attributes:
        sizes: The least and the greatest length, such as `("0.5mm", "4mm")`. A bare number is in
            pixels. By default, 4 to 32 pixels.
        contrast: Their peaks at these two lengths, in deviations of a pixel's noise. By default,
            half the length in pixels.
        kinds: Any of `pore`, `shrinkage`, `crack` and `inclusion`.
        negative: Thick metal is bright, as on film. By default, as each file says.

    Raises:
        UsageError: A value is out of range.
    """

    sizes: tuple[str | float, str | float] | None = None
    contrast: tuple[float, float] | None = None
    kinds: Sequence[str] = ("pore",)
    negative: bool | None = None

    def __post_init__(self) -> None:
        for each in self.sizes or ():
            Size.parse(each, _FLAG)
        if self.contrast and not 0 < self.contrast[0] <= self.contrast[1] < math.inf:
            raise UsageError("--contrast takes two numbers above 0, the smaller first")
        if not self.kinds or set(self.kinds) - set(simulation.DEFECT_KINDS):
            raise UsageError(f"--kind takes {', '.join(simulation.DEFECT_KINDS)}")

    def steps(self, spacing: Spacing | None) -> list[tuple[float, float]]:
        """Return each step's length in pixels and its contrast, or raise `UsageError`."""
        least, most = (_pixels(each, spacing) for each in self.sizes or _LENGTHS)
        if not _SHORTEST <= least < most:
            raise UsageError(
                f"{_FLAG} is {least:.3g} to {most:.3g} pixels here; it must rise, from at least "
                f"{_SHORTEST:g}"
            )
        contrast = self.contrast or (_CONTRAST_PER_PIXEL * least, _CONTRAST_PER_PIXEL * most)
        lengths, peaks = np.geomspace(least, most, _STEPS), np.geomspace(*contrast, _STEPS)
        return list(zip(lengths.tolist(), peaks.tolist(), strict=True))

    def describe(self, spacing: Spacing | None) -> str:
        """Return what is planted, for the report."""
        (least, faintest), *_, (most, plainest) = self.steps(spacing)
        return (
            f"{', '.join(self.kinds)}, in {_STEPS} steps from {least:.3g} to {most:.3g} px long, "
            f"whose peaks rise from {faintest:.3g} to {plainest:.3g} deviations of a pixel's noise"
        )

    def copies(
        self,
        pixels: Pixels,
        spacing: Spacing | None,
        *,
        negative: bool,
        number: int,
        frames: int,
        seed: int,
    ) -> Iterator[tuple[Pixels, tuple[Annotation, ...]]]:
        """Yield copies of the `number`th of some frames, each with a few defects and their labels.

        A defect for which the part has no room is left out.
        """
        negative = negative if self.negative is None else self.negative
        sound = [(pixels, np.zeros((0, 4)), np.zeros(0, np.int64))]
        habits = simulation.learn_habits(
            sound, simulation.DEFECT_KINDS, negative=negative, kinds=self.kinds
        ).for_whole(pixels)
        count, rng = math.ceil(_FLAWS / _PER_FRAME / frames), np.random.default_rng([seed, number])
        # Every copy spans the sizes, so that size is not confounded with the frame.
        steps, stride = self.steps(spacing), _STEPS // _PER_FRAME
        for first in range(number * count, (number + 1) * count):
            copy, boxes, labels = pixels, np.zeros((0, 4), np.float32), []
            for length, peak in steps[first % stride :: stride][::-1]:
                new = simulation.plant(
                    copy, boxes, habits, rng, count=1, length=length, contrast_to_noise=(peak, peak)
                )
                copy, boxes = new.pixels, np.concatenate([boxes, new.boxes])
                for kind, outline in zip(new.labels, new.outlines, strict=True):
                    shape = make_shape("polygon", outline.ravel().tolist())
                    labels.append(annotate(simulation.DEFECT_KINDS[kind], [shape]))
            yield copy, tuple(labels)


def _pixels(given: str | float, spacing: Spacing | None) -> float:
    size = Size.parse(given, _FLAG)
    if spacing is None or size.unit in ("", "px"):
        return size.to("px", _FLAG)
    return size.to("mm", _FLAG) / math.sqrt(spacing.row * spacing.column)
