"""Recording what a run's training frames look like, so that `detect` can doubt any other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from xrayprep.dataset import MANIFEST_NAME, Record, Sample, read_manifest
from xrayprep.errors import FileError
from xrayprep.formats import ReadOptions
from xrayprep.loading import decode_sample, sample_bytes
from xrayprep.loading.lineage import on_original
from xrayprep.store import RunOptions
from xrayprep_detector.checkpoints.appearance import Appearance, Reference, measure
from xrayprep_detector.training.image_store import ImageStore

_MOST_FRAMES = 500
_LEAST_FRAMES = 100
_MOST_PIXELS = 4e8
"""Beyond the least number of frames, the pixels that are worth decoding a second time."""

_T = TypeVar("_T")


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


def references(
    store: ImageStore, encoding: str | None, run: RunOptions
) -> tuple[Reference | None, Reference | None]:
    """Return the appearance of the raw frames, and of the enhanced ones at the network's scale.

    Enhancement hides the exposure, so enhanced images are followed back to their raw frames. If
    those are gone, or were corrected on the way, there is no raw reference.
    """
    samples, find = store.samples, record_finder()
    # A turned or cropped copy is nothing that a camera gives.
    real = [at for at, each in enumerate(samples) if "augmented" not in each.provenance]
    real = real or list(range(len(samples)))

    def raw(sample: Sample) -> Appearance | None:
        try:
            if sample.header.recipe:
                record, home = find(sample)
                if record and "correction" in (record.steps or {}):
                    return None
                sample = on_original(sample, record, home, ReadOptions())
            pixels, header = decode_sample(sample, sample_bytes(sample, encoding))
        except FileError:
            return None
        return None if header.recipe else measure(pixels)

    pixels = np.mean([samples[at].width * samples[at].height for at in real])
    count = int(np.clip(_MOST_PIXELS / pixels, _LEAST_FRAMES, _MOST_FRAMES))
    chosen = [samples[at] for at in _spread(real, count)]
    measured = run.runner_for(chosen).map("measure", raw, chosen)
    frames = [each for each in measured if isinstance(each, Appearance)]
    as_taken = Reference.of(frames) if 2 * len(frames) > len(chosen) else None
    if not samples[0].header.recipe:
        return as_taken, None
    return as_taken, Reference.of([store[at].appearance() for at in _spread(real, count)])


def _spread(items: Sequence[_T], count: int) -> list[_T]:
    """Return up to `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[at * len(items) // count] for at in range(count)]
