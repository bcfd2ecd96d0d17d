"""Comparing the paths that label files state with the files that exist."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from xrayprep.text import StrPath

_SPLIT_NAME = re.compile(
    r"(?:(train(?:ing|val)?)|(val(?:id(?:ation)?)?|dev|eval)|(test(?:ing|-dev)?))"
    r"(?:20\d\d|[-_ ]?(?:set|data|images?|imgs|labels|annotations|masks))?"
)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")
_NUMBER = re.compile(r"(\d{1,18})\D*$")


def absolute(path: StrPath) -> Path:
    """Return a path from the file system's root, without `..` and with links unresolved."""
    return Path(os.path.abspath(path))


def path_order(path: StrPath) -> str:
    """Return what sorts paths alike on every system."""
    return os.fspath(path).replace(os.sep, "/")


def fold(text: str) -> str:
    """Return a name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", text).casefold()


def before_upload(name: str) -> str:
    """Return a name without the escapes, and the random prefix, that Label Studio gives it."""
    return _UPLOAD_PREFIX.sub("", unquote(name))


def is_note(path: Path) -> bool:
    """Return whether a file is named as text for people to read."""
    return path.name.lower().startswith(("readme", "license", "licence", "notes"))


def number_in(stem: str) -> int | None:
    """Return the last number in a name: 3 in `W0001_0003`."""
    found = _NUMBER.search(stem)
    return int(found[1]) if found else None


def words_in(stem: str) -> list[str]:
    """Return the words of a name such as `instances_train` or `myTrain`."""
    return re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", stem)


def split_named(word: str) -> str | None:
    """Return the split that a folder name such as `Train`, `valid` or `val2017` stands for."""
    match = _SPLIT_NAME.fullmatch(word.lower())
    return ("train", "val", "test")[match.lastindex - 1] if match and match.lastindex else None


def take_split(relative: str) -> tuple[str | None, str]:
    """Return the split that a path's first split folder names, and the path without it."""
    *folders, file = relative.split("/")
    for index, folder in enumerate(folders):
        if split := split_named(folder):
            return split, "/".join([*folders[:index], *folders[index + 1 :], file])
    return None, relative


def best_matches(candidates: Sequence[Path], stated: str, label: Path) -> list[Path]:
    """Keep the files with the longest tail of a stated path, then the label file's neighbours."""
    wanted = [fold(part) for part in reversed(PurePosixPath(stated).parts)]

    def rank(image: Path) -> tuple[int, bool]:
        same = [fold(a) == b for a, b in zip(reversed(image.parts), wanted, strict=False)]
        return [*same, False].index(False), image.parent == label.parent

    ranks = [rank(image) for image in candidates]
    best = max(ranks, default=None)
    return [image for image, score in zip(candidates, ranks, strict=True) if score == best]
