"""From a folded network to an equal one that is faster on the CPU, and cannot be differentiated."""

from __future__ import annotations

import copy
import platform
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn

from xrayprep_detector.models.deim.backbone import Stem
from xrayprep_detector.models.deim.deformable import DeformableAttention
from xrayprep_detector.models.deim.mfdpn import MfdpnStage, Shrink
from xrayprep_detector.models.deim.selection import QuerySelection
from xrayprep_detector.models.fast.attention import FastAttention
from xrayprep_detector.models.fast.backbone import FastPinwheel, FastStem
from xrayprep_detector.models.fast.bottleneck import (
    FastGatedBottleneck,
    FastGroupNorm,
    fast_bottleneck,
)
from xrayprep_detector.models.fast.casab import FastCasab
from xrayprep_detector.models.fast.deformable import FastDeformable
from xrayprep_detector.models.fast.mixer import FastScanMixer
from xrayprep_detector.models.fast.neck import FastShrink, FastStage
from xrayprep_detector.models.fast.packed import (
    NONE,
    PackedConv,
    PackedImageConv,
    PackedLinear,
    post_op,
)
from xrayprep_detector.models.fast.selection import FastSelection
from xrayprep_detector.models.kernels.depthwise import DepthwiseConv
from xrayprep_detector.models.kernels.group_norm import GroupNorm
from xrayprep_detector.models.layers.casab import Casab
from xrayprep_detector.models.layers.conv import ConvNorm, ImageConv
from xrayprep_detector.models.layers.pinwheel import PinwheelConv
from xrayprep_detector.models.layers.savss import Bottleneck, GatedBottleneck, ScanMixer
from xrayprep_detector.models.layers.transformer import Mlp, SelfAttention

M = TypeVar("M", bound=nn.Module)


def can_accelerate(dtype: torch.dtype) -> bool:
    """Return whether this processor and this build of torch run the faster layers in a type."""
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and (dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))
    )


def accelerate(folded: M) -> M:
    """Return a copy of a folded float32 network, to be run on the CPU without gradients.

    Autocast chooses the precision, as it does for the original, whose weights the copy shares.
    """
    fast = copy.deepcopy(folded, {id(weight): weight for weight in folded.parameters()})
    _rewrite_children(fast)
    return fast.eval()


def _conv(conv: nn.Conv2d) -> nn.Module:
    plain = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return PackedConv.of(conv) if plain else conv


def _conv_norm(layer: ConvNorm) -> nn.Module:
    after = post_op(layer.activation)
    assert after is not None and isinstance(layer.norm, nn.Identity)
    if isinstance(layer, ImageConv):
        return PackedImageConv(layer, after)
    return PackedConv.of(layer.conv, after)


def _mlp(mlp: Mlp) -> nn.Module:
    return nn.Sequential(*[part for layer in mlp.layers for part in (nn.SiLU(), layer)][1:])


# By exact type, since a subclass may compute something else. One with `fits` may decline.
_FASTER: dict[type[nn.Module], Callable[[Any], nn.Module]] = {
    nn.Conv2d: _conv,
    nn.Linear: lambda layer: PackedLinear(layer.weight, layer.bias),
    DepthwiseConv: _conv,
    ConvNorm: _conv_norm,
    ImageConv: _conv_norm,
    Mlp: _mlp,
    SelfAttention: FastAttention,
    DeformableAttention: FastDeformable,
    QuerySelection: FastSelection,
    Stem: FastStem,
    PinwheelConv: FastPinwheel,
    Casab: FastCasab,
    Shrink: FastShrink,
    MfdpnStage: FastStage,
    GroupNorm: FastGroupNorm,
    Bottleneck: fast_bottleneck,
    GatedBottleneck: FastGatedBottleneck,
    ScanMixer: FastScanMixer,
}


def _rewrite(module: nn.Module) -> nn.Module:
    """Return the faster form of a module and of everything in it; `module` is used up."""
    faster = _FASTER.get(type(module))
    if faster and getattr(faster, "fits", lambda _: True)(module):
        module = faster(module)
    _rewrite_children(module)
    return module


def _rewrite_children(module: nn.Module) -> None:
    for name, child in module.named_children():
        setattr(module, name, _rewrite(child))
    if type(module) is nn.Sequential:
        _absorb_activations(module)


def _absorb_activations(layers: nn.Sequential) -> None:
    for index, (layer, activation) in enumerate(pairwise(list(layers)), 1):
        after = post_op(activation)
        if after and isinstance(layer, PackedConv | PackedLinear) and layer.after == NONE:
            layer.after = after
            layers[index] = nn.Identity()
