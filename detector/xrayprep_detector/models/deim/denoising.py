"""Contrastive denoising (DINO): extra training queries made from noised true boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xrayprep_detector.models.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from xrayprep_detector.models.network import Target

_LABEL_NOISE = 0.25


class PaddedTargets(NamedTuple):
    """A batch's targets, padded with zeros to the G boxes of its fullest image.

    Attributes:
        labels: (B, G).
        boxes: Float32 cxcywh, (B, G, 4).
        counts: The number of real boxes in each image.
    """

    labels: Tensor
    boxes: Tensor
    counts: list[int]


def pad_targets(targets: Sequence[Target], device: torch.device) -> PaddedTargets:
    """Return the targets as one batch on `device`."""
    labels = pad_sequence([target.labels.long() for target in targets], batch_first=True)
    boxes = pad_sequence([target.boxes.float().view(-1, 4) for target in targets], batch_first=True)
    return PaddedTargets(
        labels.to(device), boxes.to(device), [len(target.labels) for target in targets]
    )


class NoisedQueries(NamedTuple):
    """D queries per image: groups of G near copies of the true boxes, then G far ones.

    Attributes:
        labels: (B, D); padding has the label K.
        boxes: cxcywh, (B, D, 4).
        assigned: The true box that each should recover, or -1 for background, (B, D).
        groups: The number of groups, at least 1 even if they are empty.
    """

    labels: Tensor
    boxes: Tensor
    assigned: Tensor
    groups: int

    def visibility(self, ordinary: int) -> Tensor | None:
        """Return what each query may see, with `ordinary` queries after these; None for all."""
        count = self.labels.shape[1]
        if count == 0:
            return None
        index = torch.arange(count + ordinary, device=self.labels.device)
        group = index // (count // self.groups)
        return (index >= count) | (group[:, None] == group)


def noise_truth(truth: PaddedTargets, classes: int, budget: int) -> NoisedQueries:
    """Return as many groups as give about `budget` near copies; none for a budget of 0."""
    device = truth.labels.device
    most = truth.labels.shape[1] if budget else 0
    groups = max(1, budget // most) if most else 1
    source = torch.arange(most, device=device).repeat(2 * groups)
    far = torch.arange(2 * groups, device=device).repeat_interleave(most) % 2
    real = source < torch.tensor(truth.counts, device=device)[:, None]

    labels = truth.labels[:, source]
    redrawn = torch.rand(labels.shape, device=device) < _LABEL_NOISE
    labels = torch.where(redrawn, torch.randint_like(labels, classes), labels)

    boxes = truth.boxes[:, source]
    distance = (torch.rand_like(boxes) + far[:, None]) * boxes[..., 2:].repeat(1, 1, 2) / 2
    corners = cxcywh_to_xyxy(boxes) + (2 * torch.randint_like(boxes, 2) - 1) * distance
    return NoisedQueries(
        labels.masked_fill(~real, classes),
        xyxy_to_cxcywh(corners.clamp(0, 1)).abs(),
        torch.where(real & (far == 0), source, -1),
        groups,
    )
