"""The report's bounded pixel work: which defects to look at, and one decode of each image."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from xrayprep.dataset.model import Annotation, Sample
from xrayprep.findings import Finding
from xrayprep.loading.pixels import sample_pixels
from xrayprep.parallel.runner import Runner
from xrayprep.reporting.contrast import contrast_to_noise
from xrayprep.reporting.previews import Preview, close_up, thumbnail

MOST_IMAGES = 300
MOST_PER_CLASS = 100


class Spot(NamedTuple):
    """One of an image's defects, by its position among them, or with None the whole image."""

    sample: Sample
    position: int | None = None

    @property
    def defect(self) -> Annotation | None:
        """The defect, if it is one."""
        return None if self.position is None else self.sample.defects[self.position]

    @property
    def key(self) -> tuple[Path, Path | None, int | None]:
        """What tells it from other spots; two label files may name one image."""
        return self.sample.path, self.sample.label_path, self.position


class View(NamedTuple):
    """What a spot's pixels showed: a picture, and a defect's contrast-to-noise ratio."""

    preview: Preview
    cnr: float | None = None


class Views:
    """The views of some spots, for which each image is decoded once."""

    def __init__(self, spots: Iterable[Spot], encoding: str | None, runner: Runner) -> None:
        images: dict[Path, dict[object, Spot]] = {}
        for spot in spots:
            images.setdefault(spot.sample.path, {})[spot.key] = spot

        def look(wanted: dict[object, Spot]) -> dict[object, View]:
            pixels = sample_pixels(next(iter(wanted.values())).sample, encoding)
            return {
                key: View(thumbnail(pixels))
                if (defect := spot.defect) is None
                else View(
                    close_up(pixels, defect),
                    contrast_to_noise(pixels, defect, spot.sample.defects + spot.sample.reserved),
                )
                for key, spot in wanted.items()
            }

        self._views: dict[object, View] = {}
        for outcome in runner.map("report", look, list(images.values())):
            # Validation has already reported an image that cannot be decoded.
            if not isinstance(outcome, Finding):
                self._views |= outcome

    def get(self, spot: Spot) -> View | None:
        """Return a spot's view, or None if its image cannot be decoded."""
        return self._views.get(spot.key)


def choose_defects(samples: Sequence[Sample], classes: Sequence[str], seed: int) -> list[Spot]:
    """Return a uniform random sample of each class's defects, from at most `MOST_IMAGES` images.

    The classes take turns, so that a rare one is measured as well as a common one.
    """
    everything: dict[str, list[Spot]] = {name: [] for name in classes}
    for sample in samples:
        for position, defect in enumerate(sample.defects):
            if defect.label in everything:
                everything[defect.label].append(Spot(sample, position))
    rng = random.Random(seed)
    drawn = [rng.sample(spots, min(len(spots), MOST_PER_CLASS)) for spots in everything.values()]
    chosen: list[Spot] = []
    images: set[Path] = set()
    for spot in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*drawn))):
        images.add(spot.sample.path)
        if len(images) > MOST_IMAGES:
            # Going on with only the images in hand would favour those with many defects.
            break
        chosen.append(spot)
    return chosen
