"""The pinwheel convolution, PConv (Yang et al.)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import ConvNorm
from xrayprep_detector.models.precision import to_autocast

ARM = 3


class PinwheelConv(nn.Module):
    """Four thin arms that point left, right, up and down, joined by a 2×2 convolution.

    Opposite arms share their weights and differ only in padding, so each pair is two shifted
    crops of one convolution. The pair's batch statistics are taken once, over that whole map.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.across = ConvNorm(inputs, outputs // 4, (1, ARM), padding=0)
        self.down = ConvNorm(inputs, outputs // 4, (ARM, 1), padding=0)
        self.join = ConvNorm(outputs, outputs, 2, padding=0)

    def forward(self, x: Tensor) -> Tensor:
        """Return (B, outputs, H, W) for (B, inputs, H, W)."""
        x = to_autocast(x)
        # A convolution that pads by as much as its kernel has a slow backward pass on the CPU.
        across = self.across(functional.pad(x, (ARM, ARM, 1, 1)))
        down = self.down(functional.pad(x, (1, 1, ARM, ARM)))
        arms = [
            across[:, :, :-1, :-ARM],
            across[:, :, 1:, ARM:],
            down[:, :, :-ARM, 1:],
            down[:, :, ARM:, :-1],
        ]
        out: Tensor = self.join(torch.cat(arms, 1))
        return out
