"""The HGNetV2 backbone (PP-HGNetV2), with or without pinwheel convolutions."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.config import BackboneConfig, StageConfig
from xrayprep_detector.models.layers.conv import ConvNorm, ImageConv
from xrayprep_detector.models.layers.pinwheel import PinwheelConv

_relu_conv = partial(ConvNorm, activation="relu-affine")


def _max_pool(x: Tensor) -> Tensor:
    """Return the maximum of every 2×2 window."""
    if x.requires_grad:
        return functional.max_pool2d(x, 2, stride=1)
    # The pooling operation would also record where each maximum lay.
    x = torch.maximum(x[:, :, :-1], x[:, :, 1:])
    return torch.maximum(x[..., :-1], x[..., 1:])


class Stem(nn.Module):
    """Takes images to stride 4."""

    def __init__(self, middle: int, outputs: int) -> None:
        super().__init__()
        self.first = ImageConv(middle, 3, stride=2, activation="relu-affine")
        self.narrow = _relu_conv(middle, middle // 2, 2)
        self.widen = _relu_conv(middle // 2, middle, 2)
        self.reduce = _relu_conv(2 * middle, middle, 3, stride=2)
        self.out = _relu_conv(middle, outputs)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, outputs, H / 4, W / 4) for images (B, 1 or 3, H, W)."""
        x = functional.pad(self.first(images), (0, 1, 0, 1))
        learned = self.widen(functional.pad(self.narrow(x), (0, 1, 0, 1)))
        out: Tensor = self.out(self.reduce(torch.cat([_max_pool(x), learned], 1)))
        return out


def _chained_layer(inputs: int, stage: StageConfig, pconv: bool) -> nn.Module:
    if pconv:
        return PinwheelConv(inputs, stage.middle)
    if stage.light:
        return nn.Sequential(
            ConvNorm(inputs, stage.middle, activation="none"),
            _relu_conv(stage.middle, stage.middle, 5, depthwise=True),
        )
    return _relu_conv(inputs, stage.middle, 3)


class _Block(nn.Module):
    """A chain of layers whose outputs are all gathered, with the input, by 1×1 convolutions."""

    def __init__(
        self, inputs: int, stage: StageConfig, layers: int, *, pconv: bool, residual: bool
    ) -> None:
        super().__init__()
        self.residual = residual
        self.chain = nn.ModuleList(
            _chained_layer(stage.middle if index else inputs, stage, pconv)
            for index in range(layers)
        )
        self.gather = nn.Sequential(
            _relu_conv(inputs + layers * stage.middle, stage.out // 2),
            _relu_conv(stage.out // 2, stage.out),
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for layer in self.chain:
            maps.append(layer(maps[-1]))
        out: Tensor = self.gather(torch.cat(maps, 1))
        return out + x if self.residual else out


class HgNet(nn.Module):
    """Turns images into their `levels` coarsest feature maps, the last at stride 32.

    Attributes:
        channels: The width of each returned map. The rest of a model needs to know no more.
    """

    def __init__(self, config: BackboneConfig, levels: int, *, pconv: bool) -> None:
        super().__init__()
        self.channels = tuple(stage.out for stage in config.stages[-levels:])
        self.stem = Stem(*config.stem)
        self.stages = nn.ModuleList()
        width = config.stem[1]
        for stage in config.stages:
            parts = nn.Sequential()
            if self.stages:
                parts.append(ConvNorm(width, width, 3, stride=2, depthwise=True, activation="none"))
            for index in range(stage.blocks):
                parts.append(_Block(width, stage, config.layers, pconv=pconv, residual=index > 0))
                width = stage.out
            self.stages.append(parts)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return channels-last maps, fine to coarse, for images (B, 1 or 3, H, W)."""
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-len(self.channels) :]
