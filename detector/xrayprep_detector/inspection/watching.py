"""A hot folder: taking each file once, when it is complete.

No system says portably that a writer is done, and a file's size says nothing if its space was
taken beforehand. So a file is complete when it has stopped changing and reads as a whole frame.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, sleep
from typing import TypeAlias

from msgspec.structs import replace

from xrayprep.errors import FileError, InputError, UsageError
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, absolute
from xrayprep.parallel import map_ordered
from xrayprep.text import StrPath
from xrayprep_detector.inspection.inputs import found_file
from xrayprep_detector.inspection.record import Entry, ImageEntry
from xrayprep_detector.inspection.spoilt import UNWRITTEN
from xrayprep_detector.inspection.station import Arrival, Station

Stamp: TypeAlias = tuple[int, int]
"""A file's size, and its time of change in nanoseconds."""

_QUIET_SECONDS = 0.15
_TICK_MILLISECONDS = 50
_TICKS_TO_RETRY = 100
_SCAN_SECONDS = 2
_SCAN_SHARE = 0.02
"""The most of the time that goes to scanning, for changes that a network share does not report."""
_TEMPORARY = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")
_ZERO_TAIL = 32
"""The zero bytes with which a whole file may end, as a TIFF's last tags do."""
_HOLE = bytes(256)


@dataclass(frozen=True)
class HotFolder:
    """A source for `detect` that never ends: the files that are in a folder, and those to come.

    Attributes:
        path: The folder, with those below it.
        wait: The seconds that a writer may pause. An unfinished file is then answered as it is.
        ready: Called once the model is warm and the folder is being watched.

    Raises:
        UsageError: It is no folder, or `wait` is not above 0.
    """

    path: StrPath
    wait: float = 15
    ready: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        if not os.path.isdir(self.path):
            raise UsageError(f"--watch takes a folder, and {os.fspath(self.path)} is none")
        if not 0 < self.wait < math.inf:
            raise UsageError(f"--wait must be above 0, not {self.wait}")


@dataclass(frozen=True)
class _Version:
    stamp: Stamp | None
    sha256: str | None
    shows: tuple[str, str | None] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, stamp: Stamp, arrival: Arrival | None) -> _Version:
        shows = (arrival.pixels, arrival.component) if arrival and arrival.pixels else None
        return cls(stamp, arrival.sha256 if arrival else None, shows)

    def is_like(self, other: _Version) -> bool:
        """Return whether it was only touched since, or got the bytes that follow its picture."""
        same_bytes = self.sha256 is not None and self.sha256 == other.sha256
        return self == other or same_bytes or (self.shows is not None and self.shows == other.shows)


@dataclass
class _Pending:
    stamp: Stamp
    since: float
    due: float


class Watcher:
    """Follows a hot folder. It remembers only the files that are still there.

    Args:
        folder: What to watch.
        read: How to read its files.
        station: What loads and checks them.
        record: The answers that were given before a restart.
    """

    def __init__(
        self,
        folder: HotFolder,
        read: ReadOptions,
        station: Station,
        record: Iterable[Entry],
    ) -> None:
        self._folder, self._root, self._read = folder, absolute(folder.path), read
        self._station = station
        self._calibration = set(map(os.path.realpath, read.calibration_files))
        self._pending: dict[str, _Pending] = {}
        self._answered: dict[str, _Version] = {}
        self._places: dict[_Version, str] = {}
        self._zero_tail = 0
        self._zero_tail_of: str | None = None
        present = {path: _stamp(path) for path in _walk(str(self._root))}
        stamps = set(filter(None, present.values()))
        for entry in record:
            if isinstance(entry, ImageEntry):
                version = _Version(entry.stamp, entry.sha256)
                if entry.path in present:
                    self._answered[entry.path] = version
                if entry.stamp in stamps and entry.sha256:
                    self._places[version] = entry.path

    def arrivals(self, workers: int) -> Generator[Arrival | None, None, None]:
        """Yield each file as it is complete, the oldest first, and None while there is none.

        Raises:
            InputError: The folder has gone.
        """
        scan_due = 0.0
        with closing(_reports(self._root)) as reports:
            # The first scan follows the start of watching, so that no file falls between them.
            for tick, changes in enumerate(reports):
                for path in changes:
                    self._changed(path)
                if (start := monotonic()) >= scan_due:
                    self._scan()
                    scan_due = start + max(_SCAN_SECONDS, (monotonic() - start) / _SCAN_SHARE)
                if tick == 0 and self._folder.ready:
                    self._folder.ready()
                yield from self._complete(workers)
                yield None

    def _changed(self, path: str) -> None:
        relative = os.path.relpath(path, self._root)
        if relative != os.curdir and not any(map(_is_hidden, Path(relative).parts)):
            path = os.path.join(self._root, relative)
            for each in _walk(path) if os.path.isdir(path) else ():
                self._notice(each, reported=False)
            self._notice(path, reported=True)

    def _scan(self) -> None:
        if not self._root.is_dir():
            raise InputError(f"{self._root}: the watched folder has gone")
        for path in {*_walk(str(self._root)), *self._answered}:
            self._notice(path, reported=False)
        # A file that was moved within the folder is now pending, and is known by its stamp.
        stamps = {each.stamp for each in self._answered.values()}
        stamps |= {each.stamp for each in self._pending.values()}
        self._places = {key: path for key, path in self._places.items() if key.stamp in stamps}

    def _notice(self, path: str, *, reported: bool) -> None:
        """Note a file's state. A `reported` change counts even if a coarse clock hides it."""
        stamp, pending, now = _stamp(path), self._pending.get(path), monotonic()
        if stamp is None:
            self._pending.pop(path, None)
            self._answered.pop(path, None)
        elif pending and pending.stamp == stamp:
            pending.due = now + _QUIET_SECONDS if reported else pending.due
        elif reported or path not in self._answered or self._answered[path].stamp != stamp:
            self._pending[path] = _Pending(stamp, now, now + _QUIET_SECONDS)

    def _complete(self, workers: int) -> Iterator[Arrival]:
        now = monotonic()
        due = sorted(
            (p.stamp[1], path, p.stamp) for path, p in self._pending.items() if p.due <= now
        )
        if not due:
            return
        attempts = map_ordered(
            lambda job: self._attempt(*job[1:]), due, workers=workers, stream=True
        )
        with closing(attempts):
            for (_, path, stamp), (unchanged, arrival) in zip(due, attempts, strict=True):
                if not unchanged:
                    self._notice(path, reported=True)
                elif self._take(path, stamp, arrival, now) and arrival:
                    yield arrival

    def _attempt(self, path: str, stamp: Stamp) -> tuple[bool, Arrival | None]:
        """Return whether a file stayed as it was while it was read, and its image if it is one."""
        own = os.path.realpath(path) not in self._calibration
        file = found_file(Path(path), self._root, self._read) if own else None
        if file:
            try:
                file = replace(file, data=file.contents(self._read), stamp=stamp)
            except FileError as error:  # On Windows, its writer may hold it.
                file = replace(file, known=error.finding, stamp=stamp)
        return _stamp(path) == stamp, self._station.load(file) if file else None

    def _take(self, path: str, stamp: Stamp, arrival: Arrival | None, now: float) -> bool:
        """Return whether a file is to be answered now. If it may be unfinished, try it later."""
        pending, version = self._pending[path], _Version.of(stamp, arrival)
        same = path in self._answered and self._answered[path].is_like(version)
        place = self._places.get(version, path)
        moved_or_linked = place != path and (
            _stamp(place) != stamp or os.path.realpath(place) == os.path.realpath(path)
        )
        new = arrival is not None and not (same or moved_or_linked)
        if arrival and new and path == self._zero_tail_of:
            # What was taken for a border may have been a writer that stalled.
            self._zero_tail = min(self._zero_tail, _zeros_at_end(arrival.file.data or b""))
        if arrival and new and self._is_unfinished(self._station.beside_recent(arrival)):
            if now < (deadline := pending.since + self._folder.wait):
                # A lock can go, and a mapped file can change, without any report.
                pending.due = min(deadline, now + max(_QUIET_SECONDS, now - pending.since))
                return False
            if not (isinstance(arrival.image, Finding) or arrival.image.doubts):
                # These frames have a black border, so the next need not wait.
                self._zero_tail, self._zero_tail_of = _zeros_at_end(arrival.file.data or b""), path
        del self._pending[path]
        self._answered[path] = version
        if version.sha256:
            self._places[version] = path
        return new

    def _is_unfinished(self, arrival: Arrival) -> bool:
        image, data = arrival.image, arrival.file.data or b""
        if isinstance(image, Finding):
            return True
        zeros = _zeros_at_end(data)
        if zeros > self._zero_tail and (zeros > _ZERO_TAIL or not image.pixels[-1, -1]):
            return True
        return UNWRITTEN in image.doubts or (bool(image.doubts) and _HOLE in data)


def _reports(root: Path) -> Generator[set[str], None, None]:
    """Yield, at every tick, the paths that the system reports as changed."""
    import watchfiles

    while True:
        events = watchfiles.watch(
            root,
            watch_filter=None,
            debounce=_TICK_MILLISECONDS,
            step=_TICK_MILLISECONDS // 5,
            rust_timeout=_TICK_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            with closing(events):
                for changes in events:
                    yield {path for _, path in changes}
            return
        except (RuntimeError, OSError):
            # It gives up at a name that is not Unicode, or when the system has no watches left.
            # Scans then find the files, until it is tried again.
            for _ in range(_TICKS_TO_RETRY):
                sleep(_TICK_MILLISECONDS / 1000)
                yield set()


def _zeros_at_end(data: bytes) -> int:
    return len(data) - len(data.rstrip(b"\0"))


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _stamp(path: str) -> Stamp | None:
    """Return the stamp of a plain file, unless its name says that it is to be renamed when done."""
    with suppress(OSError):
        if not path.lower().endswith(_TEMPORARY) and os.path.isfile(path):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns
    return None


def _walk(root: str) -> Iterator[str]:
    """Yield the files under a folder, following links but no loops, and skipping hidden names."""
    seen = set()
    for folder, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(each for each in folders if not _is_hidden(each))
        yield from (os.path.join(folder, each) for each in files if not _is_hidden(each))
