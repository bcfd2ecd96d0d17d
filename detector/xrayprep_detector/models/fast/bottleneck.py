# mypy: allow-untyped-defs, allow-untyped-calls
"""SAVSS's gated bottleneck, with all the work between its convolutions in one group norm."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.fast.packed import NONE, PackedConv, PostOp
from xrayprep_detector.models.kernels.group_norm import GroupNorm
from xrayprep_detector.models.kernels.launch import kernel, launch, pixels
from xrayprep_detector.models.kernels.simd import (
    LANES,
    accumulate,
    load,
    maximum,
    scratch,
    store,
    zeros,
)
from xrayprep_detector.models.layers.conv import to_map
from xrayprep_detector.models.layers.savss import Bottleneck, GatedBottleneck

_PARTS = 8  # Tasks per image in a group norm.
_RUN = 8  # Pixels that are summed in registers.
_ALONE, _TIMES, _PLUS = range(3)


@kernel
def _moments(first, last, x, sums):
    """Sum each channel's distances from its first value and their squares, and note that value."""
    length, vectors = x.shape[1], x.shape[2] // LANES
    for task in range(first, last):
        image, part = divmod(task, _PARTS)
        own, summed = x[image], sums[image, part]
        summed[:] = 0
        end = length * (part + 1) // _PARTS
        for start in range(length * part // _PARTS, end, _RUN):
            for at in range(vectors):
                origin, linear, square = load(own, at), zeros(), zeros()
                for pixel in range(start, min(start + _RUN, end)):
                    distance = load(own, pixel * vectors + at) - origin
                    linear, square = linear + distance, square + distance * distance
                accumulate(summed, at, linear)
                accumulate(summed, vectors + at, square)
        for at in range(vectors):
            store(summed, 2 * vectors + at, load(own, at))


@kernel
def _statistics(sums, length, weight, size, eps, mean, scale):
    """Fill in each channel's mean and gain from one image's moments."""
    for start in range(0, len(weight), size):
        linear = square = 0.0
        for channel in range(start, start + size):
            origin, distance = np.float64(sums[0, 2, channel]), 0.0
            for part in range(_PARTS):
                distance += sums[part, 0, channel]
                square += sums[part, 1, channel]
            linear += distance + origin * length
            square += origin * (2 * distance + origin * length)
        linear, square = linear / (size * length), square / (size * length)
        inverse = 1 / math.sqrt(abs(square - linear * linear) + eps)
        for channel in range(start, start + size):
            mean[channel], scale[channel] = linear, weight[channel] * inverse


@kernel
def _normalise(first, last, x, sums, weight, bias, size, eps, floor, join, other, out):
    length, vectors = x.shape[1], x.shape[2] // LANES
    mean, scale, least = scratch(vectors), scratch(vectors), zeros() + floor
    for task in range(first, last):
        image, part = divmod(task, _PARTS)
        if task == first or part == 0:
            _statistics(sums[image], length, weight, size, eps, mean, scale)
        for pixel in range(length * task // _PARTS, length * (task + 1) // _PARTS):
            for at in range(vectors):
                here = pixel * vectors + at
                z = (load(x, here) - load(mean, at)) * load(scale, at) + load(bias, at)
                z = maximum(z, least)
                if join == _TIMES:
                    z = z * load(other, here)
                elif join == _PLUS:
                    z = z + load(other, here)
                store(out, here, z)


class FastGroupNorm(nn.Module):
    """`GroupNorm`, whose result can be multiplied by another map, or added to one."""

    def __init__(self, plain: GroupNorm, *, overwrite: bool = False) -> None:
        super().__init__()
        self.overwrite = overwrite
        size = plain.num_channels // plain.num_groups
        floor = 0.0 if plain.relu else -math.inf
        self.settings = (plain.weight.numpy(), plain.bias.numpy(), size, plain.eps, floor)

    @staticmethod
    def fits(plain: GroupNorm) -> bool:
        """Return whether the channels are whole vectors."""
        return plain.num_channels % LANES == 0

    def forward(self, x: Tensor, join: int = _ALONE, other: Tensor | None = None) -> Tensor:
        """Return a map of the same shape, which `other` has too."""
        batch, channels, height, width = x.shape
        tokens = pixels(x).view(batch, -1, channels)
        other = tokens if other is None else pixels(other).view_as(tokens)
        sums = torch.empty(batch, _PARTS, 3, channels)
        out = tokens if self.overwrite else torch.empty_like(tokens)
        launch(_moments, batch * _PARTS, tokens, sums)
        launch(_normalise, batch * _PARTS, tokens, sums, *self.settings, join, other, out)
        return to_map(out, height, width)


def fast_bottleneck(
    plain: Bottleneck, before: nn.Linear | None = None, after: PostOp = NONE
) -> nn.Module:
    """Return a bottleneck's convolutions; a linear layer `before` it merges into the first."""
    weight, bias = plain.reduce.weight.flatten(1), plain.reduce.bias
    if before is not None:
        assert bias is not None
        weight, bias = weight @ before.weight, weight @ before.bias + bias
    reduce, expand = PackedConv(weight, bias), plain.expand
    if plain.spatial.kernel_size == (1, 1):
        scaled = expand.weight * plain.spatial.weight.transpose(0, 1)
        return nn.Sequential(reduce, PackedConv(scaled, expand.bias, after))
    return nn.Sequential(reduce, PackedConv.of(plain.spatial), PackedConv.of(expand, after))


def _unit(plain: nn.Module) -> tuple[nn.Module, FastGroupNorm]:
    bottleneck, norm = plain.children()
    assert isinstance(norm, GroupNorm)
    return bottleneck, FastGroupNorm(norm, overwrite=True)


class FastGatedBottleneck(nn.Module):
    """`GatedBottleneck`, with its product and its sum inside the norms before them."""

    def __init__(self, plain: GatedBottleneck) -> None:
        super().__init__()
        first, second = plain.local.children()
        self.local = nn.Sequential(*_unit(first), *_unit(second))
        self.gate, self.gate_norm = _unit(plain.gate)
        self.out, self.out_norm = _unit(plain.out)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        gated = self.gate_norm(self.gate(x), _TIMES, self.local(x))
        out: Tensor = self.out_norm(self.out(gated), _PLUS, x)
        return out
