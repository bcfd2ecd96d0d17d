"""The picture of an answer: its defects, its zones, and the limits that are broken."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray

from xrayprep.drawing import Mark, draw_annotations, with_footer
from xrayprep.images import Pixels
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.acceptance import Assessment
from xrayprep_detector.inspection.breaches import Breach
from xrayprep_detector.measures import outline_region, rings

_ZONE = 150, 235, 235
_REJECT = 255, 90, 80
_VERDICTS = {"pass": (120, 220, 150), "reject": _REJECT, "undecided": (255, 205, 80)}
_MAX_CAPTIONS = 12
_GAP = 7
"""Pixels between what breaks a limit and the red line around it, which leaves room for outlines."""


def draw_outcome(
    pixels: Pixels,
    detections: Sequence[Detection],
    classes: Sequence[str],
    assessment: Assessment | None = None,
    heat: NDArray[np.float32] | None = None,
) -> NDArray[np.uint8]:
    """Return an image with its detections outlined, as RGB.

    An assessment adds its zones, and the verdict with its numbered reasons below the image. The
    defects, clusters and squares that break a limit carry the reason's number, and a red line.
    """
    reasons = assessment.verdict.reasons if assessment else ()
    marks = [Mark(z.outlines, _ZONE, z.name) for z in (assessment.zones if assessment else ())]
    numbers: dict[int, list[str]] = {}
    texts = [each.caption for each in detections]
    for breach in assessment.breaches if assessment else ():
        tag = f"[{reasons.index(breach.reason) + 1}]" if breach.reason in reasons else ""
        marks += _marks(breach, tag)
        marked = shapely.union_all([outline_region(each) for each in breach.outlines])
        for at in breach.detections:
            if not marked.intersects(detections[at].region):
                numbers.setdefault(at, []).append(tag)
                if breach.measure in ("size", "length", "diameter", "area"):
                    texts[at] = detections[at].caption_with(breach.measure)
                if breach.measure != "count":
                    marks.append(Mark(rings(detections[at].region.buffer(_GAP)), _REJECT))

    # On a crowded film, only those that matter most have a caption.
    first = {each.label: at for at, each in reversed(list(enumerate(detections)))}
    ranked = sorted(range(len(detections)), key=lambda at: at not in numbers)
    named = {*ranked[:_MAX_CAPTIONS], *first.values()}
    captions = [" ".join([*numbers.get(at, ()), texts[at]]) if at in named else "" for at in ranked]
    shapes = [detections[at].as_annotation() for at in ranked]
    picture = draw_annotations(pixels, shapes, classes, captions=captions, heat=heat, marks=marks)
    if assessment is None:
        return picture
    result = assessment.verdict.result
    head = result.upper() + (f", view {assessment.view}" if assessment.view else "")
    lines = [head, *(f"[{number}] {reason}" for number, reason in enumerate(reasons, 1))]
    return with_footer(picture, lines, _VERDICTS[result])


def _marks(breach: Breach, tag: str) -> list[Mark]:
    """Return the worst square, or a line around each cluster."""
    if breach.measure == "porosity":
        return [Mark(breach.outlines, _REJECT, f"{tag} porosity {breach.found}")]
    around = (outline_region(each).buffer(_GAP) for each in breach.outlines)
    return [Mark(rings(each), _REJECT, f"{tag} cluster") for each in around]
