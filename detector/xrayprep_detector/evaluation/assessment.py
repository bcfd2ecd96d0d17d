"""One model's figures on a scored set's images."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from xrayprep.findings import Finding, finding
from xrayprep_detector.evaluation.intervals import Jackknife
from xrayprep_detector.evaluation.matching import Hits, Matching
from xrayprep_detector.evaluation.metrics import Curves, Figures, rates, score_parts, under
from xrayprep_detector.evaluation.operating import Calls
from xrayprep_detector.evaluation.outlines import score_outlines
from xrayprep_detector.evaluation.outputs import ModelOutput
from xrayprep_detector.evaluation.result import Evaluation, OnDefect
from xrayprep_detector.evaluation.scored_set import ScoredSet

_ENOUGH_TO_SUSPECT = 5
_SUSPECT_SHARE = 0.1


class Assessment(NamedTuple):
    """A model's result, and what a comparison, the plots and the gallery need besides."""

    result: Evaluation
    figures: Figures
    curves: Curves
    matching: Matching
    by_iou: Hits
    on_defect: Hits

    @property
    def found(self) -> NDArray[np.bool_]:
        """Whether each defect has an indication on it, at the threshold."""
        return self.on_defect.found_at >= self.result.threshold


def assess(
    scored: ScoredSet,
    index: int,
    *,
    name: str | None,
    threshold: float | None,
    target_recall: float | None,
    iou: float,
) -> Assessment:
    """Score one of a scored set's models; the other arguments are those of `evaluate`."""
    output = scored.outputs[index]
    card, detections = output.detector and output.detector.card, output.detections
    matching = Matching(scored.truths, detections)
    by_iou, on_defect = matching.by_iou(iou), matching.on_defect()
    calls = Calls(matching, by_iou)
    if threshold is None:
        threshold = card.threshold if card else 0.0
    if target_recall is not None:
        threshold = calls.threshold_for(target_recall) or threshold
    threshold = float(threshold)

    parts = Jackknife(scored.parts or [0] * len(scored.samples))
    scores, curves, figures = score_parts(matching, scored.classes, threshold, parts, iou)
    inspected = rates(matching, on_defect, threshold, parts)
    outlines, fits = score_outlines(
        scored.samples, scored.truths, detections, threshold, parts, iou
    )
    figures |= under("on_defect", inspected) | calls.figures(threshold, parts) | fits
    name = name or output.name
    suspicions = [] if card else _suspicions(name, matching, on_defect, scored.classes)
    result = Evaluation(
        **asdict(scores),
        split=scored.split,
        parts=len(set(scored.parts)) if scored.parts else None,
        intervals={key: each.interval for key, each in figures.items()},
        iou=iou,
        on_defect=OnDefect(**{key: each.value for key, each in inspected.items()}),
        outlines=outlines,
        recall_by_size=calls.recall_by_size(threshold),
        sound_images=len(calls.sound),
        sound_rejected=figures["sound_rejected"].value,
        defective_images=len(calls.defective),
        defective_passed=figures["defective_passed"].value,
        curves=calls.curves(),
        target_recall=target_recall,
        target_reached=None if target_recall is None else scores.recall >= target_recall,
        name=name,
        model=output.name,
        **_cost(output, scored),
        seen_in_training=scored.seen_in_training[index],
        allow_leaks=bool(card and card.training.allow_leaks),
        model_labelled=scored.model_labelled,
        left_out=sum(each.code == "not-a-test" for each in scored.findings),
        findings=(*scored.findings, *suspicions),
    )
    return Assessment(result, figures, curves, matching, by_iou, on_defect)


def _cost(output: ModelOutput, scored: ScoredSet) -> dict[str, Any]:
    """Return what is known of a model's size and speed."""
    cost: dict[str, Any] = dict.fromkeys(("engine", "parameters", "gflops", "max_detections"))
    # The median passes over the first image, which pays for compiling.
    times = sorted(each.seconds for each in output.images if each and each.seconds)
    cost["fps"] = 1 / times[(len(times) - 1) // 2] if times else None
    if detector := output.detector:
        from xrayprep_detector.inference.tiling import canvases_in

        preprocessing = detector.card.preprocessing
        views = [canvases_in((each.width, each.height), preprocessing) for each in scored.samples]
        parameters, flops = detector.engine.cost(*preprocessing.canvas)
        cost["engine"], cost["parameters"] = detector.engine.description, parameters
        cost["gflops"] = flops * sum(views) / len(views) * (4 if detector.flips else 1) / 1e9
        cost["max_detections"] = detector.max_detections
    return cost


def _suspicions(name: str, matching: Matching, hits: Hits, classes: list[str]) -> list[Finding]:
    """Warn of ids that exist, but mean other images or classes: no check of the file can tell."""
    truth, found = matching.truth, matching.found
    wanted = ~truth.ignored
    enough = min(wanted.sum(), len(found.scores))
    if enough >= _ENOUGH_TO_SUSPECT:
        # Of very many weak detections, some lie on any image's defects by chance.
        least = np.sort(found.scores)[-enough]
        if (hits.found_at >= least).sum() < _SUSPECT_SHARE * enough:
            message = "few of its best detections lie on a defect; they may be for other images"
            return [finding("predictions-suspect", name, message)]
    taken = matching.by_iou(any_class=True).defect
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth.labels[taken[taken >= 0]], found.labels[taken >= 0]), 1)
    for label, row in enumerate(counts):
        if row.sum() >= _ENOUGH_TO_SUSPECT and row[label] < _SUSPECT_SHARE * row.sum():
            message = (
                f"it finds {row.sum()} defects of the class {classes[label]!r}, but calls "
                f"{row.max()} of them {classes[row.argmax()]!r}; the class ids may differ"
            )
            return [finding("predictions-suspect", name, message)]
    return []
