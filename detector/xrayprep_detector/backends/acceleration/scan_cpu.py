# mypy: allow-untyped-defs, allow-untyped-calls
"""The selective scan on the CPU. Arguments are those of `selective_scan`.

A vector holds 16 channels. The states are taken four at a time, named a to d: four independent
recurrences keep the processor busy, while their decays, computed once for all paths, still fit
in the cache. A task is a block of channels in one image.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xrayprep_detector.backends.acceleration.launch import kernel, launch
from xrayprep_detector.backends.acceleration.simd import (
    LANES,
    accumulate,
    accumulate_totals,
    exp,
    load,
    scratch,
    store,
    zeros,
)

_BLOCK = 6  # Vectors per task.


@kernel
def _decays(steps, rates, length, decay):
    for pixel in range(length):
        for state in range(4):
            store(decay, 4 * pixel + state, exp(load(steps, pixel) * load(rates, state)))


@kernel
def _forward(first, last, signal, step, rate, write, read, orders, out):
    length, vectors = signal.shape[1], len(rate)
    blocks = -(-vectors // _BLOCK)
    steps, drive, summed = scratch(length), scratch(length), scratch(length)
    decay = scratch(4 * length)
    for task in range(first, last):
        image, block = divmod(task, blocks)
        for vector in range(block * _BLOCK, min(vectors, (block + 1) * _BLOCK)):
            for pixel in range(length):
                here = (image * length + pixel) * vectors + vector
                store(steps, pixel, load(step, here))
                store(drive, pixel, load(step, here) * load(signal, here))
                store(summed, pixel, zeros())
            for group in range(rate.shape[1]):
                _decays(steps, rate[vector, group], length, decay)
                for path in range(len(orders)):
                    writes, reads = write[image, group, path], read[image, group]
                    a = b = c = d = zeros()
                    for time in range(length):
                        at = orders[path, time]
                        row = np.uint64(at)  # Unsigned, it needs no wrap-around test.
                        a = load(decay, 4 * at) * a + load(drive, at) * writes[row, 0]
                        b = load(decay, 4 * at + 1) * b + load(drive, at) * writes[row, 1]
                        c = load(decay, 4 * at + 2) * c + load(drive, at) * writes[row, 2]
                        d = load(decay, 4 * at + 3) * d + load(drive, at) * writes[row, 3]
                        half = a * reads[row, 0] + b * reads[row, 1]
                        accumulate(summed, at, half + c * reads[row, 2] + d * reads[row, 3])
            for pixel in range(length):
                store(out, (image * length + pixel) * vectors + vector, load(summed, pixel))


@kernel
def _replay(order, decay, drive, writes, d_outs, kept, d_reads):
    """Walk one path, noting what each step kept of the states before it."""
    a = b = c = d = zeros()
    for time in range(len(order)):
        at, row = order[time], np.uint64(order[time])
        a, b = a * load(decay, 4 * at), b * load(decay, 4 * at + 1)
        c, d = c * load(decay, 4 * at + 2), d * load(decay, 4 * at + 3)
        store(kept, 4 * time, a)
        store(kept, 4 * time + 1, b)
        store(kept, 4 * time + 2, c)
        store(kept, 4 * time + 3, d)
        driven, d_out = load(drive, at), load(d_outs, at)
        a, b = a + driven * writes[row, 0], b + driven * writes[row, 1]
        c, d = c + driven * writes[row, 2], d + driven * writes[row, 3]
        accumulate_totals(d_reads, at, a * d_out, b * d_out, c * d_out, d * d_out)


@kernel
def _rewind(
    order, decay, steps, drive, rates, writes, reads, d_outs, kept,
    d_steps, d_drive, d_rates, d_writes,
):  # fmt: skip
    """Walk one path backwards; here a to d are the gradients of the states."""
    a = b = c = d = rate_a = rate_b = rate_c = rate_d = zeros()
    for time in range(len(order) - 1, -1, -1):
        at, row = order[time], np.uint64(order[time])
        driven, d_out, step = load(drive, at), load(d_outs, at), load(steps, at)
        a, b = a + d_out * reads[row, 0], b + d_out * reads[row, 1]
        c, d = c + d_out * reads[row, 2], d + d_out * reads[row, 3]
        accumulate_totals(d_writes, at, a * driven, b * driven, c * driven, d * driven)
        half = a * writes[row, 0] + b * writes[row, 1]
        accumulate(d_drive, at, half + c * writes[row, 2] + d * writes[row, 3])
        # The gradients of the decays' exponents.
        by_a, by_b = a * load(kept, 4 * time), b * load(kept, 4 * time + 1)
        by_c, by_d = c * load(kept, 4 * time + 2), d * load(kept, 4 * time + 3)
        half = by_a * load(rates, 0) + by_b * load(rates, 1)
        accumulate(d_steps, at, half + by_c * load(rates, 2) + by_d * load(rates, 3))
        rate_a, rate_b = rate_a + by_a * step, rate_b + by_b * step
        rate_c, rate_d = rate_c + by_c * step, rate_d + by_d * step
        a, b = a * load(decay, 4 * at), b * load(decay, 4 * at + 1)
        c, d = c * load(decay, 4 * at + 2), d * load(decay, 4 * at + 3)
    accumulate(d_rates, 0, rate_a)
    accumulate(d_rates, 1, rate_b)
    accumulate(d_rates, 2, rate_c)
    accumulate(d_rates, 3, rate_d)


@kernel
def _backward(
    first, last, d_out, signal, step, rate, write, read, orders,
    d_signal, d_step, d_rate, d_write, d_read,
):  # fmt: skip
    length, vectors = signal.shape[1], len(rate)
    blocks = -(-vectors // _BLOCK)
    steps, drive, d_outs = scratch(length), scratch(length), scratch(length)
    d_steps, d_drive = scratch(length), scratch(length)
    decay, kept = scratch(4 * length), scratch(4 * length)
    for task in range(first, last):
        image, block = divmod(task, blocks)
        for vector in range(block * _BLOCK, min(vectors, (block + 1) * _BLOCK)):
            for pixel in range(length):
                here = (image * length + pixel) * vectors + vector
                store(steps, pixel, load(step, here))
                store(drive, pixel, load(step, here) * load(signal, here))
                store(d_outs, pixel, load(d_out, here))
                store(d_steps, pixel, zeros())
                store(d_drive, pixel, zeros())
            for group in range(rate.shape[1]):
                rates, reads = rate[vector, group], read[image, group]
                _decays(steps, rates, length, decay)
                for path in range(len(orders)):
                    order, writes = orders[path], write[image, group, path]
                    _replay(order, decay, drive, writes, d_outs, kept, d_read[image, block, group])
                    _rewind(
                        order, decay, steps, drive, rates, writes, reads, d_outs, kept, d_steps,
                        d_drive, d_rate[image, vector, group], d_write[image, block, group, path],
                    )  # fmt: skip
            for pixel in range(length):
                here = (image * length + pixel) * vectors + vector
                store(d_signal, here, load(d_drive, pixel) * load(steps, pixel))
                store(
                    d_step, here, load(d_drive, pixel) * load(signal, here) + load(d_steps, pixel)
                )


def _pad(x: Tensor) -> Tensor:
    """Fill the last axis up to whole vectors."""
    missing = -x.shape[-1] % LANES
    return functional.pad(x, (0, missing)) if missing else x


def _arrange(
    signal: Tensor, step: Tensor, rate: Tensor, write: Tensor, read: Tensor, orders: Tensor
) -> tuple[Tensor, ...]:
    """Return the inputs with each group of four states together in memory."""
    rate = _pad(rate.T).reshape(rate.shape[1] // 4, 4, -1, LANES).permute(2, 0, 1, 3)
    write, read = (torch.unflatten(x, -1, (-1, 4)).movedim(-2, 1) for x in (write, read))
    return tuple(x.contiguous() for x in (_pad(signal), _pad(step), rate, write, read, orders))


def forward(*inputs: Tensor) -> Tensor:
    """Return the scan's output."""
    signal, _, rate, *_ = arranged = _arrange(*inputs)
    out = torch.empty_like(signal)
    launch(_forward, len(signal) * -(-len(rate) // _BLOCK), *arranged, out)
    return out[..., : inputs[0].shape[2]].contiguous()


def backward(d_out: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of signal, step, rate, write and read."""
    signal, step, rate, write, read, _ = arranged = _arrange(*inputs)
    batch, blocks, channels = len(signal), -(-len(rate) // _BLOCK), d_out.shape[2]
    d_signal, d_step = torch.empty_like(signal), torch.empty_like(step)
    # Each task has its own share of the sums that cross images or channels.
    d_rate = rate.new_zeros(batch, *rate.shape)
    d_write, d_read = (x.new_zeros(batch, blocks, *x.shape[1:]) for x in (write, read))
    gradients = (d_signal, d_step, d_rate, d_write, d_read)
    launch(_backward, batch * blocks, _pad(d_out), *arranged, *gradients)
    return (
        d_signal[..., :channels],
        d_step[..., :channels],
        d_rate.sum(0).permute(0, 3, 1, 2).flatten(2).flatten(0, 1)[:channels],
        *(shares.sum(1).movedim(1, -2).flatten(-2) for shares in (d_write, d_read)),
    )
