"""A dense head that only training uses (RT-DETRv3, Wang et al., WACV 2025).

The decoder learns each true box from one query. This head learns it from ten cells, as LMHD's
does, which teaches the backbone and the neck far more per step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xrayprep_detector.models.deim.deformable import Memory
from xrayprep_detector.models.layers.folding import Foldable
from xrayprep_detector.models.lmhd.assigner import assign, flatten_targets
from xrayprep_detector.models.lmhd.box_losses import choose_box_loss
from xrayprep_detector.models.lmhd.head import BINS, Dense, cells
from xrayprep_detector.models.lmhd.losses import lmhd_losses
from xrayprep_detector.models.network import Target, counted_at
from xrayprep_detector.models.precision import full_precision

_BOX_PRIOR = 0.4


class AuxiliaryHead(Foldable):
    """Predicts a class and four edges at every token."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.SiLU())
        self.classify = nn.Linear(width, classes)
        self.locate = nn.Linear(width, 4 * BINS)
        nn.init.constant_(self.classify.bias, -math.log(999))
        self.locate.bias = nn.Parameter((-_BOX_PRIOR * torch.arange(BINS)).repeat(4))

    def dense(self, memory: Memory) -> Dense:
        """Return the predictions at every token."""
        x = self.hidden(memory.tokens)
        places = cells(memory.sizes, x.device)
        edges = self.locate(x).unflatten(2, (4, BINS))
        return Dense(self.classify(x).float(), edges, places[:, :2], places[:, 2:])

    def forward(self, memory: Memory, images: Tensor, targets: Sequence[Target]) -> Tensor:
        """Return the sum of LMHD's loss terms."""
        dense = self.dense(memory)
        with full_precision(images):
            positives = assign(dense, flatten_targets(targets, images))
            box_loss = choose_box_loss("piou2", detach_focus=True)
            terms = lmhd_losses(dense, positives, box_loss, counted_at(dense.points, targets))
        return torch.stack(list(terms.values())).sum()

    def folded(self) -> nn.Module:
        """Return nothing that computes: inference has no use for this head."""
        return nn.Identity()
