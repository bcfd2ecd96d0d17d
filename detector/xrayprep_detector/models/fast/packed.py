"""Convolutions and linear layers whose weights are laid out for oneDNN once, not at each call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xrayprep_detector.models.layers.conv import Bound, ImageConv
from xrayprep_detector.models.layers.precision import autocast_type, full_precision

_ONEDNN = torch.ops.mkldnn
_SHAPES_KEPT = 4


class PostOp(NamedTuple):
    """An activation as oneDNN names it, which it applies while a result is still in registers."""

    name: str
    scalars: tuple[float, ...] = ()
    algorithm: str = ""


NONE, SILU = PostOp("none"), PostOp("swish")

_POST_OPS = {
    nn.Identity: NONE,
    nn.SiLU: SILU,
    nn.Sigmoid: PostOp("sigmoid"),
    nn.ReLU: PostOp("relu"),
}


def post_op(activation: nn.Module) -> PostOp | None:
    """Return the equal of an activation, if oneDNN has one."""
    if isinstance(activation, Bound):
        limit = activation.limit
        return PostOp("hardtanh", (limit, math.inf) if activation.lower else (-math.inf, limit))
    if isinstance(activation, nn.GELU):
        return PostOp("gelu", (), activation.approximate)
    return _POST_OPS.get(type(activation))


class Geometry(NamedTuple):
    """How a convolution's kernel is laid on its input."""

    padding: Sequence[int] = (0, 0)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


_PLAIN = Geometry()


class PackedConv(nn.Module):
    """A convolution and an activation, in autocast's type. Its output is channels-last."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, after: PostOp = NONE, geometry: Geometry = _PLAIN
    ) -> None:
        """Take a kernel, or a matrix as a 1×1 kernel."""
        super().__init__()
        self.weight = (weight if weight.ndim == 4 else weight[..., None, None]).detach()
        self.bias = None if bias is None else bias.detach()
        self.after, self.geometry = after, geometry
        self._packed: dict[tuple[torch.dtype, torch.Size], Tensor] = {}

    @classmethod
    def of(cls, conv: nn.Conv2d, after: PostOp = NONE) -> PackedConv:
        """Return the packed form of a convolution that pads with a given number of zeros."""
        assert not isinstance(conv.padding, str)
        geometry = Geometry(conv.padding, conv.stride, conv.dilation, conv.groups)
        return cls(conv.weight, conv.bias, after, geometry)

    def forward(self, x: Tensor) -> Tensor:
        """Return the activated map."""
        dtype = autocast_type(x)
        x = x.to(dtype).contiguous(memory_format=torch.channels_last)
        weight = self._packed.get((dtype, x.shape))
        if weight is None:
            if len(self._packed) >= _SHAPES_KEPT:
                self._packed.clear()
            weight = self._packed[dtype, x.shape] = _ONEDNN._reorder_convolution_weight(
                self.weight.to(dtype).contiguous(), *self.geometry, x.shape
            )
        out: Tensor = _ONEDNN._convolution_pointwise.default(
            x, weight, self.bias, *self.geometry, *self.after
        )
        return out


class PackedLinear(nn.Module):
    """A linear layer and an activation, in autocast's type."""

    def __init__(self, weight: Tensor, bias: Tensor | None, after: PostOp = NONE) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.after = after
        self._packed: dict[torch.dtype, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        """Return (..., outputs) for (..., inputs)."""
        dtype = autocast_type(x)
        weight = self._packed.get(dtype)
        if weight is None:
            weight = self._packed[dtype] = _ONEDNN._reorder_linear_weight(
                self.weight.to(dtype), x.numel() // x.shape[-1]
            )
        out: Tensor = _ONEDNN._linear_pointwise.default(x.to(dtype), weight, self.bias, *self.after)
        return out


class PackedImageConv(nn.Module):
    """`ImageConv`: in float32 whatever autocast says, for grey or colour images."""

    def __init__(self, plain: ImageConv, after: PostOp) -> None:
        super().__init__()
        self.colour = colour = PackedConv.of(plain.conv, after)
        grey = colour.weight.sum(1, keepdim=True)
        self.grey = PackedConv(grey, colour.bias, after, colour.geometry)

    def forward(self, x: Tensor) -> Tensor:
        """Return the map for images (B, 1 or 3, H, W)."""
        with full_precision(x):
            out: Tensor = (self.grey if x.shape[1] == 1 else self.colour)(x.float())
        return out.to(autocast_type(x))
