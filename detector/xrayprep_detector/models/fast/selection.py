# mypy: allow-untyped-defs, allow-untyped-calls
"""Query selection that scores every token without writing out its norm. A task is a token."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor, nn

from xrayprep_detector.models.deim.selection import QuerySelection
from xrayprep_detector.models.fast.packed import PackedLinear
from xrayprep_detector.models.kernels.launch import kernel, launch
from xrayprep_detector.models.kernels.simd import LANES, load, total, zeros


@kernel
def _best_logits(first, last, centred, weight, bias, eps, out):
    classes, channels = weight.shape
    vectors = channels // LANES
    for token in range(first, last):
        square = zeros()
        for here in range(token * vectors, (token + 1) * vectors):
            square = square + load(centred, here) * load(centred, here)
        inverse, best = 1 / math.sqrt(total(square) / channels + eps), -np.inf
        for label in range(classes):
            summed = zeros()
            for at in range(vectors):
                value = load(centred, token * vectors + at)
                summed = summed + value * load(weight, label * vectors + at)
            best = max(best, total(summed) * inverse + bias[label])
        out[token] = best


class FastSelection(QuerySelection):
    """`QuerySelection`, with the norm's mean in the projection and its gain in the classifier."""

    def __init__(self, plain: QuerySelection) -> None:
        nn.Module.__init__(self)
        self.queries = plain.queries
        for name, child in plain.named_children():
            self.add_module(name, child)
        weight, bias, norm = plain.project.weight, plain.project.bias, plain.norm
        self.centre = PackedLinear(weight - weight.mean(0), bias - bias.mean())
        self.head = (plain.classify.weight * norm.weight, plain.classify(norm.bias), norm.eps)

    @staticmethod
    def fits(plain: QuerySelection) -> bool:
        """Return whether the channels are whole vectors."""
        return plain.project.out_features % LANES == 0

    def best_logits(self, tokens: Tensor) -> Tensor:
        """Return each token's highest class logit, (B, S)."""
        out = torch.empty(tokens.shape[:2])
        launch(_best_logits, out.numel(), self.centre(tokens), *self.head, out.view(-1))
        return out
