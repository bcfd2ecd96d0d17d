"""Why an image in which nothing was rejected may still hide a defect."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from xrayprep.findings import Finding, finding
from xrayprep.images.pixels import Pixels
from xrayprep_detector.detector import Detector
from xrayprep_detector.engine import Found

_MOST_ALIKE = 0.99
"""The share of pixels at one level from which an exposure has failed. The rest may be stuck."""
_MOST_LOST = 0.01
"""The share of pixels that may be NaN or infinite, as a detector's dead ones are."""
_SAMPLED = 1001


def failed_exposure(pixels: Pixels, path: Path) -> Finding | None:
    """Return a warning if an image shows too little of its part to pass it."""
    if pixels.dtype.kind == "f" and (lost := 1 - np.isfinite(pixels).mean()) > _MOST_LOST:
        return finding("image-non-finite", path, f"{lost:.1%} of its pixels are NaN or infinite")
    # A level that nearly all pixels have is the median of any fair sample.
    chosen = np.random.default_rng(0).integers(pixels.size, size=_SAMPLED)
    level = np.sort(pixels.flat[chosen])[_SAMPLED // 2]
    if (alike := np.count_nonzero(pixels == level) / pixels.size) >= _MOST_ALIKE:
        message = f"{alike:.1%} of its pixels are {level:g}, as after a failed exposure"
        return finding("image-saturated", path, message)
    return None


def cap_doubts(detector: Detector, found: Found, reported: int) -> list[str]:
    """Return a doubt if the model had no room to report more of its candidates."""
    # A single tile can fill up too. A model with room to spare returns weaker candidates.
    room = min(detector.max_detections, detector.card.config.max_detections, len(found.scores))
    if not reported >= room > 0:
        return []
    return ["the detections reach their cap, which may hide more; raise --max-detections"]
