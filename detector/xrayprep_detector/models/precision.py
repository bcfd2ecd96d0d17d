"""Stepping out of autocast, and back in."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def _autocasting(like: Tensor) -> bool:
    device = like.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def full_precision(like: Tensor) -> AbstractContextManager[object]:
    """Return a context without autocast on the device of `like`."""
    return torch.autocast(like.device.type, enabled=False) if _autocasting(like) else nullcontext()


def autocast_type(like: Tensor) -> torch.dtype:
    """Return the type that a convolution of `like` would have."""
    return torch.get_autocast_dtype(like.device.type) if _autocasting(like) else like.dtype


def to_autocast(x: Tensor) -> Tensor:
    """Return `x` in autocast's type, so that several layers share one conversion."""
    return x.to(autocast_type(x))
