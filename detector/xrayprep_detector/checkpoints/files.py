"""Opening a model's file, and telling an exported model from a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable

from xrayprep.errors import InputError
from xrayprep.text import StrPath

ONNX_MARK = "An xrayprep detector"
"""Starts an exported model's description, which lies within the first bytes of its file."""

_HEAD_BYTES = 256


def read_model(path: StrPath, starts_well: Callable[[bytes], bool]) -> bytes:
    """Return a file's bytes, or only its first ones if `starts_well` refuses those.

    Raises:
        InputError: It cannot be read.
    """
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
            return head + file.read() if starts_well(head) else head
    except IsADirectoryError:
        advice = "it is a folder; name a file in it, such as best.safetensors"
        raise InputError(f"{os.fspath(path)}: {advice}") from None
    except OSError as error:
        raise InputError(f"{os.fspath(path)}: cannot read it: {error.strerror}") from None


def is_exported(data: bytes) -> bool:
    """Return whether these bytes start as a file from `export` does."""
    # A checkpoint's class names could hold the mark, but its ninth byte opens its header.
    return data[8:9] != b"{" and ONNX_MARK.encode() in data[:_HEAD_BYTES]


def is_onnx(path: StrPath) -> bool:
    """Return whether a file is to be taken for an ONNX model, by its first bytes or its name."""
    head = read_model(path, lambda _: False)
    return is_exported(head) or os.fspath(path).lower().endswith(".onnx")
