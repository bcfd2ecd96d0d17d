# mypy: allow-untyped-defs, allow-untyped-calls
"""Training-mode batch norm and its activation as one CPU operation.

Torch takes up to ten passes over a map for these and their gradients, and keeps two or three
copies. This takes four and keeps one. A channels-last map is read as a table whose rows hold
whole pixels and whole vectors; column j belongs to channel j mod C. A task is a run of rows.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.kernels.launch import as_array, kernel, launch, pixels, usable
from xrayprep_detector.models.kernels.simd import (
    LANES,
    above,
    accumulate,
    load,
    sigmoid,
    store,
    zeros,
)

IDENTITY, SILU, AFFINE_RELU = range(3)

_TASK_SIZE = 1 << 15
_ONE = np.float32(1)
_MEAN, _SCALE, _SHIFT, _INVERSE_STD = range(4)


@kernel
def _moments(first, last, x, run, sums):
    """Sum each column's distances from its first value, and their squares."""
    vectors = x.shape[1] // LANES
    for task in range(first, last):
        own = sums[task]
        for row in range(task * run, min(len(x), (task + 1) * run)):
            for at in range(vectors):
                distance = load(x, row * vectors + at) - load(x, at)
                accumulate(own, at, distance)
                accumulate(own, vectors + at, distance * distance)


