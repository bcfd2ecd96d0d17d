"""A page of close-ups of a model's misses and false calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xrayprep.dataset import Sample, annotate, make_shape
from xrayprep.findings import Finding
from xrayprep.formats import in_split
from xrayprep.images import Pixels
from xrayprep.loading import sample_pixels
from xrayprep.parallel import Runner
from xrayprep.reporting import Preview, close_up, template
from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.metrics import MATCH_IOU, GroundTruth, box_overlaps
from xrayprep_detector.evaluation.operating import judge_image

MOST_SHOWN = 120
"""Close-ups of each kind of mistake."""

_NEAR_IOU = 0.1


class ScoredImage(NamedTuple):
    """An image, its defects, all of its detections, and the time that they took."""

    sample: Sample
    truth: GroundTruth
    found: Detections
    seconds: float
    seen_in_training: bool


class Mistake(NamedTuple):
    """A defect that was missed, or a detection that found none.

    Attributes:
        image: The image's position among those scored.
        label: The defect's class, or the detection's.
        box: Left, top, right and bottom.
        score: The false call's, or the one at which the defect would be found; -1 for never.
        cause: What went wrong, in words.
        beside: The box that the cause speaks of: a miss's detection, or a false call's label.
    """

    image: int
    label: str
    box: tuple[float, ...]
    score: float
    cause: str
    beside: tuple[float, ...] | None = None


def mistakes(
    scored: Sequence[ScoredImage], classes: Sequence[str], threshold: float
) -> tuple[list[Mistake], list[Mistake]]:
    """Return the misses from the lowest score up, and the false calls from the highest down."""
    misses, false = [], []
    for image, (_, truth, found, _, _) in enumerate(scored):
        scores, wrong = judge_image(truth, found)
        counts = found.scores >= threshold
        near = box_overlaps(found, truth) * ~truth.ignored * counts[:, None]
        for at in np.flatnonzero((scores < threshold) & ~truth.ignored):
            label, cause, beside = classes[truth.labels[at]], "nothing detected", None
            if scores[at] >= 0:
                cause = f"found only at score {scores[at]:.2g}"
            if near[:, at].max(initial=0) >= _NEAR_IOU:
                nearest = near[:, at].argmax()
                other, beside = classes[found.labels[nearest]], tuple(found.boxes[nearest])
                cause = _beside(label, other, near[:, at].max(), "detected")
            misses.append(Mistake(image, label, tuple(truth.boxes[at]), scores[at], cause, beside))
        for at in np.flatnonzero(wrong & counts):
            label, box, beside = classes[found.labels[at]], tuple(found.boxes[at]), None
            cause = "nothing labelled here" if truth.labels.size else "on a sound image"
            if near[at].max(initial=0) >= _NEAR_IOU:
                nearest = near[at].argmax()
                other, beside = classes[truth.labels[nearest]], tuple(truth.boxes[nearest])
                cause = _beside(label, other, near[at].max(), "labelled")
            false.append(Mistake(image, label, box, found.scores[at], cause, beside))
    return sorted(misses, key=lambda m: m.score), sorted(false, key=lambda m: -m.score)


def _beside(label: str, other: str, overlap: float, how: str) -> str:
    """Describe a box that overlaps one of the other kind, which is `how` as `other`."""
    if overlap < MATCH_IOU:
        return f"overlaps a {how} {other} by only IoU {overlap:.2f}"
    return f"{how} as {other}" if other != label else f"the {how} box here matches another"


def _shown(mistake: Mistake, pixels: Pixels) -> tuple[Preview, str]:
    """Return a mistake's close-up, and an SVG path in it for the box beside it, if there is one."""
    preview = close_up(pixels, annotate(mistake.label, [make_shape("rectangle", mistake.box)]))
    if mistake.beside is None:
        return preview, ""
    left, top, right, bottom = np.subtract(mistake.beside, preview.corner * 2)
    return preview, f"M{left:.1f},{top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}Z"


def gallery_page(
    scored: Sequence[ScoredImage],
    classes: Sequence[str],
    threshold: float,
    encoding: str | None,
    runner: Runner,
) -> bytes:
    """Return one self-contained HTML file with the worst mistakes of each kind."""
    misses, false = mistakes(scored, classes, threshold)
    by_image = defaultdict(list)
    for each in (*misses[:MOST_SHOWN], *false[:MOST_SHOWN]):
        by_image[each.image].append(each)

    def crop(image: int) -> dict[Mistake, tuple[Preview, str]]:
        pixels = sample_pixels(scored[image].sample, encoding)
        return {each: _shown(each, pixels) for each in by_image[image]}

    crops = [c for c in runner.map("gallery", crop, list(by_image)) if not isinstance(c, Finding)]
    page = template("gallery.html", "xrayprep_detector").render(
        misses=misses,
        false_calls=false,
        most=MOST_SHOWN,
        previews={mistake: preview for each in crops for mistake, preview in each.items()},
        names=[in_split(each.sample) for each in scored],
        threshold=threshold,
        iou=MATCH_IOU,
    )
    return page.encode()
