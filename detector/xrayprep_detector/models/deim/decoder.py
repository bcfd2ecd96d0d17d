"""The D-FINE decoder, with DEIM's SiLU activations."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from xrayprep_detector.models.config import DeimConfig
from xrayprep_detector.models.deim.deformable import DeformableAttention, Memory
from xrayprep_detector.models.deim.distribution import BINS, bin_values, decode_boxes
from xrayprep_detector.models.deim.selection import ClassHead, shift_boxes
from xrayprep_detector.models.layers.transformer import Mlp, SelfAttention

_PEAKS = 4
_FLOAT16_MAX = 65504.0


class Decoded(NamedTuple):
    """What L layers made of Q queries, all in float32.

    Attributes:
        logits: Class logits, (1 + L, B, Q, K). The first is the first layer's coarse output,
            whose box is the base that all layers refine.
        boxes: cxcywh, (1 + L, B, Q, 4), in the same order.
        edges: Logits of the edge distributions, (L, B, Q, 4, 33).
    """

    logits: Tensor
    boxes: Tensor
    edges: Tensor

    def split(self, count: int) -> tuple[Decoded, Decoded]:
        """Return the first `count` queries, and the others."""
        parts = (torch.split(field, [count, field.shape[2] - count], 2) for field in self)
        first, second = zip(*parts, strict=True)
        return Decoded(*first), Decoded(*second)


class _Layer(nn.Module):
    def __init__(self, config: DeimConfig, classes: int) -> None:
        super().__init__()
        width = config.width
        self.attention = SelfAttention(width, config.heads)
        self.attention_norm = nn.LayerNorm(width)
        self.look = DeformableAttention(width, config.heads, config.points)
        self.gate = Mlp(2 * width, 2 * width).start_at_zero()
        self.gate_norm = nn.LayerNorm(width)
        self.feedforward = Mlp(width, config.feedforward, width).start_xavier()
        self.feedforward_norm = nn.LayerNorm(width)
        self.classify = ClassHead(width, classes)
        self.refine = Mlp(width, width, width, 4 * BINS).start_at_zero()
        self.quality = Mlp(4 * (_PEAKS + 1), 64, 1).start_at_zero()

    def forward(
        self, x: Tensor, position: Tensor, boxes: Tensor, memory: Memory, visible: Tensor | None
    ) -> Tensor:
        x = self.attention_norm(x + self.attention(x, position, visible))
        seen = self.look(x + position, boxes, memory)
        keep, take = self.gate(torch.cat([x, seen], -1)).float().sigmoid().chunk(2, -1)
        x = self.gate_norm(torch.addcmul(keep * x, take, seen))
        update = self.feedforward(x)
        x = x + update
        if update.dtype == torch.float16:  # No other type can overflow here.
            x = x.clamp(-_FLOAT16_MAX, _FLOAT16_MAX)
        out: Tensor = self.feedforward_norm(x)
        return out


def _sharpness(probabilities: Tensor) -> Tensor:
    """Return what D-FINE's quality estimate reads from the edges (..., 4, 33): (..., 20)."""
    peaks = probabilities.topk(_PEAKS).values
    return torch.cat([peaks, peaks.mean(-1, keepdim=True)], -1).flatten(-2)


class Decoder(nn.Module):
    """Refines queries and their boxes, layer by layer."""

    values: Tensor

    def __init__(self, config: DeimConfig, classes: int) -> None:
        super().__init__()
        width = config.width
        self.position = Mlp(4, 2 * width, width).start_xavier()
        self.locate = Mlp(width, width, width, 4).start_at_zero()
        self.layers = nn.ModuleList(_Layer(config, classes) for _ in range(config.decoder_layers))
        self.register_buffer("values", bin_values(), persistent=False)

    def forward(
        self,
        x: Tensor,
        boxes: Tensor,
        memory: Memory,
        visible: Tensor | None = None,
        *,
        last_only: bool = False,
    ) -> Decoded:
        """Decode queries (B, Q, C) that start at cxcywh boxes (B, Q, 4).

        With `last_only`, each field of the result holds the last layer's output alone.
        """
        all_logits, all_boxes, all_edges = [], [], []
        previous = base = edges = x.new_zeros(())
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, _Layer)
            x = layer(x, self.position(boxes).clamp(-10, 10), boxes, memory, visible)
            if index == 0:
                coarse = shift_boxes(boxes, self.locate(x))
                base = coarse.detach()
            edges = edges + layer.refine(x + previous).float().unflatten(-1, (4, BINS))
            probabilities = edges.softmax(-1)
            refined = decode_boxes(probabilities, base, self.values)
            if not last_only or layer is self.layers[-1]:
                logits = layer.classify(x)
                if index == 0 and not last_only:
                    all_logits.append(logits)
                    all_boxes.append(coarse)
                all_logits.append(logits + layer.quality(_sharpness(probabilities)))
                all_boxes.append(refined)
                all_edges.append(edges)
            previous, boxes = x.detach(), refined.detach()
        return Decoded(torch.stack(all_logits), torch.stack(all_boxes), torch.stack(all_edges))
