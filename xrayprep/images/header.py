"""What is known about an image before its pixels are decoded."""

from __future__ import annotations

import posixpath
from typing import Any, Literal, TypedDict

import msgspec

from xrayprep import limits

DICOM_SUFFIXES = (".dcm", ".dicom", ".diconde", ".ima")
RAW_SUFFIXES = (".raw", ".bin", ".dat", ".img")
IMAGE_SUFFIXES = (
    *(".tif", ".tiff", ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp"),
    *(".pgm", ".ppm", ".pnm", *DICOM_SUFFIXES, *RAW_SUFFIXES),
)
"""The endings that an image's name loses when it gets another. `is_image` says what is one."""

Page = int | Literal["mean"] | None
"""Which page of a stack to read: one counted from 0, their mean, or None to refuse stacks."""

RECIPE_PREFIX = "xrayprep-recipe:"
_FACTS_PREFIX = "xrayprep-pixels:"


class Spacing(msgspec.Struct, frozen=True):
    """Millimetres between pixel centres.

    Attributes:
        row: Between rows, that is along y.
        column: Between columns, that is along x.
        plane: Where the distances hold. `unknown` means that the file does not say.
    """

    row: float
    column: float
    plane: Literal["part", "detector", "unknown"]


class Correction(msgspec.Struct, frozen=True):
    """A detector's calibration: where its frames are, and what they show.

    It holds no pixels, so that it travels cheaply to other processes, which read the frames.

    Attributes:
        dark: The dark frames' files.
        flat: The flat frames' files.
        raw: The layout of those that have no header.
        digest: A hash of the offset, gain and bad pixels that they give.
        width: Pixels across.
        height: Pixels down.
        level: The median of the brighter of the mean dark and the mean flat field.
        bad_pixels: How many pixels are replaced, those in bad lines included.
        bad_rows: The rows that fail as a whole, counted from 0.
        bad_columns: The columns that do.
    """

    dark: tuple[str, ...]
    flat: tuple[str, ...]
    raw: str | None
    digest: str
    width: int
    height: int
    level: float
    bad_pixels: int
    bad_rows: tuple[int, ...]
    bad_columns: tuple[int, ...]


class Header(msgspec.Struct, frozen=True, gc=False):
    """An image's size, depth and tags.

    Attributes:
        format: `tiff`, `png`, `jpeg`, `bmp`, `webp`, `pnm`, `dicom` or `raw`.
        width: Pixels across, as read, so after any turn.
        height: Pixels down, as read.
        bits: Bits per stored sample. Half floats count as 32, since they are read so.
        inverted: The file stores white as zero; reading inverts it.
        orientation: The file's orientation tag, 1 being upright.
        turned: Reading obeys that tag. It does not for grey TIFFs of more than 8 bits.
        pages: Full-size pages or frames in the file.
        recipe: The settings that enhanced it, if xrayprep did.
        spacing: The pixel size, if a DICOM file states it.
        component: The part's identity, if a DICONDE file states it.
        negative: Whether thick metal is bright as read, as on film; None if the file does not say.
        corrected: The pixels as read have had a detector correction, now or before.
        correction: The correction that reading applies.
        raw: The layout of a file without a header, as `WxH:DTYPE:OFFSET`.
        unusual: It is stored in a way that LabelMe or OpenCV would refuse or misread.
        needs_codec: It is a TIFF that tifffile decodes only with imagecodecs, which LabelMe lacks.
    """

    format: str
    width: int
    height: int
    bits: int
    inverted: bool = False
    orientation: int = 1
    turned: bool = False
    pages: int = 1
    recipe: dict[str, Any] | None = None
    spacing: Spacing | None = None
    component: str | None = None
    negative: bool | None = None
    corrected: bool = False
    correction: Correction | None = None
    raw: str | None = None
    unusual: bool = False
    needs_codec: bool = False

    @property
    def plain(self) -> bool:
        """Whether other programs see the same pixels in this file as we do."""
        return (
            self.format not in ("dicom", "pnm", "raw")
            and self.orientation == self.pages == 1
            and not (self.inverted or self.unusual or self.correction)
        )

    @property
    def polarity(self) -> str:
        """How its grey levels run, in words. Images that differ in this may not look alike."""
        if self.negative:
            return "thick metal bright"
        return "white as zero" if self.inverted and self.negative is None else "black as zero"

    def written_as(self, format: str) -> Header:
        """Return the header that this image has once `encode_image` has written it."""
        return Header(format, self.width, self.height, self.bits, **self.notes)

    @property
    def notes(self) -> Notes:
        """What stays true of the pixels in every file that we make of them."""
        return Notes(recipe=self.recipe, negative=self.negative, corrected=self.corrected)


class Notes(TypedDict, total=False):
    """The fields of `Header` that we keep in the comment of a file that we write."""

    recipe: dict[str, Any] | None
    negative: bool | None
    corrected: bool


def split_suffix(name: str) -> tuple[str, str]:
    """Return an image's name and its suffix. The end of `part.001` or of a DICOM UID is none."""
    stem, suffix = posixpath.splitext(name)
    return (stem, suffix) if suffix.lower() in IMAGE_SUFFIXES else (name, "")


def format_notes(notes: Notes) -> bytes:
    """Return a file's comment: a line for the recipe and one for the rest, if there are any."""
    facts = {"corrected": notes.get("corrected") or None, "negative": notes.get("negative")}
    lines = {
        RECIPE_PREFIX: notes.get("recipe"),
        _FACTS_PREFIX: {name: value for name, value in facts.items() if value is not None},
    }
    return b"\n".join(
        prefix.encode() + msgspec.json.encode(content, order="sorted")
        for prefix, content in lines.items()
        if content
    )


def parse_notes(comment: object) -> Notes:
    """Return the notes in a file's comment, which are none if the comment is not ours."""
    notes = Notes()
    text = comment.decode("latin-1") if isinstance(comment, bytes) else str(comment)
    for line in text.split("\n"):
        content = line.partition(":")[2]
        if line.startswith(RECIPE_PREFIX):
            notes["recipe"] = msgspec.json.decode(content, type=dict[str, Any])
        elif line.startswith(_FACTS_PREFIX):
            notes |= msgspec.json.decode(content, type=Notes)
    return notes


def choose_pages(count: int, page: Page) -> range:
    """Return the pages to read from a file that has `count`."""
    if count == 1 or page == "mean":
        return range(count)
    if page is None:
        raise ValueError(f"it holds {count} pages; pick one with --page N, or use --page mean")
    if not 0 <= page < count:
        raise ValueError(f"it has no page {page}; its {count} pages are counted from 0")
    return range(page, page + 1)


def check_size(width: int, height: int, pages: int = 1) -> None:
    """Refuse an empty image, or one past the limit, before memory is taken for it."""
    if width < 1 or height < 1:
        raise ValueError("it has no pixels")
    if width * height * pages > limits.MAX_PIXELS:
        size = f"{width}×{height}" + (f"×{pages}" if pages > 1 else "")
        raise ValueError(f"{size} pixels is past the limit of {limits.MAX_PIXELS:,}")
