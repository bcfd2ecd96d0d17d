"""The pinwheel convolution, PConv (Yang et al.)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.kernels import launch
from xrayprep_detector.models.layers.conv import ConvNorm
from xrayprep_detector.models.layers.precision import to_autocast

ARM = 3


class _ArmConvs(torch.autograd.Function):
    """Both thin convolutions, with the backward pass as two matrix products.

    On the CPU, torch's own is several times slower when there are this few output channels.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, across: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, across, down)
        return (
            functional.conv2d(x, across, padding=(1, ARM)),
            functional.conv2d(x, down, padding=(ARM, 1)),
        )

    @staticmethod
    def backward(ctx: Any, d_across: Tensor, d_down: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, across, down = ctx.saved_tensors
        x = launch.pixels(x)
        # Each input pixel reached a window of each output, through the taps in reverse.
        windows = [
            launch.pixels(d_across)[:, 1:-1, 1:-1].unfold(2, ARM, 1).transpose(3, 4),
            launch.pixels(d_down)[:, 1:-1, 1:-1].unfold(1, ARM, 1).transpose(3, 4),
        ]
        reached = torch.cat(windows, 3).flatten(3).flatten(0, 2)  # (B·H·W, 2·3·outputs)
        taps = torch.stack([across.flatten(2), down.flatten(2)]).flip(3).permute(0, 3, 1, 2)
        d_x = (reached @ taps.flatten(0, 2).to(x.dtype)).view_as(x)
        d_taps = (reached.T @ x.flatten(0, 2)).view_as(taps).permute(0, 2, 3, 1).flip(3)
        return d_x.permute(0, 3, 1, 2), d_taps[0, :, :, None], d_taps[1, ..., None]


class PinwheelConv(nn.Module):
    """Four thin arms that point left, right, up and down, joined by a 2×2 convolution.

    Opposite arms share their weights and differ only in padding, so each pair is two shifted
    crops of one convolution. The pair's batch statistics are taken once, over that whole map.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.across = ConvNorm(inputs, outputs // 4, (1, ARM), padding=(1, ARM))
        self.down = ConvNorm(inputs, outputs // 4, (ARM, 1), padding=(ARM, 1))
        self.join = ConvNorm(outputs, outputs, 2, padding=0)

    def forward(self, x: Tensor) -> Tensor:
        """Return (B, outputs, H, W) for (B, inputs, H, W)."""
        if self.training and self.across.conv.bias is None and launch.usable(x):
            across, down = _ArmConvs.apply(
                to_autocast(x), self.across.conv.weight, self.down.conv.weight
            )
            across, down = self.across.finish(across), self.down.finish(down)
        else:
            across, down = self.across(x), self.down(x)
        arms = [
            across[:, :, :-1, :-ARM],
            across[:, :, 1:, ARM:],
            down[:, :, :-ARM, 1:],
            down[:, :, ARM:, :-1],
        ]
        out: Tensor = self.join(torch.cat(arms, 1))
        return out
