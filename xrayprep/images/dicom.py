"""DICOM and DICONDE, through pydicom (the `dicom` extra)."""

from __future__ import annotations

import io
import math
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom.pixels.processing import apply_modality_lut
from pydicom.pixels.utils import iter_pixels

from xrayprep.images.header import Header, Page, Spacing, check_size, choose_pages
from xrayprep.images.pixels import Pixels, invert, mean_of


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file without decoding it."""
    return _inspect(pydicom.dcmread(file, stop_before_pixels=True), page)[0]


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the rescaled pixels, larger being brighter.

    The display window is not applied: it would clip values that may hold a defect.
    """
    tags = pydicom.dcmread(io.BytesIO(data))
    header, pages = _inspect(tags, page)
    frames = (_values(frame, tags, header) for frame in iter_pixels(tags, indices=pages))
    return header, mean_of(frames, len(pages))


def _inspect(tags: pydicom.Dataset, page: Page) -> tuple[Header, range]:
    if "Rows" not in tags:
        raise ValueError("it is a DICOM file without an image")
    photometric = tags.get("PhotometricInterpretation", "MONOCHROME2")
    if photometric == "PALETTE COLOR":
        raise ValueError("palette-colour DICOM is not supported; export it as grey")
    count = int(tags.get("NumberOfFrames") or 1)
    pages = choose_pages(count, page)
    check_size(tags.Columns, tags.Rows, len(pages))
    # DICONDE keeps the component's number where medical files keep the patient's.
    industrial = "DICONDE" in str(tags.get("SoftwareVersions", "")).upper()
    header = Header(
        "dicom",
        tags.Columns,
        tags.Rows,
        int(tags.get("BitsStored") or tags.BitsAllocated),
        # The two tags state one fact, so a file that has both is inverted once.
        inverted=photometric == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE",
        pages=count,
        spacing=_spacing(tags),
        component=str(tags.get("PatientID") or "").strip() or None if industrial else None,
    )
    return header, pages


def _values(stored: Pixels, tags: pydicom.Dataset, header: Header) -> Pixels:
    if tags.get("ModalityLUTSequence"):
        mapped = apply_modality_lut(stored, tags)
        bits = tags.ModalityLUTSequence[0].LUTDescriptor[2]
        return invert(mapped, bits) if header.inverted else mapped
    # Rescaling is linear, so inverting first equals inverting within the rescaled range.
    pixels = invert(stored, header.bits) if header.inverted else stored
    slope, intercept = (
        float(tags.get("RescaleSlope") or 1),
        float(tags.get("RescaleIntercept") or 0),
    )
    if (slope, intercept) == (1, 0):
        return pixels
    return (pixels * slope + intercept).astype(np.float32 if header.bits <= 16 else np.float64)


def _positive(tags: pydicom.Dataset, keyword: str, count: int) -> list[float] | None:
    """Return a tag's `count` positive numbers, or None if it holds anything else."""
    try:
        numbers = [float(value) for value in np.atleast_1d(tags.get(keyword) or [])]
    except ValueError:
        return None
    valid = len(numbers) == count and all(0 < number < math.inf for number in numbers)
    return numbers if valid else None


def _spacing(tags: pydicom.Dataset) -> Spacing | None:
    stated = _positive(tags, "PixelSpacing", 2)
    imager = _positive(tags, "ImagerPixelSpacing", 2)
    calibrated = tags.get("PixelSpacingCalibrationType") or tags.get("Modality") == "CT"
    if stated and (calibrated or (imager and imager != stated)):
        return Spacing(stated[0], stated[1], "part")
    if not imager:
        return Spacing(stated[0], stated[1], "unknown") if stated else None
    factor = _positive(tags, "EstimatedRadiographicMagnificationFactor", 1)
    to_detector = _positive(tags, "DistanceSourceToDetector", 1)
    to_part = _positive(tags, "DistanceSourceToPatient", 1)
    if not factor and to_detector and to_part:
        factor = [to_detector[0] / to_part[0]]
    # A part cannot lie behind the detector, so a factor under 1 is a mistake in the tags.
    if factor and factor[0] >= 1:
        return Spacing(imager[0] / factor[0], imager[1] / factor[0], "part")
    return Spacing(imager[0], imager[1], "detector")
