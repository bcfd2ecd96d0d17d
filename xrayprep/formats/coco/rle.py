"""COCO's run-length masks: column by column, starting with a run of zeros."""

from __future__ import annotations

import operator

import numpy as np
from numpy.typing import NDArray


def encode(left: int, top: int, patch: NDArray[np.bool_], width: int, height: int) -> list[int]:
    """Return the run lengths of an image that is empty but for `patch`."""
    padded = np.zeros((patch.shape[1], patch.shape[0] + 2), np.bool_)
    padded[:, 1:-1] = patch.T
    columns, rows = (padded[:, 1:] != padded[:, :-1]).nonzero()
    edges = columns * height + rows + (left * height + top)
    if len(patch) >= height:
        # A run that ends a column and goes on at the top of the next is one run.
        edges, repeats = np.unique(edges, return_counts=True)
        edges = edges[repeats == 1]
    ends = [*edges.tolist(), width * height]
    counts: list[int] = list(map(operator.sub, ends, [0, *ends]))
    return counts if counts[-1] else counts[:-1]


def decode_rle(counts: list[int] | str, width: int, height: int) -> tuple[int, NDArray[np.bool_]]:
    """Return the first column with a set pixel, and the mask from there to the last.

    Raises:
        ValueError: The runs do not add up to the image.
    """
    runs = _unpack(counts) if isinstance(counts, str) else list(counts)
    if sum(runs) != width * height or min(runs, default=-1) < 0:
        raise ValueError(f"its runs do not add up to {width}×{height} pixels")
    left, runs[0] = divmod(runs[0], height)
    if len(runs) % 2 and len(runs) > 1:
        runs[-1] %= height
    flat = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    return left, flat.reshape(-1, height).T


def _unpack(text: str) -> list[int]:
    """Read the compressed form: signed numbers in 5-bit groups, least significant first."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - ord("0")
        if not 0 <= group < 64 or shift > 60:
            raise ValueError("its `counts` text is damaged")
        value |= (group & 0b11111) << shift
        shift += 5
        if group & 0b100000:
            continue
        if group & 0b10000:
            value -= 1 << shift
        # From the fourth on, a number is the difference from the last run of its colour.
        runs.append(value + runs[-2] if len(runs) > 2 else value)
        value = shift = 0
    return runs
