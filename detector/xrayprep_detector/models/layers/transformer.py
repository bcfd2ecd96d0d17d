"""Small transformer parts. Tokens are (B, N, C)."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.constants import constant
from xrayprep_detector.models.precision import full_precision


class Mlp(nn.Module):
    """Linear layers through the given widths, with SiLU between them."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        """Map the last axis from the first width to the last."""
        for index, layer in enumerate(self.layers):
            x = layer(functional.silu(x) if index else x)
        return x

    def start_at_zero(self) -> Mlp:
        """Zero the last layer, so that a residual head begins by changing nothing."""
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)
        return self

    def start_xavier(self) -> Mlp:
        """Redraw the weights by Glorot and Bengio's uniform rule."""
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter)
        return self


class SelfAttention(nn.Module):
    """Multi-head attention whose queries and keys, but not values, see a position code."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        bound = (6 / (4 * width)) ** 0.5  # Xavier's, for the three projections as one matrix.
        for layer in (self.query_key, self.value):
            nn.init.uniform_(layer.weight, -bound, bound)
        for layer in (self.query_key, self.value, self.out):
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None = None) -> Tensor:
        """Return the attended tokens; `visible` (N, N) says which columns each row may see."""
        query, key, value = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (*self.query_key(x + position).chunk(2, -1), self.value(x))
        )
        if x.is_cpu and query.requires_grad:  # There, float32 has much the faster backward pass.
            query, key, value = query.float(), key.float(), value.float()
        with full_precision(x):
            attended = functional.scaled_dot_product_attention(query, key, value, visible)
        out: Tensor = self.out(attended.transpose(1, 2).flatten(2))
        return out


@constant
def position_code(height: int, width: int, channels: int, device: torch.device) -> Tensor:
    """Return sines and cosines of each token's row, then of its column: (H·W, channels)."""
    count = channels // 4
    frequencies = 10000.0 ** (-torch.arange(count, device=device) / count)

    def waves(length: int) -> Tensor:
        angles = torch.arange(length, device=device)[:, None] * frequencies
        return torch.cat([angles.sin(), angles.cos()], -1)

    rows, columns = (
        waves(height)[:, None].expand(-1, width, -1),
        waves(width).expand(height, -1, -1),
    )
    return torch.cat([rows, columns], -1).flatten(0, 1)
