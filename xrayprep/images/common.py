"""JPEG, PNG, BMP, WebP and PGM: Pillow reads the headers, and strict decoders the pixels."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import re
import struct
import threading
import zlib
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from xrayprep.images.header import RECIPE_PREFIX, Header, Page, check_size, parse_notes
from xrayprep.images.pixels import Pixels
from xrayprep.images.signatures import START_BYTES, format_of

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_PLUGINS = {"jpeg": "Jpeg", "png": "Png", "bmp": "Bmp", "webp": "WebP", "pnm": "Ppm"}
_ENDINGS = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
_PNG_DEPTH_OFFSET = 24
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PLAIN_IHDR = re.compile(rb"IHDR.{8}[\x08\x10][\0\2\4\6]\0\0[\0\1]", re.DOTALL)
"""8 or 16 bits, without a palette."""
_PNG_REMARKS = (b"pHYs", b"gAMA", b"sRGB", b"cHRM", b"tIME", b"tEXtSoftware\0", b"tEXtxrayprep\0")
_WEBP_SIDES = (24, 27)
_ORIENTATION_TAG = 274
_EXIF_KEYS = ("exif", "Raw profile type exif")
_LONGEST_EXIF = 2**16
_LIMIT_LIFTED = threading.Lock()
_FRAMES, _COMMENT, _SCAN = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFFE, 0xFFDA
_JFIF_AND_TABLES = (0xFFE0, 0xFFC4, 0xFFDB, 0xFFDD)
_JPEG_DAMAGE = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file, decoding it only if its ending suggests that it was cut short."""
    header = _plain_png(file) or (_plain_jpeg(file) or _open(file))[0]
    ending = _ENDINGS.get(header.format, b"")
    file.seek(-len(ending), io.SEEK_END)
    if not ending or file.read() != ending:
        file.seek(0)
        decode(file.read(), page, grey=True)
    return header


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the pixels as stored."""
    if plain_png := _plain_png(io.BytesIO(data)):
        return plain_png, _png_pixels(data)
    if plain := _plain_jpeg(io.BytesIO(data)):
        import simplejpeg

        header, channels = plain
        with contextlib.suppress(ValueError):  # It is tried again below, and judged there.
            return header, simplejpeg.decode_jpeg(data, "GRAY" if grey or channels == 1 else "RGB")
    header, picture = _open(io.BytesIO(data))
    if header.format == "png":
        return header, _png_pixels(data)
    if header.format == "pnm":
        # Pillow would stretch 12-bit values to 16, and OpenCV refuses sound text files.
        start, dtype = picture.tile[0].offset, f">u{header.bits // 8}"
        shape = picture.height, picture.width, len(picture.getbands())
        if data.startswith((b"P2", b"P3")):
            values = np.fromstring(data[start:], np.uint16, sep=" ").astype(dtype)
        else:
            values = np.frombuffer(data[start:], dtype, (len(data) - start) * 8 // header.bits)
        if values.size < math.prod(shape):
            raise ValueError("it is cut short")
        return header, values[: math.prod(shape)].reshape(shape)
    if header.format == "jpeg" and picture.mode != "CMYK":
        import simplejpeg  # Other decoders fill a damaged stream with grey and say nothing.

        space = "GRAY" if grey or picture.mode == "L" else "RGB"
        try:
            return header, simplejpeg.decode_jpeg(data, space)
        except ValueError as error:
            # Cameras pad and mislabel sound streams, which Pillow accepts.
            if _JPEG_DAMAGE.search(str(error)):
                raise
    return header, np.asarray(picture if picture.mode == "L" else picture.convert("RGB"))


def _png_pixels(data: bytes) -> Pixels:
    import imagecodecs  # Pillow would cut 16-bit colour to 8 bits.

    return np.asarray(imagecodecs.png_decode(data))


def _plain_png(file: BinaryIO) -> Header | None:
    """Return the header of a PNG file without tags, far quicker than Pillow."""
    start = file.read(START_BYTES)
    header, at = None, len(_PNG_SIGNATURE)
    while start.startswith(_PNG_SIGNATURE) and at + 8 <= len(start):
        end = at + 8 + int.from_bytes(start[at : at + 4])
        chunk = start[at + 4 : end]
        if header and chunk.startswith(b"IDAT") and not _exif_follows(file):
            check_size(header.width, header.height)
            return header
        if zlib.crc32(chunk).to_bytes(4) != start[end : end + 4]:
            break
        if not header and _PLAIN_IHDR.fullmatch(chunk):
            header = Header("png", *struct.unpack_from(">IIB", chunk, 4))
        elif not (header and chunk.startswith(_PNG_REMARKS)):
            break
        at = end + 4
    file.seek(0)
    return None


def _exif_follows(file: BinaryIO) -> bool:
    """Return whether a PNG may have a block behind its pixels, which Pillow decodes to find it."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - _LONGEST_EXIF))
    tail = file.read()
    return b"eXIf" in tail or _EXIF_KEYS[1].encode() in tail


