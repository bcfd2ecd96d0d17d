"""Counting a dataset's images and defects."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.dataset.packed import defect_areas
from xrayprep.errors import counted
from xrayprep.splitting.parts import is_part

SIZES = ("small", "medium", "large")
_SMALL_UP_TO = 32**2
_LARGE_FROM = 64**2


class Spread(msgspec.Struct, frozen=True):
    """Areas in square pixels."""

    min: float
    median: float
    mean: float
    max: float
    total: float


class ClassStats(msgspec.Struct, frozen=True):
    """One class: its defects, the images that show it, and how large the defects are."""

    annotations: int
    images: int
    sizes: dict[str, int]
    area: Spread | None


class Counts(msgspec.Struct, frozen=True):
    """Images and defects in a split or a group."""

    images: int
    annotations: int
    sound: int
    unlabelled: int
    classes: dict[str, int]


class Stats(Counts, frozen=True):
    """A whole dataset. Sizes and areas are those of the outlines, as in COCO.

    Attributes:
        format: The label format.
        image_sizes: Images by `WIDTHxHEIGHT`.
        bit_depths: Images by bits per sample.
        polarities: Images by how their grey levels run, such as `thick metal bright`.
        sizes: Defects by `small`, `medium` and `large`.
        area: All defects' areas.
        by_class: Each class.
        splits: Each split.
        groups: Each recorded part, and each source of several images.
    """

    format: str | None
    image_sizes: dict[str, int]
    bit_depths: dict[str, int]
    polarities: dict[str, int]
    sizes: dict[str, int]
    area: Spread | None
    by_class: dict[str, ClassStats]
    splits: dict[str, Counts]
    groups: dict[str, Counts]

    def __repr__(self) -> str:
        counts = {"image": self.images, "defect": self.annotations, "class": len(self.classes)}
        return f"<Stats: {', '.join(counted(number, noun) for noun, number in counts.items())}>"


def count(dataset: Dataset) -> Stats:
    """Return a dataset's figures, without decoding any image."""
    samples = dataset.samples
    labels = [sample.labels for sample in samples]
    ids = {name: number for number, name in enumerate(dataset.classes)}
    classes = np.fromiter(map(ids.__getitem__, itertools.chain.from_iterable(labels)), np.int32)
    all_areas = np.fromiter(defect_areas(samples), float)
    ends = np.bincount(classes, minlength=len(ids)).cumsum()
    class_areas = dict(zip(ids, np.split(all_areas[classes.argsort()], ends), strict=False))
    showing = Counter(itertools.chain.from_iterable(map(set, labels)))
    groups = defaultdict(list)
    for sample in samples:
        source = sample.source.name if sample.source else None
        groups[sample.group if is_part(sample.group) else source].append(sample)
    return Stats(
        **msgspec.structs.asdict(_counts(samples, dataset.classes)),
        format=dataset.format,
        image_sizes=dict(Counter(f"{s.width}x{s.height}" for s in samples).most_common()),
        bit_depths=dict(Counter(str(sample.header.bits) for sample in samples).most_common()),
        polarities=dict(Counter(sample.header.polarity for sample in samples).most_common()),
        sizes=_sizes(all_areas),
        area=_spread(all_areas),
        by_class={
            name: ClassStats(len(values), showing[name], _sizes(values), _spread(values))
            for name, values in class_areas.items()
        },
        splits={
            split: _counts([sample for sample in samples if sample.split == split], dataset.classes)
            for split in dataset.splits
        },
        groups={
            name: _counts(members, ())
            for name, members in sorted((name, members) for name, members in groups.items() if name)
            if len(members) > 1 or is_part(members[0].group)
        },
    )


def _counts(samples: Sequence[Sample], classes: Sequence[str]) -> Counts:
    labels = Counter(itertools.chain.from_iterable(sample.labels for sample in samples))
    return Counts(
        images=len(samples),
        annotations=labels.total(),
        sound=sum(sample.labelled and not sample.annotations for sample in samples),
        unlabelled=sum(not sample.labelled for sample in samples),
        classes=dict.fromkeys(classes, 0) | dict(labels),
    )


def _sizes(values: NDArray[np.float64]) -> dict[str, int]:
    small, large = int((values <= _SMALL_UP_TO).sum()), int((values >= _LARGE_FROM).sum())
    return dict(zip(SIZES, (small, len(values) - small - large, large), strict=True))


def _spread(values: NDArray[np.float64]) -> Spread | None:
    if not len(values):
        return None
    ordered = np.sort(values)
    median = (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2
    figures = (ordered[0], median, ordered.mean(), ordered[-1], ordered.sum())
    return Spread(*(round(float(figure), 2) for figure in figures))
