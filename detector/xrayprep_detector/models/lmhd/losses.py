"""LMHD's training loss.

| Key | Term |
|---|---|
| `class` | Binary cross-entropy of every cell and class against the assigner's targets |
| `box` | The chosen box loss |
| `dfl` | The distribution focal loss on the edges (Li et al., NeurIPS 2020) |
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from xrayprep_detector.models.lmhd.assigner import Positives
from xrayprep_detector.models.lmhd.box_losses import Loss
from xrayprep_detector.models.lmhd.head import BINS, Dense, decode_boxes

_WEIGHTS = {"class": 0.5, "box": 7.5, "dfl": 1.5}


def lmhd_losses(
    dense: Dense, positives: Positives, box_loss: Loss, counted: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the weighted terms: each a sum over the batch per unit of the positives' scores.

    A cell that is not `counted`, (B, A, 1), is not taught that it is background.
    """
    (images, labels, boxes), cells, scores = positives
    goal = torch.zeros_like(dense.logits)
    goal[images, cells, labels] = scores

    edges = dense.edges[images, cells].float()  # (P, 4, 16)
    points, strides = dense.points[cells], dense.strides[cells]
    distances = torch.cat([points - boxes[:, :2], boxes[:, 2:] - points], 1) / strides
    weight = None if counted is None else torch.where(goal > 0, 1, counted)
    terms = {
        "class": functional.binary_cross_entropy_with_logits(
            dense.logits, goal, weight, reduction="sum"
        ),
        "box": (scores * box_loss(decode_boxes(edges, points, strides), boxes)).sum(),
        "dfl": (scores * distribution_focal_loss(edges, distances).mean(1)).sum(),
    }
    total = scores.sum().clamp(min=1)
    return {name: _WEIGHTS[name] * term / total for name, term in terms.items()}


def distribution_focal_loss(edges: Tensor, distances: Tensor) -> Tensor:
    """Return the cross-entropy (...) of logits (..., 16) against true distances in cells (...).

    A distance is shared between the two bins on either side of it.
    """
    bins = torch.arange(BINS, device=edges.device)
    shares = (1 - (distances.clamp(0, BINS - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * edges.log_softmax(-1)).sum(-1)
