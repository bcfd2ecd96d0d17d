"""The optional libraries that each kind of work needs, and what they leave behind."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, TypeAlias

from xrayprep.errors import UsageError, install_advice

Extra: TypeAlias = Literal["detector", "onnx", "export", "serve"]

_TORCH = ("torch", "safetensors")
_MODULES: dict[Extra, tuple[str, ...]] = {
    "detector": _TORCH,
    "onnx": ("onnxruntime",),
    "export": (*_TORCH, "onnxruntime", "onnx", "onnxscript"),
    "serve": ("fastapi", "uvicorn", "python_multipart"),
}


_SET_BY_LIBRARIES = ("TORCHINDUCTOR_CACHE_DIR", "ORT_DISABLE_TELEMETRY")


class MissingExtraError(UsageError, ImportError):
    """Libraries are missing; the message says how to install them."""


def require(extra: Extra, work: str) -> None:
    """Raise `MissingExtraError` if one of an extra's libraries is missing."""
    if missing := [name for name in _MODULES[extra] if find_spec(name) is None]:
        raise MissingExtraError(
            f"{work} needs the `{extra}` extra ({', '.join(missing)} missing): "
            f"{install_advice(extra)}"
        )


@contextmanager
def environment_kept() -> Iterator[None]:
    """Unset the variables that loading a library adds, as torch's compiler does when imported.

    An optimiser, timm, the FLOP counter and the exporter each import that compiler.
    """
    unset = [name for name in _SET_BY_LIBRARIES if name not in os.environ]
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
