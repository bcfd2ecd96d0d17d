"""DEIM and the wheel detector: backbone, encoder, query selection and decoder."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xrayprep_detector.models.boxes import cxcywh_to_xyxy
from xrayprep_detector.models.config import DeimConfig
from xrayprep_detector.models.deim.auxiliary import AuxiliaryHead
from xrayprep_detector.models.deim.backbone import HgNet
from xrayprep_detector.models.deim.decoder import Decoder
from xrayprep_detector.models.deim.deformable import Memory
from xrayprep_detector.models.deim.denoising import noise_truth, pad_targets
from xrayprep_detector.models.deim.dense import dense_loss
from xrayprep_detector.models.deim.encoder import Encoder
from xrayprep_detector.models.deim.losses import deim_losses
from xrayprep_detector.models.deim.selection import QuerySelection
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


class Deim(Network):
    """A detection transformer."""

    config: DeimConfig

    def __init__(self, config: DeimConfig, classes: int) -> None:
        super().__init__(config, classes)
        levels = len(config.points)
        backbone = (
            TimmBackbone(config.pretrained, levels)
            if config.pretrained
            else HgNet(config.backbone, levels, pconv=config.pconv)
        )
        self.backbone = backbone
        self.encoder = Encoder(config, backbone.channels)
        self.selection = QuerySelection(config.width, classes, config.queries)
        self.decoder = Decoder(config, classes)
        self.noised_labels = nn.Embedding(classes + 1, config.width, padding_idx=classes)
        self.auxiliary = AuxiliaryHead(config.width, classes) if config.auxiliary else None

    def _encode(self, images: Tensor) -> Memory:
        check_images(images)
        return Memory(self.encoder(self.backbone(images)), self.config.heads, self.config.points)

    def loss(self, images: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Return the terms that `losses` lists."""
        check_targets(images, targets)
        memory = self._encode(images)
        proposals = self.selection(memory)
        truth = pad_targets(targets, images.device)
        noised = noise_truth(truth, self.classes, self.config.denoising)
        decoded = self.decoder(
            torch.cat([self.noised_labels(noised.labels), proposals.features.detach()], 1),
            torch.cat([noised.boxes, proposals.boxes.detach()], 1),
            memory,
            noised.visibility(proposals.boxes.shape[1]),
        )

        def counted(boxes: Tensor) -> Tensor:
            sides = boxes.new_tensor([images.shape[3], images.shape[2]])
            return counted_at(boxes[..., :2] * sides, targets)

        with full_precision(images):
            losses = deim_losses(proposals, decoded, noised, truth, self.decoder.values, counted)
        if self.config.dense:
            logits, anchors = self.selection.score_all(memory)
            with full_precision(images):
                losses["dense"] = self.config.dense * dense_loss(
                    logits, anchors, truth, counted(anchors)
                )
        if self.auxiliary:
            losses["auxiliary"] = self.config.auxiliary * self.auxiliary(memory, images, targets)
        return losses

    def predict(self, images: Tensor) -> Predictions:
        """Return the best pairs of query and class, at most `config.queries` of them."""
        memory = self._encode(images)
        features, _, boxes = self.selection(memory)
        decoded = self.decoder(features, boxes, memory, last_only=True)
        pairs = decoded.logits[-1].flatten(1)
        logits, best = pairs.topk(min(self.config.queries, pairs.shape[1]))
        queries = (best // self.classes)[..., None].expand(-1, -1, 4)
        corners = cxcywh_to_xyxy(decoded.boxes[-1].gather(1, queries))
        return Predictions(logits.sigmoid(), best % self.classes, corners.clamp(0, 1))
