"""Convolutions with their batch norm and activation. All maps are (B, C, H, W)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from xrayprep_detector.models.layers.folding import Foldable, absorb, absorb_norm
from xrayprep_detector.models.precision import autocast_type, full_precision

Activation: TypeAlias = Literal["silu", "relu", "relu-affine", "none"]


class AffineRelu(nn.Module):
    """ReLU, then one learned gain and offset: PP-HGNetV2's learnable affine block."""

    def __init__(self) -> None:
        super().__init__()
        # Without dimensions they do not promote a bfloat16 map to float32.
        self.gain = nn.Parameter(torch.ones(()))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        """Return the activation; `x` is overwritten."""
        return (x.relu_() * self.gain).add_(self.bias)


class Bound(nn.Module):
    """What is left of an `AffineRelu` whose gain and offset went into the convolution."""

    def __init__(self, limit: float, *, lower: bool) -> None:
        super().__init__()
        self.limit = limit
        self.lower = lower

    def forward(self, x: Tensor) -> Tensor:
        """Clamp `x` in place."""
        return x.clamp_(min=self.limit) if self.lower else x.clamp_(max=self.limit)


class BatchNorm(nn.BatchNorm2d):
    """Batch norm that also trains on a single value per channel, by its running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the normalised map."""
        if self.training and input.numel() == self.num_features:
            return functional.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(input)


class GroupNorm(nn.GroupNorm):
    """Group norm in the type of its weights; in bfloat16 the CPU is slow on small groups."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the normalised map, in the type that it came in."""
        return super().forward(input.to(self.weight.dtype)).to(input.dtype)


_ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "relu": partial(nn.ReLU, inplace=True),
    "relu-affine": AffineRelu,
    "none": nn.Identity,
}


class ConvNorm(Foldable):
    """A convolution without bias, a batch norm and an activation.

    The padding keeps the size of the map at stride 1, unless one is given. A depthwise one has
    a square kernel and as many outputs as inputs.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int | tuple[int, int] = 1,
        *,
        stride: int = 1,
        padding: int | tuple[int, int] | None = None,
        depthwise: bool = False,
        activation: Activation = "silu",
    ) -> None:
        super().__init__()
        rows, columns = (kernel, kernel) if isinstance(kernel, int) else kernel
        if padding is None:
            padding = ((rows - 1) // 2, (columns - 1) // 2)
        groups = inputs if depthwise else 1
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
        self.norm: nn.Module = BatchNorm(outputs)
        self.activation = _ACTIVATIONS[activation]()

    def forward(self, x: Tensor) -> Tensor:
        """Return the activated map."""
        if self.training and self.conv.groups > 1 and x.is_cpu:
            # There, a depthwise backward pass is ten times faster in float32 than in bfloat16.
            with full_precision(x):
                filtered = self.conv(x.to(self.conv.weight.dtype))
            return self.finish(filtered, autocast_type(x))
        return self.finish(self.conv(x))

    def finish(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Normalise and activate the convolution's output; round to `dtype` after the norm."""
        out: Tensor = self.activation(self.norm(x).to(dtype or x.dtype))
        return out

    def folded(self) -> ConvNorm:
        """Move the norm, and an affine activation's gain and offset, into the convolution."""
        if isinstance(self.norm, nn.BatchNorm2d):
            absorb_norm(self.conv, self.norm)
            self.norm = nn.Identity()
        if isinstance(self.activation, AffineRelu):
            gain, bias = self.activation.gain, self.activation.bias
            absorb(self.conv, gain, bias)
            self.activation = Bound(float(bias), lower=bool(gain >= 0))
        elif isinstance(self.activation, nn.SiLU):
            self.activation.inplace = True
        return self


class ImageConv(ConvNorm):
    """A network's first layer: takes grey or colour images, and gives a channels-last map.

    It runs in float32 whatever autocast says. With 8 significant bits, bfloat16 would erase a
    faint defect on a bright background before the norm has taken that background away.
    """

    def __init__(self, outputs: int, kernel: int, *, stride: int, activation: Activation) -> None:
        super().__init__(3, outputs, kernel, stride=stride, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        """Return the map for images (B, 1 or 3, H, W)."""
        conv = self.conv
        with full_precision(x):
            weight = conv.weight.sum(1, keepdim=True) if x.shape[1] == 1 else conv.weight
            # A trip through (B, H, W, C) marks even a single channel as channels-last.
            x = x.to(weight.dtype).permute(0, 2, 3, 1).flatten().view(-1, *x.shape[2:], x.shape[1])
            x = functional.conv2d(
                x.permute(0, 3, 1, 2), weight, conv.bias, conv.stride, conv.padding
            )
        return self.finish(x.contiguous(memory_format=torch.channels_last), autocast_type(x))


class RepUnit(Foldable):
    """Parallel 3×3 and 1×1 convolutions that fold into one (RepVGG, Ding et al.)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = ConvNorm(channels, channels, 3, activation="none")
        self.point = ConvNorm(channels, channels, activation="none")

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        return functional.silu(self.wide(x) + self.point(x))

    def folded(self) -> nn.Module:
        """Return one 3×3 convolution and the activation."""
        wide, point = self.wide.folded().conv, self.point.folded().conv
        assert wide.bias is not None and point.bias is not None
        wide.weight[:, :, 1:2, 1:2] += point.weight
        wide.bias.add_(point.bias)
        return nn.Sequential(wide, nn.SiLU(inplace=True))


def upsample(x: Tensor) -> Tensor:
    """Return the map with every pixel doubled along both axes."""
    with full_precision(x):
        out: Tensor = functional.interpolate(x, scale_factor=2.0, mode="nearest")
    return out


def to_tokens(x: Tensor) -> Tensor:
    """Return (B, H·W, C) in row-major order; of a channels-last map, this is a view."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def to_map(tokens: Tensor, height: int, width: int) -> Tensor:
    """Return (B, H·W, C) as a channels-last map."""
    return torch.unflatten(tokens, 1, (height, width)).permute(0, 3, 1, 2)
