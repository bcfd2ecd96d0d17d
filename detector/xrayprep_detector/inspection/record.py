"""The record: every answer of a station, as JSON lines that are only ever appended.

A line is on the disk before its answer is given. So a last line without its end was never an
answer: readers pass over it, and the next station cuts it off.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from xrayprep.errors import InputError, OutputError
from xrayprep.images import Spacing
from xrayprep.store import patiently
from xrayprep.text import StrPath, ascii_json
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.breaches import Breach
from xrayprep_detector.inspection.zones import PlacedZone

RECORD_NAME = "record.jsonl"
FORMAT_VERSION = 1

Result: TypeAlias = Literal["pass", "reject", "undecided"]

_START = b'{"kind": "'
_LATEST = 256
"""How many images a restart looks back on, to know a frozen camera."""
_STILL_OPEN = "it has no verdict yet: its views are still coming, or the station was stopped"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What decides a station's answers, besides the images.

    Attributes:
        xrayprep: Our version.
        model: The SHA-256 of the model's file.
        threshold: The score from which a detection counted.
        limits: The limits in force, if verdicts were asked for.
        options: The engine, and the other flags that bear on an answer, such as `flips`.
    """

    xrayprep: str
    model: str | None
    threshold: float
    limits: dict[str, Any] | None
    options: dict[str, Any] = {}


class _Entry(Settings, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    version: int
    number: int
    time: datetime
    part: str
    verdict: Result | None
    reasons: tuple[str, ...] = ()

    @property
    def settings(self) -> Settings:
        """What decided it."""
        return Settings(**{name: getattr(self, name) for name in Settings.__struct_fields__})


class ImageEntry(_Entry, frozen=True, kw_only=True, tag="image"):
    """The line for one image. It also has the fields of `Settings`.

    Attributes:
        version: The record's format version.
        number: Its place in the record, from 1.
        time: When it was answered, in local time with the offset from UTC.
        part: Its part, or else its file's relative path.
        verdict: Its own verdict, if there were limits.
        reasons: Why.
        gathered: It is one view of a part, whose verdict is in a later `PartEntry`.
        path: The file's absolute path, or the name under which it was sent to `serve`.
        sha256: The hash of the file's bytes, unless they could not be read.
        pixels: A hash of its pixels, if a picture that comes twice is to be known by it.
        calibration: A hash of the offset, gain and bad pixels with which it was corrected.
        stamp: In a watched folder, the file's size and its time of change in nanoseconds.
        width: In pixels.
        height: In pixels.
        detections: Its defects, or None if it was not read.
        error: Why it was not read.
        pixel_size: Its pixel size, if that is known.
        view: The reference picture that it shows, if the limits have zones.
        zones: The zones as they lie on it.
        breaches: The limits that it breaks.
        drift: How the latest frames had moved away from the training frames.
        frame: A small JPEG of what the network saw, relative to the record and named by its hash.
        picture: The picture with its detections, likewise relative, if one was written.
    """

    gathered: bool = False
    path: str
    sha256: str | None
    pixels: str | None = None
    calibration: str | None = None
    stamp: tuple[int, int] | None = None
    width: int | None = None
    height: int | None = None
    detections: tuple[Detection, ...] | None = None
    error: str | None = None
    pixel_size: Spacing | None = None
    view: str | None = None
    zones: tuple[PlacedZone, ...] = ()
    breaches: tuple[Breach, ...] = ()
    drift: tuple[str, ...] = ()
    frame: str | None = None
    picture: str | None = None


class PartEntry(_Entry, frozen=True, kw_only=True, tag="part"):
    """The line for a gathered part. Its other fields are as in `ImageEntry`.

    Attributes:
        images: The numbers of its images' lines.
    """

    images: tuple[int, ...]


Entry: TypeAlias = ImageEntry | PartEntry


class RecordedPart(NamedTuple):
    """A part's verdict with the lines of its images. A name can come again; a number cannot."""

    name: str
    number: int
    time: datetime
    verdict: Result | None
    reasons: tuple[str, ...]
    images: tuple[ImageEntry, ...]


def read_record(path: StrPath) -> Iterator[Entry]:
    """Yield a record's lines one at a time, also while a station appends to it.

    Args:
        path: The file, or the folder that holds it.

    Raises:
        InputError: It is missing, damaged or from a later release.
    """
    file = Path(path, RECORD_NAME) if os.path.isdir(path) else Path(path)
    try:
        with patiently(lambda: file.open("rb")) as lines:
            for at, line in enumerate(lines, 1):
                if _is_torn(line):
                    return
                if line.strip():
                    yield _parsed(line, f"{file}, line {at}")
    except OSError as error:
        raise InputError(f"{file}: cannot read the record: {error.strerror}") from None


def read_parts(path: StrPath) -> Iterator[RecordedPart]:
    """Yield a record's parts in the order of their verdicts, and last those that have none yet.

    An image that was not gathered with others is a part by itself.

    Raises:
        InputError: As `read_record` does.
    """
    waiting: dict[int, ImageEntry] = {}
    for entry in read_record(path):
        if isinstance(entry, PartEntry):
            images = tuple(waiting.pop(each) for each in entry.images if each in waiting)
        elif entry.gathered:
            waiting[entry.number] = entry
            continue
        else:
            images = (entry,)
        verdict = entry.verdict, entry.reasons
        yield RecordedPart(entry.part, entry.number, entry.time, *verdict, images)
    unfinished: dict[str, list[ImageEntry]] = {}
    for image in waiting.values():
        unfinished.setdefault(image.part, []).append(image)
    for name, views in unfinished.items():
        last = views[-1]
        yield RecordedPart(name, last.number, last.time, "undecided", (_STILL_OPEN,), tuple(views))


def _is_torn(line: bytes) -> bool:
    """Return whether this is what a stop left of a line of ours; a power cut may leave zeros."""
    if line.endswith(b"\n") or not _START.startswith(line.rstrip(b"\0")[: len(_START)]):
        return False
    try:
        # A whole answer is never cut off, whatever follows it.
        json.JSONDecoder().raw_decode(line.decode())
    except (ValueError, RecursionError):
        return True
    return False


def _parsed(line: bytes, where: str) -> Entry:
    try:
        # msgspec's own parser refuses the escapes of a file name that is not Unicode.
        content = json.loads(line)
        if msgspec.convert(content, _Versioned).version > FORMAT_VERSION:
            raise InputError(f"{where}: this record needs a newer xrayprep")
        entry: Entry = msgspec.convert(content, Entry)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{where}: it is damaged, or no record of ours: {error}") from None
    return entry


class _Versioned(msgspec.Struct):
    version: int


class Recorder:
    """Appends to the record in a folder that the caller holds.

    Attributes:
        path: The file.
        last: The number of its last line.
        waiting: The views that it held, when it was opened, of parts without a verdict.
        latest: The last images that it held then.

    Raises:
        InputError: The record that is there is damaged.
        OutputError: It cannot be written.
    """

    def __init__(self, folder: Path) -> None:
        self.path, self.last = folder / RECORD_NAME, 0
        self.waiting: dict[int, ImageEntry] = {}
        self.latest: deque[ImageEntry] = deque(maxlen=_LATEST)
        self._file: int | None = None
        if self.path.is_symlink():
            raise OutputError(f"{self.path} is a link; the record must be a file of its own")
        for entry in read_record(self.path) if self.path.exists() else ():
            self.last = max(self.last, entry.number)
            if isinstance(entry, PartEntry):
                for number in entry.images:
                    self.waiting.pop(number, None)
                continue
            self.latest.append(entry)
            if entry.gathered:
                self.waiting[entry.number] = entry

    def append(self, entries: Sequence[Entry]) -> None:
        """Put these lines on the disk, all or none, or raise `OutputError`."""
        try:
            file = self._file = patiently(self._open) if self._file is None else self._file
            before = os.fstat(file)
            # Lines in a file that was deleted or moved away would be lost without a sign.
            # Windows allows neither while it is open, and on some disks its file numbers change.
            if sys.platform != "win32" and not os.path.samestat(before, os.stat(self.path)):
                raise OutputError(f"{self.path} was replaced while the station was running")
            try:
                rest = memoryview(b"".join(map(ascii_json, entries)))
                while rest:
                    rest = rest[os.write(file, rest) :]
                os.fsync(file)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.ftruncate(file, before.st_size)
                raise
        except OSError as error:
            raise OutputError(f"cannot write {self.path}: {error.strerror}") from error
        self.last = entries[-1].number

    def close(self) -> None:
        """Let go of the file."""
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _open(self) -> int:
        with open(self.path, "a+b") as file:
            file.seek(0)
            for line in file:
                if _is_torn(line):
                    file.truncate(file.tell() - len(line))
                elif not line.endswith(b"\n"):
                    file.write(b"\n")
        # A new file's name must outlast a power cut too. Windows cannot open a folder.
        with contextlib.suppress(OSError):
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
