"""Scoring detections: COCO's average precision, and the counts at one threshold."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.average_precision import average_precisions
from xrayprep_detector.evaluation.intervals import Figure, Jackknife
from xrayprep_detector.evaluation.matching import MATCH_IOU, GroundTruth, Hits, Matching

_FALLBACK_THRESHOLD = 0.5


class ClassScores(msgspec.Struct, frozen=True):
    """The figures of one class; those of a class without defects are None."""

    defects: int
    ap50: float | None
    ap: float | None
    recall: float | None
    false_calls: int


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """How well detections match the truth. All shares are from 0 to 1.

    Attributes:
        images: Images scored.
        defects: Defects in them.
        ap50: Average precision at an IoU of 0.5, averaged over the classes that occur.
        ap: The same, averaged over IoUs from 0.5 to 0.95.
        ap_small: `ap` for boxes up to 32² pixels, or None if there is none.
        ap_medium: The same from 32² to 64².
        ap_large: The same from 64².
        ap50_small: `ap50` for boxes up to 32² pixels, or None if there is none.
        threshold: The score from which a detection counts in the figures below.
        recall: The share of defects that were found with the right class.
        precision: The share of detections that found one.
        false_calls_per_image: The other detections, per image.
        classes: Figures by class name.
        confusion: Counts by true class (rows) and detected class (columns). The last row holds
            detections of nothing, and the last column defects that nothing was detected on.
    """

    images: int
    defects: int
    ap50: float
    ap: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    ap50_small: float | None = None
    threshold: float
    recall: float
    precision: float
    false_calls_per_image: float
    classes: dict[str, ClassScores]
    confusion: list[list[int]]


Curves = dict[str, NDArray[np.float64]]
"""For each class that occurs, the precision at recalls of 0, 0.01 and so on up to 1."""

Figures = dict[str, Figure]
"""Figures by their place in the result, such as `ap50` or `classes.pore.recall`."""


def score(
    truths: Sequence[GroundTruth],
    detections: Sequence[Detections],
    classes: Sequence[str],
    threshold: float | None = None,
) -> tuple[Scores, Curves]:
    """Score every detection of each image; none is dropped, however many there are.

    Args:
        truths: Each image's defects.
        detections: Each image's detections, best first.
        classes: The name of each class index.
        threshold: The score from which a detection counts; by default the one with the best F1.
    """
    matching = Matching(truths, detections)
    if threshold is None:
        threshold = best_threshold(matching, matching.by_iou())
    scores, curves, _ = score_parts(matching, classes, threshold, Jackknife([0] * len(truths)))
    return scores, curves


def score_parts(
    matching: Matching,
    classes: Sequence[str],
    threshold: float,
    parts: Jackknife,
    iou: float = MATCH_IOU,
) -> tuple[Scores, Curves, Figures]:
    """Return what `score` does, and each figure with its interval. `iou` does not change AP."""
    truth, found, hits = matching.truth, matching.found, matching.by_iou(iou)
    tables = average_precisions(matching, len(classes), parts)
    every = tables["all"]
    figures = {
        "ap50": every.figure(parts, at_50=True),
        "ap": every.figure(parts, at_50=False),
        "ap50_small": tables["small"].figure(parts, at_50=True),
        "ap_small": tables["small"].figure(parts, at_50=False),
        "ap_medium": tables["medium"].figure(parts, at_50=False),
        "ap_large": tables["large"].figure(parts, at_50=False),
    } | rates(matching, hits, threshold, parts)

    by_class, is_found = {}, hits.found_at >= threshold
    false_calls = found.labels[hits.false & (found.scores >= threshold)]
    for label, name in enumerate(classes):
        own = ~truth.ignored & (truth.labels == label)
        shares = {
            "ap50": every.figure(parts, at_50=True, label=label),
            "ap": every.figure(parts, at_50=False, label=label),
            "recall": parts.share(matching.truth_image[own], is_found[own]),
        }
        by_class[name] = ClassScores(
            defects=int(own.sum()),
            false_calls=int((false_calls == label).sum()),
            **{key: each.value for key, each in shares.items()},
        )
        figures |= under(f"classes.{name}", shares)

    scores = Scores(
        images=matching.images,
        defects=int((~truth.ignored).sum()),
        ap50=figures["ap50"].value or 0.0,
        ap=figures["ap"].value or 0.0,
        ap_small=figures["ap_small"].value,
        ap_medium=figures["ap_medium"].value,
        ap_large=figures["ap_large"].value,
        ap50_small=figures["ap50_small"].value,
        threshold=threshold,
        recall=figures["recall"].value or 0.0,
        precision=figures["precision"].value or 0.0,
        false_calls_per_image=figures["false_calls_per_image"].value or 0.0,
        classes=by_class,
        confusion=_confusion(matching, hits, len(classes), threshold, iou),
    )
    curves = {name: every.curves[at] for at, name in enumerate(classes) if by_class[name].defects}
    return scores, curves, figures


def rates(matching: Matching, hits: Hits, threshold: float, parts: Jackknife) -> Figures:
    """Return the recall, the precision and the false calls per image, by either rule."""
    wanted = ~matching.truth.ignored
    called = (matching.found.scores >= threshold) & (hits.false | (hits.defect >= 0))
    return {
        "recall": parts.share(matching.truth_image[wanted], hits.found_at[wanted] >= threshold),
        "precision": parts.share(matching.found_image[called], ~hits.false[called]),
        "false_calls_per_image": parts.per_image(matching.found_image[called & hits.false]),
    }


def under(place: str, figures: Figures) -> Figures:
    """Return figures under the keys that they have inside a part of the result."""
    return {f"{place}.{key}": each for key, each in figures.items()}


def best_threshold(matching: Matching, hits: Hits) -> float:
    """Return the threshold with the best F1."""
    scored = hits.false | (hits.defect >= 0)
    scores, right = matching.found.scores[scored], ~hits.false[scored]
    if not right.any():
        return _FALLBACK_THRESHOLD
    order, defects = np.argsort(-scores, kind="stable"), (~matching.truth.ignored).sum()
    ranked = np.append(scores[order], 0)
    f1 = 2 * right[order].cumsum() / (np.arange(1, len(order) + 1) + defects)
    # No threshold parts equal scores. Half way to the next one leaves room for rounding.
    best = np.where(ranked[:-1] > ranked[1:], f1, 0).argmax()
    return float(ranked[best : best + 2].mean())


def _confusion(
    matching: Matching, hits: Hits, classes: int, threshold: float, iou: float
) -> list[list[int]]:
    truth, found = matching.truth, matching.found
    counted = (found.scores >= threshold) & (hits.false | (hits.defect >= 0))
    # Right classes are paired first, so that the diagonal agrees with the recall.
    free, defect = ~truth.ignored & (hits.found_at < threshold), hits.defect.copy()
    pairs = matching.candidates(iou, any_class=True)
    mixed = matching.assign(pairs.where((counted & hits.false)[pairs.found] & free[pairs.truth]))
    defect[mixed.found], free[mixed.truth] = mixed.truth, False
    counts = np.zeros((classes + 1, classes + 1), np.int64)
    np.add.at(counts, (np.append(truth.labels, classes)[defect[counted]], found.labels[counted]), 1)
    counts[:, classes] += np.bincount(truth.labels[free], minlength=classes + 1)
    return [row.tolist() for row in counts]
