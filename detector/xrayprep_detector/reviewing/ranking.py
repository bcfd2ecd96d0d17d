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
from xrayprep_detector.evaluation.matching import Matching
from xrayprep_detector.reviewing.evidence import Evidence
from xrayprep_detector.reviewing.logistic import Floats, fit_log_odds
from xrayprep_detector.reviewing.mistakes import Labels, invented, misnamed, misplaced
from xrayprep_detector.reviewing.result import Kind

Look = Callable[[Labels], Floats]

LEAST_SCORE = 0.01
"""What scores less is no suspect."""

_ERRORS_PER_IMAGE = 0.025
"""Of each kind. It scales all odds alike, so the order does not depend on it."""
_EXAMPLES = 6000
_EXAMPLE_WEIGHT = 0.25
"""Of all the examples of one kind, beside the dataset's labels."""
_RIDGE = 0.3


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
        evidence = Evidence(matching, parts)
        missing = _missing(evidence, matching)
        doubts = _wrong(evidence, matching, frames, look, np.random.default_rng(seed))
        for at, doubt in enumerate(doubts):
            # The defect beside a misplaced box has no label either, but that is one error.
            if doubt.kind == "box" and doubt.score >= LEAST_SCORE and doubt.detection in missing:
                doubts[at] = doubt._replace(score=max(doubt.score, missing.pop(doubt.detection)))
        doubts += [Doubt(score, "missing", -1, at) for at, score in missing.items()]
    return sorted((each for each in doubts if each.score >= LEAST_SCORE), key=lambda d: -d.score)


def usual_threshold(matching: Matching) -> float:
    """Return the score from which there are as many detections as labels."""
    best = np.sort(matching.found.scores)[::-1][: np.count_nonzero(~matching.truth.ignored)]
    return float(best[-1]) if best.size else 0.5


def _wrong(
    evidence: Evidence, matching: Matching, frames: Boxes, look: Look, rng: np.random.Generator
) -> list[Doubt]:
    """Return a doubt for each label."""
    real = ~matching.truth.ignored
    labels = evidence.labels.where(real)
    count, classes = len(labels.images), np.unique(labels.classes)
    drawn = labels.where(rng.integers(0, count, min(_EXAMPLES, 50 * count)))
    mistakes: dict[Kind, Labels] = {
        "spurious": invented(drawn, frames, rng),
        "box": misplaced(drawn, frames, rng),
    }
    if len(classes) > 1:
        mistakes["class"] = misnamed(drawn, classes, rng)
    groups = [evidence.labels, *mistakes.values()]
    every = Labels(*map(np.concatenate, zip(*groups, strict=True)))
    (features, views), traits = evidence.of_labels(every), look(every)
    features = np.hstack([features, traits, evidence.oddness(every, traits, traits[: len(real)])])
    actual, *examples = np.split(features, np.cumsum([len(each.images) for each in groups[:-1]]))
    expected = _ERRORS_PER_IMAGE * matching.images
    odds = np.column_stack([_odds(each, actual[real], count, expected) for each in examples])
    kinds = list(mistakes)
    return [
        Doubt(float(own.sum() / (1 + own.sum())), kinds[own.argmax()], int(row), int(view))
        for own, row, view in zip(odds, labels.replaces, views[labels.replaces], strict=True)
    ]


def _missing(evidence: Evidence, matching: Matching) -> dict[int, float]:
    """Return the score of each detection that has no label."""
    (bare,), (labelled,) = np.nonzero(evidence.unlabelled), np.nonzero(evidence.claimed_by >= 0)
    if not (bare.size and labelled.size):
        return {}
    count = np.count_nonzero(~matching.truth.ignored)
    # A label that the model does not find would go unnoticed.
    expected = _ERRORS_PER_IMAGE * matching.images * len(labelled) / count
    examples = evidence.of_detections(labelled, evidence.claimed_by[labelled])
    odds = _odds(examples, evidence.of_detections(bare, np.full(len(bare), -1)), count, expected)
    return dict(zip(bare.tolist(), (odds / (1 + odds)).tolist(), strict=True))


def _odds(examples: Floats, actual: Floats, labels: int, expected: float) -> Floats:
    """Return the odds that each of `actual` is a mistake like `examples`, if so many are."""
    if not len(examples):
        return np.zeros(len(actual))
    total = _EXAMPLE_WEIGHT * labels
    log_odds = fit_log_odds(examples, actual, weight=total / len(examples), ridge=_RIDGE)(actual)
    return np.asarray(np.exp(log_odds.clip(max=30)) * expected / total)
