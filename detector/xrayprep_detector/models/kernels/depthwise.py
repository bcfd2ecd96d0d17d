# mypy: allow-untyped-defs, allow-untyped-calls
"""A depthwise convolution with its own backward pass, where torch's CPU one is slow."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.kernels.launch import kernel, launch, pixels, usable
from xrayprep_detector.models.kernels.simd import LANES, accumulate, load, store
from xrayprep_detector.models.layers.precision import to_autocast


@kernel
def _backward(first, last, d_out, x, taps, stride, d_x, d_taps, summed):
    """Visit each input pixel once, with the taps that read it. A task is an image."""
    _, height, width, channels = x.shape
    _, out_height, out_width, _ = d_out.shape
    size, vectors = len(taps), channels // LANES
    for image in range(first, last):
        own, d_pixel = d_taps[image], summed[image]
        for row in range(height):
            for column in range(width):
                here = ((image * height + row) * width + column) * vectors
                top, left = row + size // 2, column + size // 2
                d_pixel[:] = 0
                for out_row in range(max(0, (top - size) // stride + 1), top // stride + 1):
                    for out_col in range(max(0, (left - size) // stride + 1), left // stride + 1):
                        if out_row >= out_height or out_col >= out_width:
                            continue
                        there = ((image * out_height + out_row) * out_width + out_col) * vectors
                        tap = ((top - out_row * stride) * size + left - out_col * stride) * vectors
                        for at in range(vectors):
                            gradient = load(d_out, there + at)
                            accumulate(d_pixel, at, gradient * load(taps, tap + at))
                            accumulate(own, tap + at, gradient * load(x, here + at))
                for at in range(vectors):
                    store(d_x, here + at, load(d_pixel, at))


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, stride):
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, None, stride, weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx, d_out):
        x, weight = ctx.saved_tensors
        x, taps = pixels(x), weight[:, 0].permute(1, 2, 0).float().contiguous()
        d_x, d_taps = torch.empty_like(x), taps.new_zeros(len(x), *taps.shape)
        scratch = taps.new_empty(len(x), len(weight))
        launch(_backward, len(x), pixels(d_out), x, taps, ctx.stride, d_x, d_taps, scratch)
        return d_x.permute(0, 3, 1, 2), d_taps.sum(0).permute(2, 0, 1)[:, None], None


class DepthwiseConv(nn.Conv2d):
    """A square, odd depthwise convolution without bias, padded by half its kernel."""

    def __init__(self, channels: int, kernel: int, stride: int) -> None:
        super().__init__(
            channels, channels, kernel, stride, kernel // 2, groups=channels, bias=False
        )

    def forward(self, input: Tensor) -> Tensor:
        """Return the filtered map."""
        x = to_autocast(input)
        if self.training and self.bias is None and usable(x) and self.groups % LANES == 0:
            out: Tensor = _Depthwise.apply(x, self.weight, self.stride[0])
            return out
        return super().forward(x)
