"""Query selection: the most object-like pixels of the memory become the decoder's queries."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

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


@lru_cache(maxsize=64)
def anchors(sizes: tuple[tuple[int, int], ...]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return each token's cxcywh box (S, 4), and whether it is clear of the border (S,)."""
    levels = []
    for level, (height, width) in enumerate(sizes):
        row, column = np.divmod(np.arange(height * width), width)
        side = np.full(row.shape, 0.05 * 2**level)
        levels.append(np.stack([(column + 0.5) / width, (row + 0.5) / height, side, side], -1))
    boxes = np.concatenate(levels)
    return boxes.astype(np.float32), (boxes.min(-1) > 0.01) & (boxes.max(-1) < 0.99)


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
        boxes = torch.as_tensor(anchors(memory.sizes)[0], device=memory.tokens.device)
        return self.classify(self._embed(memory.tokens)), boxes

    def _best_logits(self, tokens: Tensor) -> Tensor:
        """Return each token's highest class logit, (B, S)."""
        # Detached weights keep autocast from caching a copy that has no gradient.
        weight, bias = self.project.weight.detach(), self.project.bias.detach()
        logits: Tensor = self.classify(self.norm(functional.linear(tokens, weight, bias).float()))
        return logits.amax(-1)

    def forward(self, memory: Memory) -> Proposals:
        """Return `queries` proposals, or as many as there are valid anchors."""
        boxes, valid = anchors(memory.sizes)
        tokens = memory.tokens
        # Only the chosen few get a gradient, so it is cheaper to embed those a second time.
        with torch.no_grad():
            scores = self._best_logits(tokens)
            scores = scores.masked_fill(~torch.as_tensor(valid, device=tokens.device), -math.inf)
            best = scores.topk(min(self.queries, int(valid.sum()))).indices
        features = self._embed(tokens.gather(1, best[..., None].expand(-1, -1, tokens.shape[2])))
        chosen = torch.as_tensor(boxes, device=tokens.device)[best]
        return Proposals(
            features, self.classify(features), shift_boxes(chosen, self.locate(features))
        )
