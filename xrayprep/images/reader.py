"""Reading any supported image, recognised by its content."""

from __future__ import annotations

import importlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple, Protocol, cast

import numpy as np

from xrayprep import limits
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.images import common, plain_tiff
from xrayprep.images.header import Header, Page
from xrayprep.images.pixels import Pixels, drop_channels, upright
from xrayprep.memory import keep_freed_memory
from xrayprep.text import StrPath

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DICOM_MARK = slice(128, 132)


class Image(NamedTuple):
    """Pixels at their stored depth, larger being brighter, and the file's header."""

    pixels: Pixels
    header: Header


class _Codec(Protocol):
    def read_header(self, file: BinaryIO, page: Page) -> Header: ...

    def decode(self, data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]: ...


def read_image(path: StrPath, *, grey: bool = False, page: Page = None) -> Image:
    """Read a TIFF, PNG, JPEG, BMP, WebP or DICOM file at full depth.

    White-is-zero files are inverted at every depth. Orientation tags are obeyed as LabelMe
    obeys them: always, except in TIFFs of more than 8 bits.

    Args:
        path: The file.
        grey: Reduce colour to its luma. Grey stored as RGB is always one channel.
        page: The page of a stack, or `"mean"`. Without it a stack is refused.

    Raises:
        FileError: The file is missing, damaged, unsupported or past the size limit.
    """
    pixels, header = decode_image(read_bytes(path), path, grey=grey, page=page)
    return Image(np.require(pixels, requirements="W"), header)


def decode_image(data: bytes, name: StrPath, *, grey: bool = False, page: Page = None) -> Image:
    """Like `read_image`, from a file's bytes. The pixels may be a read-only view of them."""
    keep_freed_memory()
    with _blaming(name):
        header, pixels = _codec(data[: _DICOM_MARK.stop]).decode(data, page, grey=grey)
        pixels = drop_channels(pixels, grey=grey)
        if header.turned:
            pixels = upright(pixels, header.orientation)
        return Image(np.ascontiguousarray(pixels), header)


def read_header(path: StrPath, *, page: Page = None, data: bytes | None = None) -> Header:
    """Return the size, depth and tags of the file, or of `data` under its name."""
    with _blaming(path), open(path, "rb") if data is None else io.BytesIO(data) as file:
        codec = _codec(file.read(_DICOM_MARK.stop))
        file.seek(0)
        return codec.read_header(file, page)


def read_bytes(path: StrPath) -> bytes:
    """Return an image file's bytes."""
    with _blaming(path), open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > limits.MAX_IMAGE_BYTES:
            raise ValueError(f"it is past the limit of {limits.MAX_IMAGE_BYTES:,} bytes")
        return file.readall()


def _codec(start: bytes) -> _Codec:
    if not start:
        raise ValueError("the file is empty")
    if start[_DICOM_MARK] == b"DICM":
        try:
            return cast(_Codec, importlib.import_module("xrayprep.images.dicom"))
        except ImportError as error:
            advice = (
                'DICOM needs the `dicom` extra: run pip install ".[dicom]" in the source folder'
            )
            raise ValueError(advice) from error
    if start.startswith(_TIFF_STARTS):
        return plain_tiff
    if common.kind_of(start) is None:
        raise ValueError("it is not a TIFF, PNG, JPEG, BMP, WebP or DICOM file")
    return common


@contextmanager
def _blaming(path: StrPath) -> Iterator[None]:
    """Name the file in whatever a decoder raises; on damaged data that can be any exception."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileError(finding("image-missing", path, "the file does not exist")) from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        message = f"cannot read the image: {' '.join(cause.split())}"
        raise FileError(finding("image-unreadable", path, message)) from error
