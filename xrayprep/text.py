"""Reading label files and other text, and showing text that users wrote."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TypeVar

import msgspec

from xrayprep import limits
from xrayprep.errors import FileError
from xrayprep.findings import finding

T = TypeVar("T")


def malformed(path: Path, message: str) -> FileError:
    """Return the error for a label file that cannot be used."""
    return FileError(finding("label-malformed", path, message))


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, whatever the locale.

    Args:
        path: A Unicode file, with or without a byte-order mark.
        encoding: The code page of files that are not Unicode. LabelMe changed to UTF-8 in 4.5.2,
            so one folder can hold both kinds.

    Raises:
        FileError: It cannot be read, or is past the size limit.
    """
    try:
        if path.stat().st_size > limits.MAX_LABEL_BYTES:
            raise malformed(path, f"it is past the limit of {limits.MAX_LABEL_BYTES:,} bytes")
        data = path.read_bytes()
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


def parse_json(text: str, path: Path, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode JSON, naming the file in any failure."""
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise malformed(path, f"unexpected content: {error}") from error
    except (msgspec.DecodeError, UnicodeError) as error:
        raise malformed(path, _located(str(error), text)) from error
    except RecursionError as error:
        raise malformed(path, "its JSON is nested too deeply") from error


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
