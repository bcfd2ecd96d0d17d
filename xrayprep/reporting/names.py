"""Paths and other users' text as the page shows them: short, printable and never absolute."""

from __future__ import annotations

import os
import re
from pathlib import Path

from xrayprep.dataset.model import Dataset
from xrayprep.text import printable

_WORD_START = r"""(?<![^\s'"(])"""
_ABSOLUTE_FOLDERS = re.compile(_WORD_START + r"""(?:[A-Za-z]:)?[/\\]+(?:[^/\\\s'"]+[/\\]+)+""")


def shorten(text: str, length: int) -> str:
    """Return printable text of at most `length` characters; names differ at both their ends."""
    text = printable(text)
    return text if len(text) <= length else f"{text[: length // 2 - 1]}…{text[-(length // 2) :]}"


class Paths:
    """Writes paths from the folders that hold datasets, so that a page can be passed around."""

    def __init__(self, *datasets: Dataset) -> None:
        # One may lie inside another.
        bases = sorted({_base(dataset) for dataset in datasets}, reverse=True)
        self._prefix = re.compile(f"{_WORD_START}(?:{'|'.join(map(re.escape, bases))})")

    def name(self, path: str | Path) -> str:
        """Return a relative path, or for a file outside the datasets its name alone."""
        base = self._prefix.match(str(path))
        return Path(str(path)[base.end() :]).as_posix() if base else f"…/{Path(path).name}"

    def within(self, message: str) -> str:
        """Return a message with its paths relative, and the folders of any others left out."""
        return _ABSOLUTE_FOLDERS.sub("…/", self._prefix.sub("", message))


def _base(dataset: Dataset) -> str:
    folders = {str(path.parent) for path in dataset.files}
    if dataset.scanned or not folders:
        folders.add(str(dataset.root))
    try:
        return os.path.join(os.path.commonpath(list(folders)), "")
    except ValueError:  # Several drives.
        return os.path.join(dataset.root, "")