@kernel
def _statistics(x, sums, weight, bias, running_mean, running_var, momentum, eps, table):
    rows, columns = x.shape
    channels = len(weight)
    means, squares = np.empty(columns, np.float64), np.empty(columns, np.float64)
    for at in range(columns // LANES):
        store(table, at, load(x, at))
    for column in range(columns):
        linear = square = 0.0
        for task in range(len(sums)):
            linear += sums[task, 0, column]
            square += sums[task, 1, column]
        means[column] = table[0, column] + linear / rows
        squares[column] = square - linear * linear / rows
    count = rows * columns // channels
    for channel in range(channels):
        mean = square = 0.0
        for column in range(channel, columns, channels):
            mean += means[column] * rows / count
        for column in range(channel, columns, channels):
            square += squares[column] + rows * (means[column] - mean) ** 2
        square = abs(square)  # Rounding can take a flat channel's just below zero.
        running_mean[channel] += momentum * (mean - running_mean[channel])
        running_var[channel] += momentum * (square / (count - 1) - running_var[channel])
        inverse_std = 1 / math.sqrt(square / count + eps)
        for column in range(channel, columns, channels):
            table[_MEAN, column] = mean
            table[_SCALE, column] = weight[channel] * inverse_std
            table[_SHIFT, column] = bias[channel]
            table[_INVERSE_STD, column] = inverse_std


@kernel
def _apply(first, last, x, run, table, activation, gain, offset, out):
    vectors = x.shape[1] // LANES
    mean, scale, shift = table[_MEAN], table[_SCALE], table[_SHIFT]
    for row in range(first * run, min(len(x), last * run)):
        for at in range(vectors):
            z = (load(x, row * vectors + at) - load(mean, at)) * load(scale, at) + load(shift, at)
            if activation == SILU:
                z = z * sigmoid(z)
            elif activation == AFFINE_RELU:
                z = z * above(z, zeros()) * gain + offset
            store(out, row * vectors + at, z)


@kernel
def _gradients(first, last, d_out, x, run, table, activation, gain, sums, d_x):
    """Sum what the parameters' gradients need, and leave in `d_x` that of the norm's output."""
    vectors = x.shape[1] // LANES
    mean, scale, shift = table[_MEAN], table[_SCALE], table[_SHIFT]
    for task in range(first, last):
        own = sums[task]
        for row in range(task * run, min(len(x), (task + 1) * run)):
            for at in range(vectors):
                centred = load(x, row * vectors + at) - load(mean, at)
                z = centred * load(scale, at) + load(shift, at)
                d_z = load(d_out, row * vectors + at)
                if activation == SILU:
                    gate = sigmoid(z)
                    d_z = d_z * gate * (_ONE + z * (_ONE - gate))
                elif activation == AFFINE_RELU:
                    accumulate(own, 3 * vectors + at, d_z)
                    d_z = d_z * above(z, zeros())
                    accumulate(own, 2 * vectors + at, d_z * z)
                    d_z = d_z * gain
                accumulate(own, at, d_z)
                accumulate(own, vectors + at, d_z * centred)
                store(d_x, row * vectors + at, d_z)


@kernel
def _centre(first, last, x, run, table, by_channel, d_x):
    """Turn the gradient of the norm's output into that of its input."""
    vectors = x.shape[1] // LANES
    channels = by_channel.shape[1]
    count = x.size // channels
    mean, scale = table[_MEAN], table[_SCALE]
    level, slope = np.empty(x.shape[1], np.float32), np.empty(x.shape[1], np.float32)
    for column in range(x.shape[1]):
        level[column] = by_channel[0, column % channels] / count
        slope[column] = by_channel[1, column % channels] / count * table[_INVERSE_STD, column] ** 2
    for row in range(first * run, min(len(x), last * run)):
        for at in range(vectors):
            here = row * vectors + at
            trend = (load(x, here) - load(mean, at)) * load(slope, at) + load(level, at)
            store(d_x, here, (load(d_x, here) - trend) * load(scale, at))


def _columns(x: Tensor) -> int:
    """Return the table's width, or 0 if none fits. Wider rows hide the latency of summing."""
    for width in (math.lcm(x.shape[1], 4 * LANES), math.lcm(x.shape[1], LANES)):
        if x.numel() % width == 0:
            return width
    return 0


def _table(x: Tensor, columns: int) -> Any:
    return as_array(x).reshape(-1, columns)


class _NormActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, gain, offset, norm, activation, dtype):
        columns = _columns(x)
        x = pixels(x)
        rows = _table(x, columns)
        run = max(32, _TASK_SIZE // columns)
        tasks = -(-len(rows) // run)
        sums = np.zeros((tasks, 2, columns), np.float32)
        launch(_moments, tasks, rows, run, sums)
        table = np.empty((4, columns), np.float32)
        state = map(as_array, (weight, bias, norm.running_mean, norm.running_var))
        _statistics(rows, sums, *state, norm.momentum, norm.eps, table)
        norm.num_batches_tracked.add_(1)
        gain, offset = (
            np.float32(0 if value is None else value.item()) for value in (gain, offset)
        )
        # Made as a map and filled through a view, so that callers may overwrite it.
        out = torch.empty_like(x.permute(0, 3, 1, 2), dtype=dtype)
        launch(_apply, tasks, rows, run, table, activation, gain, offset, pixels(out))
        ctx.save_for_backward(x)
        ctx.settings = (tasks, run, table, activation, gain)
        return out

    @staticmethod
    def backward(ctx, d_out):
        (x,) = ctx.saved_tensors
        tasks, run, table, activation, gain = ctx.settings
        channels, columns = x.shape[3], table.shape[1]
        rows, d_x = _table(x, columns), torch.empty_like(x)
        sums = np.zeros((tasks, 4, columns), np.float32)
        launch(_gradients, tasks, pixels(d_out), rows, run, table, activation, gain, sums, d_x)
        by_channel = sums.sum(0).reshape(4, -1, channels).sum(1)
        launch(_centre, tasks, rows, run, table, by_channel, d_x)
        d_weight = torch.from_numpy(by_channel[1] * table[_INVERSE_STD, :channels])
        d_bias = torch.from_numpy(by_channel[0].copy())
        affine = (
            torch.from_numpy(by_channel[2:].sum(1)) if activation == AFFINE_RELU else [None] * 2
        )
        return d_x.permute(0, 3, 1, 2), d_weight, d_bias, *affine, None, None, None


def fits(x: Tensor, norm: nn.BatchNorm2d) -> bool:
    """Return whether `norm_activation` can take this map and this norm."""
    return (
        norm.training
        and norm.track_running_stats
        and norm.momentum is not None
        and norm.weight.dtype == torch.float32
        and usable(x)
        and x.numel() > x.shape[1] == norm.num_features
        and _columns(x) > 0
    )


def norm_activation(
    x: Tensor,
    norm: nn.BatchNorm2d,
    activation: int,
    dtype: torch.dtype,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """Return the activated norm of a map as `dtype`, and update the running statistics.

    `activation` is `IDENTITY`, `SILU`, or `AFFINE_RELU` with its `gain` and `offset`.
    """
    out: Tensor = _NormActivation.apply(
        x, norm.weight, norm.bias, gain, offset, norm, activation, dtype
    )
    return out
