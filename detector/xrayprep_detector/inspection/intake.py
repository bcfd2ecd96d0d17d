"""Which images a source stands for: all at once, or path by path as they arrive."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from xrayprep.dataset import Dataset, Sample
from xrayprep.errors import FileError, InputError
from xrayprep.findings import Finding, finding
from xrayprep.formats import Listing, ReadOptions, Src, absolute, fold, in_split, list_source
from xrayprep.images import Page, read_header
from xrayprep.loading import Lineage, inspect
from xrayprep.text import StrPath

_UNREAD = ("image-missing", "image-ambiguous", "image-unreadable", "label-malformed")


class Item(msgspec.Struct, frozen=True):
    """A file that is owed an answer.

    Attributes:
        path: The file.
        name: Its relative path under the source, with `/`.
        known: Its sample if a label file gave one, or what is already known to be wrong with it.
        sent: Its path as a stream spelt it.
    """

    path: Path
    name: str
    known: Sample | Finding | None = None
    sent: str | None = None

    def sample(self, page: Page) -> Sample:
        """Return its sample, or raise `FileError`."""
        if isinstance(self.known, Finding):
            raise FileError(self.known)
        return self.known or Sample(
            name=self.name, path=self.path, header=read_header(self.path, page=page), page=page
        )


def listed(source: Src, read: ReadOptions) -> list[Item]:
    """List the images by path. Labels are read only if nothing else says where the images are.

    Raises:
        InputError: There is no image.
    """
    items: list[Item] = []
    if not isinstance(source, Dataset):
        listing = list_source(source, read)
        # Whatever was named, or looks like a picture, gets an answer.
        items += [_faulty(_advised(each), listing) for each in listing.findings]
        lineage = Lineage(listing)
        data = [
            path for path in listing.images if not (listing.scanned and lineage.is_preview(path))
        ]
        items += [Item(path, listing.relative(path)) for path in data]
        items += _embedded(listing, read) if items else []
    if not items:
        dataset = inspect(source, read)
        items += [Item(each.path, in_split(each), each) for each in dataset.samples]
        listing = Listing(dataset.root, dataset.scanned)
        items += [_faulty(each, listing) for each in dataset.findings if each.code in _UNREAD]
        if not items:
            raise InputError(f"{dataset.root}: no images found", dataset.findings)
    return sorted(items, key=lambda item: os.fspath(item.path))


def arriving(paths: Iterable[StrPath], read: ReadOptions) -> Iterator[Item]:
    """Yield at least one item for each path before taking the next, since a caller may wait.

    Raises:
        InputError: The paths ended before there was one.
    """
    root, sent = absolute(read.images or "."), None
    for given in paths:
        sent, path = os.fspath(given), absolute(given)
        for item in _items_of(path, root, read):
            yield replace(item, sent=sent) if item.path == path else item
    if sent is None:
        raise InputError("no paths were given")


def _items_of(path: Path, root: Path, read: ReadOptions) -> list[Item]:
    # `listed` reads an image's whole folder, which on a line grows with every part.
    listing = Listing(root)
    listing.add([str(path)] if os.path.isfile(path) else [])
    if listing.images:
        return [Item(path, listing.relative(path))]
    try:
        return listed([path], read)
    except InputError:
        return [_faulty(_advised(finding("image-missing", path, "it leads to no image")), listing)]


def _advised(fault: Finding) -> Finding:
    """Return a fault of a path that was given as such, and not by a label file."""
    fix = "Check the path; a relative one starts at the working folder."
    return replace(fault, fix=fix) if fault.code == "image-missing" else fault


def _faulty(fault: Finding, listing: Listing) -> Item:
    path = Path(fault.path)
    return Item(path, listing.relative(path), replace(fault, severity="error"))


def _embedded(listing: Listing, read: ReadOptions) -> list[Item]:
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
    return [Item(each.path, in_split(each), each) for each in samples if each.path not in known]
