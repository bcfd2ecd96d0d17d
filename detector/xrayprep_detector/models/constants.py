"""Tensors that depend only on a map's size: made on their device, once."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch

_Make = TypeVar("_Make", bound=Callable[..., Any])


def constant(make: _Make) -> _Make:
    """Keep a function's tensors for each set of arguments, one of which must be the device.

    Callers must not write to them. Under a tracer the function runs afresh, as part of the graph,
    so it may use only torch's operations.
    """
    # A tensor from inference mode could not take part in a later training step.
    kept = lru_cache(maxsize=64)(torch.inference_mode(False)(make))

    @wraps(make)
    def call(*arguments: Any) -> Any:
        return make(*arguments) if _is_tracing() else kept(*arguments)

    return cast(_Make, call)


def _is_tracing() -> bool:
    """Return whether new tensors are a tracer's stand-ins, which hold no values."""
    return torch.compiler.is_compiling() or type(torch.empty(0)) is not torch.Tensor
