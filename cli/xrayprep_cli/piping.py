"""Paths on standard input, as they arrive."""

import os
import re
import select
import sys
from collections.abc import Iterator

from xrayprep.errors import InputError

_CHUNK = 1 << 16
_LONGEST_PATH = 1 << 17
_SHOWN = 200
_UTF16 = re.compile(rb"\xff\xfe|\xfe\xff|\x00?(?:[^\x00]\x00){4}")


def piped_paths(null: bool | None = None) -> Iterator[str]:
    """Yield each path as soon as it is ended. What cannot be decoded is kept as lone surrogates.

    Args:
        null: Whether a path ends with NUL or with a line break. By default it ends with NUL once
            there has been one.

    Raises:
        InputError: The input held no path, or is UTF-16 that would be split at NUL.
    """
    rest, ends, seen, overlong = b"", b"\0" if null else rb"[\r\n]", False, False
    while True:
        chunk = _read()
        # Its zero bytes would end a path after each letter, and `.` or `/` is a whole folder.
        if null is not False and not (seen or rest) and _UTF16.match(chunk):
            raise InputError("the paths on standard input are UTF-16; send them as UTF-8")
        if overlong and not (chunk or seen):
            raise InputError("standard input is no list of paths: a line is too long")
        ends = b"\0" if null is None and b"\0" in chunk else ends
        *lines, rest = re.split(ends, rest + chunk) if chunk else (rest, b"")
        for line in (each.removeprefix(b"\xef\xbb\xbf") for each in lines):
            # No file's name has this byte where names are Unicode, so the line gets its error.
            text = line[:_SHOWN] + b"...\xff" if overlong else line
            overlong = False
            if text.replace(b"\0", b"").strip():
                seen = True
                yield text.decode(sys.getfilesystemencoding(), "surrogateescape")
        if len(rest) > _LONGEST_PATH:
            rest, overlong = rest[:_SHOWN], True
        if not chunk:
            break
    if not seen:
        raise InputError("no paths on standard input")


def set_input_aside() -> None:
    """Move a piped standard input to where only `sys.stdin` leads.

    On Windows, loading a library such as SciPy's BLAS looks at the process's standard input, and
    hangs for as long as another thread waits there for the next path.
    """
    if sys.stdin and not sys.stdin.isatty():
        # Closing it on exit would wait for that thread too.
        sys.stdin = open(os.dup(0), closefd=False)  # noqa: SIM115
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)


def _read() -> bytes:
    """Return what has arrived, waiting until something has; at the end, nothing."""
    # Python aborts on exit if another thread is waiting inside the buffered reader.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    while (chunk := stream.read(_CHUNK)) is None:  # The pipe was opened as non-blocking.
        select.select([stream], [], [])
    return bytes(chunk)
