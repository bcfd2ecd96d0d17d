"""Encoding images: upright, black as zero, with the recipe that enhanced them inside."""

from __future__ import annotations

import io
import struct
import zlib
from typing import Any

import msgspec
import numpy as np

from xrayprep.images.header import RECIPE_PREFIX
from xrayprep.images.pixels import Pixels

JPEG_QUALITY = 95
_JPEG_MAX_SIDE = 65_500
_PNG_HEADER_END = 33


def encode_image(
    pixels: Pixels,
    suffix: str,
    *,
    recipe: dict[str, Any] | None = None,
    quality: int = JPEG_QUALITY,
) -> bytes:
    """Return the bytes of a `.tif`, `.png` or `.jpg` file.

    Args:
        pixels: Grey or RGB. TIFF takes any type, PNG 8 or 16 unsigned bits, and JPEG 8.
        suffix: The file name's ending, in any case.
        recipe: Enhancement settings, stored as the file's comment.
        quality: JPEG quality, 1 to 100.

    Raises:
        ValueError: The format cannot hold these pixels. Depth is never cut to fit.
    """
    comment = (
        RECIPE_PREFIX.encode() + msgspec.json.encode(recipe, order="sorted") if recipe else b""
    )
    match suffix.lower():
        case ".tif" | ".tiff":
            return _tiff(pixels, comment)
        case ".png" if pixels.dtype in (np.uint8, np.uint16):
            return _png(pixels, comment)
        case ".jpg" | ".jpeg" if pixels.dtype == np.uint8:
            return _jpeg(pixels, comment, quality)
    raise ValueError(f"{pixels.dtype} pixels cannot be saved as {suffix}")


def _tiff(pixels: Pixels, comment: bytes) -> bytes:
    import tifffile

    file = io.BytesIO()
    photometric = "minisblack" if pixels.ndim == 2 else "rgb"
    tifffile.imwrite(
        file,
        pixels,
        photometric=photometric,
        description=comment,
        metadata=None,
        software="xrayprep",
    )
    return file.getvalue()


def _opencv(suffix: str, pixels: Pixels, *, quality: int | None = None) -> memoryview:
    import cv2

    settings = () if quality is None else (cv2.IMWRITE_JPEG_QUALITY, quality)
    ordered = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    done, data = cv2.imencode(suffix, ordered, settings)
    if not done:
        raise ValueError(f"the image cannot be encoded as {suffix}")
    return data.reshape(-1).data


def _png(pixels: Pixels, comment: bytes) -> bytes:
    data = _opencv(".png", pixels)
    chunk = b""
    if comment:
        body = b"tEXt" + RECIPE_PREFIX.rstrip(":").encode() + b"\0" + comment
        chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return b"".join((data[:_PNG_HEADER_END], chunk, data[_PNG_HEADER_END:]))


def _jpeg(pixels: Pixels, comment: bytes, quality: int) -> bytes:
    if max(pixels.shape) > _JPEG_MAX_SIDE:
        raise ValueError(f"JPEG holds at most {_JPEG_MAX_SIDE:,} pixels a side; use --format tif")
    data = _opencv(".jpg", pixels, quality=quality)
    # JFIF must be the first segment, so the comment goes second.
    after_jfif = 4 + int.from_bytes(data[4:6])
    segment = b"\xff\xfe" + struct.pack(">H", len(comment) + 2) + comment if comment else b""
    return b"".join((data[:after_jfif], segment, data[after_jfif:]))
