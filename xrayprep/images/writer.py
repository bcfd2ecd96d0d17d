"""Encoding images: upright, black as zero, with the recipe that enhanced them inside."""

from __future__ import annotations

import io
import posixpath
import struct
import zlib
from typing import Unpack

import numpy as np

from xrayprep.images.header import DICOM_SUFFIXES, RECIPE_PREFIX, Header, Notes, format_notes
from xrayprep.images.pixels import Pixels

JPEG_QUALITY = 95
_JPEG_MAX_SIDE = 65_500
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER_END = 33
_PNG_CHUNK_BYTES = 2**20
_PNG_RGB = 2
_PNG_FILTER_UP = 2
_SUFFIXES = {
    "tiff": (".tif", ".tiff"),
    "png": (".png",),
    "jpeg": (".jpg", ".jpeg"),
    "bmp": (".bmp",),
    "webp": (".webp",),
}
"""The endings under which label tools and trainers look for each format."""


def can_copy(header: Header, name: str, labels: str | None) -> bool:
    """Return whether a file's own bytes show our picture to the tools of a label format."""
    suffix = posixpath.splitext(name)[1].lower()
    if header.format == "dicom":  # It keeps its tags where no label tool has to open it.
        as_stored = header.pages == 1 and not header.correction
        return as_stored and labels in (None, "coco") and suffix in DICOM_SUFFIXES
    return header.plain and suffix in _SUFFIXES[header.format] and not _refused(header, labels)


def suffix_to_write(header: Header, name: str, labels: str | None = None) -> str:
    """Return the ending under which an image is encoded again with its depth kept."""
    kind = header.format
    if kind in ("dicom", "raw") or _refused(header, labels):
        kind = "tiff"
    elif kind not in ("tiff", "jpeg"):
        kind = "png"
    own = posixpath.splitext(name)[1]
    return own if own.lower() in _SUFFIXES[kind] else _SUFFIXES[kind][0]


def _refused(header: Header, labels: str | None) -> bool:
    """LabelMe opens more than 8 bits only in a TIFF, and then through tifffile alone."""
    return (
        labels == "labelme" and header.bits > 8 and (header.format != "tiff" or header.needs_codec)
    )


def encode_image(
    pixels: Pixels,
    suffix: str,
    *,
    quality: int = JPEG_QUALITY,
    **notes: Unpack[Notes],
) -> bytes:
    """Return the bytes of a `.tif`, `.png` or `.jpg` file.

    Args:
        pixels: Grey or RGB. TIFF takes any type, PNG 8 or 16 unsigned bits, and JPEG 8.
        suffix: The file name's ending, in any case.
        quality: JPEG quality, 1 to 100.
        **notes: `recipe`, `negative` and `corrected`, as in `Header`; stored as the file's comment.

    Raises:
        ValueError: The format cannot hold these pixels. Depth is never cut to fit.
    """
    comment = format_notes(notes)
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
    colour = pixels.shape[2:] == (3,) and pixels.dtype == np.uint8
    data = _colour_png(pixels) if colour else _opencv(".png", pixels)
    keyword = RECIPE_PREFIX.rstrip(":").encode()
    text = _png_chunk(b"tEXt", keyword + b"\0" + comment) if comment else b""
    return b"".join((data[:_PNG_HEADER_END], text, data[_PNG_HEADER_END:]))


def _colour_png(pixels: Pixels) -> memoryview:
    """Encode 8-bit RGB with libdeflate.

    On a grey picture with coloured marks, the PNG writers of OpenCV, Pillow and imagecodecs take
    three times as long or more.
    """
    import imagecodecs

    height, width, _ = pixels.shape
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + 3 * width), np.uint8)
    filtered[:, 0] = _PNG_FILTER_UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = _png_chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, _PNG_RGB, 0, 0, 0))
    stream = imagecodecs.deflate_encode(filtered.tobytes(), level=1)
    starts = range(0, len(stream), _PNG_CHUNK_BYTES)
    body = (_png_chunk(b"IDAT", stream[start : start + _PNG_CHUNK_BYTES]) for start in starts)
    return memoryview(b"".join((_PNG_SIGNATURE, header, *body, _png_chunk(b"IEND", b""))))


def _png_chunk(kind: bytes, content: bytes | bytearray) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(kind))
    return b"".join((len(content).to_bytes(4), kind, content, checksum.to_bytes(4)))


def _jpeg(pixels: Pixels, comment: bytes, quality: int) -> bytes:
    if max(pixels.shape) > _JPEG_MAX_SIDE:
        raise ValueError(f"JPEG holds at most {_JPEG_MAX_SIDE:,} pixels a side; use --format tif")
    data = _opencv(".jpg", pixels, quality=quality)
    # JFIF must be the first segment, so the comment goes second.
    after_jfif = 4 + int.from_bytes(data[4:6])
    segment = b"\xff\xfe" + struct.pack(">H", len(comment) + 2) + comment if comment else b""
    return b"".join((data[:after_jfif], segment, data[after_jfif:]))
