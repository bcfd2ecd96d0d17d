"""JPEG, PNG, BMP and WebP: Pillow reads all but plain headers, and strict decoders the pixels."""

from __future__ import annotations

import importlib
import io
import re
import threading
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from xrayprep.images import plain_headers
from xrayprep.images.header import RECIPE_PREFIX, Header, Page, check_size, parse_notes
from xrayprep.images.pixels import Pixels
from xrayprep.images.plain_headers import Opened
from xrayprep.images.signatures import format_of

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_PLUGINS = {"jpeg": "Jpeg", "png": "Png", "bmp": "Bmp", "webp": "WebP"}
_PLAIN = {"jpeg": plain_headers.jpeg, "png": plain_headers.png}
_ENDINGS = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82"}
_PNG_DEPTH_OFFSET = 24
_WEBP_SIDES = (24, 27)
_LIMIT_LIFTED = threading.Lock()
_JPEG_DAMAGE = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file, decoding it only if its ending suggests that it was cut short."""
    header, _ = _open(file)
    ending = _ENDINGS.get(header.format, b"")
    file.seek(-len(ending), io.SEEK_END)
    if not ending or file.read() != ending:
        file.seek(0)
        decode(file.read(), page, grey=True)
    return header


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the pixels as stored."""
    header, channels = _open(io.BytesIO(data))
    if header.format == "png":
        import imagecodecs  # Pillow would cut 16-bit colour to 8 bits.

        return header, np.asarray(imagecodecs.png_decode(data))
    if header.format == "jpeg" and channels < 4:
        import simplejpeg  # Other decoders fill a damaged stream with grey and say nothing.

        space = "GRAY" if grey or channels == 1 else "RGB"
        try:
            return header, simplejpeg.decode_jpeg(data, space)
        except ValueError as error:
            # Cameras pad and mislabel sound streams, which Pillow accepts.
            if _JPEG_DAMAGE.search(str(error)):
                raise
    picture = _picture(io.BytesIO(data), header.format)
    return header, np.asarray(picture if picture.mode == "L" else picture.convert("RGB"))


def _picture(file: BinaryIO, kind: str) -> ImageFile:
    from PIL import Image

    plugin = importlib.import_module(f"PIL.{_PLUGINS[kind]}ImagePlugin")
    # Pillow's pixel limit is below ours, and is the whole process's, so it is put back.
    with _LIMIT_LIFTED:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            picture: ImageFile = getattr(plugin, f"{_PLUGINS[kind]}ImageFile")(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    return picture


def _open(file: BinaryIO) -> Opened:
    start = file.read(32)
    file.seek(0)
    kind = format_of(start)
    assert kind is not None
    if kind in _PLAIN and (plain := _PLAIN[kind](file)):
        return plain
    if kind == "webp" and start[12:16] == b"VP8X":  # Opening it would take memory for its canvas.
        check_size(*(int.from_bytes(start[at : at + 3], "little") + 1 for at in _WEBP_SIDES))
    file.seek(0)
    picture = _picture(file, kind)
    width, height = picture.size
    check_size(width, height)
    if getattr(picture, "n_frames", 1) > 1:
        raise ValueError("it is an animation; save each frame as a file")
    orientation = _orientation(picture.info.get("exif"))
    if orientation >= 5:
        width, height = height, width
    comment = picture.info.get("comment") or picture.info.get(RECIPE_PREFIX.rstrip(":"))
    header = Header(
        kind,
        width,
        height,
        bits=max(8, start[_PNG_DEPTH_OFFSET]) if kind == "png" else 8,
        orientation=orientation,
        turned=orientation > 1,
        **parse_notes(comment),
    )
    return Opened(header, len(picture.getbands()))


def _orientation(block: bytes | None) -> int:
    if not block:
        return 1
    from PIL import ExifTags, Image

    exif = Image.Exif()
    try:
        exif.load(block)
        tag = exif.get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, OSError):
        return 1  # Viewers, LabelMe among them, show such a file unturned.
    return int(tag) if tag in range(1, 9) else 1
