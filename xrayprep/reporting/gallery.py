"""The sampled defects by class: their contrast-to-noise ratios, and the ones to show."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xrayprep.reporting.sampling import Crop

_MAX_PICTURES = 160
_PICTURES_PER_CLASS = 12


class SampledDefect(NamedTuple):
    """One sampled defect: its image's path, and its crop at each stage of the dataset."""

    name: str
    size: tuple[float, float]
    crops: tuple[Crop, ...]

    @property
    def ratios(self) -> list[float]:
        """Its ratio at each stage; none unless all are known, so that the stages compare."""
        known = [crop.cnr for crop in self.crops if crop.cnr is not None]
        return known if len(known) == len(self.crops) else []


@dataclass(frozen=True)
class ClassSample:
    """One class's sampled defects.

    Attributes:
        name: The class.
        ratios: The ratios at each stage, of the same defects; empty if none could be measured.
        shown: A few of them, evenly spread from the faintest to the clearest.
    """

    name: str
    ratios: list[tuple[float, ...]]
    shown: list[SampledDefect]

    @property
    def medians(self) -> list[float]:
        """The median ratio at each stage."""
        return [statistics.median(stage) for stage in self.ratios]


def class_samples(by_class: dict[str, list[SampledDefect]]) -> list[ClassSample]:
    """Sum up each class, sharing the gallery's room equally among them."""
    pictures = min(_PICTURES_PER_CLASS, _MAX_PICTURES // max(1, len(by_class)))
    return [
        ClassSample(
            name,
            list(zip(*(each.ratios for each in defects if each.ratios), strict=True)),
            _spread(defects, max(1, pictures // len(defects[0].crops))),
        )
        for name, defects in by_class.items()
        if defects
    ]


def _spread(defects: Sequence[SampledDefect], count: int) -> list[SampledDefect]:
    ordered = sorted(defects, key=lambda each: (not each.ratios, each.ratios))
    measured = sum(bool(each.ratios) for each in ordered)
    if measured <= count:
        return ordered[:count]
    return [ordered[round(rank)] for rank in np.linspace(0, measured - 1, count).tolist()]
