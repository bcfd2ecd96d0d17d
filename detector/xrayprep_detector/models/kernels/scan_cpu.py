# mypy: allow-untyped-defs
"""The selective scan on the CPU. Arguments are those of `selective_scan`.

One channel's 16 states are one vector. A channel's decays are computed once for all paths, and
its working set is small enough to stay in the cache. A task is a block of channels in one image.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from xrayprep_detector.models.kernels.launch import kernel, launch
from xrayprep_detector.models.kernels.simd import LANES, accumulate, exp, load, store, total, zeros

_BLOCK = 48


@kernel
def _forward(first, last, signal, step, rate, write, read, orders, out):
    _, length, channels = signal.shape
    blocks = -(-channels // _BLOCK)
    decay = np.empty((length, LANES), np.float32)
    summed = np.empty((length, LANES), np.float32)
    drive = np.empty(length, np.float32)
    for task in range(first, last):
        image, block = divmod(task, blocks)
        reads = read[image]
        for channel in range(block * _BLOCK, min(channels, (block + 1) * _BLOCK)):
            rates = load(rate, channel)
            for pixel in range(length):
                store(decay, pixel, exp(rates * step[image, pixel, channel]))
                store(summed, pixel, zeros())
                drive[pixel] = step[image, pixel, channel] * signal[image, pixel, channel]
            for path in range(len(orders)):
                writes = write[image, path]
                state = zeros()
                for time in range(length):
                    at = np.uint64(orders[path, time])  # Unsigned, it needs no wrap-around test.
                    state = load(decay, at) * state + load(writes, at) * drive[at]
                    accumulate(summed, at, state)
            for pixel in range(length):
                out[image, pixel, channel] = total(load(summed, pixel) * load(reads, pixel))


@kernel
def _backward(
    first, last, d_out, signal, step, rate, write, read, orders,
    d_signal, d_step, d_rate, d_write, d_read,
):  # fmt: skip
    _, length, channels = signal.shape
    blocks = -(-channels // _BLOCK)
    decay = np.empty((length, LANES), np.float32)
    before = np.empty((length, LANES), np.float32)
    d_exponent = np.empty((length, LANES), np.float32)
    d_drive = np.empty((length, LANES), np.float32)
    drive = np.empty(length, np.float32)
    d_outs = np.empty(length, np.float32)
    for task in range(first, last):
        image, block = divmod(task, blocks)
        reads, d_reads = read[image], d_read[image, block]
        for channel in range(block * _BLOCK, min(channels, (block + 1) * _BLOCK)):
            rates = load(rate, channel)
            for pixel in range(length):
                store(decay, pixel, exp(rates * step[image, pixel, channel]))
                store(d_exponent, pixel, zeros())
                store(d_drive, pixel, zeros())
                drive[pixel] = step[image, pixel, channel] * signal[image, pixel, channel]
                d_outs[pixel] = d_out[image, pixel, channel]
            for path in range(len(orders)):
                writes, d_writes = write[image, path], d_write[image, block, path]
                state = zeros()
                for time in range(length):
                    at = np.uint64(orders[path, time])
                    store(before, time, state)
                    state = load(decay, at) * state + load(writes, at) * drive[at]
                    accumulate(d_reads, at, state * d_outs[at])
                d_state = zeros()
                for time in range(length - 1, -1, -1):
                    at = np.uint64(orders[path, time])
                    d_state = d_state + load(reads, at) * d_outs[at]
                    accumulate(d_writes, at, d_state * drive[at])
                    accumulate(d_drive, at, d_state * load(writes, at))
                    d_state = d_state * load(decay, at)
                    accumulate(d_exponent, at, d_state * load(before, time))
            d_rates = zeros()
            for pixel in range(length):
                by_drive, by_decay = total(load(d_drive, pixel)), load(d_exponent, pixel)
                d_rates = d_rates + by_decay * step[image, pixel, channel]
                d_signal[image, pixel, channel] = by_drive * step[image, pixel, channel]
                by_input = by_drive * signal[image, pixel, channel]
                d_step[image, pixel, channel] = by_input + total(by_decay * rates)
            store(d_rate, image * channels + channel, d_rates)


def _blocks(signal: Tensor) -> int:
    return -(-signal.shape[2] // _BLOCK)


def forward(signal: Tensor, *others: Tensor) -> Tensor:
    """Return the scan's output."""
    out = torch.empty_like(signal)
    launch(_forward, len(signal) * _blocks(signal), signal, *others, out)
    return out


def backward(d_out: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of signal, step, rate, write and read."""
    signal, step, rate, write, read, _ = inputs
    batch, blocks = len(signal), _blocks(signal)
    d_signal, d_step = torch.empty_like(signal), torch.empty_like(step)
    # Each task has its own share of the sums that cross images or channels.
    d_rate = rate.new_empty(batch, *rate.shape)
    d_write = write.new_zeros(batch, blocks, *write.shape[1:])
    d_read = read.new_zeros(batch, blocks, *read.shape[1:])
    launch(_backward, batch * blocks, d_out, *inputs, d_signal, d_step, d_rate, d_write, d_read)
    return d_signal, d_step, d_rate.sum(0), d_write.sum(1), d_read.sum(1)
