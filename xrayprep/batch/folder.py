"""An output folder: what may be replaced in it, what is up to date, and how files land."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from xrayprep.batch.files import write_atomically, writing_to
from xrayprep.batch.manifest import (
    MANIFEST_NAME,
    Head,
    Manifest,
    Record,
    digest_of,
    encode_lines,
    read_manifest,
)
from xrayprep.batch.runner import Runner
from xrayprep.errors import FileError, OutputError, UsageError
from xrayprep.findings import Finding, finding

_LOCK_NAME = ".xrayprep-lock"
_SCRATCH_NAME = ".xrayprep-scratch"

log = logging.getLogger("xrayprep")


class OutputFolder:
    """A folder that one run holds. Call `claim`, `begin`, `write` from any thread, then `finish`.

    Attributes:
        root: The folder.
        head: What the last run recorded of it.
        records: The files that we wrote, by relative path.
    """

    def __init__(self, root: Path, manifest: Manifest, *, force: bool) -> None:
        self.root = root
        self.head = manifest.head
        self.records = manifest.records
        self._versions = manifest.versions
        self._force = force
        self._intact: set[str] = set()
        self._journal_lock = threading.Lock()

    def claim(self, paths: Collection[str], inputs: Collection[Path], runner: Runner) -> None:
        """Check that these files may be written or deleted, before anything is.

        Raises:
            OutputError: One is an input, lies behind a link that leaves the folder, or, without
                `force`, is not ours or was edited.
        """
        real_root = Path(os.path.realpath(self.root))
        for parent in {os.path.dirname(path) for path in paths}:
            if not Path(os.path.realpath(self.root / parent)).is_relative_to(real_root):
                raise OutputError(f"{self.root / parent} is a link that leads out of {self.root}")
        present = [path for path in paths if os.path.lexists(os.path.join(self.root, path))]
        read_only = {os.path.realpath(path) for path in inputs} if present else set()
        for path in present:
            folder, name = os.path.split(self.root / path)
            if os.path.join(os.path.realpath(folder), name) in read_only:
                raise OutputError(
                    f"{self.root / path} is one of the inputs, which are never replaced"
                )
        refused = [item for item in runner.map("check", self._inspect, present) if item]
        if refused and not self._force:
            raise OutputError(f"refusing to replace {len(refused)} file(s) in {self.root}", refused)

    def _inspect(self, path: str) -> Finding | None:
        cause = "xrayprep did not write it"
        if versions := self._versions.get(path):
            cause = "it was edited after xrayprep wrote it"
            with contextlib.suppress(OSError):
                digest = digest_of((self.root / path).read_bytes())
                for record in reversed(versions):
                    if record.digest == digest:
                        self.records[path] = record
                        self._versions[path] = [record]
                        self._intact.add(path)
                        return None
        return finding("would-overwrite", self.root / path, cause)

    def begin(self, head: Head, remove: Iterable[str]) -> None:
        """Mark the folder as unfinished, then delete claimed files."""
        self.head = replace(head, finished=False)
        self._save(record for versions in self._versions.values() for record in versions)
        for path in remove:
            with writing_to(self.root / path):
                (self.root / path).unlink(missing_ok=True)
            self.records.pop(path, None)
            self._versions.pop(path, None)
            self._intact.discard(path)
            with contextlib.suppress(OSError):  # Stops at the first folder that is not empty.
                os.removedirs((self.root / path).parent)

    def keep(self, record: Record) -> bool:
        """Keep a claimed file if it was made with this record's key, and return whether so."""
        path = record.path
        if path not in self._intact or self.records[path].key != record.key:
            return False
        made = self.records[path]
        self._note(replace(record, digest=made.digest, measured=made.measured))
        return True

    def write(self, record: Record, data: bytes) -> None:
        """Write a claimed file, unless it already holds these bytes."""
        path, digest = record.path, digest_of(data)
        unchanged = path in self._intact and self.records[path].digest == digest
        self._note(replace(record, digest=digest))
        if not unchanged:
            scratch = self.root / _SCRATCH_NAME / str(threading.get_ident())
            write_atomically(self.root / path, data, scratch)

    def finish(self, *, whole: bool = True) -> None:
        """Put the manifest in order, and mark the folder as finished if it is whole."""
        self.head = replace(self.head, finished=whole)
        # A file that this run did not look at may be any of the versions that a killed run left.
        self._save(record for path in sorted(self._versions) for record in self._versions[path])

    def _note(self, record: Record) -> None:
        manifest = self.root / MANIFEST_NAME
        if record != self.records.get(record.path):
            with self._journal_lock, writing_to(manifest), open(manifest, "ab") as journal:
                journal.write(encode_lines([record]))
        self.records[record.path] = record
        self._versions[record.path] = [record]

    def _save(self, records: Iterable[Record]) -> None:
        scratch = self.root / _SCRATCH_NAME / MANIFEST_NAME
        write_atomically(self.root / MANIFEST_NAME, encode_lines([self.head, *records]), scratch)


@contextlib.contextmanager
def open_folder(root: Path, *, force: bool = False) -> Iterator[OutputFolder]:
    """Hold a folder for one run, waiting for any other run that holds it."""
    import filelock

    if os.path.lexists(root) and not root.is_dir():
        raise UsageError(f"{root} is a file; the output must be a folder")
    lock = filelock.FileLock(root / _LOCK_NAME)
    with writing_to(root):
        root.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.warning("waiting for another run that writes to %s", root)
            lock.acquire()
    try:
        with writing_to(root):
            (root / _SCRATCH_NAME).mkdir(exist_ok=True)
        yield OutputFolder(root, _manifest(root, force=force), force=force)
    finally:
        shutil.rmtree(root / _SCRATCH_NAME, ignore_errors=True)
        lock.release()


def _manifest(root: Path, *, force: bool) -> Manifest:
    path = root / MANIFEST_NAME
    try:
        return read_manifest(path) if os.path.lexists(path) else Manifest()
    except FileError as error:
        if force:
            return Manifest()
        summary = f"cannot tell which files in {root} are ours; --force writes anyway"
        raise OutputError(summary, [error.finding]) from error
