"""The usual radiograph: a TIFF of one grey page in strips, read without tifffile.

tifffile's import and its time over each header are a good part of a conversion, as
`benchmarks/shortcuts.py` shows. Any file that holds something unusual or wrong is left to it.
"""

from __future__ import annotations

import io
import operator
import struct
from typing import BinaryIO, NamedTuple

import numpy as np

from xrayprep.images.header import Header, Page, check_size, parse_notes
from xrayprep.images.pixels import Pixels

_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ASCII = 2
_INTEGERS = {3: "H", 4: "I"}
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _DESCRIPTION = 256, 257, 258, 259, 262, 270
_OFFSETS, _ROWS_PER_STRIP, _COUNTS, _PREDICTOR, _SAMPLE_FORMAT = 273, 278, 279, 317, 339
_ALLOWED = {
    254: (0,),  # Neither a thumbnail nor a mask.
    _COMPRESSION: (1, 5, 8, 32773, 32946),  # None, LZW, Deflate or PackBits.
    _PHOTOMETRIC: (0, 1),  # White or black is zero.
    266: (1,),  # The usual bit order.
    274: (1,),  # Upright.
    277: (1,),  # One sample per pixel.
    284: (1,),  # One plane.
    _PREDICTOR: (1, 2),
}
_NUMBERS = {_WIDTH, _HEIGHT, _BITS, _ROWS_PER_STRIP, _SAMPLE_FORMAT, *_ALLOWED}
_REMARKS = {269, 271, 272, 280, 281, 282, 283, 285, 296, 297, 305, 306, 315, 316, 33432}
"""Names, dates, resolutions and the like, which do not bear on the pixels."""

_TYPES = {(1, 8): "u1", (1, 16): "u2", (1, 32): "u4", (2, 16): "i2", (2, 32): "i4", (3, 32): "f4"}
"""By sample format and bits."""


class _Layout(NamedTuple):
    header: Header
    dtype: str
    start: int | None
    """Where the pixels begin, if they are stored just as an array holds them."""


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file without decoding it."""
    if layout := _inspect(file):
        return layout.header
    from xrayprep.images import tiff

    file.seek(0)
    return tiff.read_header(file, page)


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the pixels, larger being brighter."""
    layout = _inspect(io.BytesIO(data))
    if layout and layout.start is not None:
        shape = layout.header.height, layout.header.width
        return layout.header, np.ndarray(shape, layout.dtype, data, layout.start)
    from xrayprep.images import tiff

    return tiff.decode(data, page, grey=grey)


def _inspect(file: BinaryIO) -> _Layout | None:
    try:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        order = _ORDERS[file.read(4)]
        numbers, lists, description = _directory(file, order, size)
        width, height, bits = numbers[_WIDTH], numbers[_HEIGHT], numbers[_BITS]
        inverted = numbers[_PHOTOMETRIC] == 0
        dtype = order + _TYPES[numbers.get(_SAMPLE_FORMAT, 1), bits]
        offsets, counts = lists[_OFFSETS], lists[_COUNTS]
        strips = -(-height // numbers.get(_ROWS_PER_STRIP, height))
    except (KeyError, ValueError, ZeroDivisionError, struct.error):
        return None
    ends = tuple(map(operator.add, offsets, counts))
    if not (len(offsets) == len(counts) == strips > 0 and all(offsets) and max(ends) <= size):
        return None
    # ImageJ, tifffile and OME describe stacks there; tifffile gives a single picture's shape too.
    single = b'{"shape": [%d, %d]}' % (height, width)
    if description.startswith((b"ImageJ", b"{", b"shape=", b"<")) and description != single:
        return None
    check_size(width, height)
    as_array = (
        numbers.get(_COMPRESSION, 1) == numbers.get(_PREDICTOR, 1) == 1
        and order == "<"
        and not inverted
        and ends[:-1] == offsets[1:]
        and sum(counts) == width * height * bits // 8
        and offsets[0] % (bits // 8) == 0
    )
    notes, lzw = parse_notes(description), numbers.get(_COMPRESSION) == 5
    header = Header("tiff", width, height, bits, inverted=inverted, needs_codec=lzw, **notes)
    return _Layout(header, dtype, offsets[0] if as_array else None)


def _directory(
    file: BinaryIO, order: str, size: int
) -> tuple[dict[int, int], dict[int, tuple[int, ...]], bytes]:
    """Return the only directory's numbers and lists by tag, and its description.

    Raises:
        ValueError: It is not the only one, or holds an unusual tag or value.
        KeyError: A tag has an unusual type.
        struct.error: The file is cut short.
    """

    def content(field: bytes, length: int) -> bytes:
        if length <= len(field):
            return field[:length]
        (offset,) = struct.unpack(order + "I", field)
        if offset < 8 or offset + length > size:
            raise ValueError
        file.seek(offset)
        return file.read(length)

    file.seek(struct.unpack(order + "I", file.read(4))[0])
    entries = file.read(12 * struct.unpack(order + "H", file.read(2))[0])
    if file.read(4) != bytes(4):
        raise ValueError
    numbers: dict[int, int] = {}
    lists: dict[int, tuple[int, ...]] = {}
    description = b""
    for tag, kind, count, field in struct.iter_unpack(order + "HHI4s", entries):
        if tag in _NUMBERS and count == 1 and tag not in numbers:
            (numbers[tag],) = struct.unpack_from(order + _INTEGERS[kind], field)
            if tag in _ALLOWED and numbers[tag] not in _ALLOWED[tag]:
                raise ValueError
        elif tag in (_OFFSETS, _COUNTS) and tag not in lists:
            form = f"{order}{count}{_INTEGERS[kind]}"
            lists[tag] = struct.unpack(form, content(field, struct.calcsize(form)))
        elif tag == _DESCRIPTION and kind == _ASCII and not description:
            description = content(field, count).rstrip(b"\0")
        elif tag not in _REMARKS:
            raise ValueError
    return numbers, lists, description
