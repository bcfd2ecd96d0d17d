"""From a file to its stored picture, through the codec that its content calls for."""

from __future__ import annotations

import functools
import importlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, Protocol, cast

import numpy as np

from xrayprep import limits
from xrayprep.errors import FileError, install_advice
from xrayprep.findings import finding
from xrayprep.images.header import RAW_SUFFIXES, Header, Page
from xrayprep.images.pixels import Pixels, drop_channels, upright
from xrayprep.images.raw import parse_layout
from xrayprep.images.signatures import START_BYTES, format_of, why_unread
from xrayprep.text import StrPath

_MODULES = {"dicom": "dicom", "tiff": "plain_tiff"}


class _Codec(Protocol):
    def read_header(self, file: BinaryIO, page: Page) -> Header: ...

    def decode(self, data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]: ...


def read_bytes(path: StrPath) -> bytes:
    """Return an image file's bytes."""
    with blaming(path), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limits.MAX_IMAGE_BYTES:
            raise ValueError(f"it is past the limit of {limits.MAX_IMAGE_BYTES:,} bytes")
        return file.readall()


def stored_header(path: StrPath, data: bytes | None, page: Page, raw: str | None) -> Header:
    """Return the header of the file, or of `data` under its name."""
    size = io.DEFAULT_BUFFER_SIZE  # Without one, `open` asks whether the file is a terminal.
    with blaming(path), open(path, "rb", size) if data is None else io.BytesIO(data) as file:
        codec = _codec(file.read(START_BYTES), path, raw)
        file.seek(0)
        return codec.read_header(file, page)


def stored_image(
    data: bytes, name: StrPath, page: Page, raw: str | None, *, grey: bool
) -> tuple[Header, Pixels]:
    """Return the header and the upright pixels, in this machine's byte order."""
    with blaming(name):
        header, pixels = _codec(data[:START_BYTES], name, raw).decode(data, page, grey=grey)
        pixels = drop_channels(pixels, grey=grey)
        if header.turned:
            pixels = upright(pixels, header.orientation)
        dtype = pixels.dtype.newbyteorder("=")
        return header, np.require(pixels, np.float32 if dtype == np.float16 else dtype, ("C", "A"))


def _codec(start: bytes, name: StrPath, raw: str | None) -> _Codec:
    if not start:
        raise ValueError("the file is empty")
    kind = format_of(start)
    # A frame's first pixels may spell a short signature by chance.
    if raw and (kind is None or (kind != "dicom" and str(name).lower().endswith(RAW_SUFFIXES))):
        return parse_layout(raw)
    if kind is None:
        known = "it is not a TIFF, PNG, JPEG, BMP, WebP, PGM or DICOM file"
        raise ValueError(why_unread(name) or known)
    return _module_for(kind)


@functools.cache
def _module_for(kind: str) -> _Codec:
    module = f"xrayprep.images.{_MODULES.get(kind, 'common')}"
    try:
        return cast(_Codec, importlib.import_module(module))
    except ImportError as error:
        if kind != "dicom":
            raise
        raise ValueError(f"DICOM needs the `dicom` extra: {install_advice('dicom')}") from error


@contextmanager
def blaming(path: StrPath) -> Iterator[None]:
    """Name the file in whatever a decoder raises; on damaged data that can be any exception."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileError(finding("image-missing", path, "the file does not exist")) from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        message = f"cannot read the image: {' '.join(cause.split())}"
        raise FileError(finding("image-unreadable", path, message)) from error
