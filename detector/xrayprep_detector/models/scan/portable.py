"""The selective scan in plain torch. Arguments are those of `selective_scan`.

The paths are cut into chunks, and only the state between chunks is kept, which bounds the memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 32


class _Chunk(NamedTuple):
    """T steps of all K paths."""

    pixels: Tensor  # (K, T)
    decay: Tensor  # (B, K, T, E, N), like the next two
    added: Tensor
    states: Tensor


def _recur(decay: Tensor, added: Tensor, start: Tensor) -> Tensor:
    """Return every h_t = decay_t · h_(t-1) + added_t along axis 2."""
    states = added.clone()
    for state, kept in zip(states.unbind(2), decay.unbind(2), strict=True):
        start = state.addcmul_(kept, start)
    return states


def _paths(pixels: Tensor) -> Tensor:
    return torch.arange(len(pixels), device=pixels.device)[:, None]


def _solve(
    signal: Tensor, step: Tensor, rate: Tensor, write: Tensor, pixels: Tensor, start: Tensor
) -> _Chunk:
    steps = step[:, pixels, :, None]
    decay = (steps * rate).exp()
    added = steps * signal[:, pixels, :, None] * write[:, _paths(pixels), pixels, None]
    return _Chunk(pixels, decay, added, _recur(decay, added, start))


def _chunks(
    signal: Tensor, step: Tensor, rate: Tensor, write: Tensor, orders: Tensor
) -> Iterator[tuple[Tensor, _Chunk]]:
    """Yield each chunk with the state (B, K, E, N) before it."""
    state = signal.new_zeros(*write.shape[:2], *rate.shape)
    for pixels in torch.split(orders, _CHUNK, 1):
        chunk = _solve(signal, step, rate, write, pixels, state)
        yield state, chunk
        state = chunk.states[:, :, -1].clone()


def forward(
    signal: Tensor, step: Tensor, rate: Tensor, write: Tensor, read: Tensor, orders: Tensor
) -> Tensor:
    """Return the scan's output."""
    out = signal.new_empty(*write.shape[:3], len(rate))
    for _, (pixels, _, _, states) in _chunks(signal, step, rate, write, orders):
        out[:, _paths(pixels), pixels] = (states * read[:, pixels, None]).sum(-1)
    return out.sum(1)


def backward(
    d_out: Tensor,
    signal: Tensor,
    step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    orders: Tensor,
) -> tuple[Tensor, ...]:
    """Return the gradients of signal, step, rate, write and read."""
    starts = [(state, chunk.pixels) for state, chunk in _chunks(signal, step, rate, write, orders)]
    d_drive, d_step = signal.new_empty(2, *write.shape[:3], len(rate))
    d_write, d_read, d_rate = torch.empty_like(write), torch.empty_like(write), 0 * rate
    drive = step * signal
    carried = torch.zeros_like(starts[0][0])
    for start, pixels in reversed(starts):
        _, decay, added, states = _solve(signal, step, rate, write, pixels, start)
        at = (slice(None), _paths(pixels), pixels)
        d_outs = d_out[:, pixels, :, None]
        # The gradient obeys the same recurrence backwards, with each decay one step later.
        later = torch.cat([decay[:, :, 1:], torch.ones_like(decay[:, :, :1])], 2)
        d_states = _recur(later.flip(2), (d_outs * read[:, pixels, None]).flip(2), carried).flip(2)
        carried = d_states[:, :, 0] * decay[:, :, 0]
        d_exponent = d_states * (states - added)
        d_read[at] = (d_outs * states).sum(3)
        d_write[at] = (d_states * drive[:, pixels, :, None]).sum(3)
        d_drive[at] = (d_states * write[at][:, :, :, None]).sum(4)
        d_step[at] = (d_exponent * rate).sum(4)
        d_rate += (d_exponent * step[:, pixels, :, None]).sum((0, 1, 2))
    d_drive = d_drive.sum(1)
    return d_drive * step, d_drive * signal + d_step.sum(1), d_rate, d_write, d_read.sum(1)
