# mypy: allow-untyped-defs, allow-untyped-calls
"""Putting the kernels into a network, each after a trial against its plain form."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor, nn

from xrayprep_detector.models.deim.deformable import DeformableAttention, Memory
from xrayprep_detector.models.layers.savss import ScanMixer
from xrayprep_detector.models.scan.operation import STATES, selective_scan


def install(network: nn.Module, device: torch.device) -> None:
    """Give a network the kernels that its device has; its weights and their names stay the same.

    It is then for that device alone, and cannot be exported. If a trial fails, the error is
    passed on and the network is as it was.
    """
    mixers = [each for each in network.modules() if isinstance(each, ScanMixer)]
    attentions = [each for each in network.modules() if isinstance(each, DeformableAttention)]
    scan = selective_scan
    sample: Callable[..., Tensor] = Memory.sample
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton")
    if mixers and (device.type == "cpu" or has_triton):
        scan = partial(selective_scan, solve=_Scan.apply)
    if attentions and device.type == "cpu":
        from xrayprep_detector.backends.acceleration import sampling

        sample = sampling.sample
    _try(scan, sample, device, backward=network.training and torch.is_grad_enabled())
    for mixer in mixers:
        mixer.scan = scan
    for attention in attentions:
        attention.sample = sample


def _scan_kernels(like: Tensor) -> ModuleType:
    """Import them only now, since Numba and Triton take long to load."""
    return importlib.import_module(f"{__package__}.scan_{like.device.type}")


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return _scan_kernels(inputs[0]).forward(*inputs)

    @staticmethod
    def backward(ctx, d_out):
        return *_scan_kernels(d_out).backward(d_out.contiguous(), *ctx.saved_tensors), None


def _try(
    scan: Callable[..., Tensor],
    sample: Callable[..., Tensor],
    device: torch.device,
    *,
    backward: bool,
) -> None:
    """Raise an error unless both functions give what the plain ones do on a small input."""
    generator = torch.Generator().manual_seed(0)
    scan_shapes = [(2, 3, 16), (2, 3, 16), (16, STATES), (2, 1, 3, STATES), (2, 3, STATES)]
    inputs = [
        torch.rand(shape, generator=generator).to(device).requires_grad_(backward)
        for shape in [*scan_shapes, (2, 16, 2, 3), (2, 3, 1, 2, 2), (2, 3, 1, 2)]
    ]
    signal, step, rate, write, read, level, locations, weights = inputs
    orders = torch.tensor([[2, 0, 1]], device=device)

    def results(scan: Callable[..., Tensor], sample: Callable[..., Tensor]) -> list[Tensor]:
        out = scan(signal, step, -rate, write, read, orders)
        out = out + sample(Memory([level], 1, [2]), locations, weights)
        return [out, *(torch.autograd.grad(out.sum(), inputs) if backward else ())]

    pairs = zip(results(scan, sample), results(selective_scan, Memory.sample), strict=True)
    if not all(torch.allclose(found, wanted, rtol=1e-3, atol=1e-4) for found, wanted in pairs):
        raise RuntimeError("a kernel's result differs from torch's")
