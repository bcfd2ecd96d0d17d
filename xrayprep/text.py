"""Reading label files and other text, and showing text that users wrote."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from xrayprep import limits
from xrayprep.errors import FileError, UsageError
from xrayprep.findings import finding

T = TypeVar("T")

StrPath = str | os.PathLike[str]

_TOO_DEEP = "its JSON is nested too deeply"
_CHUNK = 2**16
_SKIPPED_CHUNK = 2**18


def malformed(path: Path, message: str) -> FileError:
    """Return the error for a label file that cannot be used."""
    return FileError(finding("label-malformed", path, message))


def read_text(
    path: Path, encoding: str | None = None, *, abridge: re.Pattern[bytes] | None = None
) -> str:
    """Return a file's text, whatever the locale.

    Args:
        path: A Unicode file, with or without a byte-order mark.
        encoding: The code page of files that are not Unicode. LabelMe changed to UTF-8 in 4.5.2,
            so one folder can hold both kinds.
        abridge: Matches the start of a string that may be huge. Up to the next quote, most of
            that string is passed over without being kept.

    Raises:
        FileError: It cannot be read, or is past the size limit.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size > limits.MAX_LABEL_BYTES:
                raise malformed(path, f"it is past the limit of {limits.MAX_LABEL_BYTES:,} bytes")
            data = _abridged(file, abridge) if abridge and size > _CHUNK else file.readall()
    except OSError as error:
        raise malformed(path, f"cannot read it: {error.strerror}") from error
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if encoding is None:
            advice = "name its code page with --encoding, such as --encoding gbk or cp1252"
            raise malformed(path, f"it is not Unicode text; {advice}") from error
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        raise malformed(path, f"it is neither Unicode nor {encoding}; check --encoding") from error


def _abridged(file: io.FileIO, opening: re.Pattern[bytes]) -> bytes:
    """Return a file's bytes with a long string cut short, reusing one small buffer to pass it."""
    start = file.read(_CHUNK)
    while not (found := opening.search(start)) and (more := file.read(len(start))):
        start += more
    if not found or b'"' in start[found.end() :]:
        return start + file.readall()
    buffer = bytearray(_SKIPPED_CHUNK)
    while count := file.readinto(buffer):
        if (end := buffer.find(b'"', 0, count)) >= 0:
            start += buffer[end:count]
            break
    return start + file.readall()


def parse_json(text: str, path: Path, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode JSON, naming the file in any failure."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise malformed(path, f"unexpected content: {error}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise malformed(path, _located(str(error), text)) from error
    except RecursionError as error:
        raise malformed(path, _TOO_DEEP) from error


def read_toml(path: StrPath) -> dict[str, Any]:
    """Return a file of settings, or raise `UsageError` naming it."""
    import tomllib

    try:
        return tomllib.loads(read_text(Path(path)))
    except FileError as error:
        raise UsageError(str(error)) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{os.fspath(path)}: it is not valid TOML: {error}") from None


def ascii_json(content: object, indent: int | None = None) -> bytes:
    """Return JSON and a line break, in ASCII so that it survives any locale and any file name."""
    plain = msgspec.to_builtins(content, enc_hook=os.fspath)
    return json.dumps(plain, indent=indent).encode() + b"\n"


def check_nesting(carried: Iterable[dict[str, Any] | None], path: Path) -> None:
    """Refuse keys that could be read, but are too deep to be written or sent to a worker."""
    level = [value for keys in carried if keys for value in keys.values()]
    for _ in range(limits.MAX_NESTING + 1):
        if not level or not (level := [each for each in level if isinstance(each, list | dict)]):
            return
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    raise malformed(path, _TOO_DEEP)


def _located(message: str, text: str) -> str:
    """Return a JSON error with its byte offset as a line and the text there, such as `NaN`."""
    if not (found := re.search(r"\(byte (\d+)\)", message)):
        return message if text.strip() else "the file is empty"
    data, offset = text.encode(errors="replace"), int(found[1])
    there = data[offset : offset + 20].decode(errors="ignore").partition("\n")[0]
    line = data.count(b"\n", 0, offset) + 1
    return message.replace(found[0], f"(line {line}, at {there!r})")


def printable(text: str) -> str:
    """Return text with control characters spelt out, so that it cannot drive a terminal or log."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