def _plain_jpeg(file: BinaryIO) -> tuple[Header, int] | None:
    """Return the header and channels of a JPEG file without tags, far quicker than Pillow."""
    frame = comment = b""
    is_jpeg = file.read(2) == b"\xff\xd8"
    while is_jpeg and len(start := file.read(4)) == 4:
        marker, length = struct.unpack(">HH", start)
        if marker == _SCAN and len(frame) >= 6 and frame[0] == 8 and frame[5] in (1, 3):
            height, width = struct.unpack_from(">HH", frame, 1)
            check_size(width, height)
            return Header("jpeg", width, height, 8, **parse_notes(comment)), frame[5]
        if length < 2 or marker not in (*_FRAMES, _COMMENT, *_JFIF_AND_TABLES):
            break
        content = file.read(length - 2)
        frame = content if marker in _FRAMES else frame
        comment = content if marker == _COMMENT else comment
    file.seek(0)
    return None


def _open(file: BinaryIO) -> tuple[Header, ImageFile]:
    from PIL import Image

    start = file.read(START_BYTES)
    kind = format_of(start)
    assert kind is not None
    if kind == "webp" and start[12:16] == b"VP8X":  # Opening it would take memory for its canvas.
        check_size(*(int.from_bytes(start[at : at + 3], "little") + 1 for at in _WEBP_SIDES))
    file.seek(0)
    plugin = importlib.import_module(f"PIL.{_PLUGINS[kind]}ImagePlugin")
    # Pillow's pixel limit is below ours, and is the whole process's, so it is put back at once.
    with _LIMIT_LIFTED:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            picture: ImageFile = getattr(plugin, f"{_PLUGINS[kind]}ImageFile")(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    width, height = picture.size
    check_size(width, height)
    if getattr(picture, "n_frames", 1) > 1:
        raise ValueError("it is an animation; save each frame as a file")
    bits = 8
    if kind == "png":
        bits = max(bits, start[_PNG_DEPTH_OFFSET])
    elif kind == "pnm":
        file.seek(0)
        bits = 16 if int(file.read(picture.tile[0].offset).split()[-1]) > 255 else 8
    comment = picture.info.get("comment") or picture.info.get(RECIPE_PREFIX.rstrip(":"))
    orientation = _orientation(picture, file)
    if orientation >= 5:
        width, height = height, width
    header = Header(
        kind,
        width,
        height,
        bits,
        orientation=orientation,
        turned=orientation > 1,
        unusual=picture.mode == "CMYK",
        **parse_notes(comment),
    )
    return header, picture


def _orientation(picture: ImageFile, file: BinaryIO) -> int:
    stated = any(key in picture.info for key in _EXIF_KEYS)
    if picture.format == "PNG" and not stated:
        stated = _exif_follows(file)
    try:
        tag = picture.getexif().get(_ORIENTATION_TAG, 1) if stated else 1
    except (SyntaxError, ValueError, OSError):
        return 1  # Viewers, LabelMe among them, show such a file unturned.
    return int(tag) if tag in range(1, 9) else 1
