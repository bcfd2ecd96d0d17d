"""Local contrast, backbone, feature pyramid, and the heads for boxes and for the mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.boxes import to_fractions
from xrayprep_detector.models.fcn.contrast import LocalContrast
from xrayprep_detector.models.fcn_config import FcnConfig
from xrayprep_detector.models.layers.conv import ConvNorm, to_tokens, upsample
from xrayprep_detector.models.lmhd.assigner import assign, flatten_targets
from xrayprep_detector.models.lmhd.box_losses import ciou
from xrayprep_detector.models.lmhd.head import BINS, Dense, cells, decode_boxes
from xrayprep_detector.models.lmhd.losses import lmhd_losses
from xrayprep_detector.models.network import (
    NO_OUTLINE,
    MaskedPredictions,
    Network,
    Target,
    check_images,
    check_targets,
    counted_at,
)
from xrayprep_detector.models.precision import full_precision
from xrayprep_detector.models.pretrained import TimmBackbone

_STRIDES = (4, 8, 16, 32)
_CANDIDATES_PER_LEVEL = 2000
_BOX_PRIOR = 0.5
_CLASS_WEIGHT = 4.0
"""A multiple of LMHD's. Telling a faint defect from the part is harder than boxing it."""
_MASK_WEIGHT = 2.0
_USUAL_COVER = 0.01
"""The share of an image that defects cover."""
_SMOOTH = 16.0
"""Pixels that the mask's loss counts as right in every image, which steadies a sound one's."""


class Pyramid(nn.Module):
    """Passes each map's context down to the next finer one."""

    def __init__(self, inputs: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            ConvNorm(given, width, activation="none")
            for given, width in zip(inputs, widths, strict=True)
        )
        self.down = nn.ModuleList(
            ConvNorm(coarse, fine, activation="none") for fine, coarse in itertools.pairwise(widths)
        )
        self.mix = nn.ModuleList(ConvNorm(width, width, 3, activation="relu") for width in widths)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """Return a map for each one given, fine to coarse."""
        out = [self.mix[-1](self.lateral[-1](maps[-1]))]
        for level in reversed(range(len(self.down))):
            context = upsample(self.down[level](out[0]))
            out.insert(0, self.mix[level](self.lateral[level](maps[level]) + context))
        return out


