"""Telling pictures from other files, by their first bytes and their names."""

from __future__ import annotations

import contextlib
import os
import re

from xrayprep.images.header import DICOM_SUFFIXES, IMAGE_SUFFIXES, RAW_SUFFIXES
from xrayprep.images.raw import parse_layout
from xrayprep.text import StrPath

START_BYTES = 1024
"""How much of a file `format_of` looks at."""

_SIGNATURES = re.compile(
    # DICOM comes first, since its preamble may be a TIFF header. Without a preamble, it starts
    # with a tag of group 2 or 8, and soon names its class.
    rb"(?P<dicom>.{128}DICM|([\2\x08]\0.\0|\0\x08\0.).*?1\.2\.840\.10008\.)"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])"
    rb"|(?P<png>\x89PNG)"
    rb"|(?P<jpeg>\xff\xd8\xff)"
    rb"|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<bmp>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<pnm>P[2356](\s|#[^\n]*\n)+\d+(\s|#[^\n]*\n)+\d+(\s|#[^\n]*\n)+\d+\s)",
    re.DOTALL,
)
_OTHER_SIGNATURES = re.compile(
    rb"GIF8[79]a|\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51|.{4}ftyp(avif|heic|mif1)|v/1\x01"
    rb"|SIMPLE  =|8BPS|P[14fF]\s+\d+\s+\d+\s|II\xbc\x01|NRRD000",
    re.DOTALL,
)
_OTHER_PICTURES = (
    *(".avif", ".exr", ".fits", ".gif", ".heic", ".j2k", ".jls", ".jp2", ".jxl", ".npy", ".tga"),
    *(".avi", ".mp4"),
)
_FRAMES = (".raw", ".img", ".his", ".seq", ".viv")
_ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".gz", ".bz2", ".xz")


def format_of(start: bytes) -> str | None:
    """Name the format that a file's first bytes announce, if we read it."""
    match = _SIGNATURES.match(start[:START_BYTES])
    return match.lastgroup if match else None


def is_image(path: StrPath, raw: str | None = None) -> bool:
    """Return whether a file is to be read as an image, be it sound or damaged.

    An image's suffix is taken at its word, and any other file is judged by its content. DICOM
    reports and directories are no images.

    Args:
        path: The file.
        raw: The layout of files without a header, if there are any.
    """
    suffix = os.path.splitext(path)[1].lower()
    if suffix in IMAGE_SUFFIXES and suffix not in (*DICOM_SUFFIXES, *RAW_SUFFIXES):
        return True
    start = _start(path)
    kind = format_of(start)
    if kind == "dicom":
        with contextlib.suppress(Exception):  # Reading it will name the trouble.
            from xrayprep.images.dicom import is_document

            return not is_document(path)
    if kind or suffix in DICOM_SUFFIXES:
        return True
    if raw is None or suffix in _ARCHIVES:
        return False
    named = suffix in (*RAW_SUFFIXES, *_FRAMES)
    return named or bool(start and parse_layout(raw).frames_in(os.path.getsize(path)))


def why_unread(path: StrPath, raw: str | None = None) -> str | None:
    """Say why a file that is no image to us may yet hold pictures, and what to do about it."""
    suffix, start = os.path.splitext(path)[1].lower(), _start(path)
    if suffix in _ARCHIVES:
        return "it is an archive; unpack it, and give the folder"
    if suffix in _OTHER_PICTURES or _OTHER_SIGNATURES.match(start):
        return f"{suffix or 'such'} images are not read; save it as TIFF or PNG"
    if raw is None and suffix in (*RAW_SUFFIXES, *_FRAMES):
        return "it has no header that we know; if it is a frame, give its size with --raw WxH"
    if raw and not (format_of(start) or start.decode("latin-1").isascii()):
        return f"its size does not fit --raw {raw}"
    return None


def _start(path: StrPath) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(START_BYTES)
    except OSError:
        return b""
