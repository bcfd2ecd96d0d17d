"""The channel and spatial attention block, CASAB, of the MCADS decoder."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import to_map, to_tokens
from xrayprep_detector.models.precision import full_precision


def _extremes(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's largest and smallest channel."""
    if tokens.requires_grad:  # These note where each one lay, which spares the backward pass.
        return tokens.max(2).values, tokens.min(2).values
    return tokens.amax(2), tokens.amin(2)


class Casab(nn.Module):
    """Scales a map by the sum of a gate per channel and a gate per pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(1, channels // 16)
        self.channel_gate = nn.Sequential(
            nn.Linear(channels, hidden, bias=False),
            nn.SiLU(),
            nn.Linear(hidden, channels, bias=False),
            nn.Sigmoid(),
        )
        self.pixel_gate = nn.Sequential(
            nn.Conv2d(4, 1, 7, padding=3), nn.SiLU(), nn.Conv2d(1, 1, 1), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape, (B, C, H, W)."""
        height, width = x.shape[2:]
        tokens = to_tokens(x)
        with full_precision(x):
            peaks = to_tokens(functional.max_pool2d(x, (height, width))).flatten(1)
            per_channel = self.channel_gate(tokens.mean(1).float() + peaks)
            # The published fourth map is the sum over hundreds of channels, which saturates the
            # gate from the first step. Divided by their number, it is the mean again.
            mean = tokens.mean(2).float()
            summary = torch.stack([mean, *_extremes(tokens), mean], 2)
            per_pixel = to_tokens(self.pixel_gate(to_map(summary, height, width)))
        gate = per_channel[:, None].to(x.dtype) + per_pixel.to(x.dtype)
        return to_map(tokens * gate, height, width)
