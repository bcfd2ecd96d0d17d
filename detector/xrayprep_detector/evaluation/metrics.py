"""Scoring detections: COCO's average precision, and the counts at one threshold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import hotcoco
import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset import Sample
from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import Detections, box_iou

MATCH_IOU = 0.5
"""The overlap from which a detection has found a defect, in every figure but AP."""

_ALL = 1e18
_AREAS = {"all": (0, _ALL), "small": (0, 32**2), "medium": (32**2, 64**2), "large": (64**2, _ALL)}
_FALLBACK_THRESHOLD = 0.5


class GroundTruth(NamedTuple):
    """One image's defects as parallel arrays.

    Attributes:
        boxes: Left, top, right and bottom in pixels, (N, 4).
        labels: Class indices.
        ignored: Regions that need not be found, and in which a detection is no false call.
    """

    boxes: Boxes
    labels: NDArray[np.int64]
    ignored: NDArray[np.bool_]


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


def ground_truth(sample: Sample, classes: Sequence[str]) -> GroundTruth:
    """Return a sample's defects; an `__ignore__` shape is ignored for every class."""
    rows = [(a.box, classes.index(a.label), a.crowd or a.difficult) for a in sample.defects]
    regions = [each.box for each in sample.reserved if each.label == "__ignore__"]
    rows += [(box, label, True) for box in regions for label in range(len(classes))]
    boxes, labels, ignored = zip(*rows, strict=True) if rows else ((), (), ())
    return GroundTruth(
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array(labels, np.int64),
        np.array(ignored, bool),
    )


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
    calls = [_calls(truth, found) for truth, found in zip(truths, detections, strict=True)]
    scores, labels, hits = (np.concatenate(column) for column in zip(*calls, strict=True))
    wanted = np.concatenate([truth.labels[~truth.ignored] for truth in truths])
    if threshold is None:
        threshold = _best_threshold(scores, hits, len(wanted))
    counted = scores >= threshold
    defects, right, wrong = (
        np.bincount(each, minlength=len(classes)).tolist()
        for each in (wanted, labels[counted & hits], labels[counted & ~hits])
    )
    table = _precision_table(truths, detections, len(classes))
    by_class = {
        name: ClassScores(
            defects[index],
            _mean(table[0, :, index, 0]),
            _mean(table[:, :, index, 0]),
            right[index] / defects[index] if defects[index] else None,
            wrong[index],
        )
        for index, name in enumerate(classes)
    }
    result = Scores(
        images=len(truths),
        defects=len(wanted),
        ap50=_mean(table[0, ..., 0]) or 0.0,
        ap=_mean(table[..., 0]) or 0.0,
        ap_small=_mean(table[..., 1]),
        ap_medium=_mean(table[..., 2]),
        ap_large=_mean(table[..., 3]),
        ap50_small=_mean(table[0, ..., 1]),
        threshold=threshold,
        recall=sum(right) / max(1, len(wanted)),
        precision=sum(right) / max(1, sum(right) + sum(wrong)),
        false_calls_per_image=sum(wrong) / len(truths),
        classes=by_class,
        confusion=_confusion(truths, detections, len(classes), threshold),
    )
    return result, {name: table[0, :, at, 0] for at, name in enumerate(classes) if defects[at]}


def _mean(precisions: NDArray[np.float64]) -> float | None:
    """Average the entries of COCO's table, in which -1 means that there was no defect."""
    known = precisions[precisions >= 0]
    return float(known.mean()) if known.size else None


