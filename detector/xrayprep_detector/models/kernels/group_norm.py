# mypy: allow-untyped-defs, allow-untyped-calls
"""Group norm with an optional ReLU, for training on the CPU. A task is an image.

Torch's own takes a slow path on small channels-last maps, which is all that SAVSS has.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.kernels.launch import kernel, launch, pixels, usable
from xrayprep_detector.models.kernels.simd import LANES, above, accumulate, load, store, zeros


@kernel
def _forward(first, last, x, weight, bias, size, eps, relu, tables, out):
    """Also fill each image's table with its mean and inverse deviation, per channel."""
    _, height, width, channels = x.shape
    length, vectors = height * width, channels // LANES
    for image in range(first, last):
        own, result, mean, inverse = x[image], out[image], tables[image, 0], tables[image, 1]
        for pixel in range(length):
            for at in range(vectors):
                accumulate(mean, at, load(own, pixel * vectors + at))
        for start in range(0, channels, size):
            mean[start : start + size] = mean[start : start + size].sum() / (size * length)
        for pixel in range(length):
            for at in range(vectors):
                centred = load(own, pixel * vectors + at) - load(mean, at)
                accumulate(inverse, at, centred * centred)
        for start in range(0, channels, size):
            variance = inverse[start : start + size].sum() / (size * length)
            inverse[start : start + size] = 1 / math.sqrt(variance + eps)
        for pixel in range(length):
            for at in range(vectors):
                unit = (load(own, pixel * vectors + at) - load(mean, at)) * load(inverse, at)
                z = unit * load(weight, at) + load(bias, at)
                store(result, pixel * vectors + at, z * above(z, zeros()) if relu else z)


@kernel
def _backward(first, last, d_out, x, out, weight, size, relu, tables, d_parameters, d_x):
    _, height, width, channels = x.shape
    length, vectors = height * width, channels // LANES
    level, slope = np.empty(channels, np.float32), np.empty(channels, np.float32)
    for image in range(first, last):
        mean, inverse = tables[image, 0], tables[image, 1]
        d_weight, d_bias = d_parameters[image, 0], d_parameters[image, 1]
        # The first pass sums over the groups what the second takes away from each gradient.
        for summing in (True, False):
            for pixel in range(image * length, (image + 1) * length):
                for at in range(vectors):
                    here = pixel * vectors + at
                    unit, d_z = (
                        (load(x, here) - load(mean, at)) * load(inverse, at),
                        load(d_out, here),
                    )
                    if relu:
                        d_z = d_z * above(load(out, here), zeros())
                    if summing:
                        accumulate(d_weight, at, d_z * unit)
                        accumulate(d_bias, at, d_z)
                    else:
                        trend = unit * load(slope, at) + load(level, at)
                        store(d_x, here, (d_z * load(weight, at) - trend) * load(inverse, at))
            for start in range(0, channels, size):
                along = across = 0.0
                for channel in range(start, start + size):
                    along += d_weight[channel] * weight[channel]
                    across += d_bias[channel] * weight[channel]
                slope[start : start + size] = along / (size * length)
                level[start : start + size] = across / (size * length)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, size, eps, relu):
        x = pixels(x)
        out, tables = torch.empty_like(x), weight.new_zeros(len(x), 2, len(weight))
        launch(_forward, len(x), x, weight, bias, size, eps, relu, tables, out)
        ctx.save_for_backward(x, out, weight, tables)
        ctx.settings = (size, relu)
        return out.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx, d_out):
        *saved, tables = ctx.saved_tensors
        d_x, d_parameters = torch.empty_like(saved[0]), torch.zeros_like(tables)
        launch(_backward, len(d_x), pixels(d_out), *saved, *ctx.settings, tables, d_parameters, d_x)
        return d_x.permute(0, 3, 1, 2), *d_parameters.sum(0), None, None, None


class GroupNorm(nn.GroupNorm):
    """Group norm of a map, followed by a ReLU if asked."""

    def __init__(self, groups: int, channels: int, *, relu: bool = False) -> None:
        super().__init__(groups, channels)
        self.relu = relu

    def forward(self, input: Tensor) -> Tensor:
        """Return a map of the same shape, (B, C, H, W)."""
        channels = input.shape[1]
        fits = channels == self.num_channels and channels % LANES == 0
        if self.training and fits and usable(input) and self.weight.dtype == torch.float32:
            size = channels // self.num_groups
            out: Tensor = _GroupNorm.apply(input, self.weight, self.bias, size, self.eps, self.relu)
            return out
        out = super().forward(input)
        return out.relu_() if self.relu else out
