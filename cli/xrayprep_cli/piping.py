"""Paths on standard input, as they arrive."""

import os
import re
import select
import sys
from collections.abc import Iterator

from xrayprep.errors import InputError

_CHUNK = 1 << 16
_LONGEST_PATH = 1 << 17
_UTF16 = re.compile(rb"\xff\xfe|\xfe\xff|\x00?(?:[^\x00]\x00){4}")


def piped_paths() -> Iterator[str]:
    """Yield each path as soon as it is ended: by a line break, or by NUL once there has been one.

    Raises:
        InputError: The input held no path, or something that cannot be one.
    """
    rest, ends, seen = b"", rb"[\r\n]", False
    while True:
        chunk = _read()
        # Its zero bytes would end a path after each letter, and `.` or `/` is a whole folder.
        if not (seen or rest) and _UTF16.match(chunk):
            raise InputError("the paths on standard input are UTF-16; send them as UTF-8")
        ends = b"\0" if b"\0" in chunk else ends
        *lines, rest = re.split(ends, rest + chunk) if chunk else (rest, b"")
        for line in (each.removeprefix(b"\xef\xbb\xbf") for each in lines):
            if line.strip():
                seen = True
                yield os.fsdecode(line)
        if len(rest) > _LONGEST_PATH:
            raise InputError("standard input is no list of paths: a line is too long")
        if not chunk:
            break
    if not seen:
        raise InputError("no paths on standard input")


def _read() -> bytes:
    """Return what has arrived, waiting until something has; at the end, nothing."""
    # Python aborts on exit if another thread is waiting inside the buffered reader.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    while (chunk := stream.read(_CHUNK)) is None:  # The pipe was opened as non-blocking.
        select.select([stream], [], [])
    return bytes(chunk)
