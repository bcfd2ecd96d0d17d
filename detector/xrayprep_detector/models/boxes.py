"""Differentiable box arithmetic. The last axis holds a box; the others broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

# Far below the area of one pixel, yet its square is still a normal float32.
_TINY_AREA = 1e-12


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    """Return corners from centres and sizes; a negative size counts as 0."""
    centre, size = boxes.chunk(2, -1)
    half = size.clamp(min=0) / 2
    return torch.cat([centre - half, centre + half], -1)


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    """Return centres and sizes from corners."""
    low, high = boxes.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def to_fractions(corners: Tensor, width: int, height: int) -> Tensor:
    """Return corners in pixels as fractions of an image, and clipped to it."""
    # Dividing by a tensor of the four sides would copy that from the host at every call.
    left, top, right, bottom = corners.unbind(-1)
    return torch.stack([left / width, top / height, right / width, bottom / height], -1).clamp(0, 1)


def iou_and_giou(first_xyxy: Tensor, second_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the intersection over union and its generalised form (Rezatofighi et al.)."""
    ax0, ay0, ax1, ay1 = first_xyxy.unbind(-1)
    bx0, by0, bx1, by1 = second_xyxy.unbind(-1)
    a_width, a_height, b_width, b_height = ax1 - ax0, ay1 - ay0, bx1 - bx0, by1 - by0
    across = torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)
    down = torch.minimum(ay1, by1) - torch.maximum(ay0, by0)
    shared = across.clamp(min=0) * down.clamp(min=0)
    union = a_width * a_height + b_width * b_height - shared
    hull = (a_width + b_width - across) * (a_height + b_height - down)
    iou = shared / union.clamp(min=_TINY_AREA)
    return iou, iou - (hull - union) / hull.clamp(min=_TINY_AREA)
