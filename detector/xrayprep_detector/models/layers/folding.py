"""Turning the layers that train well into equal ones that run fast."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn


class Foldable(nn.Module, ABC):
    """A module with a cheaper form for inference."""

    @abstractmethod
    def folded(self) -> nn.Module:
        """Return a module that equals this one in evaluation mode; this one may be used up."""


def fold_children(module: nn.Module) -> None:
    """Replace every `Foldable` below `module` by its folded form, in place."""
    for name, child in module.named_children():
        if isinstance(child, Foldable):
            with torch.no_grad():
                setattr(module, name, child.folded())
        else:
            fold_children(child)


def absorb(conv: nn.Conv2d, scale: Tensor, shift: Tensor) -> None:
    """Change `conv` to give its old output × `scale` + `shift`, each (C,) or (1,)."""
    weight = conv.weight * scale.view(-1, 1, 1, 1)
    conv.bias = nn.Parameter(shift if conv.bias is None else conv.bias * scale + shift)
    conv.weight = nn.Parameter(weight)


def absorb_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    """Change `conv` to include the batch norm that follows it, at its running statistics."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    absorb(conv, scale, norm.bias - norm.running_mean * scale)
