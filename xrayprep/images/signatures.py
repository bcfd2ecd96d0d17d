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
    # with a tag of group 2 or 8, and soon names its class or its rows.
    rb"(?P<dicom>.{128}DICM"
    rb"|([\2\x08]\0.\0|\0\x08\0.).*?(1\.2\.840\.10008\.|\x28\0\x10\0(US\x02|\x02\0\0)))"
    rb"|(?P<tiff>II[*+]\0|MM\0[*+])"
    rb"|(?P<png>\x89PNG)"
    rb"|(?P<jpeg>\xff\xd8\xff)"
    rb"|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<bmp>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<pnm>P[2356]\s+(#|\d+\s+(#|\d+\s)))",
    re.DOTALL,
)
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff).*?[\0-\x08\x0e-\x19]", re.DOTALL)
"""Control characters, other than those of UTF-16."""
_NO_PICTURES = (
    *(".pdf", ".doc", ".docx", ".odt", ".ppt", ".pptx", ".db", ".lnk", ".exe", ".dll", ".so"),
    *(".pyc", ".cache", ".pt", ".pth", ".onnx", ".safetensors"),
)
"""Binary files that are often kept beside images. Any other may be a picture."""
_OFTEN_HELD = (".log", ".ini", ".lock")
_OTHER_PICTURES = (".fits", ".fit", ".fts", ".hdr", ".mhd", ".nrrd", ".pam", ".pbm", ".pfm")
"""These may start as text."""
_FRAMES = (*RAW_SUFFIXES, ".his", ".seq", ".viv")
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
    return suffix in _FRAMES or bool(start and parse_layout(raw).frames_in(os.path.getsize(path)))


def why_unread(path: StrPath, raw: str | None = None) -> str | None:
    """Say why a file that is no image to us may yet hold pictures, and what to do about it."""
    suffix, start = os.path.splitext(path)[1].lower(), _start(path)
    if suffix in _ARCHIVES:
        return "it is an archive; unpack it, and give the folder"
    if suffix in _FRAMES and raw is None:
        return "it has no header that we know; if it is a frame, give its size with --raw WxH"
    if suffix in _NO_PICTURES or format_of(start):
        return None
    if not start and suffix not in _OFTEN_HELD and _is_held(path):
        return "it cannot be opened, and may be a picture; is another program holding it?"
    if suffix in _OTHER_PICTURES or _BINARY.match(start):
        frame = f"its size does not fit --raw {raw}" if raw else "a bare frame needs --raw WxH"
        return f"its format is not one that we read; save a picture as TIFF or PNG ({frame})"
    return None


def _is_held(path: StrPath) -> bool:
    try:
        open(path, "rb").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _start(path: StrPath) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(START_BYTES)
    except OSError:
        return b""
