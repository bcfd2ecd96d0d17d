"""DICOM and DICONDE, through pydicom (the `dicom` extra)."""

from __future__ import annotations

import io
import math
from typing import Any, BinaryIO

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels.processing import apply_modality_lut
from pydicom.pixels.utils import pixel_array

from xrayprep.images.header import Header, Page, Spacing, check_size, choose_pages
from xrayprep.images.pixels import Pixels, fill_smoothly, invert, mean_of
from xrayprep.text import StrPath

_DECODERS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys((uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL), "jpeg2k"),
}
"""The codecs of imagecodecs, for the syntaxes that pydicom would need further packages for."""

_BARE_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_USUAL = {
    "PhotometricInterpretation": "MONOCHROME2",
    "SamplesPerPixel": 1,
    "PixelRepresentation": 0,
}
"""What tags that are left out are taken to say."""

_MACROS = (
    "PixelValueTransformationSequence",
    "PixelMeasuresSequence",
    "FramePixelDataPropertiesSequence",
    "XRayGeometrySequence",
)
"""The functional groups in which an enhanced file keeps the tags that we read."""

_ROUNDING = 0.01
"""The share by which two spacings may differ and be the same one, whatever their digits."""


def is_document(path: StrPath) -> bool:
    """Return whether a file is a report, a directory or the like, and was never an image."""
    wanted = ["SOPClassUID", "Modality", "Rows"]
    tags = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=wanted)
    kind = tags.file_meta.get("MediaStorageSOPClassUID") or tags.get("SOPClassUID")
    by_class = kind and kind.keyword and "Image" not in kind.keyword
    return "Rows" not in tags and bool(
        by_class or tags.get("Modality") in ("SR", "PR", "KO", "DOC")
    )


def read_header(file: BinaryIO, page: Page) -> Header:
    """Describe the file without decoding it."""
    return _inspect(pydicom.dcmread(file, stop_before_pixels=True, force=True), page)[0]


def decode(data: bytes, page: Page, *, grey: bool) -> tuple[Header, Pixels]:
    """Return the header and the rescaled pixels, larger being brighter.

    The display window is not applied: it would clip values that may hold a defect.
    """
    tags = pydicom.dcmread(io.BytesIO(data), force=True)
    header, pages = _inspect(tags, page)
    if "TransferSyntaxUID" not in tags.file_meta:
        implicit, little = map(bool, tags.original_encoding)
        tags.file_meta.TransferSyntaxUID = _BARE_SYNTAXES[implicit, little]
    frames = (_values(_stored(tags, at, header), _frame_tags(tags, at), header) for at in pages)
    return header, mean_of(frames, len(pages))


def _inspect(tags: pydicom.Dataset, page: Page) -> tuple[Header, range]:
    if "Rows" not in tags:
        raise ValueError("it is a DICOM file without an image")
    for name, usual in _USUAL.items():
        setattr(tags, name, tags.get(name) or usual)
    # Old scanners keep their bits at the top of the word, where a decoder would mask them off.
    stored = max(tags.get("BitsStored") or tags.BitsAllocated, (tags.get("HighBit") or 0) + 1)
    tags.BitsStored = min(stored, tags.BitsAllocated)
    photometric = tags.PhotometricInterpretation
    if photometric == "PALETTE COLOR":
        raise ValueError("palette-colour DICOM is not supported; export it as grey")
    count = int(tags.get("NumberOfFrames") or 1)
    pages = choose_pages(count, page)
    check_size(tags.Columns, tags.Rows, len(pages))
    frame = _frame_tags(tags, pages[0])
    # The two tags state one fact, so a file that has both is inverted once.
    inverted = photometric == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE"
    # DICONDE keeps the component's number where medical files keep the patient's.
    industrial = "DICONDE" in str(tags.get("SoftwareVersions", "")).upper()
    header = Header(
        "dicom",
        tags.Columns,
        tags.Rows,
        tags.BitsStored,
        inverted=inverted,
        pages=count,
        spacing=_spacing(frame),
        component=str(tags.get("PatientID") or "").strip() or None if industrial else None,
        negative=_is_negative(frame, inverted=inverted),
    )
    return header, pages


