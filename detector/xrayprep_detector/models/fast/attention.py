# mypy: allow-untyped-defs, allow-untyped-calls
"""Self-attention in one kernel; torch's own is several times slower on a few hundred tokens.

A vector holds 16 queries, so the softmax needs no sum across lanes. A task is a head of an image.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.kernels.launch import kernel, launch
from xrayprep_detector.models.kernels.simd import LANES, exp, load, maximum, scratch, store, zeros
from xrayprep_detector.models.layers.transformer import SelfAttention

_TILE = 2 * LANES  # Queries at a time.


@kernel
def _product(numbers, rows, inner, row_step, inner_step, tiles, out):
    """Multiply a matrix of numbers by `inner` tiles, four rows at a time."""
    for row in range(0, rows, 4):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = zeros()
        for index in range(inner):
            low, high = load(tiles, 2 * index), load(tiles, 2 * index + 1)
            at = row * row_step + index * inner_step
            a, b = numbers[np.uint64(at)], numbers[np.uint64(at + row_step)]
            c, d = numbers[np.uint64(at + 2 * row_step)], numbers[np.uint64(at + 3 * row_step)]
            a0, a1, b0, b1 = a0 + low * a, a1 + high * a, b0 + low * b, b1 + high * b
            c0, c1, d0, d1 = c0 + low * c, c1 + high * c, d0 + low * d, d1 + high * d
        for at, vector in enumerate((a0, a1, b0, b1, c0, c1, d0, d1)):
            store(out, 2 * row + at, vector)


@kernel
def _attend(first, last, query_key, value, heads, out):
    _, length, width = value.shape
    size = width // heads
    vectors, room = size // LANES, length + _TILE
    queries, keys = np.zeros(room * size, np.float32), np.zeros(room * size, np.float32)
    values, scores, tile = scratch(room * vectors), scratch(2 * room), scratch(2 * size)
    sums, scale = scratch(2), np.float32(size**-0.5)
    for task in range(first, last):
        image, head = divmod(task, heads)
        for token in range(length):
            row = (image * length + token) * heads
            for at in range(vectors):
                own, query = token * vectors + at, (2 * row + head) * vectors + at
                store(queries, own, load(query_key, query) * scale)
                store(keys, own, load(query_key, query + heads * vectors))
                store(values, own, load(value, (row + head) * vectors + at))
        for start in range(0, length, _TILE):
            for lane in range(_TILE):
                for channel in range(size):
                    tile[channel * _TILE + lane] = queries[(start + lane) * size + channel]
            _product(keys, length, size, size, 1, tile, scores)
            for half in range(2):
                peak, summed = load(scores, half), zeros()
                for key in range(length):
                    peak = maximum(peak, load(scores, 2 * key + half))
                for key in range(length):
                    share = exp(load(scores, 2 * key + half) - peak)
                    store(scores, 2 * key + half, share)
                    summed = summed + share
                store(sums, half, summed)
            _product(values, size, length, 1, size, scores, tile)
            for lane in range(min(_TILE, length - start)):
                result, inverse = out[image, start + lane, head * size :], 1 / sums[lane]
                for channel in range(size):
                    result[channel] = tile[channel * _TILE + lane] * inverse


class FastAttention(nn.Module):
    """`SelfAttention` in which every token sees all others."""

    def __init__(self, plain: SelfAttention) -> None:
        super().__init__()
        self.heads = plain.heads
        self.query_key, self.value, self.out = plain.query_key, plain.value, plain.out

    @staticmethod
    def fits(plain: SelfAttention) -> bool:
        """Return whether each head is whole vectors."""
        return plain.value.out_features % (plain.heads * LANES) == 0

    def forward(self, x: Tensor, position: Tensor, visible: None = None) -> Tensor:
        """Return the attended tokens."""
        assert visible is None
        attended = torch.empty(x.shape)
        projected = self.query_key(x + position).contiguous(), self.value(x).contiguous()
        launch(_attend, len(x) * self.heads, *projected, self.heads, attended)
        out: Tensor = self.out(attended)
        return out
