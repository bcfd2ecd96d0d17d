"""Tuning the checks, in `xrayprep.toml` or under `[tool.xrayprep]` in `pyproject.toml`."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from xrayprep.errors import UsageError, near_match
from xrayprep.findings import RULES, Finding, Severity
from xrayprep.formats.paths import absolute
from xrayprep.text import StrPath, read_toml

_Share = Annotated[float, Meta(gt=0, le=1)]


class Rules(msgspec.Struct, frozen=True, kw_only=True, rename="kebab", forbid_unknown_fields=True):
    """Settings of `validate`. In TOML, write the names with hyphens.

    Attributes:
        strict: Warnings are errors.
        ignore: Codes that are never reported.
        per_file_ignores: Codes to ignore, by a wildcard pattern for a file's absolute path. In
            TOML, patterns start from the settings file's folder.
        severity: `error` or `warning`, by code.
        classes: The only allowed class names.
        group_by: What names a part: `folder`, a regular expression, `none`, or by default `auto`.
        min_overlap: The share of a shifted picture from which it is a copy.
        max_saturated: The share of pixels at one extreme value from which an image is saturated.
        image_size: The long side to which a trainer scales the images, if it takes no tiles.
        min_defect_size: Pixels that a defect's box must span each way at that size.
    """

    strict: bool = False
    ignore: tuple[str, ...] = ()
    per_file_ignores: dict[str, tuple[str, ...]] = {}
    severity: dict[str, Severity] = {}
    classes: tuple[str, ...] | None = None
    group_by: str | None = None
    min_overlap: Annotated[float, Meta(ge=0.5, le=1)] = 0.8
    max_saturated: _Share = 0.5
    image_size: Annotated[int, Meta(ge=1)] | None = None
    min_defect_size: Annotated[float, Meta(ge=0)] = 2.0

    def __post_init__(self) -> None:
        per_file = [code for codes in self.per_file_ignores.values() for code in codes]
        for code in (*self.ignore, *self.severity, *per_file):
            if code not in RULES:
                raise UsageError(f"unknown finding code {code!r}{near_match(code, RULES)}")

    def apply(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Yield the findings that are not ignored, each with its severity under these rules."""
        for item in findings:
            if item.code not in self.ignore and not self._ignored_here(item):
                severity = "error" if self.strict else self.severity.get(item.code, item.severity)
                yield replace(item, severity=severity)

    def _ignored_here(self, item: Finding) -> bool:
        return any(
            fnmatchcase(path.replace(os.sep, "/"), pattern)
            for pattern, codes in self.per_file_ignores.items()
            if item.code in codes
            for path in (item.path, item.other or "")
        )


def find_rules(*starts: StrPath) -> tuple[Rules, Path | None]:
    """Return the rules in the nearest settings file at or above the first folder that has one."""
    for start in map(absolute, starts):
        for folder in (start, *start.parents):
            for path in (folder / "xrayprep.toml", folder / "pyproject.toml"):
                if os.path.isfile(path) and _table(path) is not None:
                    return load_rules(path), path
            if os.path.exists(folder / ".git"):
                break  # Settings above a repository are not that repository's.
    return Rules(), None


def load_rules(path: StrPath) -> Rules:
    """Read rules from a TOML file, or raise `UsageError` naming the file and the setting."""
    table = _table(Path(path))
    if table is None:
        raise UsageError(f"{os.fspath(path)} has no [tool.xrayprep] table")
    known = Rules.__struct_encode_fields__
    settings = {key.replace("_", "-"): value for key, value in table.items()}
    for key in settings:
        if key not in known:
            raise UsageError(f"{os.fspath(path)}: unknown setting {key!r}{near_match(key, known)}")
    try:
        rules = msgspec.convert(settings, Rules)
    except msgspec.ValidationError as error:
        raise UsageError(f"{os.fspath(path)}: {error}") from None
    home = glob.escape(absolute(path).parent.as_posix())
    anchored = {
        posixpath.normpath(posixpath.join(home, pattern)): codes
        for pattern, codes in rules.per_file_ignores.items()
    }
    return replace(rules, per_file_ignores=anchored)


def _table(path: Path) -> dict[str, Any] | None:
    content = read_toml(path)
    tools = content.get("tool")
    table = tools.get("xrayprep") if isinstance(tools, dict) else None
    if isinstance(table, dict):
        return table
    return None if path.name == "pyproject.toml" else content
