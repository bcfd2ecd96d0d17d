"""Settling the class table: renaming, dropping and checking names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from xrayprep.dataset.model import RESERVED_LABELS
from xrayprep.errors import FileError, UsageError, near_match
from xrayprep.formats.read_options import ReadOptions
from xrayprep.text import read_text


def read_class_list(path: Path, encoding: str | None) -> list[str]:
    """Return the names in a file with one per line."""
    return [name for line in read_text(path, encoding).splitlines() if (name := line.strip())]


def settle_classes(
    known: Sequence[str], used: Iterable[str], options: ReadOptions
) -> tuple[tuple[str, ...], dict[str, str | None]]:
    """Return the class table, and each label's new name, or None if it is dropped.

    Without `options.labels` the table is `known` in its order, then the other labels sorted.

    Raises:
        UsageError: A name to rename or drop matches no class, or the class list is unusable.
    """
    names = list(dict.fromkeys([*known, *sorted(used)]))
    renamed = {name: _renamed(name, options) for name in names}
    for flag, patterns, present in (
        ("--rename", options.rename, names),
        ("--drop", options.drop, list(renamed.values())),
    ):
        for pattern in patterns:
            if not any(_matches(name, pattern) for name in present):
                raise UsageError(
                    f"{flag} {pattern!r} matches no class{near_match(pattern, present)}"
                )
    mapping = {
        name: None if any(_matches(new, pattern) for pattern in options.drop) else new
        for name, new in renamed.items()
    }
    listed = [name for name in listed_classes(options) if name not in RESERVED_LABELS]
    # A list that gives YOLO's ids their names holds the old ones.
    given = options.labels is not None and (names != listed or not known)
    table = listed if given else mapping.values()
    return tuple(dict.fromkeys(n for n in table if n and n not in RESERVED_LABELS)), mapping


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _renamed(name: str, options: ReadOptions) -> str:
    if name in options.rename or name in RESERVED_LABELS:
        return options.rename.get(name, name)
    return next((new for old, new in options.rename.items() if fnmatchcase(name, old)), name)


def listed_classes(options: ReadOptions) -> Sequence[str]:
    """Return the names that `options.labels` gives, in a list or a YOLO `data.yaml`."""
    if not isinstance(options.labels, str | os.PathLike):
        return options.labels or ()
    path = Path(options.labels)
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            from xrayprep.formats.yolo.description import read_description

            names = list(read_description(path, options.encoding).names.values())
        else:
            names = read_class_list(path, options.encoding)
    except FileError as error:
        raise UsageError(f"--labels {error}") from error
    if not names:
        raise UsageError(f"--labels {os.fspath(options.labels)} names no class")
    return names
