"""Reviewing a dataset's labels with a model that has not seen them."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from xrayprep.dataset import BoxXYWH, Dataset, Record, Sample
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, Src, absolute
from xrayprep.loading import load, refuse_bad
from xrayprep.store import (
    RunOptions,
    check_apart,
    check_unsaved,
    open_folder,
    write_results,
    write_review_copy,
)
from xrayprep.text import StrPath, ascii_json
from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.matching import Matching, ground_truth
from xrayprep_detector.evaluation.outputs import Model, ModelOutput, run_model
from xrayprep_detector.evaluation.predictions import Predictions
from xrayprep_detector.evaluation.selection import classes_to_score, parts_of
from xrayprep_detector.reviewing.cross_validation import Folds, cross_validate
from xrayprep_detector.reviewing.next_images import choose_next, uncertainty
from xrayprep_detector.reviewing.page import close_ups_of, review_page
from xrayprep_detector.reviewing.patches import patch_traits
from xrayprep_detector.reviewing.ranking import rank_errors, usual_threshold
from xrayprep_detector.reviewing.result import Predicted, Review, Suspect

REPORT = "review.json"
PAGE = "review.html"
NEXT = "next.txt"
PREDICTIONS = "predictions.jsonl"
COPY = "labelme"


class _Judged(NamedTuple):
    """The likely errors of some images, with figures as in `Review`."""

    suspects: list[Suspect]
    defects: int = 0
    agreement: float | None = None
    threshold: float | None = None


def review(
    source: Src,
    output: StrPath,
    model: Model | Folds | None = None,
    *,
    split: str = "all",
    unlabelled: Src | None = None,
    next_count: int = 50,
    group_by: str | None = None,
    seed: int = 0,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Review:
    """Rank likely label errors, write a LabelMe copy to correct, and say what to label next.

    Args:
        source: Images and labels in any format. It is never changed.
        output: The folder for the page, the copy and the lists.
        model: What judges the labels: by default, models that are trained here, as `Folds` says.
            Otherwise anything that `evaluate` takes. Images that it is known to have trained on
            are not judged.
        split: `train`, `val`, `test` or `all`: the images to judge.
        unlabelled: Further images to choose the next from, beside the source's unlabelled ones.
        next_count: How many to choose.
        group_by: What names an image's part; see `xrayprep.split`.
        seed: Decides the folds, their training and the ranking's examples.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        InputError: An image is bad, or none can be judged.
        OutputError: The copy of an earlier review holds corrections, which are never replaced.
        UsageError: There is no such split, or the parts cannot be told.
    """
    model, run, root = model or Folds(), run or RunOptions(), absolute(output)
    for each in (source, unlabelled):
        check_apart(each, output)
    if not 0 <= seed < 2**63 or next_count < 0:
        raise UsageError("--seed and --next must be from 0 to 2^63 - 1")

    # 1. Choose the images, and refuse what would fail only after the training.
    dataset = load(source, read, skip_bad=True)
    more = _more_images(unlabelled, dataset, read or ReadOptions())
    findings = [*dataset.findings, *more.findings]
    refuse_bad(findings, skip_bad=run.skip_bad)
    if split not in (known := (*dataset.splits, "all")):
        raise UsageError(f"{dataset.root} has no split {split!r}; choose {' or '.join(known)}")
    # An augmented copy has the errors of its original, and gets its corrections.
    labelled = [each for each in dataset if each.labelled and "augmented" not in each.provenance]
    wanted = [each for each in labelled if split in (each.split, "all")]
    pool = [*(each for each in dataset if not (each.labelled or each.doubtful)), *more]
    if isinstance(model, Folds) and not wanted:
        raise InputError(f"{dataset.root}: no labelled image to train on; give --weights", findings)
    parts = _parts(dataset, wanted, group_by)
    inputs = [*dataset.files, *([Path(model.path)] if isinstance(model, Predictions) else [])]
    names = [REPORT, PAGE, NEXT, *([PREDICTIONS] if isinstance(model, Folds) else [])]
    check_unsaved(root / COPY)
    with open_folder(root, force=run.force) as folder:
        folder.claim(names, inputs)

    # 2. Get the detections. Those that took training are stored before anything else can fail.
    both, samples, folds = replace(dataset, samples=(*dataset, *more)), [*wanted, *pool], 0
    if isinstance(model, Folds):
        found, folds = cross_validate(both, labelled, samples, model, group_by, seed, run, findings)
        lines = _lines(samples[: len(samples) - len(more)], found)
        write_results(root, {PREDICTIONS: lines}, inputs, run)
    else:
        found = _given(model, both, wanted, pool, read, run, findings)
    refuse_bad(findings, skip_bad=run.skip_bad)

    # 3. Rank the labels and the unlabelled images.
    fair = _fair(wanted, parts, found, isinstance(model, Predictions), findings)
    if not (fair or pool):
        advice = "leave out --weights to train models that have not seen them"
        raise InputError(f"{dataset.root}: no labelled image is new to the model; {advice}")
    judged = _judge(dataset, fair, found.classes, parts, seed, run, findings)
    threshold = found.detector.card.threshold if found.detector else judged.threshold or 0.5
    doubts = [uncertainty(each and each.found, threshold) for each in found.images[len(wanted) :]]
    chosen = choose_next(pool, doubts, labelled, next_count, dataset.encoding, run, findings)
    pictures = close_ups_of(judged.suspects, dataset, run, findings)
    refuse_bad(list(dict.fromkeys(findings)), skip_bad=run.skip_bad)

    # 4. Write. The lists name the copy's files, so the folder is unfinished until both agree.
    faulty = {each.path for each in findings if each.code == "image-unreadable"}
    copied = replace(dataset, samples=tuple(s for s in labelled if str(s.path) not in faulty))
    listed = _listable(chosen, findings)
    with open_folder(root, force=run.force) as folder:
        check_unsaved(root / COPY)
        folder.claim([REPORT, PAGE, NEXT], inputs)
        folder.begin(folder.head, ())
        result = Review(
            suspects=_with_copy(judged.suspects, copied, root / COPY, run, findings),
            next=[each.path for each in chosen],
            images=len(fair),
            defects=judged.defects,
            agreement=judged.agreement,
            folds=folds,
            findings=tuple(dict.fromkeys(findings)),
        )
        files = {
            REPORT: ascii_json(result, indent=2),
            PAGE: review_page(result, dataset, pictures),
            NEXT: b"".join(os.fsencode(each) + b"\n" for each in listed),
        }
        for name, data in files.items():
            folder.write(Record(name, "result"), data)
        folder.finish()
    return result


def _more_images(source: Src | None, dataset: Dataset, read: ReadOptions) -> Dataset:
    """Return a further source's images that have no checked labels, and are not in the dataset."""
    if source is None:
        return replace(dataset, samples=(), findings=())
    options = ReadOptions(
        encoding=read.encoding, page=read.page, raw=read.raw, dark=read.dark, flat=read.flat
    )
    more, own = load(source, options, skip_bad=True), {each.path for each in dataset}
    waiting = (s for s in more if not s.labelled or "model-labelled" in s.provenance)
    samples = (replace(each, annotations=None) for each in waiting if each.path not in own)
    return replace(more, samples=tuple(samples))


