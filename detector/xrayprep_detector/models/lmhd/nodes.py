"""The blocks that follow each fusion in the neck. All maps are (B, C, H, W)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import Activation, ConvNorm, RepUnit, to_map, to_tokens
from xrayprep_detector.models.layers.folding import Foldable
from xrayprep_detector.models.lmhd.attention import SimAm, halves
from xrayprep_detector.models.precision import full_precision


class DoConv(Foldable):
    """A 3×3 DO-Conv (Cao et al., 2020) with batch norm and SiLU.

    Each input channel has a learned 9×9 matrix that mixes the kernel's taps. It changes how the
    kernel is trained, not what it can be, and so folds away.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.layer = ConvNorm(inputs, outputs, 3)
        self.mixing = nn.Parameter(torch.zeros(inputs, 9, 9))

    def kernel(self) -> Tensor:
        """Return the composed kernel, (outputs, inputs, 3, 3)."""
        weight = self.layer.conv.weight
        with full_precision(weight):
            mixed = torch.einsum("ims,ois->oim", self.mixing, weight.flatten(2))
        return weight + mixed.reshape_as(weight)

    def forward(self, x: Tensor) -> Tensor:
        """Return the activated map."""
        return self.layer.finish(functional.conv2d(x, self.kernel(), padding=1))

    def folded(self) -> nn.Module:
        """Return one plain convolution and the activation."""
        self.layer.conv.weight.copy_(self.kernel())
        return self.layer.folded()


class GsConv(nn.Module):
    """GSConv (Li et al., 2022): half the outputs are a depthwise filtering of the other half."""

    def __init__(self, inputs: int, outputs: int, kernel: int, activation: Activation) -> None:
        super().__init__()
        half = outputs // 2
        self.dense = ConvNorm(inputs, half, kernel, activation=activation)
        self.cheap = ConvNorm(half, half, 5, depthwise=True, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        """Return the even channels of both halves, then the odd ones."""
        dense = self.dense(x)
        tokens = to_tokens(torch.cat([dense, self.cheap(dense)], 1))
        return to_map(torch.unflatten(tokens, 2, (-1, 2)).mT.flatten(2), *x.shape[2:])


class DVoVGscspM(nn.Module):
    """LMHD's node: a DO-Conv and a GS bottleneck on one branch, SimAM on the other."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.entry = DoConv(channels, half)
        self.bottleneck = nn.Sequential(
            GsConv(half, half // 2, 1, "silu"), GsConv(half // 2, half, 3, "none")
        )
        self.shortcut = ConvNorm(half, half, activation="none")
        self.salient = nn.Sequential(SimAm(), ConvNorm(channels, half))
        self.out = ConvNorm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        entered = self.entry(x)
        branches = [self.bottleneck(entered) + self.shortcut(entered), self.salient(x)]
        out: Tensor = self.out(torch.cat(branches, 1))
        return out


class _CrossStage(nn.Module):
    """A residual bottleneck on half the width beside a bypass, then a 3×3 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.entry = ConvNorm(channels, channels)
        self.bottleneck = nn.Sequential(RepUnit(half), ConvNorm(half, half, 3))
        self.out = nn.Sequential(ConvNorm(channels, channels), ConvNorm(channels, channels, 3))

    def forward(self, x: Tensor) -> Tensor:
        main, bypass = halves(self.entry(x))
        out: Tensor = self.out(torch.cat([main + self.bottleneck(main), bypass], 1))
        return out


class PlainNode(nn.Module):
    """The GELAN block (Wang, Yeh and Liao, ECCV 2024) that DVoVGSCSPM replaces."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.entry = ConvNorm(channels, channels)
        self.chain = nn.ModuleList(_CrossStage(channels // 2) for _ in range(2))
        self.out = ConvNorm(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        parts = halves(self.entry(x))
        for link in self.chain:
            parts.append(link(parts[-1]))
        out: Tensor = self.out(torch.cat(parts, 1))
        return out
