"""A loss on every token's selection score, which is not part of DEIM.

DEIM teaches only the tokens that it selects. With few queries and small defects those seldom lie
on a defect, so for many steps nothing says which tokens should have been selected.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from xrayprep_detector.models.boxes import cxcywh_to_xyxy, iou_and_giou
from xrayprep_detector.models.deim.denoising import PaddedTargets

_TOKENS_PER_BOX = 3


def dense_loss(
    logits: Tensor, anchors: Tensor, truth: PaddedTargets, counted: Tensor | float = 1
) -> Tensor:
    """Return the focal loss of logits (B, S, K); the anchors (S, 4) nearest a box are positive."""
    counts = torch.tensor(truth.counts, device=logits.device)
    real = torch.arange(truth.labels.shape[1], device=logits.device) < counts[:, None]
    boxes = truth.boxes[real][:, None]  # (N, 1, 4)
    iou, _ = iou_and_giou(cxcywh_to_xyxy(anchors), cxcywh_to_xyxy(boxes))
    # The overlap picks the level, and the distance picks among anchors that overlap alike.
    distance = ((anchors[:, :2] - boxes[..., :2]) / (boxes[..., 2:] + anchors[:, 2:])).norm(dim=-1)
    nearest = (iou - distance).topk(min(_TOKENS_PER_BOX, len(anchors))).indices
    goal = torch.zeros_like(logits)
    goal[real.nonzero()[:, :1], nearest, truth.labels[real][:, None]] = 1
    entropy = functional.binary_cross_entropy_with_logits(logits, goal, reduction="none")
    entropy = entropy * torch.where(goal > 0, 1, counted)
    return (entropy * (logits.sigmoid() - goal) ** 2).sum() / goal.sum().clamp(min=1)
