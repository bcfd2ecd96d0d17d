"""Scoring a model on labelled images, and comparing two."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from xrayprep.errors import UsageError
from xrayprep.formats import ReadOptions, Src, in_split
from xrayprep.store import RunOptions, check_apart
from xrayprep.text import StrPath
from xrayprep_detector.evaluation.assessment import Assessment, assess
from xrayprep_detector.evaluation.intervals import difference
from xrayprep_detector.evaluation.matching import MATCH_IOU
from xrayprep_detector.evaluation.outputs import Model
from xrayprep_detector.evaluation.predictions import Predictions
from xrayprep_detector.evaluation.result import Comparison, Defect, Difference, Evaluation
from xrayprep_detector.evaluation.scored_set import ScoredSet, run_models


def evaluate(
    source: Src,
    model: Model,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    threshold: float | None = None,
    target_recall: float | None = None,
    iou: float = MATCH_IOU,
    group_by: str | None = None,
    name: str | None = None,
    run_folder: StrPath | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Evaluation:
    """Score a model. Classes are matched by name, whatever their ids in the source.

    Args:
        source: Labelled images in any format, raw or enhanced.
        model: A detector, a model's path, another program's `Predictions`, or a function. That
            is given an image's grey pixels as they are stored, and returns its detections, each
            with a `label`, a `score`, a `bbox` and perhaps an `outline`, as `detect` writes them.
        output: A folder for the figures, the plots and a gallery of the mistakes.
        split: `train`, `val`, `test` or `all`; by default `test`, else `val`, else `all`.
            Unless `train` or `all` is asked for, only real, checked images that are new to the
            model are scored.
        threshold: The score from which a detection counts; by default the model's own. Of
            predictions and functions, every detection counts by default.
        target_recall: Instead, pick the highest threshold that finds this share of the defects.
            The default split is then `val` before `test`.
        iou: The overlap from which a detection has found a defect, in every figure but AP.
        group_by: What names a part, for the intervals: `folder`, `none` or a regular expression.
        name: What the report calls the model; by default its path or its own name.
        run_folder: The model's training run, which knows the `val` that it held out of a source
            without one; by default the folder of the model's path.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        InputError: An image is bad, none can be a test, or the model does not fit the labels.
        UsageError: There is no such split, or a setting cannot be used.
    """
    _check([threshold], target_recall, iou)
    scored = _scored_set(
        source, [model], output, split, target_recall, group_by, run_folder, read, run
    )
    name = name or _path_of(model)
    own = assess(scored, 0, name=name, threshold=threshold, target_recall=target_recall, iou=iou)
    _write(output, own.result, scored, [own], [model], run)
    return own.result


def compare(
    source: Src,
    first: Model,
    second: Model,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    thresholds: tuple[float | None, float | None] = (None, None),
    target_recall: float | None = None,
    iou: float = MATCH_IOU,
    group_by: str | None = None,
    names: tuple[str | None, str | None] = (None, None),
    run_folder: StrPath | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Comparison:
    """Score two models on the same parts: in a test, those that are new to both.

    The arguments and errors are those of `evaluate`, with a threshold and a name for each model.
    """
    _check(thresholds, target_recall, iou)
    models = first, second
    scored = _scored_set(
        source, models, output, split, target_recall, group_by, run_folder, read, run
    )
    one, two = (
        assess(
            scored,
            at,
            name=names[at] or _path_of(model),
            threshold=thresholds[at],
            target_recall=target_recall,
            iou=iou,
        )
        for at, model in enumerate(models)
    )
    shared = (key for key in one.figures if key in two.figures)
    figures = {key: difference(one.figures[key], two.figures[key]) for key in shared}
    result = Comparison(
        first=one.result,
        second=two.result,
        differences={key: Difference(each.value, each.interval) for key, each in figures.items()},
        only_first=_defects(scored, one, two),
        only_second=_defects(scored, two, one),
    )
    _write(output, result, scored, [one, two], models, run)
    return result


def _check(thresholds: Sequence[float | None], target_recall: float | None, iou: float) -> None:
    for threshold in (each for each in thresholds if each is not None):
        if target_recall is not None:
            raise UsageError("--target-recall picks the threshold, so leave out --threshold")
        if not 0 <= threshold <= 1:
            raise UsageError(f"--threshold must be from 0 to 1, not {threshold}")
    for flag, share in (("--target-recall", target_recall), ("--iou", iou)):
        if share is not None and not 0 < share <= 1:
            raise UsageError(f"{flag} must be above 0 and at most 1, not {share}")


def _path_of(model: Model) -> str | None:
    path = model.path if isinstance(model, Predictions) else model
    return os.fspath(path) if isinstance(path, str | os.PathLike) else None


def _scored_set(
    source: Src,
    models: Sequence[Model],
    output: StrPath | None,
    split: str | None,
    target_recall: float | None,
    group_by: str | None,
    run_folder: StrPath | None,
    read: ReadOptions | None,
    run: RunOptions | None,
) -> ScoredSet:
    if output is not None:
        check_apart(source, output)
    folders = (Path(each).parent for each in models if isinstance(each, str | os.PathLike))
    return run_models(
        source,
        models,
        split=split,
        for_tuning=target_recall is not None,
        group_by=group_by,
        run_folder=run_folder or next(folders, None),
        read=read,
        run=run,
    )


def _defects(scored: ScoredSet, finder: Assessment, other: Assessment) -> list[Defect]:
    rows, truth = np.flatnonzero(finder.found & ~other.found), finder.matching.truth
    samples = [scored.samples[at] for at in finder.matching.truth_image[rows]]
    labels = [truth.annotations[at] for at in rows]
    return [
        Defect(in_split(sample), each.label, each.xywh)
        for sample, each in zip(samples, labels, strict=True)
    ]


def _write(
    output: StrPath | None,
    result: Evaluation | Comparison,
    scored: ScoredSet,
    assessments: Sequence[Assessment],
    models: Sequence[Model],
    run: RunOptions | None,
) -> None:
    if output is not None:
        from xrayprep_detector.evaluation.report import write_report

        given = [Path(path) for path in map(_path_of, models) if path]
        write_report(output, result, scored, assessments, given, run or RunOptions())
