"""The structure-aware visual state space layer, SAVSS (SCSegamba), on Mamba's selective scan."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import BatchNorm, GroupNorm, to_map, to_tokens
from xrayprep_detector.models.layers.folding import Foldable, absorb_norm
from xrayprep_detector.models.precision import full_precision
from xrayprep_detector.models.scan.operation import STATES, selective_scan
from xrayprep_detector.models.scan.orders import CODES, scan_orders

_GROUPS = 16


class Bottleneck(nn.Module):
    """A low-rank convolution: 1×1 down, depthwise, 1×1 up, with nothing in between."""

    def __init__(self, inputs: int, outputs: int, rank: int, kernel: int) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(inputs, rank, 1)
        self.spatial = nn.Conv2d(rank, rank, kernel, padding=kernel // 2, groups=rank, bias=False)
        self.expand = nn.Conv2d(rank, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return (B, outputs, H, W) for (B, inputs, H, W)."""
        if self.spatial.kernel_size == (1, 1):  # It only scales, which is cheaper on the weights.
            weight = self.expand.weight * self.spatial.weight.transpose(0, 1)
            return functional.conv2d(self.reduce(x), weight, self.expand.bias)
        out: Tensor = self.expand(self.spatial(self.reduce(x)))
        return out


class _NormedBottleneck(Foldable):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = Bottleneck(inputs, outputs, 16, 1)
        self.norm = BatchNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(self.conv(x))
        return out

    def folded(self) -> nn.Module:
        absorb_norm(self.conv.expand, self.norm)
        return self.conv


class GatedBottleneck(nn.Module):
    """GBC: a residual block in which a pointwise branch gates a 5×5 one."""

    def __init__(self, channels: int) -> None:
        super().__init__()

        def unit(kernel: int, groups: int) -> nn.Module:
            return nn.Sequential(
                Bottleneck(channels, channels, channels // 8, kernel),
                GroupNorm(groups, channels),
                nn.ReLU(inplace=True),
            )

        self.local = nn.Sequential(unit(3, channels // 16), unit(3, channels // 16))
        self.gate = unit(1, channels // 16)
        self.out = unit(1, _GROUPS)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        out: Tensor = x + self.out(self.local(x) * self.gate(x))
        return out


class PixelFusion(nn.Module):
    """PAF: blends two maps, per pixel and channel, by how well they agree."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embed = _NormedBottleneck(channels, channels // 2)
        self.share = _NormedBottleneck(channels // 2, channels)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Return a map of the same shape as both."""
        share = self.share(self.embed(first) * self.embed(second)).sigmoid()
        return torch.lerp(first, second.to(first.dtype), share.to(first.dtype))


class ScanMixer(nn.Module):
    """Mamba's mixer, scanning a map along four snaking paths with shared weights."""

    dynamics = ("log_rate", "skip")
    """The parameters that weight decay must spare."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        inner = 2 * channels
        self.rank = math.ceil(channels / 16)
        self.signal = nn.Linear(channels, inner)
        self.gate = nn.Linear(channels, inner)
        self.local = Bottleneck(inner, inner, inner // 16, 3)
        self.select = nn.Linear(inner, self.rank + 2 * STATES, bias=False)
        self.step = nn.Linear(self.rank, inner)
        self.log_rate = nn.Parameter(torch.arange(1.0, STATES + 1).log().repeat(inner, 1))
        self.skip = nn.Parameter(torch.ones(inner))
        self.direction = nn.Parameter(nn.init.trunc_normal_(torch.empty(CODES, STATES), std=0.02))
        self.out = nn.Linear(inner, channels)
        self.scan: Callable[..., Tensor] = selective_scan

        nn.init.uniform_(self.step.weight, -(self.rank**-0.5), self.rank**-0.5)
        steps = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step.bias = nn.Parameter(steps.expm1().log())  # The inverse of softplus.

    def forward(self, tokens: Tensor, height: int, width: int) -> Tensor:
        """Return mixed tokens for a map's row-major tokens, (B, H·W, C)."""

        def apply(layer: nn.Linear, x: Tensor) -> Tensor:
            # On the CPU, torch's 1×1 convolution is faster than its matrix product.
            weight = layer.weight[..., None, None]
            return to_tokens(functional.conv2d(to_map(x, height, width), weight, layer.bias))

        signal = self.local(to_map(apply(self.signal, tokens), height, width))
        signal = to_tokens(functional.silu(signal))
        selected = apply(self.select, signal)
        orders, codes = scan_orders(height, width, tokens.device)
        with full_precision(tokens):
            low_rank, write, read = torch.split(selected.float(), [self.rank, STATES, STATES], -1)
            signal = signal.float()
            scanned = self.scan(
                signal,
                functional.softplus(apply(self.step, low_rank.contiguous())),
                -self.log_rate.exp(),
                write[:, None] + functional.embedding(codes, self.direction),
                read,
                orders,
            )
            scanned = torch.addcmul(scanned, signal, len(orders) * self.skip)
        gate = functional.silu(apply(self.gate, tokens))
        return apply(self.out, scanned.to(gate.dtype) * gate)


class Savss(nn.Module):
    """Local detail from gated convolutions, blended with context from the scan."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.detail = GatedBottleneck(channels)
        self.token_norm = nn.LayerNorm(channels)
        self.mixer = ScanMixer(channels)
        self.fusion = PixelFusion(channels)
        self.norm = GroupNorm(_GROUPS, channels)
        self.out = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape, (B, C, H, W), with C a multiple of 16."""
        height, width = x.shape[2:]
        x = self.detail(self.detail(x))
        context = self.mixer(self.token_norm(to_tokens(x)), height, width)
        x = self.norm(self.fusion(x, to_map(context, height, width)))
        out: Tensor = x + self.out(self.norm(x))
        return out
