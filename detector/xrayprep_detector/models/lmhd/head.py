"""An anchor-free head that gives each edge as a distribution (GFL, Li et al., NeurIPS 2020)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xrayprep_detector.models.layers.conv import ConvNorm, to_tokens
from xrayprep_detector.models.lmhd_config import STRIDES, LmhdConfig

BINS = 16
"""An edge lies 0 to 15 cells from its point."""

_SIDES = 4


class Dense(NamedTuple):
    """What the head says at each of the A cells of all levels, fine to coarse and row by row.

    Attributes:
        logits: Of the classes, float32 (B, A, K).
        edges: Logits of the distance to the left, top, right and bottom edge, (B, A, 4, 16).
        points: Each cell's centre as x and y in pixels, (A, 2).
        strides: Each cell's side in pixels, (A, 1).
    """

    logits: Tensor
    edges: Tensor
    points: Tensor
    strides: Tensor


def decode_boxes(edges: Tensor, points: Tensor, strides: Tensor | int) -> Tensor:
    """Return float32 corners in pixels (..., 4) for edge logits (..., 4, 16) and their cells."""
    bins = torch.arange(BINS, dtype=torch.float32, device=edges.device)
    before, after = ((edges.float().softmax(-1) * bins).sum(-1) * strides).chunk(2, -1)
    return torch.cat([points - before, points + after], -1)


class Head(nn.Module):
    """A box branch and a class branch for each level."""

    def __init__(self, config: LmhdConfig, classes: int) -> None:
        super().__init__()
        finest = config.neck[0]
        box_width = max(_SIDES * BINS, finest // _SIDES)
        class_width = config.head or max(finest, min(2 * classes, 128))
        self.boxes = nn.ModuleList(
            _box_branch(inputs, box_width, config.box_prior) for inputs in config.neck
        )
        self.classes = nn.ModuleList(
            _class_branch(inputs, class_width, classes, stride)
            for inputs, stride in zip(config.neck, STRIDES, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> Dense:
        """Return the predictions for maps at strides 8, 16 and 32."""
        logits, edges = (
            torch.cat([to_tokens(branch(x)) for branch, x in zip(branches, maps, strict=True)], 1)
            for branches in (self.classes, self.boxes)
        )
        places = cells([(x.shape[2], x.shape[3]) for x in maps], logits.device)
        edges = torch.unflatten(edges, 2, (_SIDES, BINS))
        return Dense(logits.float(), edges, places[:, :2], places[:, 2:])


def cells(sizes: Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    """Return x, y and the stride for each cell of maps that end at stride 32, (A, 3)."""
    levels = []
    for level, size in enumerate(sizes, 1):
        stride = STRIDES[-1] >> (len(sizes) - level)
        centres = [(torch.arange(side, device=device) + 0.5) * stride for side in size]
        rows, columns = torch.meshgrid(centres, indexing="ij")
        levels.append(torch.stack([columns, rows, torch.full_like(rows, stride)], -1).flatten(0, 1))
    return torch.cat(levels)


def _box_branch(inputs: int, width: int, prior: float) -> nn.Module:
    """Return a branch whose last two layers keep the four sides apart."""
    by_side = ConvNorm(width, width, 3)
    by_side.conv = nn.Conv2d(width, width, 3, padding=1, groups=_SIDES, bias=False)
    last = nn.Conv2d(width, _SIDES * BINS, 1, groups=_SIDES)
    last.bias = nn.Parameter((1.0 - prior * torch.arange(BINS)).repeat(_SIDES))
    return nn.Sequential(ConvNorm(inputs, width, 3), by_side, last)


def _class_branch(inputs: int, width: int, classes: int, stride: int) -> nn.Module:
    """Return a branch that starts by expecting five objects in an image of 640 pixels."""
    last = nn.Conv2d(width, classes, 1)
    last.bias = nn.Parameter(torch.full((classes,), math.log(5 / classes / (640 / stride) ** 2)))
    return nn.Sequential(ConvNorm(inputs, width, 3), ConvNorm(width, width, 3), last)