def _parts(dataset: Dataset, samples: Sequence[Sample], group_by: str | None) -> dict[Path, str]:
    """Return each image's part. If that cannot be told, each stands alone; folds refuse that."""
    try:
        parts = parts_of(dataset, samples, group_by)
    except UsageError:
        if group_by:
            raise
        parts = [str(each.path) for each in samples]
    return {each.path: part for each, part in zip(samples, parts, strict=True)}


def _given(
    model: Model,
    dataset: Dataset,
    labelled: Sequence[Sample],
    pool: Sequence[Sample],
    read: ReadOptions | None,
    run: RunOptions,
    findings: list[Finding],
) -> ModelOutput:
    """Return a given model's detections. A file of predictions need not cover the unlabelled."""
    samples, met = [*labelled, *pool], list[Finding]()
    output = run_model(model, dataset, samples, run.runner_for(samples), met, read)
    optional = {str(each.path) for each in pool if isinstance(model, Predictions)}
    findings += [each for each in met if each.path not in optional]
    return output


def _fair(
    samples: Sequence[Sample],
    parts: Mapping[Path, str],
    output: ModelOutput,
    from_file: bool,
    findings: list[Finding],
) -> list[tuple[Sample, Detections]]:
    """Return the images that the model can judge, with their detections."""
    answered = [(s, image) for s, image in zip(samples, output.images, strict=False) if image]
    # COCO results and YOLO files cannot tell an image without detections from one never shown.
    covered = {sample.split for sample, image in answered if image.found.scores.size}
    seen = {parts[sample.path] for sample, image in answered if image.seen_in_training}
    if output.detector:  # A raw folder records no parts, so those told by name are asked for too.
        has_seen = output.detector.card.training.has_seen
        seen |= {parts[s.path] for s in samples if has_seen(replace(s, group=parts[s.path]), "")}
    fair = []
    for sample, image in answered:
        if parts[sample.path] in seen:
            cause = "the model was trained on it or its part"
        elif from_file and covered and sample.split not in covered:
            cause = "the predictions have nothing for its split"
        else:
            fair.append((sample, image.found))
            continue
        item = finding("not-a-test", sample.path, f"{cause}, so its labels are not judged")
        findings.append(replace(item, fix="Give --time instead, to have every image judged."))
    return fair


