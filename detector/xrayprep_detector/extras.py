"""The optional libraries that each kind of work needs."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Literal, TypeAlias

from xrayprep.errors import UsageError

Extra: TypeAlias = Literal["detector", "onnx", "export"]

_SCORING = ("hotcoco", "matplotlib")
_TORCH = ("torch", "safetensors", "scipy", "numba", *_SCORING)
_MODULES: dict[Extra, tuple[str, ...]] = {
    "detector": _TORCH,
    "onnx": ("onnxruntime", *_SCORING),
    "export": (*_TORCH, "onnxruntime", "onnx", "onnxscript"),
}


class MissingExtraError(UsageError, ImportError):
    """Libraries are missing; the message says how to install them."""


def require(extra: Extra, work: str) -> None:
    """Raise `MissingExtraError` if one of an extra's libraries is missing."""
    if missing := [name for name in _MODULES[extra] if find_spec(name) is None]:
        raise MissingExtraError(
            f"{work} needs the `{extra}` extra ({', '.join(missing)} missing): "
            f'run pip install ".[{extra}]" in the source folder'
        )
