"""Five regression losses for boxes. Each takes corners in pixels, (..., 4), and gives (...)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from xrayprep_detector.models.boxes import iou_and_giou, xyxy_to_cxcywh
from xrayprep_detector.models.lmhd_config import BoxLoss

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_EPSILON = 1e-7


class _Pair(NamedTuple):
    """Two boxes compared; all but `miss`, which is 1 - IoU, hold x and y on the last axis."""

    miss: Tensor
    size: Tensor
    true_size: Tensor
    hull_squared: Tensor
    offset_squared: Tensor

    def distance(self, weights: Tensor | float = 1.0) -> Tensor:
        """Return the centres' squared distance, relative to the enclosing box's diagonal."""
        return (self.offset_squared * weights).sum(-1) / self.hull_squared.sum(-1)


def _compare(found: Tensor, truth: Tensor) -> _Pair:
    centre, size = xyxy_to_cxcywh(found).chunk(2, -1)
    true_centre, true_size = xyxy_to_cxcywh(truth).chunk(2, -1)
    hull = torch.maximum(found, truth)[..., 2:] - torch.minimum(found, truth)[..., :2]
    return _Pair(
        1 - iou_and_giou(found, truth)[0],
        size + _EPSILON,
        true_size + _EPSILON,
        hull.square() + _EPSILON,
        (centre - true_centre).square(),
    )


def ciou(found: Tensor, truth: Tensor) -> Tensor:
    """Return the complete IoU loss (Zheng et al., AAAI 2020)."""
    pair = _compare(found, truth)
    angle = torch.atan2(*pair.true_size.unbind(-1)) - torch.atan2(*pair.size.unbind(-1))
    aspect = (2 / math.pi * angle).square()
    weight = (aspect / (pair.miss + aspect + _EPSILON)).detach()
    return pair.miss + pair.distance() + weight * aspect


def eiou(found: Tensor, truth: Tensor) -> Tensor:
    """Return the efficient IoU loss (Zhang et al., 2021)."""
    pair = _compare(found, truth)
    sides = ((pair.size - pair.true_size).square() / pair.hull_squared).sum(-1)
    return pair.miss + pair.distance() + sides


def shape_iou(found: Tensor, truth: Tensor, scale: float = 0.0) -> Tensor:
    """Return the Shape-IoU loss (Zhang and Zhang, 2023).

    With `scale` above 0, errors across the true box's short side weigh more than those along it.
    """
    pair = _compare(found, truth)
    powers = pair.true_size**scale
    weights = 2 * powers.flip(-1) / powers.sum(-1, keepdim=True)
    errors = weights * (pair.size - pair.true_size).abs() / torch.maximum(pair.size, pair.true_size)
    return pair.miss + pair.distance(weights) + ((1 - (-errors).exp()) ** 4).sum(-1) / 2


def _piou_and_penalty(found: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    size = truth[..., 2:] - truth[..., :2] + _EPSILON
    penalty = ((found - truth).abs() / torch.cat([size, size], -1)).mean(-1)
    return 2 - iou_and_giou(found, truth)[0] - (-penalty.square()).exp(), penalty


def piou(found: Tensor, truth: Tensor) -> Tensor:
    """Return the Powerful-IoU loss (Liu et al., Neural Networks 2024)."""
    return _piou_and_penalty(found, truth)[0]


def piou2(found: Tensor, truth: Tensor, *, detach_focus: bool = False) -> Tensor:
    """Return PIoU v2, which weighs boxes of middling quality most (as above)."""
    loss, penalty = _piou_and_penalty(found, truth)
    quality = 1.3 * (-(penalty.detach() if detach_focus else penalty)).exp()
    return 3 * quality * (-quality.square()).exp() * loss


def choose_box_loss(name: BoxLoss, *, detach_focus: bool = False) -> Loss:
    """Return the loss of that name; `detach_focus` matters to PIoU v2 alone."""
    losses: dict[BoxLoss, Loss] = {
        "piou2": partial(piou2, detach_focus=detach_focus),
        "piou": piou,
        "ciou": ciou,
        "eiou": eiou,
        "shape-iou": shape_iou,
    }
    return losses[name]
