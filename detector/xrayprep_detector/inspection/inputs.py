"""Which images a source stands for: all at once, or path by path as they arrive."""

from __future__ import annotations

import dataclasses
import functools
import os
import queue
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from xrayprep.dataset import MANIFEST_NAME, Dataset, Provenance, Sample
from xrayprep.errors import FileError, InputError
from xrayprep.findings import Finding, finding
from xrayprep.formats import (
    Listing,
    ReadOptions,
    Src,
    absolute,
    fold,
    in_split,
    list_source,
    path_order,
)
from xrayprep.images import read_bytes
from xrayprep.loading import Lineage, inspect, sample_bytes
from xrayprep.text import StrPath, printable

_UNREAD = ("image-missing", "image-ambiguous", "image-unreadable", "label-malformed")
_UNDECODED = re.compile("[\0\ud800-\udfff]")
_PAUSE_SECONDS = 0.25


class InputFile(msgspec.Struct, frozen=True):
    """A file that is owed an answer.

    Attributes:
        path: The file.
        name: Its relative path under the source, with `/`.
        known: Its sample if a label file gave one, or what is already known to be wrong with it.
        sent: Its path as a stream spelt it.
        provenance: What a manifest says of it, which its pre-label must keep.
        data: Its bytes, if they are already in hand.
        stamp: In a watched folder, its size and time of change when they were read.
        uploaded: It is no file on this machine, and `path` is only a name.
    """

    path: Path
    name: str
    known: Sample | Finding | None = None
    sent: str | None = None
    provenance: tuple[Provenance, ...] = ()
    data: bytes | None = None
    stamp: tuple[int, int] | None = None
    uploaded: bool = False

    def contents(self, read: ReadOptions) -> bytes:
        """Return its image's bytes, or raise `FileError`."""
        if self.data is not None:
            return self.data
        if isinstance(self.known, Finding):
            raise FileError(self.known)
        return sample_bytes(self.known, read.encoding) if self.known else read_bytes(self.path)

    def sample(self, read: ReadOptions, data: bytes | None = None) -> Sample:
        """Return its sample, from `data` if that is given, or raise `FileError`."""
        if isinstance(self.known, Finding):
            raise FileError(self.known)
        return self.known or Sample(
            name=self.name,
            path=self.path,
            header=read.header(self.path, data),
            page=read.page,
            provenance=self.provenance,
        )


def list_inputs(source: Src, read: ReadOptions) -> list[InputFile]:
    """List the images by path. Labels are read only if nothing else says where the images are.

    Raises:
        InputError: There is no image.
    """
    files: list[InputFile] = []
    if not isinstance(source, Dataset):
        listing = list_source(source, read)
        # Whatever was named, or looks like a picture, gets an answer.
        files += [_faulty(_advised(each), listing) for each in listing.findings]
        lineage = Lineage(listing)
        data = [
            path for path in listing.images if not (listing.scanned and lineage.is_preview(path))
        ]
        files += [
            InputFile(path, listing.relative(path), provenance=lineage.provenance(path))
            for path in data
        ]
        files += _embedded(listing, read) if files else []
    if not files:
        dataset = inspect(source, read)
        files += [InputFile(each.path, in_split(each), each) for each in dataset.samples]
        listing = Listing(dataset.root, dataset.scanned)
        files += [_faulty(each, listing) for each in dataset.findings if each.code in _UNREAD]
        if not files:
            raise InputError(f"{dataset.root}: no images found", dataset.findings)
    return sorted(files, key=lambda file: path_order(file.path))


def stream_inputs(paths: Iterable[StrPath], read: ReadOptions) -> Iterator[InputFile]:
    """Yield at least one file for each path before taking the next, since a caller may wait.

    Raises:
        InputError: The paths ended before there was one.
    """
    root, sent = absolute(read.images or "."), None
    for given in paths:
        sent = os.fspath(given)
        if _UNDECODED.search(sent):
            yield _undecoded(sent)
            continue
        path = absolute(given)
        for file in _files_of(path, root, read):
            yield replace(file, sent=sent) if file.path == path else file
    if sent is None:
        raise InputError("no paths were given")


