"""Checkpoints: safetensors files whose settings are JSON in the header. Nothing is unpickled."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TypeVar

import msgspec
import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from xrayprep.errors import InputError
from xrayprep.text import StrPath
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.files import read_model

FORMAT_VERSION = 1

_KEY = "xrayprep"
_LENGTH_BYTES = 8
_MAX_HEADER = 100_000_000
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

S = TypeVar("S", bound=msgspec.Struct)


class _Envelope(msgspec.Struct):
    version: int
    kind: str = ""
    digest: str = ""
    content: msgspec.Raw = msgspec.Raw(b"null")


class _Header(msgspec.Struct):
    metadata: dict[str, str] | None = msgspec.field(name="__metadata__", default=None)


def pack(content: msgspec.Struct, tensors: Mapping[str, Tensor]) -> bytes:
    """Return the bytes of a file that holds a struct and tensors, with a checksum over both."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = msgspec.json.encode(content)
    kind = type(content).__name__
    envelope = _Envelope(FORMAT_VERSION, kind, _digest(text, plain), msgspec.Raw(text))
    # One key only: safetensors would write several in a random order.
    return safetensors.torch.save(plain, {_KEY: msgspec.json.encode(envelope).decode()})


def unpack(data: bytes, kind: type[S], name: StrPath) -> tuple[S, dict[str, Tensor]]:
    """Return what `pack` was given.

    Raises:
        InputError: The data are damaged, foreign, of another kind or from a later release.
    """
    try:
        envelope = _envelope(data)
        if envelope.version > FORMAT_VERSION:
            raise ValueError(f"its format version {envelope.version} needs a newer xrayprep")
        if envelope.kind != kind.__name__:
            raise ValueError(
                "it is another kind of xrayprep file; a run's models are best.safetensors and "
                "last.safetensors, and its state is resume.safetensors"
            )
        tensors = safetensors.torch.load(data)
        if _digest(bytes(envelope.content), tensors) != envelope.digest:
            raise ValueError("it is damaged: its checksum does not match")
        return msgspec.json.decode(envelope.content, type=kind), tensors
    except msgspec.ValidationError as error:
        cause = f"its settings are not ones that this release knows: {error}"
    except (safetensors.SafetensorError, msgspec.DecodeError, RecursionError, KeyError) as error:
        cause = f"it is damaged or cut short: {error}"
    except ValueError as error:
        cause = str(error)
    raise InputError(f"{os.fspath(name)}: cannot load the checkpoint: {cause}")


def read_checkpoint(path: StrPath) -> tuple[ModelCard, dict[str, Tensor]]:
    """Return a model's settings and weights, or raise `InputError` saying what is wrong."""
    return unpack(read_model(path, _is_safetensors), ModelCard, path)


def _header_length(data: bytes) -> int:
    return int.from_bytes(data[:_LENGTH_BYTES], "little")


def _is_safetensors(data: bytes) -> bool:
    return data[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{" and _header_length(data) <= _MAX_HEADER


def _envelope(data: bytes) -> _Envelope:
    if not _is_safetensors(data):
        if data.startswith(_PICKLE_STARTS):
            raise ValueError("it is a pickle or a torch archive, which xrayprep never opens")
        raise ValueError("it is not a safetensors file" if data else "the file is empty")
    header = data[_LENGTH_BYTES : _LENGTH_BYTES + _header_length(data)]
    metadata = msgspec.json.decode(header, type=_Header).metadata or {}
    if _KEY not in metadata:
        raise ValueError("it is a safetensors file, but xrayprep did not write it")
    return msgspec.json.decode(metadata[_KEY], type=_Envelope)


def _digest(text: bytes, tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128(text)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
