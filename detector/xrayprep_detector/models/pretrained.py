"""A backbone from timm (Wightman, PyTorch Image Models), and its published weights."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep.errors import InputError, UsageError, near_match
from xrayprep_detector.extras import environment_kept
from xrayprep_detector.models.config import STRIDE
from xrayprep_detector.models.layers.conv import ConvNorm
from xrayprep_detector.models.precision import autocast_type, full_precision

_IMAGENET = 0.449, 0.226
"""The mean and the deviation of its pixels, averaged over the colours."""
_COARSEST_WIDTH = 256


class _FirstConv(nn.Conv2d):
    """A convolution in float32 whatever autocast says, for the reason that `ImageConv` gives."""

    def forward(self, input: Tensor) -> Tensor:
        with full_precision(input):
            out = super().forward(input)
        return out.to(autocast_type(input), memory_format=torch.channels_last)


class _StemPool(nn.MaxPool2d):
    """ResNet's pooling. On a CPU, torch's own spends most of its time on the maxima's places."""

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or not input.is_cpu or torch.compiler.is_exporting():
            return functional.max_pool2d(input, 3, 2, 1)
        rows = torch.maximum(input[:, :, ::2], input[:, :, 1::2])
        rows[:, :, 1:].clamp_(min=input[:, :, 1:-1:2])
        out = torch.maximum(rows[..., ::2], rows[..., 1::2])
        out[..., 1:].clamp_(min=rows[..., 1:-1:2])
        return out


