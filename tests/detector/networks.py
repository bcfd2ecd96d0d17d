"""Inputs and references for the tests of the networks and of their kernels."""

import torch
from msgspec.structs import replace

from xrayprep_detector.models import LMHD_TINY, TINY, FcnConfig, Target
from xrayprep_detector.models.scan.orders import scan_orders

CPU = torch.device("cpu")
SMALL = {
    "wheel": replace(TINY, decoder_layers=1),
    "deim": replace(TINY, decoder_layers=1, pconv=False, casab=False, mfdpn=(), points=(2, 2)),
    "lmhd": replace(LMHD_TINY, depths=(0, 0, 1, 1)),
    "fcn": FcnConfig(widths=(8, 8, 8, 8)),
}
"""Every family and neck, as small as its parts allow."""


@torch.no_grad()
def randomised(model):
    """Move every weight and statistic off its initial value, which would hide most mistakes."""
    for name, value in model.state_dict().items():
        if name.endswith("running_var"):
            value.uniform_(0.5, 1.5)
        elif value.ndim > 1 and not name.endswith("log_rate"):
            value.normal_(0, value[0].numel() ** -0.5)
        elif value.is_floating_point():
            value.add_(0.1 * torch.randn_like(value))
    return model


def make_targets(*counts):
    return [Target(torch.randint(2, (n,)), 0.2 + 0.4 * torch.rand(n, 4)) for n in counts]


def gradients(model, images, targets):
    model.zero_grad()
    losses = model(images, targets)
    sum(losses.values()).backward()
    return losses, [parameter.grad for parameter in model.parameters()]


SCAN_SHAPES = [(2, 7, 11, 53), (1, 1, 1, 3), (1, 6, 6, 4, 30.0)]


def plain_loop(signal, step, rate, write, read, orders):
    out = [0] * signal.shape[1]
    for path, order in enumerate(orders.tolist()):
        state = 0
        for p in order:
            added = (step[:, p] * signal[:, p])[..., None] * write[:, path, p, None]
            state = (step[:, p, :, None] * rate).exp() * state + added
            out[p] = out[p] + (state * read[:, p, None]).sum(-1)
    return torch.stack(out, 1)


def scan_inputs(batch, height, width, channels, largest_step=0.5, paths=slice(None)):
    orders = scan_orders(height, width, CPU).orders[paths]
    length = height * width
    return (
        torch.randn(batch, length, channels),
        largest_step * torch.rand(batch, length, channels) ** 4,
        -16 * torch.rand(channels, 16) ** 2,
        torch.randn(batch, len(orders), length, 16),
        torch.randn(batch, length, 16),
        orders,
    )


def assert_matches_loop(backend, inputs, device="cpu"):
    exact = [tensor.double().requires_grad_() for tensor in inputs[:5]]
    out = plain_loop(*exact, inputs[5])
    d_out = torch.randn(out.shape)
    expected = (out, *torch.autograd.grad(out, exact, d_out.double()))
    d_out, *inputs = (tensor.to(device).contiguous() for tensor in (d_out, *inputs))
    actual = (backend.forward(*inputs), *backend.backward(d_out, *inputs))
    for found, wanted in zip(actual, expected, strict=True):
        tolerance = 2e-5 * wanted.abs().max().item() + 1e-7
        torch.testing.assert_close(found.cpu().double(), wanted, rtol=0, atol=tolerance)
