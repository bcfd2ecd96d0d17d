# mypy: allow-untyped-defs, allow-untyped-calls
"""Deformable attention's weighted bilinear sampling on the CPU.

A head's channels lie side by side in a token, so each corner of a sample is a vector or two.
A task is one head of one image.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from xrayprep_detector.backends.acceleration.launch import kernel, launch
from xrayprep_detector.backends.acceleration.simd import LANES, accumulate, load, total, zeros
from xrayprep_detector.models.deim.deformable import Memory

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@kernel
def _neighbours(fraction, size):
    """Return the two pixels around a position along one axis: indices, shares, share slopes.

    A pixel outside the map gets an index inside it and no share. Choosing between values, not
    between paths, spares the processor a branch that it cannot predict.
    """
    position = fraction * np.float32(size) - _HALF
    near = (position >= -1) & (position < size)  # NaN too must not become an index.
    position = position if near else _ZERO
    floor = np.floor(position)
    low, rest = np.int64(floor), position - floor
    has_low, has_high = np.float32(near & (low >= 0)), np.float32(near & (low + 1 < size))
    indices = (max(low, 0), min(low + 1, size - 1))
    return indices, ((_ONE - rest) * has_low, rest * has_high), (-has_low, has_high)


@kernel
def _forward(first, last, tokens, levels, locations, weights, out):
    _, queries, heads, points = weights.shape
    length, vectors = tokens.shape[1], tokens.shape[2] // LANES // heads
    for task in range(first, last):
        image, head = divmod(task, heads)
        for query in range(queries):
            here = ((image * queries + query) * heads + head) * vectors
            for point in range(points):
                start, height, width = levels[point, 0], levels[point, 1], levels[point, 2]
                columns, across, _ = _neighbours(locations[image, query, head, point, 0], width)
                rows, down, _ = _neighbours(locations[image, query, head, point, 1], height)
                for at in range(vectors):
                    value = zeros()
                    for y in range(2):
                        for x in range(2):
                            token = image * length + start + rows[y] * width + columns[x]
                            there = (token * heads + head) * vectors + at
                            value = value + load(tokens, there) * (down[y] * across[x])
                    accumulate(out, here + at, value * weights[image, query, head, point])


@kernel
def _backward(
    first, last, d_out, tokens, levels, locations, weights, d_tokens, d_locations, d_weights
):
    _, queries, heads, points = weights.shape
    length, vectors = tokens.shape[1], tokens.shape[2] // LANES // heads
    for task in range(first, last):
        image, head = divmod(task, heads)
        for query in range(queries):
            here = ((image * queries + query) * heads + head) * vectors
            for point in range(points):
                start, height, width = levels[point, 0], levels[point, 1], levels[point, 2]
                sample = (image, query, head, point)
                columns, across, by_x = _neighbours(locations[image, query, head, point, 0], width)
                rows, down, by_y = _neighbours(locations[image, query, head, point, 1], height)
                d_weight = d_x = d_y = zeros()
                for at in range(vectors):
                    gradient = load(d_out, here + at)
                    for y in range(2):
                        for x in range(2):
                            token = image * length + start + rows[y] * width + columns[x]
                            there = (token * heads + head) * vectors + at
                            share, effect = down[y] * across[x], gradient * load(tokens, there)
                            accumulate(d_tokens, there, gradient * (share * weights[sample]))
                            d_weight = d_weight + effect * share
                            d_x = d_x + effect * (down[y] * by_x[x])
                            d_y = d_y + effect * (by_y[y] * across[x])
                d_weights[sample] = total(d_weight)
                d_locations[image, query, head, point, 0] = total(d_x) * weights[sample] * width
                d_locations[image, query, head, point, 1] = total(d_y) * weights[sample] * height


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, levels, locations, weights):
        inputs = [tensor.contiguous() for tensor in (tokens, levels, locations, weights)]
        ctx.save_for_backward(*inputs)
        batch, queries, heads, _ = weights.shape
        out = weights.new_zeros(batch, queries, tokens.shape[2])
        launch(_forward, batch * heads, *inputs, out)
        return out

    @staticmethod
    def backward(ctx, d_out):
        tokens, _, locations, weights = inputs = ctx.saved_tensors
        d_tokens = torch.zeros_like(tokens, dtype=torch.float32)
        d_others = (torch.empty_like(locations), torch.empty_like(weights))
        tasks = len(tokens) * weights.shape[2]
        launch(_backward, tasks, d_out.contiguous(), *inputs, d_tokens, *d_others)
        return d_tokens, None, *d_others


def sample(memory: Memory, locations: Tensor, weights: Tensor) -> Tensor:
    """Return `memory.sample(locations, weights)`."""
    tokens, heads = memory.tokens, weights.shape[2]
    if tokens.shape[2] % (heads * LANES) or tokens.dtype not in (torch.float32, torch.bfloat16):
        return memory.sample(locations, weights)
    levels, start = [], 0  # The first token, the height and the width of each point's level.
    for (height, width), count in zip(memory.sizes, memory.points, strict=True):
        levels += [(start, height, width)] * count
        start += height * width
    out: Tensor = _Sample.apply(tokens, torch.tensor(levels), locations, weights)
    return out