def _undecoded(line: str) -> InputFile:
    """Return the fault of a line that is no path. Nothing is opened for it."""
    shown = printable(line)
    cause = "it holds NUL, as UTF-16 does" if "\0" in line else "it is not UTF-8"
    fix = (
        "Send UTF-8 (in cmd, after chcp 65001), a path on each line; if they end with NUL, pass -0."
    )
    fault = Finding("name-unusable", "error", shown, f"this line is no path: {cause}", fix)
    return InputFile(Path(shown), "undecoded", fault, sent=shown)


def with_pauses(files: Iterator[InputFile]) -> Iterator[InputFile | None]:
    """Yield the files, and None now and then while none comes, so that a caller can keep time."""
    handed: queue.SimpleQueue[InputFile | BaseException | None] = queue.SimpleQueue()

    def draw() -> None:
        try:
            handed.put(next(files, None))
        except BaseException as error:
            handed.put(error)

    while True:
        # A daemon, since nothing can interrupt its wait for a path that never comes.
        threading.Thread(target=draw, name="xrayprep-input", daemon=True).start()
        while True:
            try:
                file = handed.get(timeout=_PAUSE_SECONDS)
                break
            except queue.Empty:
                yield None
        if isinstance(file, BaseException):
            raise file
        if file is None:
            return
        yield file


def found_file(path: Path, root: Path, read: ReadOptions) -> InputFile | None:
    """Return a file that is owed an answer, since it is an image or may be one."""
    # `list_inputs` reads an image's whole folder, which on a line grows with every part.
    listing = Listing(root, raw=read.raw)
    listing.add([str(path)] if os.path.isfile(path) else [])
    if not listing.images:
        return next((_faulty(each, listing) for each in listing.findings), None)
    manifests = filter(os.path.isfile, (folder / MANIFEST_NAME for folder in path.parents))
    lineages = (_lineage(each, each.stat().st_mtime_ns) for each in manifests)
    provenance = next(filter(None, (each.provenance(path) for each in lineages)), ())
    return InputFile(path, listing.relative(path), provenance=provenance)


def _files_of(path: Path, root: Path, read: ReadOptions) -> list[InputFile]:
    if (file := found_file(path, root, read)) and not file.known:
        return [file]
    try:
        return list_inputs([path], read)
    except InputError:
        missing = _advised(finding("image-missing", path, "it leads to no image"))
        return [_faulty(missing, Listing(root))]


@functools.lru_cache(maxsize=4)
def _lineage(manifest: Path, modified: int) -> Lineage:
    """Read a manifest once for as long as it is unchanged, and not for each of its images."""
    listing = Listing(manifest.parent, manifest.parent)
    listing.add([str(manifest)])
    return Lineage(listing)


def _advised(fault: Finding) -> Finding:
    """Return a fault of a path that was given as such, and not by a label file."""
    fix = "Check the path; a relative one starts at the working folder."
    return replace(fault, fix=fix) if fault.code == "image-missing" else fault


def _faulty(fault: Finding, listing: Listing) -> InputFile:
    path = Path(fault.path)
    return InputFile(path, listing.relative(path), replace(fault, severity="error"))


def _embedded(listing: Listing, read: ReadOptions) -> list[InputFile]:
    """Return the images that only a LabelMe file holds or leads to."""
    alone = [
        path for path in listing.with_suffix(".json") if fold(path.stem) not in listing.by_stem
    ]
    options = dataclasses.replace(read, format="labelme", images=listing.root)
    try:
        samples = inspect(alone, options).samples if alone else ()
    except InputError:
        return []
    known = set(listing.images)
    return [
        InputFile(each.path, in_split(each), each) for each in samples if each.path not in known
    ]
