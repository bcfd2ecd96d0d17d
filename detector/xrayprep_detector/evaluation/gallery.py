"""A page that opens with a model and its scores, then shows its mistakes in close-up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.dataset import annotate, make_shape
from xrayprep.findings import Finding
from xrayprep.formats import in_split
from xrayprep.images import Pixels
from xrayprep.loading import sample_pixels
from xrayprep.parallel import Runner
from xrayprep.reporting import Preview, close_up, template
from xrayprep_detector.evaluation import summary
from xrayprep_detector.evaluation.assessment import Assessment
from xrayprep_detector.evaluation.matching import Pairs
from xrayprep_detector.evaluation.result import Comparison, Evaluation
from xrayprep_detector.evaluation.scored_set import ScoredSet

MOST_SHOWN = 120
"""Close-ups of each kind of mistake."""

_NEAR_IOU = 0.1


class Mistake(NamedTuple):
    """A defect that was missed, or a detection that found none.

    Attributes:
        image: The image's position among those scored.
        label: The defect's class, or the detection's.
        box: Left, top, right and bottom.
        score: A false call's.
        cause: What went wrong, in words.
        beside: The box that the cause speaks of: a miss's detection, or a false call's label.
        on_defect: It is a hit by the inspector's rule.
    """

    image: int
    label: str
    box: tuple[float, ...]
    score: float | None
    cause: str
    beside: tuple[float, ...] | None
    on_defect: bool


class Section(NamedTuple):
    """Mistakes of one kind: how many there are, how many an inspector forgives, and the worst."""

    kind: str
    title: str
    total: int
    on_defect: int
    shown: list[Mistake]


def gallery_page(
    result: Evaluation | Comparison,
    scored: ScoredSet,
    assessments: Sequence[Assessment],
    runner: Runner,
) -> bytes:
    """Return one self-contained HTML file with the scores and the worst mistakes of each kind."""
    sections, suffixes = [], [""]
    if isinstance(result, Comparison):
        (first, second), suffixes = assessments, [" of the first", " of the second"]
        for which, finder, other in (("first", first, second), ("second", second, first)):
            title, rows = f"Found only by the {which}", finder.found & ~other.found
            sections.append(_misses("only", title, other, rows, scored.classes))
    for suffix, each in zip(suffixes, assessments, strict=True):
        missed = ~each.matching.truth.ignored & (each.by_iou.found_at < each.result.threshold)
        sections.append(_misses("misses", f"Misses{suffix}", each, missed, scored.classes))
        sections.append(_false_calls(f"False calls{suffix}", each, scored.classes))
    by_image = defaultdict(list)
    for mistake in (each for section in sections for each in section.shown):
        by_image[mistake.image].append(mistake)

    def crop(image: int) -> dict[Mistake, tuple[Preview, str]]:
        pixels = sample_pixels(scored.samples[image], scored.dataset.encoding)
        return {each: _shown(each, pixels) for each in by_image[image]}

    crops = [c for c in runner.map("gallery", crop, list(by_image)) if not isinstance(c, Finding)]
    results = [each.result for each in assessments]
    cautions = [text for each in results for text in summary.cautions(each)]
    cautions += [str(f) for each in results for f in each.findings if f not in scored.findings]
    page = template("gallery.html", "xrayprep_detector").render(
        results=results,
        images=summary.images_line(results[0]),
        # Without the speed, the same run gives the same page.
        models=[summary.model_line(replace(each, fps=None)) for each in results],
        cautions=list(dict.fromkeys(cautions)),
        tables=summary.tables(result),
        sections=sections,
        previews={mistake: preview for each in crops for mistake, preview in each.items()},
        names=list(map(in_split, scored.samples)),
    )
    return page.encode()


def _misses(
    kind: str, title: str, own: Assessment, missed: NDArray[np.bool_], classes: Sequence[str]
) -> Section:
    """Return defects with no indication on them first, and from the lowest score up."""
    matching, hit, (rows,) = own.matching, own.found, missed.nonzero()
    truth, found, near = matching.truth, matching.found, _near(own)
    scores = (own.on_defect if kind == "only" else own.by_iou).found_at
    shown = []
    for at in rows[np.lexsort((scores[rows], hit[rows]))][:MOST_SHOWN]:
        label, cause, beside = classes[truth.labels[at]], "nothing detected", None
        if scores[at] >= 0:
            cause = f"found only at score {scores[at]:.2g}"
        pairs = near.where(near.truth == at)
        if pairs.iou.size and (hit[at] or pairs.iou.max() >= _NEAR_IOU):
            nearest = pairs.found[pairs.iou.argmax()]
            other, beside = classes[found.labels[nearest]], tuple(found.boxes[nearest])
            cause = _beside(label, other, pairs.iou.max(), "detected", own.result.iou)
        image, box = matching.truth_image[at], tuple(truth.boxes[at])
        shown.append(Mistake(image, label, box, None, cause, beside, hit[at]))
    return Section(kind, title, len(rows), hit[rows].sum(), shown)


def _false_calls(title: str, own: Assessment, classes: Sequence[str]) -> Section:
    """Return detections that lie on no defect first, and from the highest score down."""
    matching, hit, near = own.matching, own.on_defect.defect >= 0, _near(own)
    truth, found = matching.truth, matching.found
    rows = np.flatnonzero(own.by_iou.false & (found.scores >= own.result.threshold))
    shown = []
    for at in rows[np.lexsort((-found.scores[rows], hit[rows]))][:MOST_SHOWN]:
        image, label, beside = matching.found_image[at], classes[found.labels[at]], None
        cause = "nothing labelled here" if image in matching.truth_image else "on a sound image"
        pairs = near.where(near.found == at)
        if pairs.iou.size and (hit[at] or pairs.iou.max() >= _NEAR_IOU):
            nearest = pairs.truth[pairs.iou.argmax()]
            other, beside = classes[truth.labels[nearest]], tuple(truth.boxes[nearest])
            cause = _beside(label, other, pairs.iou.max(), "labelled", own.result.iou)
        box = tuple(found.boxes[at])
        shown.append(Mistake(image, label, box, found.scores[at], cause, beside, hit[at]))
    return Section("false", title, len(rows), hit[rows].sum(), shown)


def _near(own: Assessment) -> Pairs:
    """Return the overlaps of defects with the detections that count."""
    matching, pairs = own.matching, own.matching.pairs
    counts = matching.found.scores[pairs.found] >= own.result.threshold
    return pairs.where(counts & ~matching.truth.ignored[pairs.truth])


def _beside(label: str, other: str, overlap: float, how: str, iou: float) -> str:
    """Describe a box that overlaps one of the other kind, which is `how` as `other`."""
    if overlap < iou:
        return f"overlaps a {how} {other} by only IoU {overlap:.2f}"
    return f"{how} as {other}" if other != label else f"the {how} box here matches another"


def _shown(mistake: Mistake, pixels: Pixels) -> tuple[Preview, str]:
    """Return a mistake's close-up, and an SVG path in it for the box beside it, if there is one."""
    # Another program's box may have no area, or lie outside the image.
    size = np.array(pixels.shape[1::-1])
    near = np.clip(mistake.box[:2], 0, size - 1)
    box = *near.tolist(), *np.clip(mistake.box[2:], near + 1, size).tolist()
    preview = close_up(pixels, annotate(mistake.label, [make_shape("rectangle", box)]))
    if mistake.beside is None:
        return preview, ""
    left, top, right, bottom = np.subtract(mistake.beside, preview.corner * 2)
    return preview, f"M{left:.1f},{top:.1f}H{right:.1f}V{bottom:.1f}H{left:.1f}Z"
