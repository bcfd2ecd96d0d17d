"""What is known about an image before its pixels are decoded."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from xrayprep import limits

IMAGE_SUFFIXES = (
    *(".tif", ".tiff", ".png", ".jpg", ".jpeg", ".bmp", ".webp"),
    *(".dcm", ".dicom", ".diconde"),
)

Page = int | Literal["mean"] | None
"""Which page of a stack to read: one counted from 0, their mean, or None to refuse stacks."""

RECIPE_PREFIX = "xrayprep-recipe:"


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


class Header(msgspec.Struct, frozen=True, gc=False):
    """An image's size, depth and tags.

    Attributes:
        format: `tiff`, `png`, `jpeg`, `bmp`, `webp` or `dicom`.
        width: Pixels across, as read, so after any turn.
        height: Pixels down, as read.
        bits: Bits per stored sample.
        inverted: The file stores white as zero; reading inverts it.
        orientation: The file's orientation tag, 1 being upright.
        turned: Reading obeys that tag. It does not for TIFFs of more than 8 bits.
        pages: Full-size pages or frames in the file.
        recipe: The settings that enhanced it, if xrayprep did.
        spacing: The pixel size, if a DICOM file states it.
        component: The part's identity, if a DICONDE file states it.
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

    @property
    def plain(self) -> bool:
        """Whether other programs see the same pixels in this file as we do."""
        return (
            self.format != "dicom"
            and self.orientation == 1
            and self.pages == 1
            and not self.inverted
        )


def parse_recipe(text: object) -> dict[str, Any] | None:
    """Return the recipe in a file's comment, or None if the comment is not ours."""
    if isinstance(text, bytes):
        text = text.decode("latin-1")
    if not isinstance(text, str) or not text.startswith(RECIPE_PREFIX):
        return None
    return msgspec.json.decode(text.removeprefix(RECIPE_PREFIX), type=dict[str, Any])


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
