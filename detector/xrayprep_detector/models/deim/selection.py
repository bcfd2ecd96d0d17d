"""Query selection: the most object-like pixels of the memory become the decoder's queries."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.constants import constant
from xrayprep_detector.models.deim.deformable import Memory
from xrayprep_detector.models.layers.transformer import Mlp
from xrayprep_detector.models.precision import full_precision


class ClassHead(nn.Linear):
    """Class logits that start at a probability of 1%.

    They are float32 under autocast too, since bfloat16 would tie many of the scores to be ranked.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__(width, classes)
        nn.init.constant_(self.bias, -math.log(99))

    def forward(self, input: Tensor) -> Tensor:
        """Return (..., classes) for (..., width)."""
        with full_precision(input):
            return functional.linear(input.float(), self.weight, self.bias)


def shift_boxes(boxes: Tensor, shift: Tensor) -> Tensor:
    """Return boxes whose four numbers are moved in logit space, in float32."""
    return (boxes.logit(1e-5) + shift.float()).sigmoid()


class Anchors(NamedTuple):
    """Each token's cxcywh box (S, 4), whether it is clear of the border (S,), and how many are."""

    boxes: Tensor
    valid: Tensor
    valid_count: int


@constant
def anchors(sizes: tuple[tuple[int, int], ...], device: torch.device) -> Anchors:
    """Return the anchors of maps with these heights and widths, fine to coarse."""
    boxes, valid, count = [], [], 0
    for level, (height, width) in enumerate(sizes):
        token = torch.arange(height * width, device=device)
        row, column = token // width, token % width
        x, y = (column + 0.5) / width, (row + 0.5) / height
        side = torch.full_like(x, 0.05 * 2**level)
        boxes.append(torch.stack([x, y, side, side], -1))
        # The cells whose centres lie within 1% of the border. In integers, the host knows how
        # many are left without asking the device.
        top, left = (height + 50) // 100, (width + 50) // 100
        valid.append(
            (row >= top) & (row < height - top) & (column >= left) & (column < width - left)
        )
        count += (height - 2 * top) * (width - 2 * left)
    return Anchors(torch.cat(boxes), torch.cat(valid), count)


class Proposals(NamedTuple):
    """The selected tokens: features (B, Q, C), class logits (B, Q, K) and cxcywh (B, Q, 4)."""

    features: Tensor
    logits: Tensor
    boxes: Tensor


class QuerySelection(nn.Module):
    """Scores every token, and proposes a box for each of the best."""

    def __init__(self, width: int, classes: int, queries: int) -> None:
        super().__init__()
        self.queries = queries
        self.project = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.classify = ClassHead(width, classes)
        self.locate = Mlp(width, width, width, 4).start_at_zero()
        nn.init.xavier_uniform_(self.project.weight)

    def _embed(self, tokens: Tensor) -> Tensor:
        out: Tensor = self.norm(self.project(tokens).float())
        return out

    def score_all(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """Return every token's class logits (B, S, K) and its anchor (S, 4)."""
        boxes = anchors(memory.sizes, memory.tokens.device).boxes
        return self.classify(self._embed(memory.tokens)), boxes

    def _best_logits(self, tokens: Tensor) -> Tensor:
        """Return each token's highest class logit, (B, S)."""
        # Detached weights keep autocast from caching a copy that has no gradient.
        weight, bias = self.project.weight.detach(), self.project.bias.detach()
        logits: Tensor = self.classify(self.norm(functional.linear(tokens, weight, bias).float()))
        return logits.amax(-1)

    def forward(self, memory: Memory) -> Proposals:
        """Return `queries` proposals, or as many as there are valid anchors."""
        tokens = memory.tokens
        boxes, valid, count = anchors(memory.sizes, tokens.device)
        # Only the chosen few get a gradient, so it is cheaper to embed those a second time.
        with torch.no_grad():
            scores = self._best_logits(tokens).masked_fill(~valid, -math.inf)
            best = scores.topk(min(self.queries, count)).indices
        features = self._embed(tokens.gather(1, best[..., None].expand(-1, -1, tokens.shape[2])))
        return Proposals(
            features, self.classify(features), shift_boxes(boxes[best], self.locate(features))
        )
