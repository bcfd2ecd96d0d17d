"""An output folder: what may be replaced in it, what is up to date, and how files land."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from xrayprep.dataset.manifest import (
    MANIFEST_NAME,
    Head,
    Manifest,
    Record,
    digest_of,
    encode_lines,
    read_manifest,
)
from xrayprep.errors import FileError, OutputError, UsageError, counted
from xrayprep.findings import finding
from xrayprep.formats.paths import fold
from xrayprep.parallel.runner import Runner
from xrayprep.store.files import check_nameable, patiently, read_earlier, write_error, writing_to
from xrayprep.store.staging import Staged, Staging

_LOCK_NAME = ".xrayprep-lock"
_SCRATCH_NAME = ".xrayprep-scratch"
_POLL_SECONDS = 0.05
_DATASET_ROLES = ("image", "label", "index")

log = logging.getLogger("xrayprep")


class OutputFolder:
    """A folder that one run holds. Call `claim`, `begin`, `write` from any thread, then `finish`.

    Attributes:
        root: The folder.
        head: What the last run recorded of it.
        records: The files that we wrote, by relative path.
        staging: Lets workers elsewhere make files, which `commit` then takes.
        incomplete: It holds images without their labels, so `finish` leaves it unfinished.
    """

    def __init__(self, root: Path, scratch: Path, manifest: Manifest, *, force: bool) -> None:
        self.root = root
        self.head = manifest.head
        self.records = manifest.records
        self.staging = Staging(root, scratch, {})
        self.incomplete = False
        self._versions = manifest.versions
        self._force = force
        self._prefix = os.path.join(root, "")
        self._journal: BinaryIO | None = None
        self._journal_lock = threading.Lock()
        self._holds_torn_dataset = not self.head.finished and any(
            record.role in _DATASET_ROLES for record in self.records.values()
        )

    def unedited(self, path: str) -> bytes | None:
        """Return a file's bytes if they are as we wrote them, and otherwise None."""
        data = read_earlier(self.root / path) if path in self.records else None
        return data if data is not None and digest_of(data) == self.records[path].digest else None

    def claim(
        self, paths: Collection[str], inputs: Collection[Path], runner: Runner | None = None
    ) -> None:
        """Check that these files may be written or deleted, before anything is.

        Raises:
            OutputError: One is an input, has a name that the system forbids, lies behind a link
                that leaves the folder, or, without `force`, is not ours or was edited.
        """
        check_nameable(self.root, paths)
        real_root = Path(os.path.realpath(self.root))
        for parent in {os.path.dirname(path) for path in paths}:
            if not Path(os.path.realpath(self.root / parent)).is_relative_to(real_root):
                raise OutputError(f"{self.root / parent} is a link that leads out of {self.root}")
        for path in paths:  # It may have changed since an earlier claim.
            self.staging.intact.pop(path, None)
        present = sorted(path for path in paths if os.path.lexists(self._prefix + path))
        if present:
            self._refuse_inputs(present, inputs)
        ours = [path for path in present if path in self._versions]
        files = [self._prefix + path for path in ours]
        hashing = dataclasses.replace(runner or Runner(1), portable=True, cluster=None)
        for path, digest in zip(ours, hashing.map("check", _digest, files), strict=True):
            if same := [record for record in self._versions[path] if record.digest == digest]:
                self.records[path] = self.staging.intact[path] = same[-1]
                self._versions[path] = same[-1:]
        refused = [
            finding("would-overwrite", self.root / path, self._whose(path))
            for path in present
            if path not in self.staging.intact
        ]
        if refused and not self._force:
            summary = f"refusing to replace {counted(len(refused), 'file')} in {self.root}"
            raise OutputError(summary, refused)

    def _refuse_inputs(self, present: list[str], inputs: Collection[Path]) -> None:
        real_folder = functools.cache(os.path.realpath)

        def place(path: str) -> tuple[str, str]:
            folder, name = os.path.split(path)
            return real_folder(folder), fold(name)

        read_only = defaultdict(list)
        for path in map(os.fspath, inputs):
            real = os.path.realpath(path) if os.path.islink(path) else path
            read_only[place(real)].append(real)
        for path in present:
            file = self._prefix + path
            # Whether `a.jpg` is the input `A.JPG` depends on the disk.
            if any(_is_same_entry(file, each) for each in read_only.get(place(file), ())):
                raise OutputError(
                    f"{self.root / path} is one of the inputs, which are never replaced"
                )

    def _whose(self, path: str) -> str:
        ours = path in self._versions
        return "it was edited after xrayprep wrote it" if ours else "xrayprep did not write it"

    def begin(self, head: Head, remove: Iterable[str]) -> None:
        """Mark the folder as unfinished, then delete claimed files."""
        self.head = replace(head, finished=False)
        self._save(record for versions in self._versions.values() for record in versions)
        for path in remove:
            with writing_to(self.root / path), contextlib.suppress(FileNotFoundError):
                patiently(os.unlink, self._prefix + path)
            self.records.pop(path, None)
            self._versions.pop(path, None)
            self.staging.intact.pop(path, None)
            with contextlib.suppress(OSError):  # Stops at the first folder that is not empty.
                os.removedirs((self.root / path).parent)

    def keep(self, record: Record) -> bool:
        """Keep a claimed file if it was made with this record's key, and return whether so."""
        if staged := self.staging.kept(record):
            self.commit(staged)
        return staged is not None

    def write(self, record: Record, data: bytes) -> None:
        """Write a claimed file, unless it already holds these bytes."""
        self.commit(self.staging.stage(record, data))

    def commit(self, staged: Staged) -> None:
        """Record a claimed file, and then move it into place."""
        record = staged.record
        if record != self.records.get(record.path):
            self._append(record)
        if staged.file:
            # If the run is stopped here, the file may be the old version or the new.
            self._versions.setdefault(record.path, []).append(record)
            self.staging.intact.pop(record.path, None)
            self.move(staged.file, record.path)
        self.records[record.path] = record
        self._versions[record.path] = [record]
        if record.role in _DATASET_ROLES:
            self._holds_torn_dataset = False

    def finish(self) -> None:
        """Put the manifest in order, and mark the folder as finished if it is whole.

        Results that are written beside an unfinished dataset do not finish it.
        """
        torn = self._holds_torn_dataset and any(
            record.role in _DATASET_ROLES for record in self.records.values()
        )
        self.head = replace(self.head, finished=not (self.incomplete or torn))
        # A file that this run did not look at may be any of the versions that a killed run left.
        self._save(record for path in sorted(self._versions) for record in self._versions[path])

    def close(self) -> None:
        """Let go of the manifest."""
        if journal := self._journal:
            self._journal = None
            with contextlib.suppress(OSError):  # What it could not write has been reported.
                journal.close()

    def _append(self, record: Record) -> None:
        line, file = encode_lines([record]), self._prefix + MANIFEST_NAME
        with self._journal_lock:
            try:
                # A line that a full disk cut short stays in the buffer, so none follows it torn.
                self._journal = self._journal or patiently(lambda: open(file, "ab"))  # noqa: SIM115
                self._journal.write(line)
                self._journal.flush()
            except OSError as error:
                raise write_error(self.root / MANIFEST_NAME, error) from error

    def _save(self, records: Iterable[Record]) -> None:
        self.close()
        data = encode_lines([self.head, *records])
        self.move(self.staging.put(MANIFEST_NAME, data), MANIFEST_NAME)

    def move(self, file: str, path: str) -> None:
        """Put a scratch file in place without recording it, or raise `OutputError`."""
        target = self._prefix + path
        try:
            try:
                patiently(os.replace, file, target)
            except FileNotFoundError:
                os.stat(file)  # If the whole folder was deleted, it must not be begun anew.
                os.makedirs(os.path.dirname(target), exist_ok=True)
                patiently(os.replace, file, target)
        except OSError as error:
            raise write_error(self.root / path, error) from error


