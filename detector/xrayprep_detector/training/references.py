"""Recording what a run's training frames look like, so that `detect` can doubt any other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean

from xrayprep.dataset import MANIFEST_NAME, Record, Sample, read_manifest
from xrayprep.formats import ReadOptions
from xrayprep.loading import on_original, sample_pixels
from xrayprep.store import RunOptions
from xrayprep_detector.checkpoints.appearance import Appearance, Reference, measure
from xrayprep_detector.training.image_store import ImageStore

_MOST_FRAMES = 500
_LEAST_FRAMES = 100
_MOST_PIXELS = 4e8
"""Beyond the least number of frames, the pixels that are worth decoding the raw ones for."""


def record_finder() -> Callable[[Sample], tuple[Record | None, Path]]:
    """Return a function that gives an image's record, if any, and the folder of its manifest."""
    records = functools.cache(lambda path: read_manifest(path).records if path.is_file() else {})

    def find(sample: Sample) -> tuple[Record | None, Path]:
        for home in sample.path.parents:
            name = sample.path.relative_to(home).as_posix()
            if record := records(home / MANIFEST_NAME).get(name):
                return record, home
        return None, sample.path.parent

    return find


def frames_to_measure(samples: Sequence[Sample]) -> set[Path]:
    """Return the files that stand for all the training images, evenly spaced among them."""
    # A turned or cropped copy is nothing that a camera gives.
    real = [each for each in samples if "augmented" not in each.provenance] or samples
    worth = int(_MOST_PIXELS / mean(each.width * each.height for each in real))
    count = min(max(worth, _LEAST_FRAMES), _MOST_FRAMES, len(real))
    return {real[at * len(real) // count].path for at in range(count)}


def references(store: ImageStore, run: RunOptions) -> tuple[Reference | None, Reference | None]:
    """Return the appearance of the raw frames, and of the enhanced ones at the network's scale.

    Enhancement hides the exposure, so enhanced images are followed back to their raw frames. If
    those are gone, or were corrected on the way, there is no raw reference.
    """
    if not store.appearances:
        return None, None
    own = Reference.of(list(store.appearances.values()))
    if not store.samples[0].header.recipe:
        return own, None
    find = record_finder()

    def raw(sample: Sample) -> Appearance | None:
        record, home = find(sample)
        if record and "correction" in (record.steps or {}):
            return None
        original = on_original(sample, record, home, ReadOptions())
        return None if original.header.recipe else measure(sample_pixels(original))

    chosen = [each for each in store.samples if each.path in store.appearances]
    measured = run.runner_for(chosen).map("measure", raw, chosen)
    frames = [each for each in measured if isinstance(each, Appearance)]
    return (Reference.of(frames) if 2 * len(frames) > len(chosen) else None), own
