"""DEIM's training loss. Each term is computed for all decoder layers in one pass.

| Key | Term |
|---|---|
| `mal` | DEIM's matchability-aware classification loss |
| `l1`, `giou` | Box regression |
| `fgl` | D-FINE's fine-grained localisation loss on the edge distributions |
| `ddf` | D-FINE's distillation of the last layer's distributions into the earlier ones |

The same keys with `_denoising` are those of the denoising queries.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional

from xrayprep_detector.models.boxes import cxcywh_to_xyxy, iou_and_giou
from xrayprep_detector.models.deim.decoder import Decoded
from xrayprep_detector.models.deim.denoising import NoisedQueries, PaddedTargets
from xrayprep_detector.models.deim.distribution import encode_edges
from xrayprep_detector.models.deim.matching import match, unite
from xrayprep_detector.models.deim.selection import Proposals

_WEIGHTS = {"mal": 1.0, "l1": 5.0, "giou": 2.0, "fgl": 0.15, "ddf": 1.5}
_GAMMA = 1.5
_TEMPERATURE = 5.0


class _Pairing(NamedTuple):
    """How a set of queries is scored.

    Attributes:
        own: Each output's assignment, for the class loss, (O, B, Q).
        shared: The one assignment for all box losses, (B, Q).
        own_count: The divisor of the class loss.
        shared_count: The divisor of the box losses.
        matched_share: The weight of matched queries in the distillation; the others get the rest.
        background: The weight with which each unmatched query is taught that it holds nothing.
    """

    own: Tensor
    shared: Tensor
    own_count: Tensor
    shared_count: Tensor
    matched_share: Tensor
    background: Tensor | float = 1.0


def deim_losses(
    proposals: Proposals,
    decoded: Decoded,
    noised: NoisedQueries,
    truth: PaddedTargets,
    values: Tensor,
    counted: Callable[[Tensor], Tensor] | None = None,
) -> dict[str, Tensor]:
    """Return the weighted terms, each summed over the outputs that it applies to.

    Args:
        proposals: The encoder's output.
        decoded: The decoder's output, for the denoising queries and then the ordinary ones.
        noised: The denoising queries.
        truth: The batch's targets.
        values: The offsets that the edge bins stand for.
        counted: Gives 0 for each box (B, Q, 4) in an ignored region, and otherwise 1, (B, Q, 1).
    """
    denoised, ordinary = decoded.split(noised.labels.shape[1])
    logits = torch.cat([proposals.logits[None], ordinary.logits])
    boxes = torch.cat([proposals.boxes[None], ordinary.boxes])
    own = match(logits, boxes, truth)
    shared = unite(own.flip(0))  # The last layer breaks ties.

    matched = (shared >= 0).sum().float()
    targets, pairs = _mean_over_ranks(torch.stack([matched.new_tensor(sum(truth.counts)), matched]))
    share = matched.sqrt() / (matched.sqrt() + (shared.numel() - matched).sqrt())
    copies = targets * noised.groups
    fixed = noised.assigned.expand(len(denoised.logits), -1, -1)

    background = torch.stack([counted(each) for each in boxes]) if counted else 1.0
    free = _Pairing(own, shared, targets, pairs, share, background)
    given = _Pairing(fixed, noised.assigned, copies, copies, share)
    losses = _terms(Decoded(logits, boxes, ordinary.edges), free, truth, values)
    for name, term in _terms(denoised, given, truth, values).items():
        losses[f"{name}_denoising"] = term
    return losses


def _mean_over_ranks(counts: Tensor) -> Tensor:
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(counts)
        counts = counts / distributed.get_world_size()
    return counts.clamp(min=1)


def _terms(
    outputs: Decoded, pairing: _Pairing, truth: PaddedTargets, values: Tensor
) -> dict[str, Tensor]:
    """Score O outputs, of which the last L have edges and the one before those is their base."""
    layers = len(outputs.edges)
    image, query = (pairing.shared >= 0).nonzero(as_tuple=True)
    wanted = truth.boxes[image, pairing.shared[image, query]]  # (M, 4)
    wanted_xyxy = cxcywh_to_xyxy(wanted)
    found = outputs.boxes[:, image, query]  # (O, M, 4)
    iou, giou = iou_and_giou(cxcywh_to_xyxy(found), wanted_xyxy)
    iou = iou[-layers:].detach()

    below, above = encode_edges(wanted_xyxy, found[-layers - 1].detach(), values)
    bins = torch.stack([below, below + 1], -1).expand(layers, -1, -1, -1)
    log_p = outputs.edges[:, image, query].log_softmax(-1).gather(-1, bins)
    cross_entropy = -(log_p * torch.stack([1 - above, above], -1)).sum((2, 3))

    terms = {
        "mal": _matchability(outputs, pairing, truth) / pairing.own_count,
        "l1": (found - wanted).abs().sum() / pairing.shared_count,
        "giou": (1 - giou).sum() / pairing.shared_count,
        "fgl": (cross_entropy * iou).sum() / pairing.shared_count,
        "ddf": _distillation(outputs, image, query, iou, pairing.matched_share),
    }
    return {name: _WEIGHTS[name] * term for name, term in terms.items()}


def _matchability(outputs: Decoded, pairing: _Pairing, truth: PaddedTargets) -> Tensor:
    """Return the summed cross-entropy that teaches a matched query to score its own IoU."""
    logits, assigned = outputs.logits, pairing.own
    with torch.no_grad():
        output, image, query = (assigned >= 0).nonzero(as_tuple=True)
        target = assigned[output, image, query]
        iou, _ = iou_and_giou(
            cxcywh_to_xyxy(outputs.boxes[output, image, query]),
            cxcywh_to_xyxy(truth.boxes[image, target]),
        )
        hits = (output, image, query, truth.labels[image, target])
        goal, weight = torch.zeros_like(logits), pairing.background * logits.sigmoid() ** _GAMMA
        goal[hits], weight[hits] = iou**_GAMMA, 1.0
    return functional.binary_cross_entropy_with_logits(logits, goal, weight, reduction="sum")


def _distillation(
    outputs: Decoded, image: Tensor, query: Tensor, iou: Tensor, matched_share: Tensor
) -> Tensor:
    """Return the earlier layers' divergence from the last; `iou` (L, M) is the matched ones'."""
    log_p = (outputs.edges / _TEMPERATURE).log_softmax(-1)
    teacher = log_p[-1].detach()
    divergence = (teacher.exp() * (teacher - log_p[:-1])).sum(-1).mean(-1)  # (L - 1, B, Q)

    confidence = outputs.logits[-1].detach().amax(-1).sigmoid()
    matched, unmatched = len(image), confidence.numel() - len(image)
    weight = (confidence * (1 - matched_share) / max(1, unmatched)).repeat(len(divergence), 1, 1)
    weight[:, image, query] = iou[:-1] * matched_share / max(1, matched)
    return _TEMPERATURE**2 * (weight * divergence).sum()
