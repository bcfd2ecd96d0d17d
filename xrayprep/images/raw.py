"""Frames as a detector writes them: rows of numbers, without a header."""

from __future__ import annotations

import functools
import io
import re
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from xrayprep.errors import UsageError
from xrayprep.images.header import Header, Page, check_size, choose_pages
from xrayprep.images.pixels import Pixels, mean_of

_LAYOUT = re.compile(r"(\d{1,9})[xX×](\d{1,9})(?::([<>=|]?\w*)(?::(\d{1,18}))?)?", re.ASCII)


class RawLayout(NamedTuple):
    """How a file's bytes are frames, one after the other, after `offset` bytes that are skipped."""

    width: int
    height: int
    dtype: np.dtype[Any]
    offset: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}:{self.dtype.str}:{self.offset}"

    @property
    def frame_bytes(self) -> int:
        """The length of one frame."""
        return self.width * self.height * self.dtype.itemsize

    def frames_in(self, size: int) -> int:
        """Return how many frames fill a file of this size, or 0 if no whole number does."""
        count, rest = divmod(size - self.offset, self.frame_bytes)
        return 0 if rest else max(count, 0)

    def read_header(self, file: BinaryIO, page: Page) -> Header:
        """Describe the file without decoding it."""
        size = file.seek(0, io.SEEK_END)
        count = self.frames_in(size)
        # Half the true width also divides the file evenly, so a stack has to be asked for.
        if not count or (count > 1 and page is None):
            needed = self.offset + self.frame_bytes
            stack = f"; if it is a stack of {count} frames, pass --page N or --page mean"
            message = f"it has {size:,} bytes, but --raw {self} needs {needed:,}"
            raise ValueError(message + (stack if count else ""))
        check_size(self.width, self.height, len(choose_pages(count, page)))
        bits = 32 if self.dtype.name == "float16" else 8 * self.dtype.itemsize
        return Header("raw", self.width, self.height, bits, pages=count, raw=str(self))

    def decode(self, data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
        """Return the header and the pixels."""
        header = self.read_header(io.BytesIO(data), page)
        stack = np.ndarray((header.pages, self.height, self.width), self.dtype, data, self.offset)
        pages = choose_pages(header.pages, page)
        return header, mean_of((stack[index] for index in pages), len(pages))


@functools.lru_cache(maxsize=16)
def parse_layout(text: str) -> RawLayout:
    """Return the layout that `WxH[:DTYPE[:OFFSET]]` describes, or raise `UsageError`."""
    match = _LAYOUT.fullmatch(text)
    if not match or not (int(match[1]) and int(match[2])):
        example = "such as 2048x2048 or 3072x2400:>u2:512"
        raise UsageError(f"--raw takes WxH[:DTYPE[:OFFSET]], {example}, not {text!r}")
    try:
        dtype = np.dtype(match[3] or "<u2")
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if dtype.kind not in "uif" or dtype.itemsize > 8:
        raise UsageError(f"--raw takes a number type such as u1, <u2, >i2 or f4, not {match[3]!r}")
    return RawLayout(int(match[1]), int(match[2]), dtype, int(match[4] or 0))
