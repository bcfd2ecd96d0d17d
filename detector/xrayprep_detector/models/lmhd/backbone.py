"""RepViT (Wang et al., CVPR 2024): a mobile CNN laid out like a vision transformer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from xrayprep_detector.models.layers.conv import BatchNorm, ConvNorm, ImageConv
from xrayprep_detector.models.layers.folding import Foldable, absorb_norm
from xrayprep_detector.models.lmhd.attention import average
from xrayprep_detector.models.lmhd_config import Activation, LmhdConfig
from xrayprep_detector.models.precision import full_precision


class TokenMixer(Foldable):
    """A depthwise 3×3, a depthwise 1×1 and the identity, which fold into one convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = ConvNorm(channels, channels, 3, depthwise=True, activation="none")
        self.point = nn.Conv2d(channels, channels, 1, groups=channels)
        self.norm = BatchNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        assert self.point.bias is not None
        # A depthwise 1×1 convolution is a gain per channel, and far cheaper written as one.
        gain = (self.point.weight.view(-1, 1, 1) + 1).to(x.dtype)
        offset = self.point.bias.view(-1, 1, 1).to(x.dtype)
        out: Tensor = self.norm(torch.addcmul(self.wide(x), x, gain).add_(offset))
        return out

    def folded(self) -> nn.Module:
        """Return one depthwise 3×3 convolution."""
        conv = self.wide.folded().conv
        assert conv.bias is not None and self.point.bias is not None
        conv.weight[:, :, 1:2, 1:2] += self.point.weight + 1
        conv.bias.add_(self.point.bias)
        absorb_norm(conv, self.norm)
        return conv


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate computed from the map's mean (Hu et al., CVPR 2018)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(8, (channels + 16) // 32 * 8)  # A quarter, to the nearest multiple of 8.
        self.gate = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        with full_precision(x):
            gate: Tensor = self.gate(average(x, 2, 3).flatten(1))
        return x * gate[..., None, None].to(x.dtype)


def _activated(layer: ConvNorm, activation: Activation) -> nn.Module:
    """Give an activation to a layer without one; SiLU goes inside, to be fused with the norm."""
    if activation == "gelu":
        return nn.Sequential(layer, nn.GELU())
    layer.activation = nn.SiLU()
    return layer


class ChannelMixer(nn.Module):
    """A residual two-layer perceptron on each pixel, which starts as the identity."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.expand = _activated(ConvNorm(channels, 2 * channels, activation="none"), activation)
        self.project = ConvNorm(2 * channels, channels, activation="none")
        nn.init.zeros_(self.project.get_parameter("norm.weight"))

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        out: Tensor = x + self.project(self.expand(x))
        return out


class RepVit(nn.Module):
    """Gives maps at strides 4, 8, 16 and 32; the default settings are RepViT-M0.6's."""

    def __init__(self, config: LmhdConfig) -> None:
        super().__init__()
        widths, activation = config.widths, config.activation
        self.channels = widths
        self.stages = nn.ModuleList()
        for level, (width, depth) in enumerate(zip(widths, config.depths, strict=True)):
            if level == 0:
                layers = [
                    _activated(ImageConv(width // 2, 3, stride=2, activation="none"), activation),
                    ConvNorm(width // 2, width, 3, stride=2, activation="none"),
                ]
            else:
                finer = widths[level - 1]
                layers = [
                    ConvNorm(finer, finer, 3, stride=2, depthwise=True, activation="none"),
                    ConvNorm(finer, width, activation="none"),
                    ChannelMixer(width, activation),
                ]
            for block in range(depth):
                layers.append(TokenMixer(width))
                # Every other block has a gate, but not the one that ends a longer stage.
                if block == 0 or (block % 2 == 0 and block < depth - 1):
                    layers.append(SqueezeExcite(width))
                layers.append(ChannelMixer(width, activation))
            self.stages.append(nn.Sequential(*layers))

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the four maps, fine to coarse, for images (B, 1 or 3, H, W)."""
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps
