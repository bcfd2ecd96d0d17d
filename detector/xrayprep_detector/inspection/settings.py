"""Naming all that decides a station's answers, as its record holds it."""

from __future__ import annotations

import json
import os

import xrayprep
from xrayprep.formats import ReadOptions, absolute
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inspection.acceptance import Limits
from xrayprep_detector.inspection.measuring import Scale
from xrayprep_detector.inspection.parts import Parts
from xrayprep_detector.inspection.record import Settings


def settings_of(
    detector: Detector,
    threshold: float | None,
    scale: Scale,
    limits: Limits | None,
    parts: Parts | None,
    read: ReadOptions,
) -> Settings:
    """Return a station's settings, or raise `UsageError` if the threshold is out of range."""
    options = {
        "engine": detector.engine.description,
        "flips": detector.flips,
        "max-detections": detector.max_detections,
        "raw": read.raw,
        "page": read.page,
        "dark": read.dark and os.fspath(absolute(read.dark)),
        "flat": read.flat and os.fspath(absolute(read.flat)),
        "pixel-size": scale.pixel_size,
        "magnification": scale.magnification,
        "group-by": parts and parts.group_by,
        "views": parts and parts.views,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return Settings(
        xrayprep=xrayprep.__version__,
        model=detector.sha256,
        threshold=detector.card.threshold_or_own(threshold),
        limits=None if limits is None else limits.as_json(),
        # As they are read back, so that a restart finds them equal.
        options=json.loads(json.dumps(given, default=float)),
    )
