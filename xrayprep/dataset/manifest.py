"""The manifest: which files in a folder we wrote, from what, and how.

It is JSON Lines: a head, then one record per file. During a run, a record is appended before
its file is moved into place, so a killed run leaves no file of ours unaccounted for.
"""

from __future__ import annotations

import codecs
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, Literal, TypeVar

import msgspec
import xxhash

from xrayprep.dataset.model import Provenance, Source
from xrayprep.text import malformed, parse_json

T = TypeVar("T")

MANIFEST_NAME = "xrayprep-manifest.jsonl"
FORMAT_VERSION = 1

Role = Literal["image", "label", "index", "preview", "result"]


class Head(msgspec.Struct, frozen=True):
    """The manifest's first line.

    Attributes:
        version: The manifest's format version.
        finished: False while a run is writing, and after one that stopped early.
        format: The label format, or None for bare images.
        split: Whether the folder is a split dataset, which only `prepare` and `split` add to.
        classes: The class table.
        group_by: What the user said names a part, which later batches follow.
        placed: By split, the hash of every original and the name of every part that has been in
            it. It is written before any image, so a stopped run goes on as it began.
    """

    version: int
    finished: bool = False
    format: str | None = None
    split: bool = False
    classes: tuple[str, ...] = ()
    group_by: str | None = None
    placed: dict[str, list[str]] = {}


class Record(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One file that we wrote.

    Attributes:
        path: Relative to the manifest, with `/`.
        role: An image, its label file, a file that lists the whole dataset, a preview, or a
            result of training or evaluation, which writing a dataset leaves alone.
        digest: Hash of its bytes; another hash means that someone edited it.
        key: Hash of its input and settings; an equal key means that it is up to date.
        input: The file that it was made from, relative to the manifest.
        input_digest: Hash of that file's image.
        source: The original at the start of its lineage.
        group: Images that share a group stay in one split.
        provenance: Why it is no real, checked exposure.
        labels: Whether labels go with an image, or exist but could not be used.
        label_digest: Hash of those labels, which tells a later run that they have changed.
        recipe: The settings that enhanced it.
        steps: What else was done to its input, such as a flip or an inversion.
        measured: What the work found in the pixels, such as the window that it showed.
    """

    path: str
    role: Role
    digest: str = ""
    key: str = ""
    input: str | None = None
    input_digest: str = ""
    source: Source | None = None
    group: str | None = None
    provenance: tuple[Provenance, ...] = ()
    labels: Literal["written", "unusable"] | None = None
    label_digest: str = ""
    recipe: dict[str, Any] | None = None
    steps: dict[str, Any] | None = None
    measured: dict[str, Any] | None = None


@dataclass
class Manifest:
    """A head, and every record of each file; there are several only after a killed run."""

    head: Head = field(default_factory=lambda: Head(FORMAT_VERSION, finished=True))
    versions: dict[str, list[Record]] = field(default_factory=dict)

    @property
    def records(self) -> dict[str, Record]:
        """The latest record of each file."""
        return {path: versions[-1] for path, versions in self.versions.items()}


_ENCODER = msgspec.json.Encoder(order="deterministic")
_HEADS = msgspec.json.Decoder(Head)
_RECORDS = msgspec.json.Decoder(Record)


def digest_of(data: bytes | memoryview) -> str:
    """Return the 128-bit XXH3 hash of some bytes, in hexadecimal."""
    return xxhash.xxh3_128_hexdigest(data)


def encode_lines(items: Iterable[Head | Record]) -> bytes:
    """Return manifest lines."""
    return _ENCODER.encode_lines(items)


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, or raise `FileError` if it is damaged or from a later release."""
    try:
        first, *lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    except OSError as error:
        raise malformed(path, f"cannot read it: {error.strerror}") from error
    head = _parsed(first, path, _HEADS)
    if head.version > FORMAT_VERSION:
        raise malformed(path, f"manifest version {head.version} needs a newer xrayprep")
    if not head.finished:
        # Empty, or torn, perhaps inside a character; its file was not yet in place.
        lines = lines[:-1]
    versions = defaultdict(list)
    for line in filter(bytes.strip, lines):
        record = _parsed(line, path, _RECORDS)
        if not stays_inside(record.path, PurePath):
            raise malformed(path, f"{record.path!r} is outside its folder")
        versions[record.path].append(record)
    return Manifest(head, dict(versions))


def _parsed(line: bytes, path: Path, decoder: msgspec.json.Decoder[T]) -> T:
    return parse_json(line.decode(errors="surrogateescape"), path, decoder)


def stays_inside(relative: str, system: type[PurePath] = PureWindowsPath) -> bool:
    """Return whether a path names something below its folder; by default, on any system."""
    if relative[:1] not in ("", "/", "\\") and ".." not in relative and ":" not in relative:
        return True
    path = system(relative)
    return bool(relative) and not (path.anchor or ".." in path.parts)
