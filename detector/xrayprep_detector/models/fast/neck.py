# mypy: allow-untyped-defs, allow-untyped-calls
"""MFDPN with less work at its finest level."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from xrayprep_detector.models.deim.mfdpn import MfdpnStage, Shrink
from xrayprep_detector.models.fast.packed import PackedConv
from xrayprep_detector.models.kernels.launch import kernel, launch, pixels
from xrayprep_detector.models.kernels.simd import LANES, load, maximum, store, zeros


@kernel
def _pool(first, last, x, means, peaks):
    """Average 2×2 windows; of the second half of the channels keep the maximum of each 3×3.

    A task is a row of `peaks`.
    """
    _, height, width, channels = x.shape
    vectors, half = channels // LANES, channels // LANES // 2
    below = width * vectors
    for task in range(first, last):
        image, top = divmod(2 * task, height)
        for row in range(top, min(top + 2, height - 1)):
            for column in range(width - 1):
                there = ((image * (height - 1) + row) * (width - 1) + column) * half
                for at in range(half):
                    here = ((image * height + row) * width + column) * vectors + at
                    upper = load(x, here) + load(x, here + vectors)
                    lower = load(x, here + below) + load(x, here + below + vectors)
                    store(means, there + at, (upper + lower) * 0.25)
        for left in range(0, width, 2):
            # A window that would leave the map is replaced by its neighbour inside.
            rows = (max(top - 1, 0), top, min(top + 1, height - 2))
            columns = (max(left - 1, 0), left, min(left + 1, width - 2))
            for at in range(half):
                peak = zeros() - math.inf
                for row in rows:
                    for column in columns:
                        here = ((image * height + row) * width + column) * vectors + half + at
                        upper = load(x, here) + load(x, here + vectors)
                        lower = load(x, here + below) + load(x, here + below + vectors)
                        peak = maximum(upper + lower, peak)
                store(peaks, (task * width + left) // 2 * half + at, peak * 0.25)


class FastShrink(nn.Module):
    """`Shrink`, with both poolings in one pass."""

    def __init__(self, plain: Shrink) -> None:
        super().__init__()
        self.strided, self.pooled = plain.strided, plain.pooled

    @staticmethod
    def fits(plain: Shrink) -> bool:
        """Return whether each half of the channels is whole vectors."""
        return plain.pooled.conv.in_channels % LANES == 0

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the two halves, for a map with even sides."""
        batch, channels, height, width = x.shape
        means = x.new_empty(batch, height - 1, width - 1, channels // 2)
        peaks = x.new_empty(batch, height // 2, width // 2, channels // 2)
        launch(_pool, batch * height // 2, pixels(x), means, peaks)
        return [self.strided(means.permute(0, 3, 1, 2)), self.pooled(peaks.permute(0, 3, 1, 2))]


class FastStage(nn.Module):
    """`MfdpnStage`, which here mixes the focused map into the fine one before doubling it."""

    def __init__(self, plain: MfdpnStage) -> None:
        super().__init__()
        self.focus, self.down, self.coarse = plain.focus, plain.down, plain.coarse
        self.fine = plain.fine
        mix = plain.fine.mix.conv
        own, resampled = torch.chunk(mix.weight, 2, 1)
        self.mix = PackedConv(own, mix.bias)
        self.up = nn.Sequential(plain.up, PackedConv(resampled, None))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Return maps of the same shapes, for those at strides 8, 16 and 32."""
        fine, middle, coarse = maps
        focused = self.focus(fine, middle, coarse)
        mixed, up = self.mix(fine), pixels(self.up(focused))
        batch, height, width, channels = up.shape
        pixels(mixed).view(batch, height, 2, width, 2, channels).add_(up[:, :, None, :, None])
        mixed = nn.functional.silu(mixed, inplace=True)
        return [self.fine.finish(mixed), focused, self.coarse(coarse, self.down(focused))]
