# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
# ruff: noqa: N803
"""The selective scan on CUDA, in Triton. Arguments are those of `selective_scan`.

One program takes a block of channels along one path of one image. It walks the path in chunks,
and solves each chunk by a parallel prefix scan. The backward pass first finds the state before
each chunk, then recomputes the chunks from the last to the first. Every program writes its own
share of each sum, so no atomic addition makes the result depend on timing.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from xrayprep_detector.models.scan.operation import STATES

TILE = {"STEPS": 16, "BLOCK": 16, "STATES": STATES}


@triton.jit
def _compose(first_decay, first_added, then_decay, then_added):
    return first_decay * then_decay, first_added * then_decay + then_added


@triton.jit
def _rows(table, rows, width, columns, mask):
    """Load a tile of a row-major table. Masked steps read 0, which leaves the state as it is."""
    return tl.load(table + rows[:, None] * width + columns[None, :], mask=mask, other=0.0)


@triton.jit
def _solve(steps, signals, rates, writes, start):
    """Return a chunk's decays, inputs and states, each (STEPS, BLOCK, STATES)."""
    decay = tl.exp(steps[:, :, None] * rates[None, :, :])
    added = (steps * signals)[:, :, None] * writes[:, None, :]
    kept, gained = tl.associative_scan((decay, added), 0, _compose)
    return decay, added, kept * start[None, :, :] + gained


@triton.jit
def _at(tile, wanted):
    """Return the one step of a tile at which `wanted` holds."""
    return tl.sum(tl.where(wanted[:, None, None], tile, 0.0), 0)


