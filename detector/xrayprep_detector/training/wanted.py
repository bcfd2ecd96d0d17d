"""What a run has to find where no real defect shows it: the classes, kinds and sizes to plant."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from xrayprep.dataset import Annotation, Dataset, Sample, Shape
from xrayprep.errors import FileError, UsageError, near_match
from xrayprep.loading import sample_pixels
from xrayprep.simulation import DEFECT_KINDS, kind_named, learn_habits, plant
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.inspection.measuring import Scale
from xrayprep_detector.training.raw_frames import raw_frame, record_finder
from xrayprep_detector.training.settings import TrainOptions

ANY_DEFECT = "defect"
"""The class of planted defects if neither the data nor the user names one."""

_LEAST_LENGTH = 3
_PROBES = 12
_PLANTED_PER_PROBE = 16
_STAND_INS_PER_IMAGE = 4


def has_defects(samples: Sequence[Sample]) -> bool:
    """Return whether any image has a real defect to learn from; ignored regions are none."""
    return any(not each.crowd for sample in samples for each in sample.defects)


def with_planting(options: TrainOptions, samples: Sequence[Sample]) -> TrainOptions:
    """Return the options with `simulate` on if the training images or other options need it.

    Raises:
        UsageError: The options for planting contradict each other or the images.
    """
    for kind in sorted(set(options.kinds or ()) - set(DEFECT_KINDS)):
        hint = near_match(kind, DEFECT_KINDS)
        raise UsageError(f"no --kind {kind!r}{hint}: choose from {', '.join(DEFECT_KINDS)}")
    if options.pixel_size and not options.defect_size:
        raise UsageError("--pixel-size only converts --defect-size; give both or neither")
    wanted_lengths(options, samples)
    if has_defects(samples) and not (options.kinds or options.defect_size):
        return options
    if options.simulate is False:
        why = "--kind and --defect-size choose planted defects"
        why = why if has_defects(samples) else "no training image has a defect"
        raise UsageError(f"{why}; leave out --no-simulate")
    return replace(options, simulate=True)


def wanted_lengths(options: TrainOptions, samples: Sequence[Sample]) -> tuple[float, float] | None:
    """Return `defect_size` in the images' pixels, wide enough for all their pixel sizes."""
    if not options.defect_size:
        return None
    least, greatest = options.defect_size
    if not 0 < least <= greatest < math.inf:
        raise UsageError("--defect-size takes MIN MAX in millimetres, above 0 and in that order")
    sides = []
    for sample in samples:
        if not (spacing := Scale(options.pixel_size).spacing(sample.header)):
            raise UsageError(
                f"--defect-size is in millimetres, but {sample.path} does not state its pixel "
                "size; pass --pixel-size"
            )
        sides += [spacing.row, spacing.column]
    low, high = least / max(sides), greatest / min(sides)
    room = min(max(sample.width, sample.height) for sample in samples)
    if not _LEAST_LENGTH <= round(low, 6) <= room / 2:
        raise UsageError(
            f"--defect-size: {least:g} mm is {low:.1f} pixels, and the least size must be from "
            f"{_LEAST_LENGTH} pixels ({_LEAST_LENGTH * max(sides):g} mm) to half an image"
        )
    return low, min(high, room)


def classes_for(
    dataset: Dataset, samples: Sequence[Sample], options: TrainOptions, parent: ModelCard | None
) -> tuple[str, ...]:
    """Return the dataset's classes, and after them any that planted defects need."""
    real = has_defects(samples)
    classes = dataset.classes or (parent.classes if parent else ())
    if len(classes) == 1 and not kind_named(classes[0]):
        return classes
    named = set(map(kind_named, classes))
    if options.kinds:
        return (*classes, *(kind for kind in DEFECT_KINDS if kind in set(options.kinds) - named))
    if real or named.intersection(DEFECT_KINDS):
        return classes
    return (*classes, *DEFECT_KINDS) if classes else (ANY_DEFECT,)


def with_stand_ins(
    dataset: Dataset, samples: Sequence[Sample], options: TrainOptions
) -> list[Sample]:
    """Return the training images as a run is planned for them, with boxes like planted defects'.

    They only get these if real defects do not tell the sizes that have to be found.
    """
    if has_defects(samples) and not options.defect_size:
        return list(samples)
    sides = itertools.cycle(_planted_sides(dataset, samples, options))

    def stand_in(sample: Sample, place: int) -> Annotation:
        size = sample.width, sample.height
        own = np.minimum(next(sides), size)
        corner = (size - own) * place / (_STAND_INS_PER_IMAGE - 1)
        left, top, right, bottom = np.concatenate([corner, corner + own]).tolist()
        outline = Shape("polygon", (left, top, right, top, right, bottom, left, bottom))
        return Annotation(dataset.classes[0], (left, top, right, bottom), (outline,))

    return [
        replace(
            sample,
            annotations=(
                *(each for each in sample.defects if not each.crowd),
                *(stand_in(sample, place) for place in range(_STAND_INS_PER_IMAGE)),
            ),
        )
        for sample in samples
    ]


def _planted_sides(
    dataset: Dataset, samples: Sequence[Sample], options: TrainOptions
) -> list[list[float]]:
    """Return the widths and heights of boxes that are planted in a few of the images."""
    frames, find = [], record_finder()
    for sample in samples[:: math.ceil(len(samples) / _PROBES)]:
        # Bad files are named when all are read.
        with contextlib.suppress(FileError):
            frames.append(sample_pixels(raw_frame(sample, find).sample, dataset.encoding))
    boxes, labels = np.zeros((0, 4)), np.zeros(0, np.int64)
    habits = learn_habits(
        ((frame, boxes, labels) for frame in frames),
        dataset.classes,
        negative=bool(options.negative or samples[0].header.negative),
        kinds=options.kinds or DEFECT_KINDS,
        lengths=wanted_lengths(options, samples),
    )
    rng, sides = np.random.default_rng(0), []
    for frame in frames:
        new = plant(frame, boxes, habits.for_whole(frame), rng, count=_PLANTED_PER_PROBE).boxes
        sides += (new[:, 2:] - new[:, :2]).tolist()
    # Planted defects lie at any angle.
    return [turned for each in sides for turned in (each, each[::-1])] or [[16.0, 16.0]]
