"""The pinwheel convolution, PConv (Yang et al.)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from xrayprep_detector.models.layers.conv import ConvNorm

_ARM = 3


class PinwheelConv(nn.Module):
    """Four thin arms that point left, right, up and down, joined by a 2×2 convolution.

    Opposite arms share their weights and differ only in padding, so each pair is two shifted
    crops of one convolution. The pair's batch statistics are taken once, over that whole map.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.across = ConvNorm(inputs, outputs // 4, (1, _ARM), padding=(1, _ARM))
        self.down = ConvNorm(inputs, outputs // 4, (_ARM, 1), padding=(_ARM, 1))
        self.join = ConvNorm(outputs, outputs, 2, padding=0)

    def forward(self, x: Tensor) -> Tensor:
        """Return (B, outputs, H, W) for (B, inputs, H, W)."""
        across, down = self.across(x), self.down(x)
        arms = [
            across[:, :, :-1, :-_ARM],
            across[:, :, 1:, _ARM:],
            down[:, :, :-_ARM, 1:],
            down[:, :, _ARM:, :-1],
        ]
        out: Tensor = self.join(torch.cat(arms, 1))
        return out
