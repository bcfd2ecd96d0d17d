"""Recording what a run's training frames look like, so that `detect` can doubt any other."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from xrayprep.dataset import Sample
from xrayprep.loading import sample_pixels
from xrayprep.store import RunOptions
from xrayprep_detector.checkpoints.appearance import Appearance, Reference, measure
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.raw_frames import raw_frame, record_finder

_MOST_FRAMES = 500
_LEAST_FRAMES = 100
_MOST_PIXELS = 4e8
"""Beyond the least number of frames, the pixels that are worth decoding the raw ones for."""


def frames_to_measure(samples: Sequence[Sample]) -> set[Path]:
    """Return the files that stand for all the training images, evenly spaced among them."""
    # A turned or cropped copy is nothing that a camera gives.
    real = [each for each in samples if "augmented" not in each.provenance] or samples
    worth = int(_MOST_PIXELS / mean(each.width * each.height for each in real))
    count = min(max(worth, _LEAST_FRAMES), _MOST_FRAMES, len(real))
    return {real[at * len(real) // count].path for at in range(count)}


def were_corrected(samples: Sequence[Sample]) -> bool:
    """Return whether xrayprep corrected all these frames, on reading or on enhancing them."""
    find = record_finder()

    def corrected(sample: Sample) -> bool:
        record = find(sample)[0] if sample.header.recipe else None
        return bool(sample.header.correction or (record and "correction" in (record.steps or ())))

    real = [each for each in samples if "augmented" not in each.provenance] or samples
    return all(map(corrected, real))


def references(store: ImageStore, run: RunOptions) -> tuple[Reference | None, Reference | None]:
    """Return the appearance of the raw frames, and of the enhanced ones at the network's scale.

    Enhancement hides the exposure, so enhanced images are followed back to their raw frames. If
    those are gone, or the calibration that corrected them is, there is no raw reference.
    """
    if not store.appearances:
        return None, None
    own = Reference.of(list(store.appearances.values()))
    if not store.samples[0].header.recipe:
        return own, None
    find = record_finder()

    def raw(sample: Sample) -> Appearance:
        return measure(sample_pixels(raw_frame(sample, find).sample))

    chosen = [each for each in store.samples if each.path in store.appearances]
    measured = run.runner_for(chosen).map("measure", raw, chosen)
    frames = [each for each in measured if isinstance(each, Appearance)]
    return (Reference.of(frames) if 2 * len(frames) > len(chosen) else None), own
