"""TIFF, through tifffile."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, TiffPage

from xrayprep.images.header import Header, Page, check_size, choose_pages, parse_notes
from xrayprep.images.pixels import Pixels, invert, mean_of

_ORIENTATION_TAG = 274
_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_USUAL_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)
"""None, fax, LZW, JPEG, Deflate and PackBits, which OpenCV and Pillow have."""
_BUILT_IN_COMPRESSIONS = (1, 8, 32773, 32946)
"""None, Deflate and PackBits, which tifffile has by itself."""


class _Frame(NamedTuple):
    """One picture of a file. A page may stand for several, as ImageJ's large stacks do."""

    page: TiffPage
    place: int


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file without decoding it."""
    with tifffile.TiffFile(file) as tiff:
        return _inspect(tiff, page)[0]


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the pixels, larger being brighter."""
    # tifffile's objects form cycles; closing the buffer frees the bytes without a collection.
    with io.BytesIO(data) as file, tifffile.TiffFile(file) as tiff:
        header, frames = _inspect(tiff, page)
        return header, mean_of(_pictures(frames, data), len(frames))


def _stored_pages(tiff: tifffile.TiffFile) -> list[TiffPage]:
    pages: dict[int, TiffPage] = {}
    for each in tiff.pages:
        if each.offset in pages:  # tifffile would go round for ever.
            raise ValueError("its list of pages runs in a circle")
        page = pages[each.offset] = each.aspage()
        if page.is_reduced and page.pages:  # A thumbnail may hold its image as a child.
            children = (page.pages[at].aspage() for at in range(len(page.subifds or ())))
            pages |= {child.offset: child for child in children}
    if not pages:
        raise ValueError("it is cut short: no image directory is left")
    return list(pages.values())


