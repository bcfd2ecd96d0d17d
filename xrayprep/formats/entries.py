"""What a format's reader is given, and what it gives back."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from xrayprep.dataset.model import Annotation
from xrayprep.findings import finding
from xrayprep.formats.listing import Listing
from xrayprep.formats.origin import Origin
from xrayprep.formats.paths import fold
from xrayprep.formats.paths import take_split as take_split
from xrayprep.formats.read_options import ReadOptions
from xrayprep.images.header import Header
from xrayprep.text import StrPath, read_text


class Entry(msgspec.Struct, kw_only=True, gc=False):
    """What a label file says of one image, before it is checked against that image.

    Attributes:
        label_path: The label file.
        stated: The image's path as the label file gives it, with `/`.
        image: The image, if it is where the format says. Otherwise it is searched for.
        size: The width and height that the labels claim, if they claim any.
        annotations: The usable shapes, not yet clipped.
        boxes_stated: Whether a box may differ from the bounds of its shapes.
        dropped: Whether unusable shapes were left out.
        has_embedded: Whether the label file holds a copy of the image.
        name: The sample's name, if it is not the image's path less its split folder.
        split: Its split, if the format states it.
        origin: Its original, part and provenance, as far as the label file states them.
        extra: Keys to carry along.
    """

    label_path: Path
    stated: str
    image: Path | None = None
    size: tuple[int, int] | None = None
    annotations: list[Annotation] = []
    boxes_stated: bool = False
    dropped: bool = False
    has_embedded: bool = False
    name: str | None = None
    split: str | None = None
    origin: Origin = Origin()
    extra: dict[str, Any] | None = None


@dataclass
class LoadContext:
    """One load in progress.

    Attributes:
        listing: The source's files. Readers add their findings to `listing.findings`.
        options: The user's settings.
        classes: The format's own class table, if it has one; a reader sets it.
        extra: Dataset-wide keys to carry along; a reader sets them.
        unread_stems: Folded stems of images that may have labels which could not be read. Such an
            image is never taken as sound.
        names: Images' paths less the layout's own folders; a reader sets them.
        splits: The splits that lists of images give, labelled or not; a reader sets them.
    """

    listing: Listing
    options: ReadOptions
    classes: list[str] | None = None
    extra: dict[str, Any] | None = None
    unread_stems: set[str] = field(default_factory=set)
    names: dict[Path, str] = field(default_factory=dict)
    splits: dict[Path, str] = field(default_factory=dict)
    _headers: dict[Path, Header] = field(default_factory=dict)

    def text(self, path: Path) -> str:
        """Return a label file's text, or raise `FileError`."""
        return read_text(path, self.options.encoding)

    def header(self, path: Path) -> Header:
        """Return an image's header, or raise `FileError`."""
        if (header := self._headers.get(path)) is None:
            header = self._headers[path] = self.options.header(path)
        return header

    def existing(self, folder: StrPath, stated: str) -> Path | None:
        """Return the file that a label file's path leads to from `folder`, if there is one."""
        path = os.path.normpath(os.path.join(folder, stated))
        if not os.path.isfile(path):
            return None
        # The listing's own object already knows its text and hash, which are slow to work out.
        return self._listed.get(path) or Path(path)

    @cached_property
    def _listed(self) -> dict[str, Path]:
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

    def mark_unread(self, path: str | Path) -> None:
        """Note that images with this file's stem may have labels that were not read."""
        self.unread_stems.add(fold(Path(path).stem))
