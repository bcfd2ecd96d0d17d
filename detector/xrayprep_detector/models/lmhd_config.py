"""LMHD's sizes and ablation switches, as plain data."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import msgspec

from xrayprep.errors import UsageError

Lateral: TypeAlias = Literal["scconv", "plain"]
Attention: TypeAlias = Literal["ela", "simam", "none"]
Node: TypeAlias = Literal["dvovgscspm", "plain"]
BoxLoss: TypeAlias = Literal["piou2", "piou", "ciou", "eiou", "shape-iou"]
Activation: TypeAlias = Literal["gelu", "silu"]

STRIDES = (8, 16, 32)
"""Of the maps that the head reads."""


class LmhdConfig(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="family",
    tag="lmhd",
):
    """A model of the LMHD family; the default has the paper's size and parts.

    Attributes:
        widths: Channels of the backbone at strides 4, 8, 16 and 32.
        depths: RepViT blocks at those strides.
        activation: The backbone's activation.
        neck: Channels of the neck at strides 8, 16 and 32.
        head: Channels of the class branches; 0 derives them from the neck and the classes.
        lateral: What leads a backbone map into the neck: SCConv, or a 3×3 convolution.
        node: What follows each fusion: DVoVGSCSPM, or the GELAN block that it replaces.
        attention: What stands between the neck and the head.
        box_loss: The regression loss; `piou2` is PIoU v2.
        detach_focus: Treat PIoU v2's focusing factor as a constant weight. Otherwise its gradient
            enlarges a box that is over three times too large, and tiny defects are never learnt.
        tiny_defects: Make sure that every true box has a point to learn from, and a target that
            does not vanish. Off, the assigner is the published one.
        box_prior: How fast an untrained edge's logits fall, per cell. At 0 the first boxes are
            15 cells wide, and at 0.4 about 4.
        nms_iou: A detection is dropped if it overlaps a better one of its class by more.
        max_detections: The most detections per image. No weight depends on it.
        pretrained: The timm architecture that replaces RepViT.
    """

    widths: tuple[int, int, int, int] = (40, 80, 160, 320)
    depths: tuple[int, int, int, int] = (2, 2, 9, 1)
    activation: Activation = "gelu"
    neck: tuple[int, int, int] = (256, 384, 512)
    head: int = 0
    lateral: Lateral = "scconv"
    node: Node = "dvovgscspm"
    attention: Attention = "ela"
    box_loss: BoxLoss = "piou2"
    detach_focus: bool = True
    tiny_defects: bool = True
    box_prior: float = 0.0
    nms_iou: float = 0.5
    max_detections: int = 300
    pretrained: str | None = None

    def check(self) -> None:
        """Raise `UsageError` if no network can be built from these settings."""
        rules = {
            "widths must be positive multiples of 8": any(w < 1 or w % 8 for w in self.widths),
            "neck must be positive multiples of 16": any(w < 1 or w % 16 for w in self.neck),
            "depths, head and box_prior must be 0 or more": not all(
                value >= 0 for value in (*self.depths, self.head, self.box_prior)
            ),
            "max_detections must be positive": self.max_detections < 1,
            "nms_iou must be between 0 and 1": not 0 < self.nms_iou < 1,
        }
        for name, choices in _CHOICES.items():
            rules[f"{name} is one of {', '.join(choices)}"] = getattr(self, name) not in choices
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            raise UsageError(f"impossible model settings: {'; '.join(broken)}")


_CHOICES = {
    "activation": get_args(Activation),
    "lateral": get_args(Lateral),
    "node": get_args(Node),
    "attention": get_args(Attention),
    "box_loss": get_args(BoxLoss),
}

LMHD_N = LmhdConfig(
    widths=(32, 64, 128, 256),
    depths=(0, 1, 4, 1),
    activation="silu",
    neck=(64, 128, 192),
    box_prior=0.4,
)
"""Sized for training on a CPU: the parameters sit in the coarse maps, where they cost least."""

LMHD_TINY = LmhdConfig(widths=(16, 16, 32, 32), depths=(0, 1, 1, 1), neck=(32, 32, 32))
"""Every part of LMHD at a size that overfits a few images in seconds."""