# Triton would compile anew for some lengths, and so run a kernel other than the one that was tried.
@triton.jit(do_not_specialize=["length"])
def _forward(
    signal, step, rate, write, read, orders, out, paths, length, channels,
    STARTS: tl.constexpr, STEPS: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    """Write each path's output (B, K, L, E); or, with STARTS, the states (B, K, chunks, E, N)."""
    walk = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tick, state = tl.arange(0, STEPS), tl.arange(0, STATES)
    real = channel < channels
    rates = _rows(rate, channel, STATES, state, real[:, None])
    order, image_row = orders + walk % paths * length, walk // paths * length
    chunks = tl.cdiv(length, STEPS)
    start = tl.zeros((BLOCK, STATES), tl.float32)
    for chunk in range(chunks):
        inside = chunk * STEPS + tick < length
        pixel = tl.load(order + chunk * STEPS + tick, mask=inside, other=0)
        mask = inside[:, None] & real[None, :]
        steps = _rows(step, image_row + pixel, channels, channel, mask)
        signals = _rows(signal, image_row + pixel, channels, channel, mask)
        writes = _rows(write, walk * length + pixel, STATES, state, inside[:, None])
        _, _, states = _solve(steps, signals, rates, writes, start)
        if STARTS:
            row = (walk * chunks + chunk) * channels + channel
            tl.store(out + row[:, None] * STATES + state[None, :], start, mask=real[:, None])
        else:
            reads = _rows(read, image_row + pixel, STATES, state, inside[:, None])
            place = (walk * length + pixel)[:, None] * channels + channel[None, :]
            tl.store(out + place, tl.sum(states * reads[:, None, :], 2), mask=mask)
        start = _at(states, tick == STEPS - 1)


@triton.jit(do_not_specialize=["length"])
def _backward(
    d_out, signal, step, rate, write, read, orders, starts,
    d_signal, d_step, d_rate, d_write, d_read, paths, length, channels,
    STEPS: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    walk = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tick, state = tl.arange(0, STEPS), tl.arange(0, STATES)
    real = channel < channels
    rates = _rows(rate, channel, STATES, state, real[:, None])
    order, image_row = orders + walk % paths * length, walk // paths * length
    share_row = (walk * tl.num_programs(1) + tl.program_id(1)) * length
    chunks = tl.cdiv(length, STEPS)
    carried = tl.zeros((BLOCK, STATES), tl.float32)
    d_rates = tl.zeros((BLOCK, STATES), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        time = chunk * STEPS + tick
        inside = time < length
        pixel = tl.load(order + time, mask=inside, other=0)
        mask = inside[:, None] & real[None, :]
        steps = _rows(step, image_row + pixel, channels, channel, mask)
        signals = _rows(signal, image_row + pixel, channels, channel, mask)
        d_outs = _rows(d_out, image_row + pixel, channels, channel, mask)
        writes = _rows(write, walk * length + pixel, STATES, state, inside[:, None])
        reads = _rows(read, image_row + pixel, STATES, state, inside[:, None])
        row = (walk * chunks + chunk) * channels + channel
        start = _rows(starts, row, STATES, state, real[:, None])
        _, added, states = _solve(steps, signals, rates, writes, start)

        # The gradient obeys the same recurrence backwards, with each decay one step later.
        goes_on = time + 1 < length
        later_row = image_row + tl.load(order + time + 1, mask=goes_on, other=0)
        later = _rows(step, later_row, channels, channel, goes_on[:, None] & real[None, :])
        later_decay = tl.exp(later[:, :, None] * rates[None, :, :])
        direct = d_outs[:, :, None] * reads[:, None, :]
        kept, gained = tl.associative_scan((later_decay, direct), 0, _compose, reverse=True)
        d_states = kept * carried[None, :, :] + gained
        carried = _at(d_states, tick == 0)

        d_exponent = d_states * (states - added)
        d_rates += tl.sum(d_exponent * steps[:, :, None], 0)
        d_drive = tl.sum(d_states * writes[:, None, :], 2)
        by_decay = tl.sum(d_exponent * rates[None, :, :], 2)
        place = (walk * length + pixel)[:, None] * channels + channel[None, :]
        tl.store(d_signal + place, d_drive * steps, mask=mask)
        tl.store(d_step + place, d_drive * signals + by_decay, mask=mask)
        share = (share_row + pixel)[:, None] * STATES + state[None, :]
        d_writes = tl.sum(d_states * (steps * signals)[:, :, None], 1)
        tl.store(d_write + share, d_writes, mask=inside[:, None])
        tl.store(d_read + share, tl.sum(states * d_outs[:, :, None], 1), mask=inside[:, None])
    rate_place = (walk * channels + channel)[:, None] * STATES + state[None, :]
    tl.store(d_rate + rate_place, d_rates, mask=real[:, None])


def _on_device(like: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device. Its interpreter takes CPU tensors."""
    return torch.cuda.device(like.device) if like.is_cuda else nullcontext()


def _sizes(inputs: tuple[Tensor, ...]) -> tuple[int, int, int, int, int]:
    """Return batch, paths, length, channels and the number of channel blocks."""
    batch, length, channels = inputs[0].shape
    return batch, len(inputs[-1]), length, channels, triton.cdiv(channels, TILE["BLOCK"])


def forward(*inputs: Tensor) -> Tensor:
    """Return the scan's output."""
    batch, paths, length, channels, blocks = _sizes(inputs)
    out = inputs[0].new_empty(batch, paths, length, channels)
    with _on_device(out):
        _forward[batch * paths, blocks](*inputs, out, paths, length, channels, False, **TILE)
    return out.sum(1)


def backward(d_out: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of signal, step, rate, write and read."""
    batch, paths, length, channels, blocks = _sizes(inputs)
    starts = d_out.new_empty(batch, paths, triton.cdiv(length, TILE["STEPS"]), channels, STATES)
    d_signal, d_step = (d_out.new_empty(batch, paths, length, channels) for _ in range(2))
    d_write, d_read = (d_out.new_empty(batch, paths, blocks, length, STATES) for _ in range(2))
    d_rate = d_out.new_empty(batch * paths, channels, STATES)
    grid, sizes = (batch * paths, blocks), (paths, length, channels)
    with _on_device(d_out):
        _forward[grid](*inputs, starts, *sizes, True, **TILE)
        _backward[grid](
            d_out, *inputs, starts, d_signal, d_step, d_rate, d_write, d_read, *sizes, **TILE
        )
    return d_signal.sum(1), d_step.sum(1), d_rate.sum(0), d_write.sum(2), d_read.sum((1, 2))
