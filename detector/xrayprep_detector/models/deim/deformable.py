"""Deformable attention (Zhu et al.) as D-FINE uses it, without value or output projection."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.conv import to_tokens
from xrayprep_detector.models.precision import full_precision, to_autocast


class Memory:
    """The encoder's maps, laid out once for all decoder layers to sample from.

    Attributes:
        tokens: Every level's pixels, fine to coarse, (B, S, C).
        sizes: Each level's height and width.
        points: How many points each head samples on each level.
    """

    def __init__(self, maps: Sequence[Tensor], heads: int, points: Sequence[int]) -> None:
        self.tokens = torch.cat([to_tokens(x) for x in maps], 1)
        self.sizes = tuple((x.shape[2], x.shape[3]) for x in maps)
        self.points = list(points)
        self._maps, self._heads = maps, heads
        self._planes: list[Tensor] = []

    def sample(self, locations: Tensor, weights: Tensor) -> Tensor:
        """Return each head's weighted sum of bilinear samples, (B, Q, C); outside is zero.

        Args:
            locations: x and y as fractions of the image, (B, Q, heads, P, 2). The P points
                are those of the first level, then those of the next.
            weights: (B, Q, heads, P).
        """
        if not self._planes:  # Each level as (B·heads, C / heads, H, W); a kernel needs none.
            self._planes = [
                x.float().contiguous().view(-1, x.shape[1] // self._heads, *x.shape[2:])
                for x in self._maps
            ]
        batch, queries = weights.shape[:2]
        grids = torch.split((2 * locations - 1).transpose(1, 2).flatten(0, 1), self.points, 2)
        samples = [
            functional.grid_sample(plane, grid, align_corners=False)
            for plane, grid in zip(self._planes, grids, strict=True)
        ]
        summed = (torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
        return summed.view(batch, -1, queries).transpose(1, 2)


class DeformableAttention(nn.Module):
    """Lets each query read the memory at a few learned places around its box."""

    reach: Tensor

    def __init__(self, width: int, heads: int, points: Sequence[int]) -> None:
        super().__init__()
        self.heads = heads
        self.sample: Callable[..., Tensor] = Memory.sample
        self.offsets = nn.Linear(width, heads * sum(points) * 2)
        self.weights = nn.Linear(width, heads * sum(points))
        reach = torch.tensor([0.5 / count for count in points for _ in range(count)])
        self.register_buffer("reach", reach[:, None], persistent=False)

        for parameter in (self.offsets.weight, *self.weights.parameters()):
            nn.init.zeros_(parameter)
        # Each head starts with its points spread along one ray from the centre to the box's edge.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        rays = torch.stack([angles.cos(), angles.sin()], -1)
        rays = rays / rays.abs().amax(-1, keepdim=True)
        ranks = torch.cat([torch.arange(1, count + 1) for count in points])
        self.offsets.bias = nn.Parameter((rays[:, None] * ranks[:, None]).flatten())

    def forward(self, queries: Tensor, boxes: Tensor, memory: Memory) -> Tensor:
        """Return float32 (B, Q, C) for queries (B, Q, C) and their cxcywh boxes (B, Q, 4)."""
        queries = to_autocast(queries)
        offsets = self.offsets(queries).float().unflatten(-1, (self.heads, -1, 2))
        weights = self.weights(queries).float().unflatten(-1, (self.heads, -1))
        with full_precision(queries):
            centre, size = boxes[:, :, None, None].chunk(2, -1)
            return self.sample(memory, centre + offsets * (size * self.reach), weights.softmax(-1))
