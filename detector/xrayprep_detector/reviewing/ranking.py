"""Ranking likely label errors by the dataset's own statistics.

The model has not seen these images' labels, so its detections would be the same whatever mistakes
they had. We therefore make mistakes of each kind on purpose, and fit a logistic regression that
tells them from the labels as they are. Its odds say how much likelier some evidence is beside a
mistake than in the dataset. So a class that the model often misses, or whose boxes are always
loose, needs stronger evidence than one on which it is sure, and no score has a fixed meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import Detections, box_iou
from xrayprep_detector.evaluation.matching import Indices, Marks, Matching
from xrayprep_detector.reviewing.evidence import Evidence
from xrayprep_detector.reviewing.logistic import Floats, fit_log_odds
from xrayprep_detector.reviewing.mistakes import Labels, make_mistakes
from xrayprep_detector.reviewing.result import Kind

Look = Callable[[Labels], Floats]

LEAST_SCORE = 0.01
"""What scores less is no suspect."""

_ERRORS_PER_IMAGE = 0.025
"""Of each kind. It scales all odds alike, so the order does not depend on it."""
_EXAMPLE_WEIGHT = 0.25
"""Of all the examples of one kind, beside the dataset's labels."""
_RIDGE = 0.3
_FOLDS = 5
_FITS_IOU = 0.7
_LEAST_CHANCE = 0.005
"""Most detections are below this, and none of those could become a suspect."""


class Doubt(NamedTuple):
    """A likely error.

    Attributes:
        score: From 0 to 1.
        kind: The likeliest kind.
        label: Its row in the matching's truth, or -1 if it is missing.
        detection: The row of the detection that is most about it, or -1.
    """

    score: float
    kind: Kind
    label: int
    detection: int


class _Rows(NamedTuple):
    features: Floats
    images: Indices

    def where(self, kept: Marks) -> _Rows:
        return _Rows(self.features[kept], self.images[kept])


def rank_errors(
    matching: Matching, frames: Boxes, parts: Sequence[str], look: Look, seed: int
) -> list[Doubt]:
    """Return the likely errors, worst first.

    Args:
        matching: Labels, and the detections of a model that did not train on them.
        frames: Each image's width and height.
        parts: Each image's part.
        look: Measures the pixels at some labels.
        seed: Decides the mistakes that serve as examples.
    """
    if matching.truth.ignored.all():
        # With no defect to learn from, any detection may be one that the labels lack.
        false, scores = matching.by_iou(any_class=True).false, matching.found.scores
        doubts = [Doubt(float(scores[at]), "missing", -1, int(at)) for at in np.flatnonzero(false)]
    else:
        doubts = _doubts(matching, Evidence(matching, parts), frames, look, seed)
    return sorted((each for each in doubts if each.score >= LEAST_SCORE), key=lambda d: -d.score)


def usual_threshold(matching: Matching) -> float:
    """Return the score from which there are as many detections as labels."""
    best = np.sort(matching.found.scores)[::-1][: np.count_nonzero(~matching.truth.ignored)]
    return float(best[-1]) if best.size else 0.5


