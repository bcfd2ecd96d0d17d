"""Reading a part's images from a request, within bounds of size, number and time."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncGenerator

from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from xrayprep_detector.inspection.station import Upload

MAX_IMAGES = 64
MAX_NAME = 255
MAX_SECONDS = 120
"""For a request to arrive. One that stalls must not keep its place in the queue."""

_HOW = "send multipart/form-data with each file in a field `images`: curl -F images=@a.tif"


class _Parser(MultiPartParser):
    # Starlette would write every chunk to a temporary file, each on another thread.
    spool_max_size = sys.maxsize
    # It also drops a last file that was cut short, and says nothing.
    whole = False

    def on_end(self) -> None:
        self.whole = True


async def read_upload(request: Request, max_megabytes: int) -> tuple[str | None, list[Upload]]:
    """Return the part's name, if there is one, and its images, or raise `HTTPException`."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, _HOW)
    parser = _Parser(request.headers, _chunks(request, max_megabytes), max_files=MAX_IMAGES)
    try:
        async with asyncio.timeout(MAX_SECONDS):
            form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"cannot read the request: {error.message}") from None
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the request was not whole after {MAX_SECONDS} s") from None
    try:
        if not parser.whole:
            raise HTTPException(400, "cannot read the request: it ends before its last boundary")
        return _upload(form)
    finally:
        await form.close()


async def _chunks(request: Request, max_megabytes: int) -> AsyncGenerator[bytes]:
    def check(size: int) -> None:
        if size > max_megabytes * 2**20:
            raise HTTPException(413, f"the request is over {max_megabytes} MB; see --max-request")

    check(int(request.headers.get("content-length", 0)))
    size = 0
    async for chunk in request.stream():
        check(size := size + len(chunk))
        yield chunk


def _upload(form: FormData) -> tuple[str | None, list[Upload]]:
    images, parts = [], []
    for field, value in form.multi_items():
        if field == "images" and isinstance(value, UploadFile):
            images.append(Upload(value.filename or "", value.file.read()))
        elif field == "part" and isinstance(value, str) and not parts:
            parts.append(value.strip())
        else:  # It may be a view, and the part must not pass without it.
            raise HTTPException(400, f"cannot use the field {field[:MAX_NAME]!r}; {_HOW}")
    if not images:
        raise HTTPException(400, f"there is no image; {_HOW}")
    if any(len(name) > MAX_NAME for name in (*parts, *(name for name, _ in images))):
        raise HTTPException(400, f"a name is longer than {MAX_NAME} characters")
    return next(filter(None, parts), None), images
