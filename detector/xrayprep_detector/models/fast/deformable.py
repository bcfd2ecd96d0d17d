# mypy: allow-untyped-defs, allow-untyped-calls
"""Deformable attention as one projection and one kernel.

A vector holds all the points of one head. A task is a query of one image.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.deim.deformable import DeformableAttention, Memory
from xrayprep_detector.models.fast.packed import PackedLinear
from xrayprep_detector.models.kernels.launch import kernel, launch
from xrayprep_detector.models.kernels.sampling import point_levels
from xrayprep_detector.models.kernels.simd import (
    LANES,
    above,
    exp,
    largest,
    load,
    maximum,
    scratch,
    store,
    total,
    zeros,
)

_NEVER = -1e4  # The logit of a lane without a point.
_ROUNDING = 1.5 * 2**23  # Adding this leaves no fraction in a float32.


@kernel
def _at_most(x, limit):
    return zeros() - maximum(zeros() - limit, zeros() - x)


@kernel
def _neighbours(fraction, size):
    """Return the two pixels around each position, and their shares; outside there is no share."""
    position = _at_most(maximum(zeros() - 1, fraction * size - 0.5), size)  # NaN becomes -1.
    low = (position - 0.5 + _ROUNDING) - _ROUNDING
    high, rest, outside = low + 1, position - low, zeros() - 1
    low_share = (1 - rest) * above(low, outside) * above(size, low)
    high_share = rest * above(high, outside) * above(size, high)
    low, high = (
        _at_most(maximum(zeros(), low), size - 1),
        _at_most(maximum(zeros(), high), size - 1),
    )
    return (low, high), (low_share, high_share)


@kernel
def _look(first, last, tokens, levels, points, asked, boxes, out):
    _, length, channels = tokens.shape
    queries, heads = asked.shape[1], asked.shape[2] // (3 * LANES)
    vectors = channels // heads // LANES
    start, height, width = load(levels, 0), load(levels, 1), load(levels, 2)
    places, shares = scratch(4 * heads), scratch(4 * heads)
    for task in range(first, last):
        image, query = divmod(task, queries)
        for head in range(heads):
            here = 3 * (task * heads + head)
            x = load(asked, here) * boxes[image, query, 2] + boxes[image, query, 0]
            y = load(asked, here + 1) * boxes[image, query, 3] + boxes[image, query, 1]
            weight = exp(load(asked, here + 2) - largest(load(asked, here + 2)))
            weight = weight / total(weight)
            (columns, across), (rows, down) = _neighbours(x, width), _neighbours(y, height)
            for corner in range(4):
                row, column = divmod(corner, 2)
                store(places, 4 * head + corner, start + rows[row] * width + columns[column])
                store(shares, 4 * head + corner, weight * down[row] * across[column])
        for head in range(heads):
            for at in range(head * vectors, (head + 1) * vectors):
                summed, base = zeros(), image * length * heads * vectors + at
                for point in range(points):
                    value = zeros()
                    for corner in range(4):
                        lane = np.uint64((4 * head + corner) * LANES + point)
                        there = base + np.int64(places[lane]) * heads * vectors
                        value = value + load(tokens, there) * shares[lane]
                    summed = summed + value
                store(out, task * heads * vectors + at, summed)


class FastDeformable(nn.Module):
    """`DeformableAttention`."""

    def __init__(self, plain: DeformableAttention) -> None:
        super().__init__()
        heads, points = plain.heads, len(plain.reach)
        offsets, weights = (
            torch.cat([layer.weight, layer.bias[:, None]], 1).view(heads, points, parts, -1)
            for layer, parts in ((plain.offsets, 2), (plain.weights, 1))
        )
        # Each head gets a vector of x, one of y and one of logits; the last column is the bias.
        rows = torch.zeros(heads, 3, LANES, offsets.shape[3])
        rows[:, 2, points:, -1] = _NEVER
        offsets = offsets * plain.reach[..., None]
        rows[:, :, :points] = torch.cat([offsets, weights], 2).transpose(1, 2)
        rows = rows.flatten(0, 2)
        self.ask = PackedLinear(rows[:, :-1].contiguous(), rows[:, -1].contiguous())

    @staticmethod
    def fits(plain: DeformableAttention) -> bool:
        """Return whether a head's points fit in a vector, and its channels are whole vectors."""
        return len(plain.reach) <= LANES and plain.offsets.in_features % (plain.heads * LANES) == 0

    def forward(self, queries: Tensor, boxes: Tensor, memory: Memory) -> Tensor:
        """Return float32 (B, Q, C) for queries (B, Q, C) and their cxcywh boxes (B, Q, 4)."""
        own = point_levels(memory.sizes, memory.points)
        levels = np.ones((3, LANES), np.float32)
        levels[:, : len(own)] = np.transpose(own)
        out, asked = torch.empty(queries.shape), self.ask(queries).contiguous()
        tasks, tokens = queries.shape[0] * queries.shape[1], memory.tokens.contiguous()
        launch(_look, tasks, tokens, levels, len(own), asked, boxes.contiguous(), out)
        return out