def _judge(
    dataset: Dataset,
    images: Sequence[tuple[Sample, Detections]],
    known: Sequence[str],
    parts: Mapping[Path, str],
    seed: int,
    run: RunOptions,
    findings: list[Finding],
) -> _Judged:
    if not images:
        return _Judged([])
    samples = [sample for sample, _ in images]
    classes = classes_to_score(samples, known, dataset.root, findings)
    truths = [ground_truth(each, classes) for each in samples]
    matching = Matching(truths, [found for _, found in images])
    frames = np.array([(each.width, each.height) for each in samples], np.float64)
    look = functools.partial(
        patch_traits,
        samples=samples,
        encoding=dataset.encoding,
        runner=run.runner_for(samples),
        findings=findings,
    )
    labels = [each for truth in truths for each in truth.annotations]
    own_parts, suspects = [parts[each.path] for each in samples], []
    for score, kind, row, at in rank_errors(matching, frames, own_parts, look, seed):
        seen = _predicted(matching.found, at, classes) if at >= 0 else None
        if row < 0:
            assert seen
            image, label, bbox = matching.found_image[at], None, seen.bbox
        else:
            image, label, bbox = matching.truth_image[row], labels[row].label, labels[row].xywh
        path, score = samples[image].path, round(score, 6)
        suspects.append(
            Suspect(path=path, kind=kind, bbox=bbox, score=score, label=label, predicted=seen)
        )
    threshold = usual_threshold(matching)
    hits = matching.on_defect().found_at[~matching.truth.ignored] >= threshold
    return _Judged(suspects, len(hits), float(hits.mean()) if hits.size else None, threshold)


def _predicted(found: Detections, at: int, classes: Sequence[str]) -> Predicted:
    left, top, right, bottom = found.boxes[at].round(2).tolist()
    bbox = BoxXYWH((left, top, round(right - left, 2), round(bottom - top, 2)))
    return Predicted(classes[found.labels[at]], round(float(found.scores[at]), 6), bbox)


def _lines(samples: Sequence[Sample], output: ModelOutput) -> bytes:
    """Return detections as the lines of `detect`, with the keys that `--predictions` needs."""
    lines = []
    for sample, image in zip(samples, output.images, strict=False):
        if image:
            rows = range(len(image.found.scores))
            detections = [_predicted(image.found, at, output.classes) for at in rows]
            lines.append(ascii_json({"path": sample.path, "detections": detections}))
    return b"".join(lines)


def _listable(samples: Sequence[Sample], findings: list[Finding]) -> list[Path]:
    """Return the paths that fit on a line. Any other would be read as two."""
    broken = [each.path for each in samples if {"\n", "\r"} & {*str(each.path)}]
    message = f"its name has a line break, so {NEXT} leaves it out"
    findings += (replace(finding("not-kept", path, message), fix="Rename it.") for path in broken)
    return [each.path for each in samples if each.path not in broken]


def _with_copy(
    suspects: Sequence[Suspect],
    dataset: Dataset,
    root: Path,
    run: RunOptions,
    findings: list[Finding],
) -> list[Suspect]:
    """Write the LabelMe copy, and return the suspects with their files in it."""
    if not dataset.samples:
        return []
    hints = defaultdict(list)
    for each in suspects:
        left, top, width, height = each.bbox
        hints[each.path].append(f"{each.question} ({left + width / 2:.0f}, {top + height / 2:.0f})")
    ranks = {path: rank for rank, path in enumerate(hints)}
    ordered = sorted(dataset, key=lambda each: ranks.get(each.path, len(ranks)))
    files, losses = write_review_copy(replace(dataset, samples=tuple(ordered)), hints, root, run)
    findings += losses
    return [replace(each, labelme=files.get(each.path)) for each in suspects]
