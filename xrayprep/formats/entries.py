"""What a format's reader is given, and what it gives back."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from xrayprep.dataset.model import Annotation, Reviewed
from xrayprep.dataset.packed import PackedDefects
from xrayprep.dataset.shapes import ShapeError
from xrayprep.errors import FileError
from xrayprep.findings import finding
from xrayprep.formats.listing import Listing
from xrayprep.formats.origin import Origin
from xrayprep.formats.paths import before_upload, best_matches, fold, take_split
from xrayprep.formats.read_options import ReadOptions
from xrayprep.images.header import Header
from xrayprep.text import StrPath, read_text

SOLE_CLASS = "defect"
"""The class of shapes whose format names none."""


class Entry(msgspec.Struct, kw_only=True, gc=False):
    """What a label file says of one image, before it is checked against that image.

    Attributes:
        label_path: The label file.
        stated: The image's path as the label file gives it, with `/`.
        image: The image, if it is where the format says. Otherwise it is searched for.
        size: The width and height that the labels claim, if they claim any.
        annotations: The usable shapes, not yet clipped.
        packed: The same in place of `annotations`, if they are all plain.
        tags: What the labels say of the image as a whole, such as `OK` or `crack`.
        boxes_stated: Whether a box may differ from the bounds of its shapes.
        dropped: Whether unusable shapes were left out.
        has_embedded: Whether the label file holds a copy of the image.
        name: The sample's name, if it is not the image's path less its split folder.
        split: Its split, if the format states it.
        origin: Its original, part and provenance, as far as the label file states them.
        image_id: Its id in a COCO file.
        reviewed: What it stands for, in the copy that `review` made.
        extra: Keys to carry along.
    """

    label_path: Path
    stated: str
    image: Path | None = None
    size: tuple[int, int] | None = None
    annotations: list[Annotation] = []
    packed: PackedDefects | None = None
    tags: list[str] = []
    boxes_stated: bool = False
    dropped: bool = False
    has_embedded: bool = False
    name: str | None = None
    split: str | None = None
    origin: Origin = Origin()
    image_id: int | str | None = None
    reviewed: Reviewed | None = None
    extra: dict[str, Any] | None = None

    @property
    def drawn(self) -> Sequence[Annotation]:
        """Its shapes, packed or not."""
        return self.annotations if self.packed is None else self.packed


@dataclass
class LoadContext:
    """One load in progress.

    Attributes:
        listing: The source's files. Readers add their findings to `listing.findings`.
        options: The user's settings.
        workers: How many processes may read label files; None for as many as fit.
        classes: The format's own class table, if it has one; a reader sets it.
        extra: Dataset-wide keys to carry along; a reader sets them.
        unread_stems: Folded stems of images that may have labels which could not be read. Such an
            image is never taken as sound.
        used: The label files that were read, beside those of the entries.
        names: Images' paths less the layout's own folders; a reader sets them.
        splits: The splits that lists of images give, labelled or not; a reader sets them.
    """

    listing: Listing
    options: ReadOptions
    workers: int | None = 1
    classes: list[str] | None = None
    extra: dict[str, Any] | None = None
    unread_stems: set[str] = field(default_factory=set)
    used: set[Path] = field(default_factory=set)
    names: dict[Path, str] = field(default_factory=dict)
    splits: dict[Path, str] = field(default_factory=dict)
    _headers: dict[Path, Header] = field(default_factory=dict)

    def fork(self) -> LoadContext:
        """Return a fresh context for the same files, with findings of its own."""
        listing = copy.copy(self.listing)
        listing.findings = []
        return LoadContext(listing, self.options, self.workers, _headers=self._headers)

    def text(self, path: Path) -> str:
        """Return a label file's text, or raise `FileError`."""
        return read_text(path, self.options.encoding)

    def glance(self, path: Path) -> str:
        """Return a file's text for a look at its keys, in any code page; empty if unreadable."""
        with suppress(FileError):
            return read_text(path, "latin-1")
        return ""

    def holding(self, key: re.Pattern[str], *suffixes: str) -> Iterator[Path]:
        """Yield the files with these suffixes in which a pattern occurs."""
        return (
            path for path in self.listing.with_suffix(*suffixes) if key.search(self.glance(path))
        )

    def header(self, path: Path) -> Header:
        """Return an image's header, or raise `FileError`."""
        if (header := self._headers.get(path)) is None:
            header = self._headers[path] = self.options.header(path)
        return header

    def known_image(self, path: str, header: Header) -> Path:
        """Return a listed image, and keep the header that was read of it elsewhere."""
        self._headers[image := self.listed[path]] = header
        return image

    def existing(self, folder: StrPath, stated: str) -> Path | None:
        """Return the file that a label file's path leads to from `folder`, if there is one."""
        path = os.path.normpath(os.path.join(folder, stated))
        if not os.path.isfile(path):
            return None
        # The listing's own object already knows its text and hash, which are slow to work out.
        return self.listed.get(path) or Path(path)

    def find_image(self, stated: str, label: Path) -> Path | None:
        """Return the one image that a path, or just a name, in a label file can mean."""
        home, name = label.parent, PurePosixPath(stated)
        folders = [self.options.images] if self.options.images else [home, home / "images"]
        for folder in (*folders, self.listing.root):
            if image := self.existing(folder, stated):
                return image
        if self.listing.scanned is None:  # Only the label file was named.
            names = (name.name, before_upload(name.name))
            return next(filter(None, (self.existing(f, n) for n in names for f in folders)), None)
        namesakes = self.listing.named(name.name) or self.listing.named(name.stem)
        found = best_matches(self.in_split_of(label, namesakes), stated, label)
        return found[0] if len(found) == 1 else None

    def in_split_of(self, label: Path, images: list[Path]) -> list[Path]:
        """Leave out the images that lie in another split's folder than a label file does."""
        own = take_split(self.listing.relative(label))[0]
        splits = (take_split(self.listing.relative(image))[0] for image in images)
        return [
            i for i, split in zip(images, splits, strict=True) if not own or split in (None, own)
        ]

    def size_of(self, entry: Entry) -> tuple[int, int]:
        """Return the size that an entry's fractions refer to, or raise `ShapeError`."""
        with suppress(FileError):
            if entry.size is None and entry.image:
                header = self.header(entry.image)
                return header.width, header.height
        if entry.size is None:
            raise ShapeError("shape-malformed", "its position depends on an image that is unusable")
        return entry.size

    @cached_property
    def listed(self) -> dict[str, Path]:
        """The source's images by the text of their paths."""
        return {str(image): image for image in self.listing.images}

    def report(
        self,
        code: str,
        path: Path,
        message: str,
        *,
        shape: int | None = None,
        other: Path | None = None,
    ) -> None:
        """Record a finding."""
        self.listing.findings.append(finding(code, path, message, shape=shape, other=other))

    def report_error(self, error: FileError, *images: str | Path) -> None:
        """Record a file that cannot be used, and the images whose labels it may hold."""
        self.listing.findings.append(error.finding)
        self.mark_unread(*images)

    def drop_shape(self, entry: Entry, error: ShapeError, index: int, where: str) -> None:
        """Record a shape that cannot be used; `where` helps to find it, and may be empty."""
        message = f"{where}: {error}" if where else str(error)
        self.report(error.code, entry.label_path, message, shape=index)
        entry.dropped = True

    @contextmanager
    def shape_errors(self, entry: Entry, index: int, where: str) -> Iterator[None]:
        """Drop the shape whose reading raises `ShapeError`."""
        try:
            yield
        except ShapeError as error:
            self.drop_shape(entry, error, index, where)

    def mark_unread(self, *paths: str | Path) -> None:
        """Note that images with these files' stems may have labels that were not read."""
        self.unread_stems.update(fold(Path(path).stem) for path in paths)
