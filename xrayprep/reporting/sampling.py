"""The report's bounded pixel work: which defects to look at, and one decode of each image."""

from __future__ import annotations

import itertools
import random
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from xrayprep.dataset.model import Annotation, Sample
from xrayprep.findings import Finding
from xrayprep.images.pixels import Pixels
from xrayprep.loading.pixels import sample_pixels
from xrayprep.parallel.runner import Runner
from xrayprep.reporting.contrast import contrast_to_noise
from xrayprep.reporting.previews import Preview, close_up, thumbnail

MAX_IMAGES = 300
MAX_PER_CLASS = 100


class Roi(NamedTuple):
    """A region of interest: a defect, by its position in its sample, or with None the image."""

    sample: Sample
    position: int | None = None

    @property
    def defect(self) -> Annotation | None:
        """The defect, if it is one."""
        return None if self.position is None else self.sample.defects[self.position]

    @property
    def key(self) -> Hashable:
        """What tells it from others; two label files may name one image."""
        return self.sample.path, self.sample.label_path, self.position


class Crop(NamedTuple):
    """A region's picture, and a defect's contrast-to-noise ratio."""

    preview: Preview
    cnr: float | None = None


def crop_all(rois: Iterable[Roi], encoding: str | None, runner: Runner) -> dict[Hashable, Crop]:
    """Return the regions' crops by key, decoding each image once."""
    images: dict[Path, list[Roi]] = {}
    for roi in rois:
        images.setdefault(roi.sample.path, []).append(roi)

    def crop_image(wanted: list[Roi]) -> dict[Hashable, Crop]:
        pixels = sample_pixels(wanted[0].sample, encoding)
        return {roi.key: _crop(pixels, roi) for roi in wanted}

    results = runner.map("report", crop_image, list(images.values()))
    # Validation has already reported an image that cannot be decoded.
    return {k: v for each in results if not isinstance(each, Finding) for k, v in each.items()}


def _crop(pixels: Pixels, roi: Roi) -> Crop:
    if not (defect := roi.defect):
        return Crop(thumbnail(pixels))
    others = (*roi.sample.defects, *roi.sample.reserved)
    return Crop(close_up(pixels, defect), contrast_to_noise(pixels, defect, others))


def choose_defects(samples: Sequence[Sample], classes: Sequence[str], seed: int) -> list[Roi]:
    """Return a uniform random sample of each class's defects, from at most `MAX_IMAGES` images.

    The classes take turns, so that a rare one is measured as well as a common one.
    """
    everything: dict[str, list[Roi]] = {name: [] for name in classes}
    for sample in samples:
        for position, label in enumerate(sample.labels):
            if label in everything:
                everything[label].append(Roi(sample, position))
    rng = random.Random(seed)
    drawn = [rng.sample(rois, min(len(rois), MAX_PER_CLASS)) for rois in everything.values()]
    chosen: list[Roi] = []
    images: set[Path] = set()
    for roi in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*drawn))):
        images.add(roi.sample.path)
        if len(images) > MAX_IMAGES:
            # Going on with only the images in hand would favour those with many defects.
            break
        chosen.append(roi)
    return chosen
