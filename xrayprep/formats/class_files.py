"""Files that name a dataset's classes: plain lists, CVAT's `labelmap.txt` and YOLO's YAML."""

from __future__ import annotations

import contextlib
import csv
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from xrayprep.errors import FileError, UsageError
from xrayprep.formats.paths import split_named
from xrayprep.formats.read_options import ReadOptions
from xrayprep.text import malformed, read_text

LABELMAP = "labelmap.txt"

_LABELMAP_ROW = re.compile(r"^([^#\n].*?):(?:(\d{1,3}), *(\d{1,3}), *(\d{1,3}))?:.*:", re.MULTILINE)
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:\.0*)?")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAX_YAML_CHARACTERS = 2**20
_MAX_UNNAMED_CLASSES = 10_000
_NOTHING = ("", "~", "null", "Null", "NULL", "None")


class Description(NamedTuple):
    """One file's class names by id, and the folders or lists that it gives for each split."""

    path: Path
    names: dict[int, str]
    splits: dict[str, list[str]]
    base: str = ""


class _Yaml(msgspec.Struct):
    names: list[str] | dict[int, str]
    nc: int | str = ""
    path: str = ""


def files_named(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return a folder's files with these lower-case names, in their order and in any case."""
    try:
        found = [name for name in os.listdir(folder) if name.lower() in names]
    except OSError:  # A folder may let us open its files, but not list them.
        found = list(names)
    found.sort(key=lambda name: (names.index(name.lower()), name not in names, name))
    return [folder / name for name in found if os.path.isfile(folder / name)]


def read_labelmap(path: Path, encoding: str | None) -> dict[str, int | None]:
    """Return the names in CVAT's `name:r,g,b::` rows, each with its colour as 0xRRGGBB."""
    text = "\n".join(read_text(path, encoding).splitlines())
    return {
        name.strip(): int(red) << 16 | int(green) << 8 | int(blue) if red else None
        for name, red, green, blue in _LABELMAP_ROW.findall(text)
    }


def read_class_table(path: Path, encoding: str | None) -> dict[int, str]:
    """Return the names in Roboflow's `_classes.csv` by pixel value, or raise `FileError`."""
    lines = read_text(path, encoding).splitlines(keepends=True)
    for delimiter in ",;\t":
        names = {}
        with contextlib.suppress(csv.Error):
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
                cells = [cell.strip() for cell in row if cell.strip()][:2]
                for number, name in itertools.permutations(cells, 2):
                    if whole := _WHOLE_NUMBER.fullmatch(number):
                        names[int(whole[1])] = name
                        break
        if names:
            return names
    raise malformed(path, "no row has a pixel value and a class")


def read_class_list(path: Path, encoding: str | None) -> list[str]:
    """Return the names in a file with one per line, or in a `labelmap.txt`."""
    if path.name.lower() == LABELMAP and (names := read_labelmap(path, encoding)):
        return [name for name in names if name != "background"]
    return [name for line in read_text(path, encoding).splitlines() if (name := line.strip())]


def read_description(path: Path, encoding: str | None) -> Description:
    """Read a `data.yaml` or a class list, or raise `FileError`."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        return Description(path, dict(enumerate(read_class_list(path, encoding))), {})
    content = _load(read_text(path, encoding), path)
    if "kpt_shape" in content:
        raise malformed(path, "it describes keypoints, which would be mistaken for outlines")
    try:
        file = msgspec.convert({"names": []} | content, _Yaml, strict=False)
        splits = {
            split: msgspec.convert([value] if isinstance(value, str) else value, list[str])
            for key, value in content.items()
            if (split := split_named(key))
        }
    except (msgspec.ValidationError, UnicodeError) as error:
        raise malformed(path, f"it is not a valid dataset description: {error}") from error
    listed = sorted(file.names.items()) if isinstance(file.names, dict) else enumerate(file.names)
    names = dict(listed)
    if not all(name.strip() and not _SURROGATE.search(name) for name in names.values()):
        raise malformed(path, "one of its `names` is empty, or is not Unicode text")
    if names and str(file.nc) not in ("", str(len(names))):
        raise malformed(path, f"`nc` is {file.nc}, but `names` has {len(names)} entries")
    if not names and str(file.nc).isdecimal() and int(file.nc) <= _MAX_UNNAMED_CLASSES:
        names = {number: str(number) for number in range(int(file.nc))}
    return Description(path, names, splits, file.path)


def _load(text: str, path: Path) -> dict[str, Any]:
    """Return the top-level keys that have a value, in lower case."""
    import yaml

    if len(text) > _MAX_YAML_CHARACTERS:
        raise malformed(path, f"it is past the limit of {_MAX_YAML_CHARACTERS:,} characters")
    try:
        # This loader builds nothing but text, lists and dicts, so `no` and `010` stay names.
        # An alias shares its value, and nothing here walks deeper than two levels.
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise malformed(path, f"it is not valid YAML: {cause}") from error
    except RecursionError as error:
        raise malformed(path, "its YAML is nested too deeply") from error
    if not isinstance(content, dict):
        raise malformed(path, "it has no `names`")
    return {key.lower(): value for key, value in content.items() if value not in _NOTHING}


def listed_classes(options: ReadOptions) -> Sequence[str]:
    """Return the names that `options.labels` gives, in a list or a YOLO `data.yaml`."""
    if not isinstance(options.labels, str | os.PathLike):
        return options.labels or ()
    path = Path(options.labels)
    try:
        names = list(read_description(path, options.encoding).names.values())
    except FileError as error:
        raise UsageError(f"--labels {error}") from error
    if not names:
        raise UsageError(f"--labels {os.fspath(options.labels)} names no class")
    return names
