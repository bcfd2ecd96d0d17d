"""Settings for reading a source."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xrayprep.dataset.model import LINE_WIDTH, Dataset
from xrayprep.errors import UsageError
from xrayprep.images.header import Header, Page
from xrayprep.images.reader import find_correction, read_header
from xrayprep.text import StrPath

Src = StrPath | Iterable[StrPath] | Dataset
"""An image, a label file, a folder, several such paths, or a dataset that is already loaded."""


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source.

    Attributes:
        format: The label format, such as `labelme` or `coco`, if it is not to be recognised.
        images: The folder that a COCO file's names, or a list of paths, are relative to.
        labels: The class names in id order, or a file with one per line. Others are errors.
        encoding: The code page of label files that are not Unicode.
        rename: New class names by old name or wildcard pattern. Equal new names merge.
        drop: Names or wildcard patterns of classes to leave out, after renaming.
        unlabelled_as_sound: Take images without a label file as checked and free of defects.
        page: The page of each stack to read, or `"mean"`.
        line_width: Pixels by which lines and points are thickened.
        originals: Put the labels of enhanced images on the raw images that those were made from.
        exclude: Files and folders inside the source to pass over.
        masks: The folder of mask images, which pair with the images by name or by number.
        columns: The meaning of a box table's columns in order, such as `image,x1,y1,x2,y2,label`.
        raw: The layout of frames without a header, as `WxH[:DTYPE[:OFFSET]]`.
        dark: A file or a folder of frames without radiation, whose mean is subtracted.
        flat: A file or a folder of frames of the open beam, which give the gain and the bad pixels.
    """

    format: str | None = None
    images: StrPath | None = None
    labels: StrPath | Sequence[str] | None = None
    encoding: str | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    drop: Sequence[str] = ()
    unlabelled_as_sound: bool = False
    page: Page = None
    line_width: float = LINE_WIDTH
    originals: bool = False
    exclude: Sequence[StrPath] = ()
    masks: StrPath | None = None
    columns: str | None = None
    raw: str | None = None
    dark: StrPath | None = None
    flat: StrPath | None = None

    def __post_init__(self) -> None:
        if isinstance(self.drop, str):
            raise UsageError(f"drop takes a list of names, such as [{self.drop!r}]")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"--encoding {self.encoding!r} is not a known encoding") from None
        if not (math.isfinite(self.line_width) and self.line_width >= 1):
            raise UsageError(f"--line-width must be at least 1, not {self.line_width}")
        if self.images is not None and not os.path.isdir(self.images):
            raise UsageError(f"--images {os.fspath(self.images)} is not a folder")
        find_correction(self.page, self.raw, self.dark, self.flat)

    @property
    def calibration_files(self) -> tuple[str, ...]:
        """The dark and flat frames, as absolute paths. They are never samples."""
        correction = find_correction(self.page, self.raw, self.dark, self.flat)
        return correction.dark + correction.flat if correction else ()

    def header(self, path: StrPath, data: bytes | None = None) -> Header:
        """Return the header of an image file, or of `data` under its name, or raise `FileError`."""
        return read_header(
            path, page=self.page, data=data, raw=self.raw, dark=self.dark, flat=self.flat
        )