class Head(nn.Module):
    """Classes and edges at the cells of one level."""

    def __init__(self, width: int, classes: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        # The finest level has most of the cells, and cannot afford another layer.
        finest = stride == _STRIDES[0]
        self.hidden = nn.Identity() if finest else ConvNorm(width, width, 3, activation="relu")
        self.classify = nn.Conv2d(width, classes, 1)
        self.locate = nn.Linear(width, 4 * BINS)
        self.classify.bias = nn.Parameter(
            torch.full((classes,), math.log((stride / 256) ** 2 / classes))
        )
        self.locate.bias = nn.Parameter((-_BOX_PRIOR * torch.arange(BINS)).repeat(4))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of every cell's classes (B, A, K) and edges (B, A, 64)."""
        x = self.hidden(x)
        return to_tokens(self.classify(x)), self.locate(to_tokens(x))

    def best(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return logits, classes and boxes in pixels for the best pairs of cell and class."""
        x = self.hidden(x)
        pairs, classes = to_tokens(self.classify(x)).flatten(1), self.classify.out_channels
        logits, best = pairs.float().topk(torch.sym_min(_CANDIDATES_PER_LEVEL, pairs.shape[1]))
        cell, columns = best // classes, x.shape[3]
        chosen = x.flatten(2).gather(2, cell[:, None].expand(-1, x.shape[1], -1))
        edges = torch.unflatten(self.locate(chosen.transpose(1, 2)), 2, (4, BINS))
        row = cell // columns
        points = (torch.stack([cell - row * columns, row], -1) + 0.5) * self.stride
        return logits, best % classes, decode_boxes(edges, points, self.stride)


class Fcn(Network):
    """A one-stage detector with a mask head. Its predictions need non-maximum suppression."""

    config: FcnConfig

    def __init__(self, config: FcnConfig, classes: int) -> None:
        super().__init__(config, classes)
        self.contrast = LocalContrast()
        backbone = TimmBackbone(
            config.pretrained or "resnet18",
            len(_STRIDES),
            config.blocks,
            exact=False,
        )
        self.backbone = backbone
        self.encoder = Pyramid(backbone.channels, config.widths)
        self.heads = nn.ModuleList(
            Head(width, classes, stride)
            for width, stride in zip(config.widths, _STRIDES, strict=True)
        )
        # Each cell of the finest level gives the logits of its own 4×4 pixels.
        pixels = nn.Conv2d(config.widths[0], _STRIDES[0] ** 2, 3, padding=1)
        pixels.bias = nn.Parameter(torch.full((pixels.out_channels,), math.log(_USUAL_COVER / 4)))
        self.mask = nn.Sequential(pixels, nn.PixelShuffle(_STRIDES[0]))

    def _maps(self, images: Tensor) -> list[Tensor]:
        check_images(images)
        maps: list[Tensor] = self.encoder(self.backbone(self.contrast(images)))
        return maps

    def dense(self, images: Tensor) -> tuple[Dense, Tensor]:
        """Return the heads' raw output for every cell, and the mask's logits (B, H, W)."""
        maps = self._maps(images)
        levels = [head(x) for head, x in zip(self.heads, maps, strict=True)]
        logits, edges = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        places = cells([(x.shape[2], x.shape[3]) for x in maps], images.device)
        edges = torch.unflatten(edges, 2, (4, BINS))
        dense = Dense(logits.float(), edges, places[:, :2], places[:, 2:])
        return dense, self.mask(maps[0])[:, 0].float()

    def loss(self, images: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Return LMHD's terms, and `mask`."""
        check_targets(images, targets)
        dense, mask = self.dense(images)
        with full_precision(images):
            positives = assign(dense, flatten_targets(targets, images))
            terms = lmhd_losses(dense, positives, ciou, counted_at(dense.points, targets))
            terms["class"] = _CLASS_WEIGHT * terms["class"]
            return terms | {"mask": _MASK_WEIGHT * mask_loss(mask, targets)}

    def predict(self, images: Tensor) -> MaskedPredictions:
        """Return each level's best pairs of cell and class, duplicates included, and the mask."""
        maps = self._maps(images)
        levels = [cast(Head, head).best(x) for head, x in zip(self.heads, maps, strict=True)]
        logits, labels, boxes = (torch.cat(each, 1) for each in zip(*levels, strict=True))
        logits, order = logits.sort(descending=True)
        boxes = boxes.gather(1, order[..., None].expand(-1, -1, 4))
        boxes = to_fractions(boxes, images.shape[3], images.shape[2])
        mask = self.mask(maps[0])[:, 0].float()
        return MaskedPredictions(logits.sigmoid(), labels.gather(1, order), boxes, mask)


def mask_loss(logits: Tensor, targets: Sequence[Target]) -> Tensor:
    """Return cross-entropy plus the Dice loss of logits (B, H, W), where the truth is known."""
    unknown = torch.full_like(logits[0], NO_OUTLINE)
    masks = (unknown if each.mask is None else each.mask for each in targets)
    truth = torch.stack([each.to(logits.device) for each in masks])
    known, truth = (truth >= 0).float(), truth.clamp(min=0)
    found = logits.sigmoid() * known
    entropy = functional.binary_cross_entropy_with_logits(logits, truth, known, reduction="sum")
    # Image by image, or one large defect would outweigh a batch of small ones.
    shared, total = (found * truth).sum((1, 2)), (found + truth).sum((1, 2))
    dice = 1 - (2 * shared + _SMOOTH) / (total + _SMOOTH)
    return entropy / (truth.sum() + _USUAL_COVER * truth.numel()) / 2 + dice.mean()
