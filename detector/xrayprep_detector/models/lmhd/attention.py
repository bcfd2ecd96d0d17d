"""The attentions of LMHD's neck. Each scales a map (B, C, H, W) and keeps its shape."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import ConvNorm, to_tokens
from xrayprep_detector.models.precision import full_precision

_POOL = 4


def average(x: Tensor, *axes: int) -> Tensor:
    """Return a map's float32 mean over `axes`, which are kept with a length of 1."""
    # The gradient of `mean` is a new channels-first map, which slows all that it is added to.
    total = x.sum(axes, keepdim=True).float()
    return total * (total.numel() / x.numel())


class SimAm(nn.Module):
    """Stresses the pixels that stand out from their channel (SimAM, Yang et al., ICML 2021)."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the scaled map; the statistics are taken in float32."""
        exact = x.float()
        distance = (exact - average(exact, 2, 3)).square()
        variance = distance.sum((2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
        return x * (distance * (0.25 / (variance + 1e-4)) + 0.5).sigmoid().to(x.dtype)


class Ela(nn.Module):
    """Efficient local attention (Xu and Wan, 2024): a gate per row times a gate per column."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 7, padding=3, groups=channels, bias=False)
        self.norm = nn.GroupNorm(16, channels)

    def _gate(self, x: Tensor, across: int) -> Tensor:
        strip = to_tokens(average(x, across))  # (B, L, C)
        with full_precision(x):
            # The flat detour makes the strip's gradient channels-last, like the map's.
            filtered, norm = self.conv(strip.flatten().view_as(strip).mT), self.norm
            # The module would refuse a group of one value, which a 32-pixel image can give.
            gate = torch.group_norm(filtered, norm.num_groups, norm.weight, norm.bias, norm.eps)
        return gate.sigmoid().to(x.dtype).mT.contiguous().mT.unsqueeze(across)

    def forward(self, x: Tensor) -> Tensor:
        """Return the scaled map."""
        return x * self._gate(x, 3) * self._gate(x, 2)


class ScConv(nn.Module):
    """Self-calibrated convolution (SCNet, Liu et al., CVPR 2020).

    Half of the channels are gated by a coarse view of themselves; the rest are just convolved.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.plain = ConvNorm(half, half, 3)
        self.context = ConvNorm(half, half, 3, activation="none")
        self.content = ConvNorm(half, half, 3, activation="none")
        self.out = ConvNorm(half, half, 3)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        first, second = halves(x)
        # Torch refuses a window larger than the map, even in ceiling mode.
        window = [min(_POOL, side) for side in x.shape[2:]]
        context = self.context(functional.avg_pool2d(first, window, ceil_mode=True))
        with full_precision(x):
            context = functional.interpolate(context, x.shape[2:], mode="bilinear")
        calibrated = self.content(first) * (first + context).sigmoid()
        return torch.cat([self.out(calibrated), self.plain(second)], 1)


def halves(x: Tensor) -> list[Tensor]:
    """Return a map's two halves by channel, each a dense channels-last map."""
    return [half.contiguous(memory_format=torch.channels_last) for half in x.chunk(2, 1)]