def _doubts(
    matching: Matching, evidence: Evidence, frames: Boxes, look: Look, seed: int
) -> list[Doubt]:
    real = ~matching.truth.ignored
    mistakes = make_mistakes(evidence.labels.where(real), frames, np.random.default_rng(seed))
    counted = evidence.unlabelled | (evidence.claimed_by >= 0)
    likely = np.flatnonzero(counted & (evidence.chance > _LEAST_CHANCE))

    # All boxes are looked at together, so that each image is decoded once.
    groups = [evidence.labels, evidence.as_labels(likely), *mistakes.values()]
    every = Labels(*map(np.concatenate, zip(*groups, strict=True)))
    traits = look(every)
    traits = np.hstack([traits, evidence.oddness(every, traits, traits[: len(real)])])
    of_labels, of_detections, *of_mistakes = np.split(
        traits, np.cumsum([len(each.images) for each in groups[:-1]])
    )

    features, views = evidence.of_labels(evidence.labels)
    actual = _Rows(np.hstack([features, of_labels]), evidence.labels.images).where(real)
    examples = {
        kind: _Rows(np.hstack([evidence.of_labels(made)[0], own]), made.images)
        for (kind, made), own in zip(mistakes.items(), of_mistakes, strict=True)
    }
    wrong = _wrong(matching, evidence.labels.where(real), views[real], actual, examples)
    features = np.hstack([evidence.of_detections(likely), of_detections])
    missing = _missing(matching, evidence, likely, _Rows(features, matching.found_image[likely]))
    for at, doubt in enumerate(wrong):
        # The defect beside a misplaced box has no label either, but that is one error.
        if doubt.kind == "box" and doubt.detection in missing:
            wrong[at] = doubt._replace(score=max(doubt.score, missing.pop(doubt.detection)))
    return [*wrong, *(Doubt(score, "missing", -1, at) for at, score in missing.items())]


def _wrong(
    matching: Matching, labels: Labels, views: Indices, actual: _Rows, examples: dict[Kind, _Rows]
) -> list[Doubt]:
    """Return the doubts about labels."""
    expected = _ERRORS_PER_IMAGE * matching.images
    odds = np.column_stack([_odds(own, actual, len(views), expected) for own in examples.values()])
    scores, doubts = odds.sum(1) / (1 + odds.sum(1)), []
    for at in np.flatnonzero(scores >= LEAST_SCORE):
        by_kind, view = dict(zip(examples, odds[at], strict=True)), int(views[at])
        kind = _kind(by_kind, labels.boxes[at], labels.classes[at], matching.found, view)
        doubts.append(Doubt(float(scores[at]), kind, int(labels.replaces[at]), view))
    return doubts


def _kind(odds: dict[Kind, float], box: Boxes, label: int, found: Detections, view: int) -> Kind:
    """Return the likeliest kind of those that the model's view can show."""
    if view < 0:
        return "spurious"
    renamed, fits = found.labels[view] != label, box_iou(box, found.boxes[view]) >= _FITS_IOU
    shown: dict[Kind, bool] = {"class": renamed, "box": not fits, "spurious": True}
    return max((kind for kind in odds if shown[kind]), key=odds.__getitem__)


def _missing(
    matching: Matching, evidence: Evidence, detections: Indices, rows: _Rows
) -> dict[int, float]:
    """Return the score of those detections that have no label. The others are the examples."""
    bare, count = evidence.unlabelled[detections], int(np.count_nonzero(~matching.truth.ignored))
    # A label that the model does not find would go unnoticed.
    expected = _ERRORS_PER_IMAGE * matching.images * int(np.count_nonzero(~bare)) / count
    odds = _odds(rows.where(~bare), rows.where(bare), count, expected)
    return dict(zip(detections[bare].tolist(), (odds / (1 + odds)).tolist(), strict=True))


def _odds(examples: _Rows, actual: _Rows, labels: int, expected: float) -> Floats:
    """Return the odds that each of `actual` is a mistake like `examples`, if so many are.

    An image is scored by a regression that was fitted without it. In a small dataset, it would
    otherwise learn the few real errors by heart, as labels that are as they should be.
    """
    odds, total = np.zeros(len(actual.images)), _EXAMPLE_WEIGHT * labels
    for fold in np.unique(actual.images % _FOLDS):
        scored = actual.images % _FOLDS == fold
        yes, no = examples.features[examples.images % _FOLDS != fold], actual.features[~scored]
        if len(yes):
            fitted = fit_log_odds(yes, no, weight=total / len(examples.images), ridge=_RIDGE)
            odds[scored] = np.exp(fitted(actual.features[scored]).clip(max=30)) * expected / total
    return odds
