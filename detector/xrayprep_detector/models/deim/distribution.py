"""D-FINE's fine-grained distribution refinement: each box edge as a distribution over bins.

An edge's offset o places it (0.5 + o / 4) × the base box's side from that box's centre. Edges
come in the order left, top, right, bottom.
"""

from __future__ import annotations

import torch
from torch import Tensor

from xrayprep_detector.models.boxes import xyxy_to_cxcywh

BINS = 33

_SCALE = 4.0
_OUTWARD = [3 ** (index / 15) - 1 for index in range(1, 16)] + [4.0]
_VALUES = [-value for value in reversed(_OUTWARD)] + [0.0, *_OUTWARD]


def bin_values() -> Tensor:
    """Return the offset that each bin stands for, (33,): dense near 0, sparse far from it."""
    return torch.tensor(_VALUES)


def decode_boxes(probabilities: Tensor, base: Tensor, values: Tensor) -> Tensor:
    """Return cxcywh (..., 4) for bin probabilities (..., 4, 33) and cxcywh base boxes (..., 4)."""
    centre, size = base.chunk(2, -1)
    before, after = (0.5 + (probabilities * values).sum(-1) / _SCALE).chunk(2, -1)
    return xyxy_to_cxcywh(torch.cat([centre - before * size, centre + after * size], -1))


def encode_edges(truth_xyxy: Tensor, base: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bin below each true edge, and the share of the bin above it; both (..., 4).

    An edge out of reach belongs wholly to the bin at that end.
    """
    centre, size = base.chunk(2, -1)
    low, high = truth_xyxy.chunk(2, -1)
    size = size.clamp(min=1e-12)
    offsets = _SCALE * (torch.cat([(centre - low) / size, (high - centre) / size], -1) - 0.5)
    below = (torch.bucketize(offsets, values, right=True) - 1).clamp(0, BINS - 2)
    share = (offsets - values[below]) / (values[below + 1] - values[below])
    return below, share.clamp(0, 1)
