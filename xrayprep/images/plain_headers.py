"""The headers of JPEG and PNG files that hold nothing but a picture, read without Pillow.

For a small image, Pillow takes as long over the header as decoding takes. Any file that holds
something more, or something wrong, is left to it.
"""

from __future__ import annotations

import io
import struct
import zlib
from typing import BinaryIO, NamedTuple

from xrayprep.images.header import RECIPE_PREFIX, Header, check_size, parse_notes

_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_TABLES = (0xFFC4, 0xFFDB, 0xFFDD)
_JFIF, _COMMENT, _SCAN = 0xFFE0, 0xFFFE, 0xFFDA
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_PNG_REMARKS = (b"bKGD", b"cHRM", b"gAMA", b"pHYs", b"sBIT", b"sRGB", b"tIME")
_PNG_RECIPE = b"tEXt" + RECIPE_PREFIX.rstrip(":").encode() + b"\0"
_LONGEST_CHUNK = 2**16


class Opened(NamedTuple):
    """A header, and how many channels the file stores."""

    header: Header
    channels: int


def jpeg(file: BinaryIO) -> Opened | None:
    """Describe a JPEG file, if it is a plain one."""
    file.seek(2)
    frame = comment = b""
    while len(start := file.read(4)) == 4:
        marker, length = struct.unpack(">HH", start)
        if marker == _SCAN and len(frame) >= 6:
            bits, height, width, channels = struct.unpack_from(">BHHB", frame)
            if bits == 8 and channels in (1, 3):
                return _opened("jpeg", width, height, bits, comment, channels)
        if length < 2:
            break
        if marker in _FRAMES and not frame:
            frame = file.read(length - 2)
        elif marker == _COMMENT:
            comment = file.read(length - 2)
        elif marker == _JFIF or marker in _TABLES:
            file.seek(length - 2, io.SEEK_CUR)
        else:
            break
    return None


def png(file: BinaryIO) -> Opened | None:
    """Describe a PNG file, if it is a plain one."""
    start = file.read(33)
    if len(start) < 33 or not start.startswith(_PNG_START) or not _is_whole(start[12:]):
        return None
    width, height, bits, colours = struct.unpack_from(">IIBB", start, len(_PNG_START))
    channels = {0: 1, 2: 3, 4: 2, 6: 4}.get(colours)
    comment = b""
    while channels and bits in (8, 16) and len(start := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", start)
        if name == b"IDAT":
            return _opened("png", width, height, bits, comment, channels)
        if length > _LONGEST_CHUNK or not _is_whole(chunk := name + file.read(length + 4)):
            break
        if chunk.startswith(_PNG_RECIPE):
            comment = chunk[len(_PNG_RECIPE) : -4]
        elif name not in _PNG_REMARKS:
            break
    return None


def _is_whole(chunk: bytes) -> bool:
    return zlib.crc32(chunk[:-4]) == int.from_bytes(chunk[-4:])


def _opened(kind: str, width: int, height: int, bits: int, comment: bytes, channels: int) -> Opened:
    check_size(width, height)
    return Opened(Header(kind, width, height, bits, **parse_notes(comment)), channels)
