"""Model sizes and ablation switches, as plain data that a checkpoint can hold."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from xrayprep.errors import UsageError
from xrayprep_detector.models.fcn_config import FcnConfig
from xrayprep_detector.models.lmhd_config import LMHD_N, LmhdConfig

STRIDE = 32
"""Both sides of a network's input are multiples of this."""

Mixer: TypeAlias = Literal["savss", "depthwise"]


class StageConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One HGNetV2 stage.

    Attributes:
        middle: Channels of each chained layer.
        out: Channels of the stage's output.
        blocks: Number of blocks.
        light: Chain 1×1 and depthwise 5×5 convolutions instead of 3×3 ones.
    """

    middle: int
    out: int
    blocks: int = 1
    light: bool = False


class BackboneConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The size of an HGNetV2; the default is B0.

    Attributes:
        stem: The stem's inner and output channels.
        stages: The stages at strides 4, 8, 16 and 32.
        layers: Chained layers per block.
    """

    stem: tuple[int, int] = (16, 16)
    stages: tuple[StageConfig, StageConfig, StageConfig, StageConfig] = (
        StageConfig(16, 64),
        StageConfig(32, 256),
        StageConfig(64, 512, blocks=2, light=True),
        StageConfig(128, 1024, light=True),
    )
    layers: int = 3


class DeimConfig(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="family",
    tag="deim",
):
    """A model of the DEIM family; the default is DEIM-S.

    Attributes:
        backbone: The size of the backbone.
        pconv: Use pinwheel convolutions for the backbone's chained layers.
        casab: Put channel and spatial attention on the backbone's outputs.
        mfdpn: The mixer of each MFDPN stage. With no stage, the neck is CCFF.
        width: Channels of the neck and the decoder.
        feedforward: Hidden width of the transformer layers.
        heads: Attention heads.
        focus_width: Channels that each level brings to an MFDPN stage.
        gelan_width: Channels of the branches in CCFF's fusion blocks.
        gelan_repeats: Rep units in each such branch.
        decoder_layers: Layers of the decoder.
        points: Sampling points per head on each level, fine to coarse. Its length is the
            number of levels, of which the coarsest has stride 32.
        queries: Object queries, and so the most detections per image. No weight depends on it.
        denoising: About how many noised boxes, and as many decoys, each training image gets;
            0 turns denoising off. No weight depends on it.
        dense: The weight of a loss on every token's selection score; DEIM has none.
        auxiliary: The weight of a dense head's loss, in training only; DEIM has none.
        pretrained: The timm architecture that replaces HGNetV2, and PConv with it.
        nms_iou: If given, a detection is dropped if it overlaps a better one of its class by
            more. The decoder learns to do that itself, but only in a long run.
    """

    backbone: BackboneConfig = BackboneConfig()
    pconv: bool = False
    casab: bool = False
    mfdpn: tuple[Mixer, ...] = ()
    width: int = 256
    feedforward: int = 1024
    heads: int = 8
    focus_width: int = 96
    gelan_width: int = 64
    gelan_repeats: int = 1
    decoder_layers: int = 3
    points: tuple[int, ...] = (3, 6, 3)
    queries: int = 300
    denoising: int = 100
    dense: float = 0.0
    auxiliary: float = 0.0
    pretrained: str | None = None
    nms_iou: float | None = None

    @property
    def max_detections(self) -> int:
        """The most detections per image."""
        return self.queries

    def check(self) -> None:
        """Raise `UsageError` if no network can be built from these settings."""
        stages = self.backbone.stages
        sizes = (
            *(self.width, self.feedforward, self.heads, self.focus_width, self.gelan_width),
            *(self.gelan_repeats, self.decoder_layers, self.queries, *self.points),
            *(*self.backbone.stem, self.backbone.layers),
            *(size for stage in stages for size in (stage.middle, stage.out, stage.blocks)),
        )
        if min(sizes) < 1 or self.denoising < 0:
            raise UsageError("model sizes must be positive, and denoising 0 or more")
        rules = {
            "width must be a multiple of 4 and of heads": self.width % 4 or self.width % self.heads,
            "points must name 2 to 4 levels": not 2 <= len(self.points) <= len(stages),
            "an MFDPN stage is 'savss' or 'depthwise'": set(self.mfdpn) - {"savss", "depthwise"},
            "MFDPN needs points for exactly 3 levels": self.mfdpn and len(self.points) != 3,
            "MFDPN needs a focus_width that 16 divides": self.mfdpn and self.focus_width % 16,
            "PConv needs middle widths that 4 divides": self.pconv
            and any(stage.middle % 4 for stage in stages),
        }
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            raise UsageError(f"impossible model settings: {'; '.join(broken)}")


ModelConfig: TypeAlias = DeimConfig | LmhdConfig | FcnConfig
"""The settings of any model. Each family is one tagged member of this type."""


def with_max_detections(config: ModelConfig, count: int) -> ModelConfig:
    """Return settings that fit the same weights, and give up to `count` detections per image."""
    if isinstance(config, DeimConfig):
        return replace(config, queries=count)
    return replace(config, max_detections=count)


_DEIM_S = DeimConfig()
_DEIM_N = DeimConfig(
    width=128, feedforward=512, focus_width=48, gelan_width=21, gelan_repeats=2, points=(6, 6)
)


def _wheel(baseline: DeimConfig) -> DeimConfig:
    return replace(baseline, pconv=True, casab=True, mfdpn=("savss", "savss"), points=(3, 6, 3))


PRESETS: dict[str, ModelConfig] = {
    "fcn": FcnConfig(),
    "wheel-s": _wheel(_DEIM_S),
    "deim-s": _DEIM_S,
    "wheel-n": _wheel(_DEIM_N),
    "deim-n": _DEIM_N,
    "lmhd": LmhdConfig(),
    "lmhd-n": LMHD_N,
}

TINY = DeimConfig(
    backbone=BackboneConfig(
        stem=(8, 16),
        stages=(StageConfig(16, 16), StageConfig(16, 32), StageConfig(16, 32), StageConfig(16, 64)),
        layers=1,
    ),
    pconv=True,
    casab=True,
    mfdpn=("savss",),
    width=32,
    feedforward=64,
    heads=2,
    focus_width=16,
    gelan_width=16,
    decoder_layers=2,
    queries=20,
    denoising=10,
)
"""Every part of the wheel detector at a size that overfits a few images in seconds."""
