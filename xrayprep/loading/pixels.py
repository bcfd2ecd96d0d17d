"""Reading a sample's pixels, in the way that its header was read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from xrayprep.dataset.model import Sample
from xrayprep.findings import Finding, finding
from xrayprep.formats.labelme import embedded_image
from xrayprep.images.header import Correction
from xrayprep.images.pixels import Pixels
from xrayprep.images.reader import Image, decode_image, read_bytes


def sample_bytes(sample: Sample, encoding: str | None = None) -> bytes:
    """Return the bytes of a sample's image file, or of the image inside its label file."""
    return embedded_image(sample.path, encoding) if sample.embedded else read_bytes(sample.path)


def sample_pixels(sample: Sample, encoding: str | None = None, *, grey: bool = True) -> Pixels:
    """Return a sample's pixels at full depth, possibly read-only, or raise `FileError`."""
    return decode_sample(sample, sample_bytes(sample, encoding), grey=grey).pixels


def decode_sample(sample: Sample, data: bytes, *, grey: bool = True) -> Image:
    """Decode the bytes of a sample's image, or raise `FileError`."""
    header = sample.header
    return decode_image(
        data, sample.path, grey=grey, page=sample.page, raw=header.raw, correction=header.correction
    )


def decoding_steps(sample: Sample) -> dict[str, Any]:
    """Return what decoding does to a sample's file, as the manifest records it."""
    header = sample.header
    return {
        "page": sample.page if header.pages > 1 else None,
        "spacing": msgspec.to_builtins(header.spacing),
        "inverted": header.inverted or None,
        "orientation": header.orientation if header.turned else None,
        "raw": header.raw,
        "correction": header.correction and _recorded(header.correction),
    }


def _recorded(correction: Correction) -> dict[str, Any]:
    return {
        "dark": _name_of(correction.dark),
        "flat": _name_of(correction.flat),
        "digest": correction.digest,
        "bad_pixels": correction.bad_pixels,
        "bad_rows": list(correction.bad_rows),
        "bad_columns": list(correction.bad_columns),
    }


def _name_of(frames: tuple[str, ...]) -> str | None:
    """Name the file or the folder without the way there, so that moving it changes no record."""
    return os.path.basename(os.path.commonpath(frames)) if frames else None


def non_finite(pixels: Pixels, path: Path) -> list[Finding]:
    """Return a warning if the image holds NaN or infinity."""
    count = pixels.size - np.count_nonzero(np.isfinite(pixels)) if pixels.dtype.kind == "f" else 0
    return (
        [finding("image-non-finite", path, f"{count} pixels are NaN or infinite")] if count else []
    )