def _precision_table(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], classes: int
) -> NDArray[np.float64]:
    """Return COCO's precisions by IoU, recall, class and size."""

    def coco(
        parts: Sequence[GroundTruth | Detections], key: str, values: list[Any]
    ) -> hotcoco.COCO:
        annotations: list[dict[str, Any]] = []
        for image, (part, own) in enumerate(zip(parts, values, strict=True)):
            rows = zip(part.boxes.tolist(), part.labels.tolist(), own.tolist(), strict=True)
            for (left, top, right, bottom), label, value in rows:
                width, height = right - left, bottom - top
                annotations.append(
                    {"id": len(annotations) + 1, "image_id": image, "category_id": label}
                    | {"bbox": [left, top, width, height], "area": width * height, key: value}
                )
        images = [{"id": image, "width": 0, "height": 0} for image in range(len(parts))]
        categories = [{"id": label, "name": str(label)} for label in range(classes)]
        content = {"images": images, "annotations": annotations, "categories": categories}
        return hotcoco.COCO({"info": {}} | content)

    evaluator = hotcoco.COCOeval(
        coco(truths, "iscrowd", [truth.ignored.astype(int) for truth in truths]),
        coco(detections, "score", [found.scores for found in detections]),
        "bbox",
    )
    evaluator.params.area_rng = [list(limits) for limits in _AREAS.values()]
    evaluator.params.max_dets = [max(1, *(len(found.scores) for found in detections))]
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval is not None
    return np.asarray(evaluator.eval["precision"], np.float64)[..., 0]


def box_overlaps(found: Detections, truth: GroundTruth) -> NDArray[np.float64]:
    """Return IoUs (detections, defects); for an ignored region, the share that lies inside it."""
    return box_iou(found.boxes[:, None], truth.boxes, truth.ignored)


def _pair(overlaps: NDArray[np.float64]) -> NDArray[np.int64]:
    """Give each detection in turn the free defect that it overlaps most, or -1."""
    overlaps, paired = overlaps.copy(), np.full(len(overlaps), -1)
    for row in np.flatnonzero((overlaps >= MATCH_IOU).any(1)):
        best = overlaps[row].argmax()
        if overlaps[row, best] >= MATCH_IOU:
            paired[row], overlaps[:, best] = best, 0
    return paired


def match(truth: GroundTruth, found: Detections) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return each detection's defect of its own class, or -1, and whether it is scored at all."""
    overlaps = box_overlaps(found, truth) * (found.labels[:, None] == truth.labels)
    paired = _pair(overlaps * ~truth.ignored)
    return paired, (paired >= 0) | ~(overlaps[:, truth.ignored] >= MATCH_IOU).any(1)


def _calls(
    truth: GroundTruth, found: Detections
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the scored detections' scores and labels, and whether each found a defect."""
    paired, scored = match(truth, found)
    return found.scores[scored], found.labels[scored], paired[scored] >= 0


def _best_threshold(scores: NDArray[np.float64], hits: NDArray[np.bool_], defects: int) -> float:
    if not hits.any():
        return _FALLBACK_THRESHOLD
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], 0)
    f1 = 2 * hits[order].cumsum() / (np.arange(1, len(order) + 1) + defects)
    # No threshold parts equal scores. Half way to the next one leaves room for rounding.
    best = np.where(ranked[:-1] > ranked[1:], f1, 0).argmax()
    return float(ranked[best : best + 2].mean())


def _confusion(
    truths: Sequence[GroundTruth], detections: Sequence[Detections], classes: int, threshold: float
) -> list[list[int]]:
    counts = np.zeros((classes + 1, classes + 1), np.int64)
    for truth, every in zip(truths, detections, strict=True):
        found = every.where(every.scores >= threshold)
        paired, scored = match(truth, found)
        # Right classes are paired first, so that the diagonal agrees with the recall.
        free, spare = ~truth.ignored, scored & (paired < 0)
        free[paired[paired >= 0]] = False
        paired[spare] = _pair(box_overlaps(found.where(spare), truth) * free)
        free[paired[paired >= 0]] = False
        np.add.at(
            counts, (np.append(truth.labels, classes)[paired[scored]], found.labels[scored]), 1
        )
        counts[:, classes] += np.bincount(truth.labels[free], minlength=classes + 1)
    return [row.tolist() for row in counts]
