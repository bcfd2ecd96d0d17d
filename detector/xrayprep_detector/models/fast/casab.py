# mypy: allow-untyped-defs, allow-untyped-calls
"""CASAB in two passes over its map. A task is a row of one image."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from xrayprep_detector.models.kernels.launch import kernel, launch, pixels
from xrayprep_detector.models.kernels.simd import (
    LANES,
    accumulate,
    largest,
    load,
    maximum,
    store,
    total,
    zeros,
)
from xrayprep_detector.models.layers.casab import Casab
from xrayprep_detector.models.layers.precision import full_precision


@kernel
def _summarise(first, last, x, sums, peaks, by_pixel):
    _, height, width, channels = x.shape
    vectors = channels // LANES
    for task in range(first, last):
        for at in range(vectors):
            store(sums, task * vectors + at, zeros())
            store(peaks, task * vectors + at, load(x, task * width * vectors + at))
        for column in range(width):
            here = (task * width + column) * vectors
            summed, high, low = zeros(), load(x, here), zeros() - load(x, here)
            for at in range(vectors):
                value, own = load(x, here + at), task * vectors + at
                summed, high = summed + value, maximum(high, value)
                low = maximum(low, zeros() - value)
                accumulate(sums, own, value)
                store(peaks, own, maximum(load(peaks, own), value))
            summary = by_pixel[task // height, task % height, column]
            summary[0] = summary[3] = total(summed) / channels
            summary[1], summary[2] = largest(high), -largest(low)


@kernel
def _scale(first, last, x, per_channel, per_pixel, out):
    _, height, width, channels = x.shape
    vectors = channels // LANES
    for task in range(first, last):
        gates = per_channel[task // height]
        for pixel in range(task * width, (task + 1) * width):
            for at in range(vectors):
                gate = load(gates, at) + per_pixel[pixel]
                store(out, pixel * vectors + at, load(x, pixel * vectors + at) * gate)


class FastCasab(nn.Module):
    """`Casab`, for channels that are whole vectors."""

    def __init__(self, plain: Casab) -> None:
        super().__init__()
        self.channel_gate, self.pixel_gate = plain.channel_gate, plain.pixel_gate

    @staticmethod
    def fits(plain: Casab) -> bool:
        """Return whether the channels are whole vectors."""
        return plain.channel_gate.get_parameter("0.weight").shape[1] % LANES == 0

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        x = pixels(x)
        batch, height, width, channels = x.shape
        sums, peaks = torch.empty(2, batch, height, channels)
        by_pixel, out = torch.empty(batch, height, width, 4), torch.empty_like(x)
        launch(_summarise, batch * height, x, sums, peaks, by_pixel)
        with full_precision(x):
            per_channel = self.channel_gate(sums.sum(1) / (height * width) + peaks.amax(1))
            per_pixel = self.pixel_gate(by_pixel.permute(0, 3, 1, 2))
        launch(_scale, batch * height, x, per_channel.contiguous(), per_pixel.flatten(), out)
        return out.permute(0, 3, 1, 2)