def _digest(file: str) -> str | None:
    data = read_earlier(file)
    return None if data is None else digest_of(data)


def _is_same_entry(first: str, second: str) -> bool:
    return os.path.lexists(second) and os.path.samestat(os.lstat(first), os.lstat(second))


@contextlib.contextmanager
def open_folder(root: Path, *, force: bool = False) -> Iterator[OutputFolder]:
    """Hold a folder for one run, waiting for any other run that holds it."""
    import filelock

    if os.path.lexists(root) and not root.is_dir():
        raise UsageError(f"{root} is a file; the output must be a folder")
    lock = filelock.FileLock(root / _LOCK_NAME)
    existed = root.exists()
    with writing_to(root):
        for attempt in itertools.count():
            root.mkdir(parents=True, exist_ok=True)  # A run that is refused takes it away again.
            try:
                lock.acquire(blocking=False)
                break
            except filelock.Timeout:
                if attempt == 0:
                    log.warning("waiting for another run that writes to %s", root)
                time.sleep(_POLL_SECONDS)
            except FileNotFoundError:
                if root.exists():
                    raise
    # Workers that outlive their run find its scratch folder gone, and never share the next one's.
    scratch = root / _SCRATCH_NAME / os.urandom(8).hex()
    try:
        shutil.rmtree(scratch.parent, ignore_errors=True)
        with writing_to(root):
            scratch.mkdir(parents=True)
        folder = OutputFolder(root, scratch, _manifest(root, force=force), force=force)
        with contextlib.closing(folder):
            yield folder
    finally:
        with contextlib.suppress(OSError):  # Or a cluster's workers would go on filling it.
            scratch.rename(scratch.with_suffix(".ended"))
        shutil.rmtree(scratch.parent, ignore_errors=True)
        with contextlib.suppress(OSError):  # A run that was refused leaves no folder behind.
            if not existed and os.listdir(root) == [_LOCK_NAME]:
                if sys.platform == "win32":  # There, a file goes only once nobody has it open.
                    lock.release()
                (root / _LOCK_NAME).unlink(missing_ok=True)
                root.rmdir()
        lock.release()


def _manifest(root: Path, *, force: bool) -> Manifest:
    path = root / MANIFEST_NAME
    if path.is_file():
        with writing_to(path):  # One that is held must not pass for damaged, and be forced aside.
            patiently(open, path, "rb").close()
    try:
        return read_manifest(path) if os.path.lexists(path) else Manifest()
    except FileError as error:
        if force:
            return Manifest()
        summary = f"cannot tell which files in {root} are ours; --force writes anyway"
        raise OutputError(summary, [error.finding]) from error
