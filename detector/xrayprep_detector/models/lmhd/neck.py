"""LMHD's neck: one BiFPN pass (Tan et al., CVPR 2020) from four backbone maps to three.

The paper's figure of it was not available. The wiring and the widths are fitted to the size that
the paper reports.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import ConvNorm, upsample
from xrayprep_detector.models.lmhd.attention import Ela, ScConv, SimAm
from xrayprep_detector.models.lmhd.nodes import DVoVGscspM, PlainNode
from xrayprep_detector.models.lmhd_config import Attention, Lateral, LmhdConfig, Node

_Maker = Callable[[int], nn.Module]
_LATERALS: dict[Lateral, _Maker] = {"scconv": ScConv, "plain": lambda c: ConvNorm(c, c, 3)}
_NODES: dict[Node, _Maker] = {"dvovgscspm": DVoVGscspM, "plain": PlainNode}
_ATTENTIONS: dict[Attention, _Maker] = {"ela": Ela, "simam": lambda _: SimAm(), "none": nn.Identity}


class Fusion(nn.Module):
    """A learned weighted mean of maps of one shape, followed by a node."""

    dynamics = ("weight",)
    """Spared from weight decay, which could only push the shares towards the ReLU's dead end."""

    def __init__(self, inputs: int, node: nn.Module) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(inputs))
        self.node = node

    def forward(self, *maps: Tensor) -> Tensor:
        """Return a map of that shape."""
        weight = self.weight.relu()
        first, *others = (weight / (weight.sum() + 1e-4)).unbind()
        mean = maps[0] * first
        for share, x in zip(others, maps[1:], strict=True):
            mean = mean + x * share
        out: Tensor = self.node(mean)
        return out


class PyramidPool(nn.Module):
    """Joins a map with its maxima over 5, 9 and 13 cells (SPPELAN; Wang, Yeh and Liao, 2024)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.entry = ConvNorm(inputs, outputs // 2)
        self.out = ConvNorm(2 * outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same size."""
        parts = [self.entry(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        out: Tensor = self.out(torch.cat(parts, 1))
        return out


class Downsample(nn.Module):
    """Halves a map: half its channels by convolution, half by maximum (ADown; as above)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.strided = ConvNorm(inputs // 2, outputs // 2, 3, stride=2, padding=0)
        self.pooled = ConvNorm(inputs // 2, outputs // 2)

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of half the height and width, which must be even."""
        first, second = functional.avg_pool2d(x, 2, 1).chunk(2, 1)
        # Padded here: in bfloat16, oneDNN leaves garbage in the gradient of a tap that a strided
        # convolution only ever lays on its own padding.
        first = functional.pad(first, (1, 1, 1, 1))
        pooled = functional.max_pool2d(second, 3, 2, 1)
        return torch.cat([self.strided(first), self.pooled(pooled)], 1)


class Neck(nn.Module):
    """Mixes the levels top-down, then bottom-up. A digit n in a name means stride 2ⁿ."""

    def __init__(self, config: LmhdConfig) -> None:
        super().__init__()
        c2, c3, c4, c5 = config.widths
        w3, w4, w5 = config.neck
        lateral, node = _LATERALS[config.lateral], _NODES[config.node]
        self.laterals = nn.ModuleList(
            [
                ConvNorm(c2, w3, 3, stride=2),
                nn.Sequential(ConvNorm(c3, w3), lateral(w3)),
                nn.Sequential(ConvNorm(c4, w4), lateral(w4)),
                nn.Sequential(PyramidPool(c5, w5), ConvNorm(w5, w5), lateral(w5)),
            ]
        )
        self.narrow5, self.top4 = ConvNorm(w5, w4), Fusion(2, node(w4))
        self.narrow4, self.out3 = ConvNorm(w4, w3), Fusion(3, node(w3))
        self.down3, self.out4 = Downsample(w3, w4), Fusion(3, node(w4))
        self.down4, self.out5 = Downsample(w4, w5), Fusion(2, node(w5))
        self.attentions = nn.ModuleList(map(_ATTENTIONS[config.attention], config.neck))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Return maps at strides 8, 16 and 32 for the backbone's at 4, 8, 16 and 32."""
        in2, in3, in4, in5 = (lateral(x) for lateral, x in zip(self.laterals, maps, strict=True))
        top4 = self.top4(in4, upsample(self.narrow5(in5)))
        out3 = self.out3(in3, in2, upsample(self.narrow4(top4)))
        out4 = self.out4(in4, top4, self.down3(out3))
        out5 = self.out5(in5, self.down4(out4))
        return [attend(x) for attend, x in zip(self.attentions, (out3, out4, out5), strict=True)]
