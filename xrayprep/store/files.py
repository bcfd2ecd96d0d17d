"""Writing single files: atomically, and never over what is not ours."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xrayprep.dataset.manifest import digest_of
from xrayprep.errors import OutputError, UsageError
from xrayprep.findings import finding

BLANK_SEAL = "xrayprep-seal:" + "0" * 32
"""Put this in a file's text; `write_sealed` turns the zeros into the file's own hash."""

_SEAL = re.compile(rb"xrayprep-seal:([0-9a-f]{32})")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Name the file and the cause, such as a full disk, if writing fails."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def write_error(path: Path, error: OSError) -> OutputError:
    """Return the error that names a file which cannot be written, and the cause."""
    return OutputError(f"cannot write {path}: {error.strerror or error}")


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
                os.replace(temporary, path)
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
        data = path.read_bytes()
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
        if path.is_file() and is_intact(path.read_bytes()):
            path.unlink()


def is_intact(data: bytes) -> bool:
    """Return whether a file holds a seal, and is unchanged since it was sealed."""
    seal = _SEAL.search(data)
    return seal is not None and sealed(data.replace(seal[0], BLANK_SEAL.encode(), 1)) == data


def sealed(data: bytes) -> bytes:
    """Return a file with its own hash in place of `BLANK_SEAL`."""
    return data.replace(BLANK_SEAL.encode(), f"xrayprep-seal:{digest_of(data)}".encode(), 1)
