"""The sizes of the fully convolutional detector, as plain data that a checkpoint can hold."""

from __future__ import annotations

import msgspec

from xrayprep.errors import UsageError


class FcnConfig(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="family",
    tag="fcn",
):
    """A fully convolutional detector with a mask head.

    Attributes:
        pretrained: The timm architecture of the backbone; without one, ResNet-18's.
        blocks: How many of a ResNet's blocks are kept at strides 4, 8 and 16.
        widths: Channels of the pyramid at strides 4, 8, 16 and 32.
        exact_outlines: The defects that it learnt from had outlines. A long indication is then
            followed beyond the box that found it.
        nms_iou: A detection is dropped if it overlaps a better one of its class by more.
        max_detections: The most detections per input. No weight depends on it.
    """

    pretrained: str | None = None
    blocks: tuple[int, int, int] = (1, 1, 1)
    widths: tuple[int, int, int, int] = (32, 96, 128, 128)
    exact_outlines: bool = False
    nms_iou: float = 0.45
    max_detections: int = 300

    def check(self) -> None:
        """Raise `UsageError` if no network can be built from these settings."""
        if min(*self.blocks, *self.widths, self.max_detections) < 1:
            raise UsageError("model sizes must be positive")
