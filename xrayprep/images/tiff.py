"""TIFF, through tifffile."""

from __future__ import annotations

import io
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, TiffPage

from xrayprep.images.header import Header, Page, check_size, choose_pages, parse_notes
from xrayprep.images.pixels import Pixels, invert, mean_of

_ORIENTATION_TAG = 274
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file without decoding it."""
    with tifffile.TiffFile(file) as tiff:
        return _inspect(tiff, page)[0]


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the pixels, larger being brighter."""
    # tifffile's objects form cycles; closing the buffer frees the bytes without a collection.
    with io.BytesIO(data) as file, tifffile.TiffFile(file) as tiff:
        header, pages = _inspect(tiff, page)
        return header, mean_of((_pixels(each, data) for each in pages), len(pages))


def _stored_pages(tiff: tifffile.TiffFile) -> list[TiffPage]:
    pages: dict[int, TiffPage] = {}
    for each in tiff.pages:
        if each.offset in pages:  # tifffile would go round for ever.
            raise ValueError("its list of pages runs in a circle")
        pages[each.offset] = each.aspage()
    return list(pages.values())


def _inspect(tiff: tifffile.TiffFile, page: Page) -> tuple[Header, list[TiffPage]]:
    stored = _stored_pages(tiff)
    if not stored:
        raise ValueError("it is cut short: no image directory is left")
    # Thumbnails and transparency masks are not pages of a stack.
    full = [each for each in stored if not (each.is_reduced or each.is_mask)] or stored[:1]
    pages = [full[index] for index in choose_pages(len(full), page)]
    first = pages[0]
    check_size(first.imagewidth, first.imagelength, len(pages))
    for each in pages:
        _check_page(each, first, tiff.filehandle.size)
    tag = first.tags.valueof(_ORIENTATION_TAG, 1)
    orientation = int(tag) if tag in range(1, 9) else 1
    bits = int(np.max(first.bitspersample))
    # LabelMe turns only what Pillow opens for it, and labels refer to what it showed.
    turned = orientation > 1 and bits <= 8
    width, height = first.imagewidth, first.imagelength
    if turned and orientation >= 5:
        width, height = height, width
    header = Header(
        "tiff",
        width,
        height,
        bits,
        inverted=_is_inverted(first),
        orientation=orientation,
        turned=turned,
        pages=len(full),
        **parse_notes(first.description),
    )
    return header, pages


def _is_inverted(page: TiffPage) -> bool:
    # tifffile reports a missing photometric tag as 0, which would read as white-is-zero.
    return page.photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" in page.tags


def _check_page(page: TiffPage, first: TiffPage, file_size: int) -> None:
    if page.shape != first.shape:
        raise ValueError("its pages differ in size; pick one with --page N")
    if page.is_tiled:  # A tile is decoded whole, however little of it the image uses.
        check_size(page.tilewidth, page.tilelength, page.tiledepth)
    if page.dtype is None or page.dtype.kind not in "buif":
        raise ValueError("its samples are not integers or real numbers")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise ValueError(f"compression {name} is not supported; save it with LZW, Deflate or none")
    colours = page.samplesperpixel - sum(extra != 0 for extra in page.extrasamples)
    if (
        page.imagedepth > 1
        or page.samplesperpixel > 4
        or (page.photometric in _GREY and colours > 1)
    ):
        raise ValueError("it packs several pictures into one page; save each as a page or a file")
    as_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in (6, 7)
    )
    if not (as_rgb or page.photometric in (*_GREY, PHOTOMETRIC.PALETTE)):
        raise ValueError("its colour space is not supported; save it as grey or RGB")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends, default=file_size + 1) > file_size:
        raise ValueError("it is cut short: its pixels run past the end of the file")


def _pixels(page: TiffPage, data: bytes) -> Pixels:
    assert page.dtype is not None
    if (
        page.is_final
        and page.parent.byteorder == "<"
        and page.dataoffsets[0] % page.dtype.itemsize == 0
    ):
        # The usual radiograph is stored raw: a view of the file's bytes spares a copy.
        pixels = np.frombuffer(data, page.dtype, page.size, page.dataoffsets[0])
    else:
        pixels = page.asarray(maxworkers=1)
    planes, _, height, width, samples = page.shaped
    if planes > 1:
        pixels = np.moveaxis(pixels.reshape(planes, height, width), 0, -1)
    else:
        pixels = pixels.reshape((height, width, samples) if samples > 1 else (height, width))
    bits = int(np.max(page.bitspersample))
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        table = page.colormap.T
        if bits <= 8:
            table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
        return np.take(table, pixels, axis=0)
    if pixels.dtype == bool:
        pixels, bits = pixels * np.uint8(255), 8
    elif pixels.dtype == np.float16:
        pixels = pixels.astype(np.float32)
    return invert(pixels, bits) if _is_inverted(page) else pixels
