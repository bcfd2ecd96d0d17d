"""Settling the class table: renaming, dropping and checking names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from xrayprep.dataset.model import RESERVED_LABELS
from xrayprep.errors import UsageError, near_match
from xrayprep.formats.class_files import listed_classes
from xrayprep.formats.read_options import ReadOptions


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