class TimmBackbone(nn.Module):
    """Turns images into their `levels` coarsest feature maps, the last at stride 32.

    The published network's last stage is left out, and one new layer makes the coarsest map.
    That stage holds most of the weights, which take long to update and know objects, not flaws.

    `blocks` cuts a ResNet's stages short, fine to coarse. Other architectures stay whole.
    Unless `exact`, the first layer may run in bfloat16, which needs amplified detail.

    Building one needs no network: its weights are random until `load` is called.

    Attributes:
        channels: The width of each returned map.
        normalisation: The mean and the deviation by which its weights expect pixels scaled.
    """

    normalisation: Tensor

    def __init__(
        self, architecture: str, levels: int, blocks: Sequence[int] = (), *, exact: bool = True
    ) -> None:
        super().__init__()
        strides = [STRIDE >> level for level in range(levels - 1, 0, -1)]
        self.features = _features(architecture, tuple(range(-levels, -1)))
        found = self.features.feature_info.reduction()
        if found != strides or getattr(self.features, "output_fmt", "NCHW") != "NCHW":
            raise UsageError(
                f"{architecture} gives maps at strides {found}; this model needs a convolutional "
                f"backbone with strides {strides}, such as resnet18"
            )
        for number, count in enumerate(blocks, 1):
            stage = getattr(self.features, f"layer{number}", None)
            if isinstance(stage, nn.Sequential):
                del stage[count:]
        widths = self.features.feature_info.channels()
        self.channels = (*widths, _COARSEST_WIDTH)
        self.coarsest = nn.Sequential(
            ConvNorm(widths[-1], widths[-1], 3, stride=2, depthwise=True, activation="none"),
            ConvNorm(widths[-1], _COARSEST_WIDTH),
        )
        first = next(each for each in self.features.modules() if isinstance(each, nn.Conv2d))
        if exact and type(first) is nn.Conv2d:
            first.__class__ = _FirstConv
        pool = getattr(self.features, "maxpool", None)
        if type(pool) is nn.MaxPool2d and (pool.kernel_size, pool.stride, pool.padding) == (
            3,
            2,
            1,
        ):
            pool.__class__ = _StemPool
        self.register_buffer("normalisation", torch.tensor(_IMAGENET))
        self.register_load_state_dict_pre_hook(_assume_imagenet)  # type: ignore[no-untyped-call]

    def load(self, name: str, file: str | None) -> None:
        """Take the weights that timm publishes under a name, or those in a safetensors file."""
        # timm lets a backbone take whichever weights fit, even none. A whole classifier is strict.
        whole = _downloaded(name) if file is None else _from_file(name, file)
        weights = {_plain_name(key): value for key, value in whole.state_dict().items()}
        try:
            own = {key: weights[_plain_name(key)] for key in self.features.state_dict()}
        except KeyError as error:
            raise UsageError(f"{name} cannot serve as a backbone: it lacks {error}") from None
        self.features.load_state_dict(own)
        published = whole.pretrained_cfg
        self.normalisation.copy_(torch.tensor([published["mean"], published["std"]]).mean(1))

    def early_layers(self, stride: int) -> list[nn.Module]:
        """Return the layers up to the one that gives the map at a stride."""
        info = self.features.feature_info
        last = {each["module"] for each in info.info if each["reduction"] == stride}
        layers: list[nn.Module] = []
        for name, module in self.features.named_modules():
            # timm joins the names of nested stages with underscores.
            if name and not any(module in each.modules() for each in layers):
                if {name, name.replace("_", ".")} & last:
                    return [*layers, module]
                if not any(each.startswith(f"{name}.") for each in last):
                    layers.append(module)
        return []

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return channels-last maps, fine to coarse, for images (B, 1 or 3, H, W)."""
        grey = images if images.shape[1] == 1 else images.mean(1, keepdim=True)
        grey = (grey - self.normalisation[0]) / self.normalisation[1]
        # A trip through (B, H, W, C) marks even a single channel as channels-last.
        grey = grey.flatten().view(-1, *grey.shape[2:], 1).permute(0, 3, 1, 2)
        maps: list[Tensor] = self.features(grey)
        maps = [each.contiguous(memory_format=torch.channels_last) for each in maps]
        return [*maps, self.coarsest(maps[-1])]


def _assume_imagenet(_: nn.Module, weights: dict[str, Tensor], prefix: str, *__: object) -> None:
    """Checkpoints of release 0.1 do not state their normalisation."""
    weights.setdefault(f"{prefix}normalisation", torch.tensor(_IMAGENET))


@environment_kept()
def _timm() -> ModuleType:
    try:
        import timm
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"the backbone needs timm, and a torchvision made for this torch: {error}"
        ) from None
    return timm


def _features(name: str, indices: tuple[int, ...]) -> Any:
    timm = _timm()
    # A checkpoint names its architecture, and must not be able to name a hub's repository.
    if ":" in name or not timm.is_model(name):
        raise UsageError(f"timm has no model {name!r}{near_match(name, timm.list_models())}")
    try:
        return timm.create_model(name, features_only=True, in_chans=1, out_indices=indices)
    except (RuntimeError, AssertionError, IndexError, TypeError) as error:
        raise UsageError(f"{name} cannot serve as a backbone: {error}") from None


def _plain_name(key: str) -> str:
    """Return a weight's name as a classifier and the backbone that timm cuts from it share it."""
    return key.removeprefix("model.").replace("_", ".")


def _downloaded(name: str) -> Any:
    try:
        return _timm().create_model(name, pretrained=True, in_chans=1)
    except Exception as error:  # The hub's client raises many unrelated kinds.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot get the weights {name}: {cause}; without a network, "
            "give their model.safetensors as --pretrained-file"
        ) from None


def _from_file(name: str, file: str) -> Any:
    """Return the named classifier with all of a file's weights, for any number of classes."""
    try:
        weights = safetensors.torch.load_file(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{file}: cannot read it as a safetensors file: {error}") from None
    timm, overlay = _timm(), dict[str, Any](state_dict=weights)
    try:
        published = timm.models.resolve_pretrained_cfg(name)
    except RuntimeError as error:
        raise UsageError(f"timm has no weights {name!r}: {error}") from None
    if (head := weights.get(f"{published.classifier}.weight")) is not None:
        overlay["num_classes"] = len(head)
    try:
        return timm.create_model(name, pretrained=True, in_chans=1, pretrained_cfg_overlay=overlay)
    except (RuntimeError, LookupError, AssertionError):
        raise InputError(
            f"{file}: these are not weights of {name}; name their timm model with "
            "--pretrained-name, or give a checkpoint of yours as --weights"
        ) from None
