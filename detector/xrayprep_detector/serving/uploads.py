"""Reading a part's images from a request, within bounds of size, number and time.

Starlette's own form reader would write large files to disk, and drops a last file that was cut
short without a word. So this uses the parser beneath it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from xrayprep.errors import FileError
from xrayprep.formats import ReadOptions
from xrayprep_detector.inspection.station import Upload

MAX_IMAGES = 64
MAX_NAME = 255
MAX_SECONDS = 120
"""For a request to arrive. One that stalls must not keep its place in the queue."""

_MB = 2**20
_HOW = "send multipart/form-data with each file in a field `images`: curl -F images=@a.tif"


class Form:
    """What a request holds.

    Attributes:
        part: The part's name, if the client gave one.
        images: Its views.
        whole: The form's last boundary has come.
    """

    def __init__(self) -> None:
        self.part: str | None = None
        self.images: list[Upload] = []
        self.whole = False
        self._header, self._value, self._disposition = bytearray(), bytearray(), b""
        self._pieces: list[bytes] = []

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._header.clear()
        self._value.clear()

    def _end_field(self) -> None:
        _, stated = parse_options_header(self._disposition)
        field, data = stated.get(b"name", b""), b"".join(self._pieces)
        self._disposition, self._pieces = b"", []
        if field == b"images" and b"filename" in stated:
            self.images.append(Upload(_name(stated[b"filename"]), data))
        elif field == b"part" and b"filename" not in stated and self.part is None:
            self.part = _name(data).strip()
        else:  # It may be a view, and the part must not pass without it.
            raise HTTPException(400, f"cannot use the field {_name(field)!r}; {_HOW}")
        if len(self.images) > MAX_IMAGES:
            raise HTTPException(400, f"a part has at most {MAX_IMAGES} images")

    def _end(self) -> None:
        self.whole = True

    def parser(self, boundary: bytes) -> MultipartParser:
        """Return a parser that fills it."""
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._pieces.append(data[start:end]),
                "on_part_end": self._end_field,
                "on_end": self._end,
            },
        )


async def read_form(request: Request, max_megabytes: int) -> Form:
    """Return what a request holds, or raise `HTTPException`."""
    kind, stated = parse_options_header(request.headers.get("content-type"))
    if kind.lower() != b"multipart/form-data" or not stated.get(b"boundary"):
        raise HTTPException(415, _HOW)
    _check_size(int(request.headers.get("content-length", 0)), max_megabytes)
    form, size = Form(), 0
    try:
        parser = form.parser(stated[b"boundary"])
        async with asyncio.timeout(MAX_SECONDS):
            async for chunk in request.stream():
                _check_size(size := size + len(chunk), max_megabytes)
                parser.write(chunk)
    except FormParserError as error:
        raise HTTPException(400, f"cannot read the request: {error}") from None
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the request was not whole after {MAX_SECONDS} s") from None
    if not form.whole:
        raise HTTPException(400, "cannot read the request: it ends before its last boundary")
    if not form.images:
        raise HTTPException(400, f"there is no image; {_HOW}")
    return form


def check_unpacked(images: Sequence[Upload], read: ReadOptions, max_megabytes: int) -> None:
    """Raise `HTTPException` if the images would be too large uncompressed. None is decoded."""
    size = 0
    for name, data in images:
        with suppress(FileError):  # The station gives it an answer.
            header = read.header(name, data)
            pages = header.pages if read.page == "mean" else 1
            size += header.width * header.height * pages * max(8, header.bits) // 8
    _check_size(size, max_megabytes, "uncompressed, the images are")


def _check_size(size: int, max_megabytes: int, subject: str = "the request is") -> None:
    if size > max_megabytes * _MB:
        raise HTTPException(413, f"{subject} over {max_megabytes} MB; see --max-request")


def _name(text: bytes) -> str:
    """Return a name. Bytes that are not UTF-8 are spelt out, so that no two names become one."""
    if len(name := text.decode(errors="backslashreplace")) > MAX_NAME:
        raise HTTPException(400, f"a name is longer than {MAX_NAME} characters")
    return name
