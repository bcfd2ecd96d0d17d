"""Pairing predictions with true boxes, for all of a model's outputs at once.

An assignment holds, for each query, the index of its true box in that image, or -1.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from xrayprep_detector.models.boxes import cxcywh_to_xyxy, iou_and_giou
from xrayprep_detector.models.deim.denoising import PaddedTargets

_WORST = 1e6


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, truth: PaddedTargets) -> Tensor:
    """Return the cheapest one-to-one assignment (O, B, Q) for each of O outputs and B images.

    Args:
        logits: (O, B, Q, K).
        boxes: cxcywh, (O, B, Q, 4).
        truth: The batch's targets.
    """
    assigned = np.full(logits.shape[:3], -1, np.int64)
    # One row per real box: a single crowded image does not make the others pay for padding.
    counts = torch.tensor(truth.counts, device=logits.device)
    real = torch.arange(truth.labels.shape[1], device=logits.device) < counts[:, None]
    image = real.nonzero()[:, 0]
    wanted, found = truth.boxes[real][:, None], boxes[:, image]
    p = logits.transpose(2, 3)[:, image, truth.labels[real]].sigmoid()
    focal = 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
    _, giou = iou_and_giou(cxcywh_to_xyxy(found), cxcywh_to_xyxy(wanted))
    cost = 2 * focal + 5 * (found - wanted).abs().sum(-1) - 2 * giou  # (O, boxes, Q)
    # The solver refuses NaN. The loss will still show it, and the trainer skips the step.
    costs = cost.nan_to_num(_WORST, _WORST, _WORST).cpu().numpy()
    for index, of_image in enumerate(np.split(costs, np.cumsum(truth.counts)[:-1], axis=1)):
        for output, table in enumerate(of_image):
            targets, queries = linear_sum_assignment(table)
            assigned[output, index, queries] = targets
    return torch.from_numpy(assigned).to(logits.device)


def unite(assigned: Tensor) -> Tensor:
    """Pool assignments (O, B, Q) into one (B, Q), in which a query keeps its most frequent box.

    In a tie, the earliest output decides.
    """
    votes = (assigned[:, None] == assigned).sum(0) * (assigned >= 0)
    return assigned.gather(0, votes.argmax(0, keepdim=True))[0]
