# mypy: allow-untyped-defs, allow-untyped-calls
"""Deformable attention's weighted bilinear sampling on the CPU.

A head's channels lie side by side in a token, so each corner of a sample is a vector or two.
A task is one head of one image.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xrayprep_detector.models.kernels.launch import kernel, launch, usable
from xrayprep_detector.models.kernels.simd import LANES, accumulate, load, total, zeros


@kernel
def _sample(first, last, tokens, levels, locations, weights, out, gradients):
    """Add the samples to `out`; or, given `gradients`, fill those and read `out` as its own."""
    _, queries, heads, points = weights.shape
    length, vectors = tokens.shape[1], tokens.shape[2] // LANES // heads
    for task in range(first, last):
        image, head = divmod(task, heads)
        for query in range(queries):
            here = ((image * queries + query) * heads + head) * vectors
            for point in range(points):
                start, height, width = levels[point, 0], levels[point, 1], levels[point, 2]
                x = locations[image, query, head, point, 0] * width - 0.5
                y = locations[image, query, head, point, 1] * height - 0.5
                if not (-1 <= x < width and -1 <= y < height):  # NaN too must not be an index.
                    continue
                left, top = math.floor(x), math.floor(y)
                weight = weights[image, query, head, point]
                d_x = d_y = d_weight = 0.0
                for row in range(max(top, 0), min(top + 2, height)):
                    for column in range(max(left, 0), min(left + 2, width)):
                        across, down = 1 - abs(x - column), 1 - abs(y - row)
                        share = np.float32(across * down * weight)
                        token = image * length + start + row * width + column
                        there = (token * heads + head) * vectors
                        if gradients is None:
                            for at in range(vectors):
                                accumulate(out, here + at, load(tokens, there + at) * share)
                        else:
                            products = zeros()
                            for at in range(vectors):
                                d_out = load(out, here + at)
                                accumulate(gradients[0], there + at, d_out * share)
                                products = products + d_out * load(tokens, there + at)
                            effect = total(products)
                            d_weight += effect * across * down
                            d_x += effect * down * (2 * (column - left) - 1)
                            d_y += effect * across * (2 * (row - top) - 1)
                if gradients is not None:
                    gradients[1][image, query, head, point, 0] = d_x * weight * width
                    gradients[1][image, query, head, point, 1] = d_y * weight * height
                    gradients[2][image, query, head, point] = d_weight


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, levels, locations, weights):
        inputs = [tensor.contiguous() for tensor in (tokens, levels, locations, weights)]
        ctx.save_for_backward(*inputs)
        batch, queries, heads, _ = weights.shape
        out = weights.new_zeros(batch, queries, tokens.shape[2])
        launch(_sample, batch * heads, *inputs, out, None)
        return out

    @staticmethod
    def backward(ctx, d_out):
        tokens, _, locations, weights = inputs = ctx.saved_tensors
        d_tokens, d_locations, d_weights = gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) for tensor in (tokens, locations, weights)
        ]
        arrays = tuple(gradient.numpy() for gradient in gradients)
        launch(_sample, len(tokens) * weights.shape[2], *inputs, d_out.contiguous(), arrays)
        return d_tokens, None, d_locations, d_weights


def fits(tokens: Tensor, heads: int) -> bool:
    """Return whether `sample` can take these tokens (B, S, C)."""
    return usable(tokens) and tokens.shape[2] % (heads * LANES) == 0


def sample(
    tokens: Tensor,
    sizes: Sequence[tuple[int, int]],
    points: Sequence[int],
    locations: Tensor,
    weights: Tensor,
) -> Tensor:
    """Return `Memory.sample` for tokens of levels with these sizes and numbers of points."""
    levels, start = [], 0
    for (height, width), count in zip(sizes, points, strict=True):
        levels += [(start, height, width)] * count
        start += height * width
    out: Tensor = _Sample.apply(tokens, torch.tensor(levels), locations, weights)
    return out
