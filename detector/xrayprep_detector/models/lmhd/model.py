"""LMHD: backbone, neck and head."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace
from torch import Tensor, nn

from xrayprep_detector.models.boxes import to_fractions
from xrayprep_detector.models.lmhd.assigner import assign, flatten_targets
from xrayprep_detector.models.lmhd.backbone import RepVit
from xrayprep_detector.models.lmhd.box_losses import choose_box_loss
from xrayprep_detector.models.lmhd.head import Dense, Head, decode_boxes
from xrayprep_detector.models.lmhd.losses import lmhd_losses
from xrayprep_detector.models.lmhd.neck import Neck
from xrayprep_detector.models.lmhd_config import LmhdConfig
from xrayprep_detector.models.network import (
    Network,
    Predictions,
    Target,
    check_images,
    check_targets,
    counted_at,
)
from xrayprep_detector.models.precision import full_precision
from xrayprep_detector.models.pretrained import TimmBackbone

_CANDIDATES = 30_000


class Lmhd(Network):
    """A one-stage detector, whose predictions need non-maximum suppression."""

    config: LmhdConfig

    def __init__(self, config: LmhdConfig, classes: int) -> None:
        super().__init__(config, classes)
        backbone = TimmBackbone(config.pretrained, 4) if config.pretrained else RepVit(config)
        self.backbone = backbone
        self.encoder = Neck(replace(config, widths=backbone.channels))
        self.head = Head(config, classes)
        published = set(backbone.modules()) if config.pretrained else set()
        for module in set(self.modules()) - published:
            if isinstance(module, nn.BatchNorm2d):
                # The momentum stays at 0.1. At the customary 0.03, the first variance of 1
                # outweighs a radiograph's for some 300 steps, and a short run finds nothing.
                module.eps = 1e-3

    def dense(self, images: Tensor) -> Dense:
        """Return the head's raw output for every cell."""
        check_images(images)
        out: Dense = self.head(self.encoder(self.backbone(images)))
        return out

    def loss(self, images: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Return the terms that `losses` lists."""
        check_targets(images, targets)
        config, dense = self.config, self.dense(images)
        box_loss = choose_box_loss(config.box_loss, detach_focus=config.detach_focus)
        with full_precision(images):
            truths = flatten_targets(targets, images)
            positives = assign(dense, truths, tiny_defects=config.tiny_defects)
            return lmhd_losses(dense, positives, box_loss, counted_at(dense.points, targets))

    def predict(self, images: Tensor) -> Predictions:
        """Return the best 30,000 pairs of cell and class, duplicates included."""
        dense = self.dense(images)
        height, width = images.shape[2:]
        boxes = decode_boxes(dense.edges, dense.points, dense.strides)
        boxes = to_fractions(boxes, width, height)
        pairs = dense.logits.flatten(1)
        logits, best = pairs.topk(min(_CANDIDATES, pairs.shape[1]))
        cells = (best // self.classes)[..., None].expand(-1, -1, 4)
        return Predictions(logits.sigmoid(), best % self.classes, boxes.gather(1, cells))
