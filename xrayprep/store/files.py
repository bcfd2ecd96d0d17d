"""Writing single files: atomically, and never over what is not ours."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from msgspec.structs import replace

from xrayprep.dataset.manifest import digest_of
from xrayprep.errors import OutputError, UsageError
from xrayprep.findings import finding
from xrayprep.text import StrPath

T = TypeVar("T")

BLANK_SEAL = "xrayprep-seal:" + "0" * 32
"""Put this in a file's text; `write_sealed` turns the zeros into the file's own hash."""

_SEAL = re.compile(rb"xrayprep-seal:([0-9a-f]{32})")

_WINDOWS = sys.platform == "win32"
_PAUSES = (0.01, 0.03, 0.06, 0.1, 0.3, 0.5, 1)
_LONGEST_PATH = 247
"""Of a folder on Windows, unless long paths are enabled; a file's may be 12 characters more."""
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\\\x00-\x1f]|[. ](/|$)|(^|/)(con|prn|aux|nul|(com|lpt)[1-9¹²³]) *(\.|/|$)', re.I
)


def patiently(action: Callable[..., T], *arguments: Any) -> T:
    """Call something that opens, replaces or deletes a file, on Windows until it is let in.

    There, a virus scanner or the search index holds each new file for a moment. After two seconds
    the `PermissionError` is raised.
    """
    for pause in _PAUSES if _WINDOWS else ():
        with suppress(PermissionError):
            return action(*arguments)
        time.sleep(pause)
    return action(*arguments)


def is_held(error: BaseException | None) -> bool:
    """Return whether an error may only mean that another program has the file open."""
    return _WINDOWS and isinstance(error, PermissionError)


def suits_windows(relative: str) -> bool:
    """Return whether Windows takes a path with `/` as it is, and not for a device or a stream."""
    return not _NOT_ON_WINDOWS.search(relative)


def check_nameable(root: Path, paths: Iterable[str]) -> None:
    """Raise `OutputError` if this system cannot give files in a folder these relative paths."""
    message = "Windows does not allow this name"
    odd = sorted(path for path in paths if not suits_windows(path)) if _WINDOWS else []
    if faults := [finding("name-unusable", root / path, message) for path in odd]:
        advised = [replace(each, fix="Rename its image, or its class.") for each in faults]
        raise OutputError(f"cannot name some files in {root}", advised)


def read_earlier(path: StrPath) -> bytes | None:
    """Return the bytes of an earlier output, or None if there are none to be had.

    Raises:
        OutputError: It is held, and would pass for edited or gone.
    """
    try:
        with patiently(lambda: open(path, "rb", buffering=0)) as file:
            return file.readall()
    except OSError as error:
        if is_held(error) and not os.path.isdir(path):
            raise write_error(Path(path), error) from error
        return None


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name the file and the cause, such as a full disk, if writing fails."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: OSError) -> OutputError:
    """Return the error that names a file which cannot be written, and the cause."""
    cause = error.strerror or str(error)
    longest = max(len(str(each)) for each in (path, error.filename))
    if is_held(error):
        cause += "; if another program has it open, close it there and run again"
    elif _WINDOWS and isinstance(error, FileNotFoundError) and longest > _LONGEST_PATH:
        cause = "its path is too long; choose a shorter one, or enable long paths in Windows"
    return OutputError(f"cannot write {path}: {cause}")


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that it is either whole or not there."""
    # The name is fixed, so the next write takes over what a killed one left.
    temporary = path.with_name(f".xrayprep-{digest_of(os.fsencode(path.name))}")
    with writing_to(path):
        os.makedirs(path.parent, exist_ok=True)
        if sys.platform == "win32":  # An open file can be neither renamed nor shared by a lock.
            temporary = temporary.with_suffix(f".{os.getpid()}")
        with _held(temporary) as file:
            try:
                file.truncate()
                file.write(data)
                file.flush()
                if sys.platform == "win32":
                    file.close()
                patiently(os.replace, temporary, path)
            except BaseException:
                with suppress(OSError):
                    temporary.unlink()
                raise


def _held(path: Path) -> BinaryIO:
    """Open a file for writing, once no other process has it open in this way."""
    if sys.platform == "win32":
        return open(path, "wb")
    import fcntl

    while True:
        file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666), "wb")  # noqa: SIM115
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):  # Whoever held it has moved it into place.
            if os.path.samestat(os.fstat(file.fileno()), os.lstat(path)):
                return file
        file.close()


def check_sealed(path: Path, *, inputs: Iterable[Path] = (), force: bool = False) -> None:
    """Refuse to replace an input, or without `force` any file but an unedited one of ours."""
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name a file to write")
    if not path.is_file():
        raise UsageError(f"{path} is not a plain file; name a file to write")
    if any(each.exists() and path.samefile(each) for each in set(inputs)):
        raise UsageError(f"{path} is one of the inputs, which are never replaced")
    with writing_to(path):
        data = patiently(path.read_bytes)
    # An empty file holds nothing to lose, and is what `mktemp` leaves.
    if force or not data or is_intact(data):
        return
    cause = (
        "it was edited after xrayprep wrote it"
        if _SEAL.search(data)
        else "xrayprep did not write it"
    )
    raise OutputError("refusing to replace a file", [finding("would-overwrite", path, cause)])


def write_sealed(
    path: Path, data: bytes, *, inputs: Iterable[Path] = (), force: bool = False
) -> None:
    """Write a file that holds `BLANK_SEAL`, which later shows that it is ours and unedited."""
    check_sealed(path, inputs=inputs, force=force)
    write_atomically(path, sealed(data))


def remove_sealed(path: Path) -> None:
    """Delete a file if it is ours and unedited."""
    with writing_to(path):
        if path.is_file() and is_intact(patiently(path.read_bytes)):
            patiently(path.unlink)


def is_intact(data: bytes) -> bool:
    """Return whether a file holds a seal, and is unchanged since it was sealed."""
    seal = _SEAL.search(data)
    return seal is not None and sealed(data.replace(seal[0], BLANK_SEAL.encode(), 1)) == data


def sealed(data: bytes) -> bytes:
    """Return a file with its own hash in place of `BLANK_SEAL`."""
    return data.replace(BLANK_SEAL.encode(), f"xrayprep-seal:{digest_of(data)}".encode(), 1)
