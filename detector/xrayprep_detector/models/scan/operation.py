"""Mamba's selective scan (Gu and Dao) along several paths, as one torch operation.

Being one registered operation, `xrayprep::selective_scan`, it stays one node in a traced graph.
It keeps only its inputs for the backward pass, which recomputes the states.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from xrayprep_detector.models.precision import full_precision
from xrayprep_detector.models.scan import portable

STATES = 16
"""The size of each channel's state."""

_SCHEMA = (
    "(Tensor signal, Tensor step, Tensor rate, Tensor write, Tensor read, Tensor orders) -> Tensor"
)


def selective_scan(
    signal: Tensor,
    step: Tensor,
    rate: Tensor,
    write: Tensor,
    read: Tensor,
    orders: Tensor,
    *,
    solve: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Run a linear recurrence along each of K paths through L pixels, and add the results.

    Each path k starts with a zero state h (E, 16) and, at each pixel p that it visits, does

        h = exp(step[p] · rate) · h + step[p] · signal[p] · write[k, p]
        out[p] += Σ_state read[p] · h

    Args:
        signal: Mamba's u, (B, L, E).
        step: Δ, not negative, (B, L, E).
        rate: A, not positive, (E, 16).
        write: B, which may differ between the paths, (B, K, L, 16).
        read: C, (B, L, 16).
        orders: A permutation of the pixels for each path, int64 (K, L).
        solve: A faster equal of the operation. It gets these inputs, checked and contiguous.

    Returns:
        Float32 (B, L, E), computed in float32 whatever the inputs' types.

    Raises:
        ValueError: The shapes do not agree.
    """
    batch, length, channels = signal.shape
    paths = orders.shape[0]
    given = [tuple(tensor.shape) for tensor in (step, rate, write, read, orders)]
    expected = [
        (batch, length, channels),
        (channels, STATES),
        (batch, paths, length, STATES),
        (batch, length, STATES),
        (paths, length),
    ]
    if given != expected:  # A kernel does not check its bounds.
        raise ValueError(f"after the signal, the scan needs shapes {expected}, not {given}")
    floats = (tensor.float().contiguous() for tensor in (signal, step, rate, write, read))
    return (solve or _portable_scan)(*floats, orders.long().contiguous())


def define_scan(name: str, kernels: Callable[[Tensor], ModuleType]) -> Callable[..., Tensor]:
    """Register the operation `xrayprep::name`, and return it.

    Args:
        name: One that is not taken.
        kernels: Gives the module whose `forward` and `backward` suit a tensor's device.
    """

    def forward(*inputs: Tensor) -> Tensor:
        with full_precision(inputs[0]):
            out: Tensor = kernels(inputs[0]).forward(*(tensor.detach() for tensor in inputs))
        return out

    def save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (tensor.detach() for tensor in (gradient.contiguous(), *ctx.saved_tensors))
        with full_precision(gradient):
            return *kernels(gradient).backward(*inputs), None

    # `torch.library.custom_op` would be shorter, but its first call imports the whole compiler.
    full_name = f"xrayprep::{name}"
    torch.library.define(full_name, _SCHEMA)
    torch.library.impl(full_name, "default", forward)
    torch.library.register_fake(full_name, lambda signal, *_: torch.empty_like(signal))
    torch.library.register_autograd(full_name, backward, setup_context=save_inputs)
    operation: Callable[..., Tensor] = getattr(torch.ops.xrayprep, name)
    return operation


_portable_scan = define_scan("selective_scan", lambda _: portable)