def _frame_tags(tags: pydicom.Dataset, index: int) -> pydicom.Dataset:
    """Return the tags that hold for a frame: the file's, the shared groups', and its own."""
    groups = [
        *(tags.get("SharedFunctionalGroupsSequence") or [])[:1],
        *(tags.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1],
    ]
    if not groups:
        return tags
    merged = tags[:]
    for macro in (group[name] for group in groups for name in _MACROS if group.get(name)):
        for element in macro.value[0]:
            merged.add(element)
    return merged


def _is_negative(tags: pydicom.Dataset, *, inverted: bool) -> bool | None:
    """The sign is -1 if higher stored values mean less radiation, and so more metal."""
    sign = tags.get("PixelIntensityRelationshipSign")
    if sign not in (1, -1):
        return None
    if tags.get("ModalityLUTSequence"):
        ends = apply_modality_lut(np.array([-(2**16), 2**16]), tags)
        falling = bool(ends[0] > ends[1])
    else:
        falling = float(tags.get("RescaleSlope") or 1) < 0
    return bool(sign == -1) ^ inverted ^ falling


def _stored(tags: pydicom.Dataset, index: int, header: Header) -> Pixels:
    codec = _DECODERS.get(tags.file_meta.TransferSyntaxUID)
    if codec is None:
        return pixel_array(tags, index=index)
    import imagecodecs

    stream = get_frame(tags.PixelData, index, number_of_frames=header.pages)
    if b"\xff\xd9" not in stream.rstrip(b"\0")[-16:]:  # The decoder would fill the rest with grey.
        raise ValueError("it is cut short: its compressed pixels have no end")
    # With room for the stated size only, a stream that claims more is refused at once.
    room = bytearray(header.width * header.height * min(tags.SamplesPerPixel, 4) * 2)
    pixels: Pixels = getattr(imagecodecs, f"{codec}_decode")(stream, out=room)
    if pixels.shape[:2] != (header.height, header.width):
        raise ValueError("its compressed pixels are not of the size that its tags state")
    if not tags.PixelRepresentation:
        return pixels.astype(f"u{tags.BitsAllocated // 8}", copy=False)
    # JPEG knows no sign, so the highest stored bit is spread over the unused ones.
    unused = tags.BitsAllocated - header.bits
    return np.asarray(pixels.astype(f"i{tags.BitsAllocated // 8}") << unused >> unused)


def _without_padding(stored: Pixels, tags: pydicom.Dataset) -> Pixels:
    """Fill what lies outside the exposed area, which is often marked by an extreme value."""
    prefix = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    ends: list[Any] = [tags.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if ends[0] is None or stored.ndim != 2:
        return stored
    # Writers often give these tags the wrong one of the signed and the unsigned type.
    limits = np.array([each for each in ends if each is not None]).astype(stored.dtype)
    return fill_smoothly(stored, _from_border((stored >= limits.min()) & (stored <= limits.max())))


def _from_border(marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Keep the areas that reach the border: a hole or an inclusion may have the padding's value."""
    import cv2

    areas = cv2.connectedComponents(np.pad(marked, 1, constant_values=True).view(np.uint8))[1]
    return np.asarray(areas[1:-1, 1:-1] == areas[0, 0])


def _values(stored: Pixels, tags: pydicom.Dataset, header: Header) -> Pixels:
    stored = _without_padding(stored, tags)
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


def _is_rounded(stated: float, imager: float) -> bool:
    """0.13 is an imager's 0.127, rounded. But 0.097 may be an imager's 0.1, calibrated."""
    return (
        math.isclose(stated, imager, rel_tol=_ROUNDING)
        or stated == round(imager, 2)
        or round(stated, 2) == imager < stated
    )


def _spacing(tags: pydicom.Dataset) -> Spacing | None:
    stated = _positive(tags, "PixelSpacing", 2)
    imager = _positive(tags, "ImagerPixelSpacing", 2)
    calibrated = tags.get("PixelSpacingCalibrationType") or tags.get("Modality") == "CT"
    differs = stated and imager and not all(map(_is_rounded, stated, imager))
    if stated and (calibrated or differs):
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
