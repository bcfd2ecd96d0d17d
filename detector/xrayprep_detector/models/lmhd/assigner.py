"""Task-aligned assignment (TOOD, Feng et al., ICCV 2021): which cells learn which true box.

The batch's N true boxes are one flat list, and only the cells inside a box are compared with it.
Nothing is padded, so a crowded image costs the others nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xrayprep_detector.models.boxes import cxcywh_to_xyxy
from xrayprep_detector.models.lmhd.box_losses import ciou
from xrayprep_detector.models.lmhd.head import Dense, decode_boxes
from xrayprep_detector.models.network import Target

_PER_BOX = 10
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6.0
_MIN_OVERLAP = 1e-6  # Keeps the logarithm finite.
_MIN_TARGET = 0.1


class Truths(NamedTuple):
    """The N true boxes of a batch.

    Attributes:
        images: The index of each one's image, (N,).
        labels: (N,).
        boxes: Corners in pixels, float32 (N, 4).
    """

    images: Tensor
    labels: Tensor
    boxes: Tensor


class Positives(NamedTuple):
    """The P cells that have a box to learn; all others are background.

    Attributes:
        truths: The true box of each, as P rows.
        cells: The index of each within its image, (P,).
        scores: The score that each should give the true class, (P,).
    """

    truths: Truths
    cells: Tensor
    scores: Tensor


def flatten_targets(targets: Sequence[Target], images: Tensor) -> Truths:
    """Return the targets of `images` (B, C, H, W) as one list, on their device."""
    height, width = images.shape[2:]
    owners = torch.repeat_interleave(torch.tensor([len(target.labels) for target in targets]))
    labels = torch.cat([target.labels.long() for target in targets])
    boxes = cxcywh_to_xyxy(torch.cat([target.boxes.float().view(-1, 4) for target in targets]))
    boxes = boxes * boxes.new_tensor([width, height, width, height])
    return Truths(*(part.to(images.device) for part in (owners, labels, boxes)))


@torch.no_grad()
def assign(dense: Dense, truths: Truths, *, tiny_defects: bool = True) -> Positives:
    """Give each true box the ten cells inside it that best agree on its class and its extent.

    A cell that several boxes want goes to the one that its own prediction overlaps most.

    As published, the method starves tiny boxes. One that falls between the cells' centres gets
    none, and one that the first, large predictions hardly overlap gets a target of nearly 0, by
    which its box loss is weighted too. With `tiny_defects`, the first kind gets the nearest cell
    and every box's best cell has a target of at least 0.1.
    """
    allowed = _candidates(dense, truths.boxes, tiny_defects)  # (N, A)
    box, cell = allowed.nonzero(as_tuple=True)
    image = truths.images[box]
    found = decode_boxes(dense.edges[image, cell], dense.points[cell], dense.strides[cell])
    # A NaN must get through to the loss, and not upset the choice of cells on its way.
    overlap = (1 - ciou(found, truths.boxes[box])).nan_to_num(0).clamp(min=_MIN_OVERLAP)
    score = functional.logsigmoid(dense.logits[image, cell, truths.labels[box]]).nan_to_num(0)
    # As logarithms, since a sixth power of a small overlap is lost in float32.
    alignment = _SCORE_POWER * score + _OVERLAP_POWER * overlap.log()

    table = torch.full_like(allowed, -math.inf, dtype=alignment.dtype)
    table[box, cell] = alignment
    best = table.topk(min(_PER_BOX, table.shape[1]), sorted=False).indices
    (pairs,) = torch.zeros_like(allowed).scatter_(1, best, True)[box, cell].nonzero(as_tuple=True)
    pairs = pairs[_winners((image * table.shape[1] + cell)[pairs], overlap[pairs])]
    box, cell, overlap, alignment = box[pairs], cell[pairs], overlap[pairs], alignment[pairs]

    top_overlap, top_alignment = (_largest(v, box, len(table)) for v in (overlap, alignment))
    if tiny_defects:
        scores = (alignment - top_alignment).exp() * top_overlap.clamp(min=_MIN_TARGET)
    else:
        scores = alignment.exp() * top_overlap / (top_alignment.exp() + 1e-9)
    return Positives(Truths(*(part[box] for part in truths)), cell, scores)


def _candidates(dense: Dense, boxes: Tensor, tiny_defects: bool) -> Tensor:
    """Return whether each of N boxes may have each of A cells, (N, A)."""
    x, y = dense.points.T.contiguous()
    left, top, right, bottom = boxes.T[..., None]
    inside: Tensor = (left < x) & (x < right) & (top < y) & (y < bottom)
    if tiny_defects:
        (empty,) = (~inside.any(1)).nonzero(as_tuple=True)
        distance = (x - (left + right)[empty] / 2) ** 2 + (y - (top + bottom)[empty] / 2) ** 2
        distance = distance.masked_fill(dense.strides[:, 0] != dense.strides[0, 0], math.inf)
        inside[empty, distance.argmin(1)] = True
    return inside


def _winners(groups: Tensor, values: Tensor) -> Tensor:
    """Return the index of each group's largest value; of equal ones, the first."""
    order = values.argsort(descending=True, stable=True)
    ordered, within = groups[order].sort(stable=True)
    first = torch.ones_like(ordered, dtype=torch.bool)
    first[1:] = ordered[1:] != ordered[:-1]
    return order[within][first]


def _largest(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return, for each value, the largest in its group, which is one of `count`."""
    maxima = values.new_zeros(count).scatter_reduce_(0, groups, values, "amax", include_self=False)
    return maxima[groups]
