"""Reading any supported image, recognised by its content, and corrected if asked."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from xrayprep.images.calibration import calibrate, calibration_of
from xrayprep.images.decoding import blaming, stored_header, stored_image
from xrayprep.images.decoding import read_bytes as read_bytes
from xrayprep.images.header import Correction, Header, Page
from xrayprep.images.pixels import Pixels
from xrayprep.images.raw import parse_layout
from xrayprep.text import StrPath


class Image(NamedTuple):
    """Pixels at their stored depth, larger being brighter, and the file's header."""

    pixels: Pixels
    header: Header


def read_image(
    path: StrPath,
    *,
    grey: bool = False,
    page: Page = None,
    raw: str | None = None,
    dark: StrPath | None = None,
    flat: StrPath | None = None,
) -> Image:
    """Read a TIFF, PNG, JPEG, BMP, WebP, PGM, DICOM or headerless file at full depth.

    White-is-zero files are inverted at every depth. Orientation tags are obeyed as LabelMe
    obeys them: always, except in grey TIFFs of more than 8 bits.

    Args:
        path: The file.
        grey: Reduce colour to its luma. Grey stored as RGB is always one channel.
        page: The page of a stack, or `"mean"`. Without it a stack is refused.
        raw: The layout of a file without a header, as `WxH[:DTYPE[:OFFSET]]`.
        dark: A file or a folder of frames without radiation, whose mean is subtracted.
        flat: A file or a folder of frames of the open beam, which give the gain and the bad pixels.

    Raises:
        FileError: The file is missing, damaged, unsupported or past the size limit, or the
            calibration is for another size.
        UsageError: `raw` is malformed, or the calibration frames are unusable.
    """
    correction = find_correction(page, raw, dark, flat)
    data = read_bytes(path)
    pixels, header = decode_image(data, path, grey=grey, page=page, raw=raw, correction=correction)
    return Image(np.require(pixels, requirements="W"), header)


def read_header(
    path: StrPath,
    *,
    page: Page = None,
    data: bytes | None = None,
    raw: str | None = None,
    dark: StrPath | None = None,
    flat: StrPath | None = None,
) -> Header:
    """Return the header that `read_image` would, of the file or of `data` under its name."""
    correction = find_correction(page, raw, dark, flat)
    return _with_correction(stored_header(path, data, page, raw), correction, path)


def decode_image(
    data: bytes,
    name: StrPath,
    *,
    grey: bool = False,
    page: Page = None,
    raw: str | None = None,
    correction: Correction | None = None,
) -> Image:
    """Like `read_image`, from a file's bytes. The pixels may be a read-only view of them."""
    header, pixels = stored_image(data, name, page, raw, grey=grey or correction is not None)
    header = _with_correction(header, correction, name)
    if header.correction:
        with blaming(name):
            pixels = calibration_of(header.correction).apply(pixels)
    return Image(pixels, header)


def find_correction(
    page: Page, raw: str | None, dark: StrPath | None, flat: StrPath | None
) -> Correction | None:
    """Check these arguments of `read_image`, and return the correction that they ask for."""
    layout = None if raw is None else str(parse_layout(raw))
    if dark is None and flat is None:
        return None
    return calibrate(dark, flat, layout, raw_stacks=page is not None)


def _with_correction(header: Header, correction: Correction | None, name: StrPath) -> Header:
    if correction is None or header.corrected:
        return header
    with blaming(name):
        if header.recipe:
            raise ValueError(
                "it is enhanced, so --dark and --flat no longer fit; give the original"
            )
        if (header.width, header.height) != (correction.width, correction.height):
            frame = (correction.flat or correction.dark)[0]
            raise ValueError(
                f"it is {header.width}×{header.height}, but the calibration frame {frame} is "
                f"{correction.width}×{correction.height}"
            )
        if header.bits <= 8 and correction.level > 255:
            raise ValueError("it has 8 bits, but the calibration frames have more")
    return replace(header, corrected=True, correction=correction)
