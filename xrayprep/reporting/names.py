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
    """Writes paths from the folder that holds a dataset, so that its page can be passed around."""

    def __init__(self, dataset: Dataset) -> None:
        files = (path for each in dataset.samples for path in (each.path, each.label_path) if path)
        folders = {os.path.dirname(path) for path in files}
        if dataset.scanned or not folders:
            folders.add(str(dataset.root))
        try:
            base = os.path.commonpath(list(folders))
        except ValueError:  # Several drives.
            base = str(dataset.root)
        self._base = Path(base)
        self._prefix = re.compile(_WORD_START + re.escape(os.path.join(base, "")))

    def name(self, path: str | Path) -> str:
        """Return a relative path, or for a file outside the dataset its name alone."""
        path = Path(path)
        inside = path.is_relative_to(self._base)
        return path.relative_to(self._base).as_posix() if inside else f"…/{path.name}"

    def within(self, message: str) -> str:
        """Return a message with its paths relative, and the folders of any others left out."""
        return _ABSOLUTE_FOLDERS.sub("…/", self._prefix.sub("", message))
