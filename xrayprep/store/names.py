"""Keeping two inputs from being written under one name."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from xrayprep.errors import OutputError
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import fold


class OutputNames:
    """The names that one run's inputs have taken, compared as on a disk that ignores case."""

    def __init__(self) -> None:
        self._owners: dict[str, Path] = {}

    def clash(self, name: str, path: Path) -> Finding | None:
        """Return the collision if another input than `path` has taken a name."""
        if (other := self._owners.get(fold(name), path)) == path:
            return None
        message = f"it and {other} would both be written as {name}"
        return finding("name-collision", path, message, other=other)

    def take(self, name: str, path: Path) -> Finding | None:
        """Give a name to an input, or return the collision if another input has it."""
        self._owners.setdefault(fold(name), path)
        return self.clash(name, path)

    def check(self, pairs: Iterable[tuple[str, Path]]) -> None:
        """Take a name for each input, or raise `OutputError` naming every input that cannot."""
        if clashes := {path: clash for name, path in pairs if (clash := self.take(name, path))}:
            raise OutputError("some outputs would share a name", list(clashes.values()))
