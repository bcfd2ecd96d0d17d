"""The numbers behind the charts. Positions are percentages of a plot; the template draws them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset.model import Dataset

Floats = NDArray[np.float64]

_BINS_PER_OCTAVE = 3
_MAX_TICKS = 8
_RATIO_TICKS = (0.1, 0.3, 1, 3, 10, 30, 100)


class Tick(NamedTuple):
    """A label on an axis."""

    at: float
    text: str


class Histogram(NamedTuple):
    """Shares of the defects on a logarithmic axis: for each stage, the height of each bin."""

    stages: list[list[float]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


class PositionMap(NamedTuple):
    """Defect centres on a grid: each cell's column, row and count, and the largest count."""

    columns: int
    rows: int
    cells: list[tuple[int, int, int]]
    most: int


class BoxShapes(NamedTuple):
    """All defects' boxes: (n, 2) sizes in pixels, and (n, 2) centres as shares of the image."""

    sizes: Floats
    centres: Floats


def box_shapes(dataset: Dataset) -> BoxShapes:
    """Return the boxes of all of a dataset's defects."""
    rows = [(*each.box, s.width, s.height) for s in dataset.samples for each in s.defects]
    table = np.array(rows, np.float64).reshape(-1, 6)
    starts, ends, frames = table[:, :2], table[:, 2:4], table[:, 4:]
    return BoxShapes(np.maximum(ends - starts, 1e-3), (starts + ends) / 2 / frames)


def size_histogram(stages: Sequence[BoxShapes]) -> Histogram:
    """Return the distribution of the boxes' longer sides."""
    octaves = [np.log2(np.maximum(boxes.sizes.max(axis=1), 1)) for boxes in stages]
    pooled = np.concatenate(octaves)
    low = max(0, math.floor(pooled.min()) - 1)
    high = max(math.ceil(pooled.max()) + 1, low + 4)
    return _histogram(octaves, low, [f"{2**power:,}" for power in range(low, high + 1)])


def aspect_histogram(stages: Sequence[BoxShapes]) -> Histogram:
    """Return the distribution of width over height; the end bins hold all beyond 16."""
    octaves = [np.log2(boxes.sizes[:, 0] / boxes.sizes[:, 1]) for boxes in stages]
    labels = [f"1:{2**-power}" if power < 0 else f"{2**power}:1" for power in range(-4, 5)]
    return _histogram(octaves, -4, [f"≤{labels[0]}", *labels[1:-1], f"≥{labels[-1]}"])


def _histogram(octaves: Sequence[Floats], low: int, labels: Sequence[str]) -> Histogram:
    """Bin base-2 logarithms. Bins are centred on the labelled values, which boxes often have."""
    count = (len(labels) - 1) * _BINS_PER_OCTAVE + 1
    shares = []
    for values in octaves:
        bins = np.clip(np.rint((values - low) * _BINS_PER_OCTAVE), 0, count - 1).astype(np.intp)
        shares.append(100 * np.bincount(bins, minlength=count) / max(1, len(values)))
    peak = float(np.max(shares))
    step = next(each for each in (1, 2, 5, 10, 20, 25) if peak <= 4 * each)
    top = step * math.ceil(peak / step)
    x_ticks = [
        Tick(100 * (index * _BINS_PER_OCTAVE + 0.5) / count, text)
        for index, text in enumerate(labels)
    ]
    return Histogram(
        [(100 * each / top).tolist() for each in shares],
        x_ticks[:: math.ceil(len(labels) / _MAX_TICKS)],
        [Tick(100 * share / top, f"{share}%") for share in range(0, top + 1, step)],
    )


def position_maps(stages: Sequence[BoxShapes], aspect: float) -> list[PositionMap]:
    """Return each stage's defect centres on one grid, for images `aspect` times as wide as high."""
    aspect = min(max(aspect, 1 / 3), 3)
    side = min(max(math.sqrt(len(stages[0].centres)), 12), 32)
    columns, rows = round(side * min(aspect, 1)), round(side / max(aspect, 1))
    maps = []
    for boxes in stages:
        counts, _ = np.histogramdd(boxes.centres, (columns, rows), ((0, 1), (0, 1)))
        cells = [(x, y, int(counts[x, y])) for x, y in np.argwhere(counts).tolist()]
        maps.append(PositionMap(columns, rows, cells, int(counts.max())))
    return maps


def ratio_position(ratio: float) -> float:
    """Return where a contrast-to-noise ratio lies on its logarithmic axis, or the nearer end."""
    low, high = _RATIO_TICKS[0], _RATIO_TICKS[-1]
    return 100 * math.log(min(max(ratio, low), high) / low) / math.log(high / low)


def ratio_ticks() -> list[Tick]:
    """Return the labels of that axis."""
    return [Tick(ratio_position(value), f"{value:g}") for value in _RATIO_TICKS]
