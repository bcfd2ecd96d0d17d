# mypy: allow-untyped-defs, allow-untyped-calls
"""CASAB's five poolings with one CPU backward pass, in the place of about twenty."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from xrayprep_detector.models.kernels.launch import kernel, launch, usable
from xrayprep_detector.models.kernels.simd import (
    LANES,
    accumulate,
    equal,
    load,
    store,
    total,
    zeros,
)


@kernel
def _backward(first, last, x, by_channel, by_pixel, d_by_channel, d_by_pixel, d_x):
    """Spread the gradients; values that tie for an extreme share its own. A task is an image."""
    _, length, channels = x.shape
    vectors = channels // LANES
    d_mean, d_peak = np.empty(channels, np.float32), np.empty(channels, np.float32)
    for image in range(first, last):
        peak = by_channel[image, 1]
        d_peak[:] = 0
        for pixel in range(length):
            for at in range(vectors):
                value = load(x, (image * length + pixel) * vectors + at)
                accumulate(d_peak, at, equal(value, load(peak, at)))
        for channel in range(channels):
            d_mean[channel] = d_by_channel[image, 0, channel] / length
            d_peak[channel] = d_by_channel[image, 1, channel] / d_peak[channel]
        for pixel in range(length):
            here = (image * length + pixel) * vectors
            high, low = zeros() + by_pixel[image, pixel, 1], zeros() + by_pixel[image, pixel, 2]
            highs = lows = zeros()
            for at in range(vectors):
                value = load(x, here + at)
                highs, lows = highs + equal(value, high), lows + equal(value, low)
            d_level = d_by_pixel[image, pixel, 0] / channels
            d_high = d_by_pixel[image, pixel, 1] / total(highs)
            d_low = d_by_pixel[image, pixel, 2] / total(lows)
            for at in range(vectors):
                value = load(x, here + at)
                own = load(d_mean, at) + equal(value, load(peak, at)) * load(d_peak, at) + d_level
                store(d_x, here + at, own + equal(value, high) * d_high + equal(value, low) * d_low)


def _pool(tokens: Tensor) -> tuple[Tensor, Tensor]:
    by_channel = torch.stack([tokens.mean(1), tokens.amax(1)], 1)
    by_pixel = torch.stack([tokens.mean(2), tokens.amax(2), tokens.amin(2)], 2)
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    return by_channel.to(dtype), by_pixel.to(dtype)


class _Summaries(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens):
        pooled = _pool(tokens)
        ctx.save_for_backward(tokens, *pooled)
        return pooled

    @staticmethod
    def backward(ctx, *d_pooled):
        inputs = [tensor.contiguous() for tensor in (*ctx.saved_tensors, *d_pooled)]
        d_tokens = torch.empty_like(inputs[0])
        launch(_backward, len(d_tokens), *inputs, d_tokens)
        return d_tokens


def summaries(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Pool tokens (B, N, C), on any device, into at least float32.

    Returns:
        Each channel's mean and maximum (B, 2, C), and each token's mean, maximum and minimum
        (B, N, 3).
    """
    if tokens.requires_grad and usable(tokens) and tokens.shape[2] % LANES == 0:
        pooled: tuple[Tensor, Tensor] = _Summaries.apply(tokens)
        return pooled
    return _pool(tokens)
