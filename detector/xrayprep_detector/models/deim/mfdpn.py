"""The wheel detector's neck: the Mamba focusing diffusion pyramid network, MFDPN."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.config import Mixer
from xrayprep_detector.models.layers.conv import ConvNorm, upsample
from xrayprep_detector.models.layers.folding import Foldable
from xrayprep_detector.models.layers.savss import Savss


class _DepthwiseMixer(Foldable):
    """What the paper's ablation puts in the place of SAVSS: four depthwise convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, kernel, padding=kernel // 2, groups=channels)
            for kernel in (11, 9, 7, 5)
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (conv(x) for conv in self.convs)
        out: Tensor = sum(others, first)
        return out

    def folded(self) -> nn.Module:
        widest, *others = (conv for conv in self.convs if isinstance(conv, nn.Conv2d))
        for margin, conv in enumerate(others, 1):
            assert widest.bias is not None and conv.bias is not None
            widest.weight[:, :, margin:-margin, margin:-margin] += conv.weight
            widest.bias.add_(conv.bias)
        return widest


class Shrink(nn.Module):
    """Halves a map: half of its channels by a strided convolution, half by their maximum."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.strided = ConvNorm(inputs // 2, outputs // 2, 3, stride=2)
        self.pooled = ConvNorm(inputs // 2, outputs // 2)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the two halves."""
        first, second = functional.avg_pool2d(x, 2, stride=1).chunk(2, 1)
        return [self.strided(first), self.pooled(functional.max_pool2d(second, 3, 2, 1))]


class _Focus(nn.Module):
    """MFF: brings three levels together at the middle one's size, and mixes them there."""

    def __init__(self, width: int, focus: int, mixer: Mixer) -> None:
        super().__init__()
        self.coarse = ConvNorm(width, focus)
        self.middle = ConvNorm(width, focus)
        self.fine = Shrink(width, focus)
        self.mixer = Savss(3 * focus) if mixer == "savss" else _DepthwiseMixer(3 * focus)
        self.pointwise = ConvNorm(3 * focus, 3 * focus)
        self.out = ConvNorm(3 * focus, width)

    def forward(self, fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
        # A 1×1 convolution commutes with doubling the pixels, and is 4× cheaper before it.
        x = torch.cat([upsample(self.coarse(coarse)), self.middle(middle), *self.fine(fine)], 1)
        out: Tensor = self.out(x + self.pointwise(x + self.mixer(x)))
        return out


class C2f(nn.Module):
    """Fuses two maps of one shape into one, through a narrow residual block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.half_width = half = width // 4
        self.mix = ConvNorm(2 * width, 2 * half)
        self.refine = nn.Sequential(ConvNorm(half, half, 3), ConvNorm(half, half, 3))
        self.out = ConvNorm(3 * half, width)

    def forward(self, own: Tensor, resampled: Tensor) -> Tensor:
        """Return a map of that shape."""
        mixed = self.mix(torch.cat([own, resampled], 1))
        second = mixed[:, self.half_width :].contiguous(memory_format=torch.channels_last)
        out: Tensor = self.out(torch.cat([mixed, second + self.refine(second)], 1))
        return out


class MfdpnStage(nn.Module):
    """Focuses three levels into one map (MFF), and diffuses that back to all three (DAF)."""

    def __init__(self, width: int, focus: int, mixer: Mixer) -> None:
        super().__init__()
        self.focus = _Focus(width, focus, mixer)
        self.up = ConvNorm(width, width, 3)
        self.down = ConvNorm(width, width, 3, stride=2)
        self.fine = C2f(width)
        self.coarse = C2f(width)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Return maps of the same shapes, for those at strides 8, 16 and 32."""
        fine, middle, coarse = maps
        focused = self.focus(fine, middle, coarse)
        return [
            self.fine(fine, upsample(self.up(focused))),
            focused,
            self.coarse(coarse, self.down(focused)),
        ]
