"""What training, evaluation and inference know about a detection network."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from torch import Tensor, nn

from xrayprep.errors import UsageError
from xrayprep_detector.models.config import STRIDE, ModelConfig
from xrayprep_detector.models.layers.folding import fold_children

ParameterKind: TypeAlias = Literal["weight", "bias", "norm", "dynamics"]

NO_OUTLINE, IGNORED = -1.0, -2.0

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm)


class Target(NamedTuple):
    """The objects in one image; there may be none.

    Attributes:
        labels: Class indices from 0, int64 (N,).
        boxes: Centre x, centre y, width and height as fractions of the image, float (N, 4).
        mask: The share of each pixel that a defect covers, float (H, W); `NO_OUTLINE` where that
            is unknown, and `IGNORED` in regions that are to give no loss at all.
    """

    labels: Tensor
    boxes: Tensor
    mask: Tensor | None = None


def counted_at(points: Tensor, targets: Sequence[Target]) -> Tensor:
    """Return 0 for each point in an ignored region, and otherwise 1, (B, A, 1).

    The points are x and y in pixels: (A, 2) for all images alike, or (B, A, 2).
    """
    places = points.detach().nan_to_num(0).long().expand(len(targets), -1, -1)
    counted = points.new_ones(*places.shape[:2], 1)
    for index, (target, (x, y)) in enumerate(zip(targets, places.mT, strict=True)):
        if target.mask is not None:
            height, width = target.mask.shape
            values = target.mask.to(points.device)[y.clamp(0, height - 1), x.clamp(0, width - 1)]
            counted[index, :, 0] = values > IGNORED
    return counted


class Predictions(NamedTuple):
    """A batch's detections, best first within each image.

    Attributes:
        scores: Float32 (B, Q) in [0, 1].
        labels: Class indices, int64 (B, Q).
        boxes: Left, top, right and bottom as fractions of the image, float32 (B, Q, 4) in [0, 1].
    """

    scores: Tensor
    labels: Tensor
    boxes: Tensor


class MaskedPredictions(NamedTuple):
    """`Predictions`, and the logit of each pixel lying on a defect, float32 (B, H, W)."""

    scores: Tensor
    labels: Tensor
    boxes: Tensor
    masks: Tensor


class ParameterGroup(NamedTuple):
    """Parameters that an optimiser treats alike.

    Attributes:
        parameters: The members, in the network's own order.
        backbone: Whether they belong to the backbone.
        kind: `norm` for both parameters of a normalisation, `dynamics` for a scan's decay rates
            and skip gains and for a fusion's shares, and otherwise `bias` or `weight`.
    """

    parameters: list[nn.Parameter]
    backbone: bool
    kind: ParameterKind

    @property
    def decay(self) -> bool:
        """Whether weight decay suits them; a recipe may also decay the `bias` kind."""
        return self.kind == "weight"


class Network(nn.Module, ABC):
    """A detector of any family.

    Images are float (B, 1 or 3, H, W) in [0, 1], with H and W multiples of 32. One channel
    gives the same result as that channel three times. Pass float32 under autocast too: the
    first layer then sees the image's full depth.

    Attributes:
        config: The settings that it was built from.
        classes: The number of classes; there is none for the background.
        backbone: The feature extractor.
        encoder: Turns the backbone's maps into the list of maps that detections are read from.
    """

    backbone: nn.Module
    encoder: nn.Module

    def __init__(self, config: ModelConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        self.classes = classes

    @abstractmethod
    def loss(self, images: Tensor, targets: Sequence[Target]) -> dict[str, Tensor]:
        """Return weighted float32 scalars, whose sum is to be minimised.

        Every batch gives the same keys and a gradient for every parameter, also one without
        boxes. A failed computation shows as a loss that is not finite. In a process group,
        every rank must make the call.
        """

    @abstractmethod
    def predict(self, images: Tensor) -> Predictions | MaskedPredictions:
        """Return the detections; the caller chooses `eval()` and `torch.no_grad()`.

        If the settings have an `nms_iou`, these still hold duplicates for the caller to suppress.
        """

    def forward(
        self, images: Tensor, targets: Sequence[Target] | None = None
    ) -> dict[str, Tensor] | Predictions | MaskedPredictions:
        """Return `loss` if there are targets, else `predict`; wrappers such as DDP call this."""
        return self.predict(images) if targets is None else self.loss(images, targets)

    def parameter_groups(self) -> list[ParameterGroup]:
        """Return every trainable parameter once, grouped by place and kind."""
        in_backbone = set(self.backbone.modules())
        groups: dict[tuple[bool, ParameterKind], list[nn.Parameter]] = {}
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    key = (module in in_backbone, _kind(module, name))
                    groups.setdefault(key, []).append(parameter)
        return [ParameterGroup(members, *key) for key, members in groups.items()]

    def fold(self) -> Self:
        """Return a copy for inference, with batch norms and parallel branches merged away."""
        folded = copy.deepcopy(self)
        fold_children(folded)
        return folded.eval().requires_grad_(False)


def _kind(module: nn.Module, name: str) -> ParameterKind:
    if isinstance(module, _NORMS):
        return "norm"
    if name in getattr(module, "dynamics", ()):
        return "dynamics"
    return "bias" if name == "bias" else "weight"


def check_images(images: Tensor) -> None:
    """Raise `UsageError` unless `images` is a batch that a `Network` takes."""
    shape = tuple(images.shape)
    if len(shape) != 4 or shape[1] not in (1, 3) or 0 in shape or not images.is_floating_point():
        raise UsageError(f"images must be float (B, 1 or 3, H, W), not {images.dtype} {shape}")
    if shape[2] % STRIDE or shape[3] % STRIDE:
        raise UsageError(f"image sides must be multiples of {STRIDE}, not {shape[3]}×{shape[2]}")


def check_targets(images: Tensor, targets: Sequence[Target]) -> None:
    """Raise `UsageError` unless each image has its target."""
    if len(targets) != len(images):
        raise UsageError(f"{len(images)} images came with {len(targets)} targets")
