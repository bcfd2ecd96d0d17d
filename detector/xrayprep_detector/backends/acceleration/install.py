"""Putting the kernels into a network, each after a trial against its plain form."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor, nn

from xrayprep_detector.models.deim.deformable import DeformableAttention, Memory
from xrayprep_detector.models.layers.savss import ScanMixer
from xrayprep_detector.models.scan.operation import STATES, define_scan, selective_scan
from xrayprep_detector.models.scan.orders import scan_orders

_Step: TypeAlias = Callable[..., Tensor]

_TOLERANCE = 1e-4
"""As a share of a result's largest value."""


def install(network: nn.Module, device: torch.device) -> None:
    """Give a network the kernels that its device has; its weights and their names stay the same.

    It is then for that device alone, and cannot be exported. If a trial fails, the error is
    passed on and the network is as it was.
    """
    mixers = [each for each in network.modules() if isinstance(each, ScanMixer)]
    attentions = [each for each in network.modules() if isinstance(each, DeformableAttention)]
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton")
    scans = bool(mixers and (device.type == "cpu" or has_triton))
    # Only a frozen network is sure not to be trained; the mode can change after this call.
    backward = any(each.requires_grad for each in network.parameters())
    if scans:
        _compare("scan", _scan_trial, _scan, selective_scan, device, backward=backward)
    if attentions and device.type == "cpu":
        from xrayprep_detector.backends.acceleration.sampling import sample

        _compare("sampling", _sampling_trial, sample, Memory.sample, device, backward=backward)
        for attention in attentions:
            attention.sample = sample
    if scans:
        for mixer in mixers:
            mixer.scan = _scan


def _scan_kernels(like: Tensor) -> ModuleType:
    """Import them only now, since Numba and Triton take long to load."""
    return importlib.import_module(f"{__package__}.scan_{like.device.type}")


_kernel_scan = define_scan("kernel_scan", _scan_kernels)


def _scan(*inputs: Tensor) -> Tensor:
    return selective_scan(*inputs, solve=_kernel_scan)


def _scan_trial(scan: _Step, draw: _Step) -> Tensor:
    """Scan as a network does: four paths, several blocks of channels and several chunks."""
    batch, height, width, channels = 2, 5, 7, 32
    length = height * width
    signal, step = draw(batch, length, channels), draw(batch, length, channels) / 10
    orders = scan_orders(height, width, signal.device).orders
    write, read = draw(batch, len(orders), length, STATES), draw(batch, length, STATES)
    return scan(signal - 0.5, step, -draw(channels, STATES), write, read, orders)


def _sampling_trial(sample: _Step, draw: _Step) -> Tensor:
    return sample(Memory([draw(2, 16, 2, 3)], 1, [2]), draw(2, 3, 1, 2, 2), draw(2, 3, 1, 2))


def _compare(
    name: str,
    trial: Callable[[_Step, _Step], Tensor],
    kernel: _Step,
    plain: _Step,
    device: torch.device,
    *,
    backward: bool,
) -> None:
    """Raise an error unless a kernel gives its plain form's output, and gradients, in a trial."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def results(step: _Step) -> list[Tensor]:
        generator, inputs = torch.Generator().manual_seed(0), []

        def draw(*shape: int) -> Tensor:
            inputs.append(
                torch.rand(shape, generator=generator).to(device).requires_grad_(backward)
            )
            return inputs[-1]

        out = trial(step, draw)
        # Unequal weights, or a gradient could come from the wrong pixel unnoticed.
        weights = torch.rand(out.shape, generator=generator).to(device)
        return [out, *(torch.autograd.grad((out * weights).sum(), inputs) if backward else ())]

    for found, wanted in zip(results(kernel), results(plain), strict=True):
        if not (found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise RuntimeError(f"the {name} kernel's result differs from torch's")