def _frames(tiff: tifffile.TiffFile, stored: list[TiffPage]) -> list[_Frame]:
    # Thumbnails and transparency masks are not pages of a stack.
    full = [each for each in stored if not (each.is_reduced or each.is_mask)] or stored[:1]
    first = full[0]
    full = [each for each in full if not _is_reduction(each, first)]
    packed = _packed(first)
    if len(stored) == 1 and first.is_final and (first.is_imagej or first.is_shaped or first.is_stk):
        # One directory may describe the first of many pictures, which follow it in the file.
        stated = (tiff.imagej_metadata or {}).get("images", 1)
        count = max(stated, tiff.series[0].size // first.size if first.size else 1)
        if first.dataoffsets[0] + count * first.nbytes > tiff.filehandle.size:
            raise ValueError("it is cut short: its pixels run past the end of the file")
        return [_Frame(first, place) for place in range(count * packed)]
    return [_Frame(each, place) for each in full for place in range(_packed(each))]


def _is_reduction(page: TiffPage, of: TiffPage) -> bool:
    """Many programs add a thumbnail or a pyramid without marking it as such."""
    width, height = page.imagewidth, page.imagelength
    skew = abs(width * of.imagelength - height * of.imagewidth)
    return 2 * width - 1 <= of.imagewidth > width and skew <= max(of.imagewidth, of.imagelength)


def _packed(page: TiffPage) -> int:
    """Return how many pictures a page holds as layers, or as planes that are not colours."""
    planes, depth, height, width, _ = page.shaped
    check_size(width, height, depth)
    if depth > len(page.dataoffsets) * page.tiledepth:
        raise ValueError("it states more layers than it holds")
    grey = page.photometric in _GREY and not any(page.extrasamples)
    return depth * (planes if grey or _may_be_frames(page) else 1)


def _may_be_frames(page: TiffPage) -> bool:
    """Unless told otherwise, tifffile saves a stack of 3 or 4 frames as the planes of RGB(A)."""
    return (
        page.photometric == PHOTOMETRIC.RGB
        and page.shaped[0] > 1
        and (page.is_shaped or page.software == "tifffile.py")
        and not (page.is_ome or re.search(r'"axes": "\w*S', page.description))
    )


def _inspect(tiff: tifffile.TiffFile, page: Page) -> tuple[Header, list[_Frame]]:
    stored = _stored_pages(tiff)
    frames = _frames(tiff, stored)
    if page is None and len(stored) == 1 and _may_be_frames(stored[0]):
        _refuse_unless_grey(stored[0], tiff.filehandle.size)
        page, frames = 0, frames[:1]
    chosen = [frames[index] for index in choose_pages(len(frames), page)]
    first = chosen[0].page
    check_size(first.imagewidth, first.imagelength, max(len(chosen), _packed(first)))
    for each in {frame.page.offset: frame.page for frame in chosen}.values():
        _check_page(each, first, tiff.filehandle.size)
    tag = first.tags.valueof(_ORIENTATION_TAG, 1)
    orientation = int(tag) if tag in range(1, 9) else 1
    bits = 32 if first.dtype == np.float16 else int(np.max(first.bitspersample))
    # LabelMe turns only what Pillow shows for it, and labels refer to what it showed.
    deep_colour = first.photometric == PHOTOMETRIC.RGB and first.dtype == np.uint16
    turned = orientation > 1 and (bits <= 8 or deep_colour)
    width, height = first.imagewidth, first.imagelength
    if turned and orientation >= 5:
        width, height = height, width
    unusual = (
        first is not stored[0]  # OpenCV would read the thumbnail.
        or first.compression not in _USUAL_COMPRESSIONS
        or bits not in (1, 8, 16, 32, 64)
        # LabelMe takes a stack of one for a picture one pixel high.
        or (bits > 8 and tiff.series[0].shape[:2] != (height, width))
    )
    header = Header(
        "tiff",
        width,
        height,
        bits,
        inverted=_is_inverted(first),
        orientation=orientation,
        turned=turned,
        pages=len(frames),
        unusual=unusual,
        needs_codec=first.compression not in _BUILT_IN_COMPRESSIONS or first.predictor > 2,
        **parse_notes(first.description),
    )
    return header, chosen


def _refuse_unless_grey(page: TiffPage, file_size: int) -> None:
    """Equal planes are the same picture, be they frames or colours."""
    check_size(page.imagewidth, page.imagelength, _packed(page))
    _check_page(page, page, file_size)
    planes = page.asarray(maxworkers=1)
    # A fourth that is flat is alpha.
    others = [*planes[1:3], *(each for each in planes[3:] if each.min() != each.max())]
    if not all(np.array_equal(each, planes[0]) for each in others):
        raise ValueError(
            f"tifffile saved {len(planes)} planes in it, which may be frames or colours; pick one "
            "with --page N, use --page mean, or save colour with the channels last"
        )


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
    planar = _packed(page) > page.imagedepth
    if not planar and (page.samplesperpixel > 4 or (page.photometric in _GREY and colours > 1)):
        raise ValueError("it packs several pictures into one page; save each as a page or a file")
    as_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in (6, 7)
    )
    if not (as_rgb or page.photometric in (*_GREY, PHOTOMETRIC.PALETTE)):
        raise ValueError("its colour space is not supported; save it as grey or RGB")
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends, default=file_size + 1) > file_size:
        raise ValueError("it is cut short: its pixels run past the end of the file")


def _pictures(frames: list[_Frame], data: bytes) -> Iterator[Pixels]:
    for page, group in itertools.groupby(frames, lambda frame: frame.page):
        assert page.dtype is not None
        places, packed = [frame.place for frame in group], _packed(page)
        planes, depth, height, width, samples = page.shaped
        if page.is_final:
            # The usual radiograph is stored raw: a view of the file's bytes spares a copy.
            dtype = page.dtype.newbyteorder(page.parent.byteorder)
            size = (places[-1] // packed + 1) * page.size
            pixels = np.frombuffer(data, dtype, size, page.dataoffsets[0])
        else:
            pixels = page.asarray(maxworkers=1)
        if planes > 1 and packed == depth:
            pixels = np.moveaxis(pixels.reshape(-1, planes, depth, height, width), 1, -1)
        else:
            pixels = pixels.reshape(-1, height, width, samples)
        pixels = pixels.reshape(-1, *pixels.shape[-3:])
        for place in places:
            yield _as_shown(
                pixels[place, ..., 0] if page.samplesperpixel == 1 else pixels[place], page
            )


def _as_shown(pixels: Pixels, page: TiffPage) -> Pixels:
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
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
