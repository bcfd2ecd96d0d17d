"""Why an image in which nothing was rejected may still hide a defect."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from xrayprep.errors import FileError
from xrayprep.findings import Finding, finding
from xrayprep.geometry import Boxes, scale_boxes
from xrayprep.images import Pixels
from xrayprep_detector.boxes import Detections, sides
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import LoadedImage
from xrayprep_detector.inference.tiling import Size, views_of
from xrayprep_detector.inspection.spoilt import Comparison, compare, why_spoilt

_MAX_ALIKE = 0.99
"""The share of pixels at one level from which an exposure has failed. The rest may be stuck."""
_MAX_LOST = 0.01
"""The share of pixels that may be NaN or infinite, as a detector's dead ones are."""
_SAMPLED = 1001
_TOLERATED_SCALE = 2


def checked(image: LoadedImage, card: ModelCard) -> LoadedImage:
    """Return an image with the warnings and doubts that its size and its appearance raise.

    Raises:
        FileError: It shows nothing, and must not pass as sound.
    """
    return examined(image, card)[0]


def examined(image: LoadedImage, card: ModelCard) -> tuple[LoadedImage, Comparison | None]:
    """Return what `checked` does, and how the image compares with the training frames.

    Raises:
        FileError: It shows nothing, and must not pass as sound.
    """
    path, findings = image.sample.path, list(image.findings)
    if not np.fmin.reduce(image.pixels, None) < np.fmax.reduce(image.pixels, None):
        blank = finding("image-blank", path, "it shows nothing: no two pixels differ")
        raise FileError(replace(blank, severity="error"))
    doubts: list[str] = []
    side = max(image.prepared.original)
    least, most = card.training.long_sides or (side, side)
    # Tiles keep their scale whatever the image's size.
    resized = card.preprocessing.tiling is None
    if resized and not least / _TOLERATED_SCALE <= side <= most * _TOLERATED_SCALE:
        message = f"it is {side} pixels long, but the training images were {least} to {most}"
        findings.append(finding("scale-differs", path, message))
        doubts = [message]
    failed = _failed_exposure(image.pixels, path)
    comparison = None if failed else compare(image, card.training)
    if not failed and (cause := why_spoilt(image, card.training, comparison)):
        failed = finding("frame-spoilt", path, cause)
    if failed:
        findings = [failed, *(each for each in findings if each.code != failed.code)]
        doubts = [failed.message]
    return image._replace(findings=findings, doubts=tuple(doubts)), comparison


def as_spoilt(image: LoadedImage, cause: str) -> LoadedImage:
    """Return an image with a doubt that only earlier frames could raise."""
    fault = finding("frame-spoilt", image.sample.path, cause)
    return image._replace(findings=[fault, *image.findings], doubts=(cause,))


def _failed_exposure(pixels: Pixels, path: Path) -> Finding | None:
    """Return a warning if an image shows too little of its part to pass it."""
    if pixels.dtype.kind == "f" and (lost := 1 - np.isfinite(pixels).mean()) > _MAX_LOST:
        return finding("image-non-finite", path, f"{lost:.1%} of its pixels are NaN or infinite")
    # A level that nearly all pixels have is the median of any fair sample.
    chosen = np.random.default_rng(0).integers(pixels.size, size=_SAMPLED)
    level = np.sort(pixels.flat[chosen])[_SAMPLED // 2]
    if (alike := np.count_nonzero(pixels == level) / pixels.size) >= _MAX_ALIKE:
        message = f"{alike:.1%} of its pixels are {level:g}, as after a failed exposure"
        return finding("image-saturated", path, message)
    return None


def cap_doubts(detector: Detector, found: Detections, threshold: float, size: Size) -> list[str]:
    """Return a doubt if the model had no room to report more, in an image of this size."""
    boxes = found.boxes[found.scores >= threshold]
    doubt = "detections reach their cap, which may hide more; raise --max-detections"
    if len(boxes) >= detector.max_detections:
        return [f"the {doubt}"]
    # Duplicates take room too, so a view may be full at half, unless weaker candidates got through.
    room = detector.card.config.max_detections / (2 if len(boxes) == len(found.scores) else 1)
    preprocessing = detector.card.preprocessing
    if len(boxes) >= room and _fullest_view(preprocessing, boxes, size) >= room:
        whose = "a tile's" if preprocessing.tiling else "the"
        return [f"{whose} {doubt}, for an ONNX model in export"]
    return []


def _fullest_view(preprocessing: Preprocessing, boxes: Boxes, size: Size) -> int:
    """Return the most boxes that one view shows. A reduced view answers only for long ones."""
    longest = sides(boxes).max(1) * preprocessing.scale(size)
    most = 0
    for view in views_of(size, preprocessing):
        own = boxes[longest > preprocessing.overlap] if view.reduced else boxes
        own = scale_boxes(own, size, view.size) - (view.left, view.top) * 2
        shown = (own[:, 2:] > 0) & (own[:, :2] < preprocessing.canvas)
        most = max(most, int(shown.all(1).sum()))
    return most
