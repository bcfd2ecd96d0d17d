"""The baseline's neck: RT-DETR's cross-scale fusion, CCFF, with D-FINE's GELAN blocks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from xrayprep_detector.models.layers.conv import ConvNorm, RepUnit, upsample


class _Branch(nn.Module):
    """A cross-stage partial block and a 3×3 convolution."""

    def __init__(self, inputs: int, width: int, repeats: int) -> None:
        super().__init__()
        self.deep = nn.Sequential(
            ConvNorm(inputs, width), *(RepUnit(width) for _ in range(repeats))
        )
        self.shallow = ConvNorm(inputs, width)
        self.out = ConvNorm(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.out(self.deep(x) + self.shallow(x))
        return out


class _Gelan(nn.Module):
    """Fuses two maps of one shape into one."""

    def __init__(self, width: int, branch: int, repeats: int) -> None:
        super().__init__()
        self.mix = ConvNorm(2 * width, 2 * width)
        self.first = _Branch(width, branch, repeats)
        self.second = _Branch(branch, branch, repeats)
        self.out = ConvNorm(2 * (width + branch), width)

    def forward(self, resampled: Tensor, own: Tensor) -> Tensor:
        mixed = self.mix(torch.cat([resampled, own], 1))
        first = self.first(mixed[:, own.shape[1] :].contiguous(memory_format=torch.channels_last))
        out: Tensor = self.out(torch.cat([mixed, first, self.second(first)], 1))
        return out


class Ccff(nn.Module):
    """Passes features from the coarsest level to the finest, and back."""

    def __init__(self, levels: int, width: int, branch: int, repeats: int) -> None:
        super().__init__()
        steps = range(levels - 1)
        self.lateral = nn.ModuleList(ConvNorm(width, width, activation="none") for _ in steps)
        self.top_down = nn.ModuleList(_Gelan(width, branch, repeats) for _ in steps)
        self.shrink = nn.ModuleList(
            nn.Sequential(
                ConvNorm(width, width, activation="none"),
                ConvNorm(width, width, 3, stride=2, depthwise=True, activation="none"),
            )
            for _ in steps
        )
        self.bottom_up = nn.ModuleList(_Gelan(width, branch, repeats) for _ in steps)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Return maps of the same shapes, fine to coarse."""
        maps = list(maps)
        for step, upper in enumerate(range(len(maps) - 1, 0, -1)):
            maps[upper] = self.lateral[step](maps[upper])
            maps[upper - 1] = self.top_down[step](upsample(maps[upper]), maps[upper - 1])
        for lower, (shrink, fuse) in enumerate(zip(self.shrink, self.bottom_up, strict=True)):
            maps[lower + 1] = fuse(shrink(maps[lower]), maps[lower + 1])
        return maps
