"""Scoring a model on labelled images."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import msgspec
from msgspec.structs import asdict

from xrayprep.batch.folder import open_folder
from xrayprep.batch.manifest import Record
from xrayprep.batch.runner import guarded, map_ordered
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import InputError, UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.output.making import input_name
from xrayprep.output.options import RunOptions
from xrayprep.output.plan import unlabelled_findings
from xrayprep.output.writing import check_apart
from xrayprep.sources.listing import absolute
from xrayprep.sources.loading import load, refuse_bad
from xrayprep.sources.options import ReadOptions, Src, StrPath
from xrayprep.sources.reading import take_split
from xrayprep_detector.card import MARK_LENGTH
from xrayprep_detector.detector import Detector
from xrayprep_detector.engine import Found
from xrayprep_detector.metrics import Curves, Scores, score, truth_of
from xrayprep_detector.reading import Seen, read_sample
from xrayprep_detector.reports import json_bytes

REPORT = "evaluation.json"
CURVES = "precision_recall.png"
CONFUSION = "confusion.png"


class Evaluation(Scores, frozen=True, kw_only=True):
    """A model's scores, and what it costs.

    Attributes:
        split: The images that were scored: `train`, `val`, `test` or `all`.
        model: The model's name.
        engine: The device and the precision.
        parameters: The network's parameters, folded for inference.
        gflops: Its billions of operations for one image.
        fps: Images per second through the network, one at a time and without decoding.
        max_detections: The most detections that an image can get.
        seen_in_training: Scored images that the model was trained on, raw or derived.
        allow_leaks: The model was trained without a check for leaks.
        findings: Warnings, and the bad files that were left out.
    """

    split: str
    model: str
    engine: str
    parameters: int
    gflops: float
    fps: float
    max_detections: int
    seen_in_training: int
    allow_leaks: bool
    findings: tuple[Finding, ...]


def evaluate(
    source: Src,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    threshold: float | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Evaluation:
    """Score a model. Classes are matched by name, whatever their ids in the source.

    Args:
        source: Labelled images in any format, raw or enhanced.
        model: A detector, or a checkpoint's path.
        output: A folder for the figures, the precision-recall curves and the confusion matrix.
        split: `train`, `val`, `test` or `all`; by default `test`, else `val`, else `all`.
        threshold: The score from which a detection counts; by default the model's own.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        InputError: An image is bad, none is labelled, or the model knows none of the classes.
    """
    run = run or RunOptions()
    detector = model if isinstance(model, Detector) else Detector.load(model)
    card, threshold = detector.card, detector.threshold(threshold)
    if output is not None:
        check_apart(source, output)
    dataset = load(source, read, skip_bad=True)
    split = split or next((each for each in ("test", "val") if each in dataset.splits), "all")
    samples, findings = _chosen(dataset, split)
    classes = _classes(samples, card.classes, dataset.root, findings)

    @guarded
    def look(sample: Sample) -> Seen:
        return read_sample(sample, card.preprocessing, dataset.encoding)

    founds: list[Found] = []
    truths, seconds = [], []
    trained_on, repeats = set(card.training.images), 0
    looks = zip(samples, map_ordered(look, samples, workers=run.workers), strict=True)
    for done, (sample, seen) in enumerate(looks, 1):
        if isinstance(seen, Finding):
            findings.append(seen)
        else:
            start = perf_counter()
            founds += detector.find([seen.image])
            seconds.append(perf_counter() - start)
            truths.append(truth_of(sample, classes))
            findings += seen.findings
            digests = (seen.digest, sample.source.digest if sample.source else "")
            repeats += any(digest[:MARK_LENGTH] in trained_on for digest in digests)
        if run.progress:
            run.progress("evaluate", done, len(samples))
    refuse_bad(findings, skip_bad=run.skip_bad)
    if not truths:
        raise InputError(f"{dataset.root}: no usable image", findings)

    scores, curves = score(truths, founds, classes, threshold)
    parameters, flops = detector.engine.cost(*card.preprocessing.canvas)
    result = Evaluation(
        **asdict(scores),
        split=split,
        model=card.name,
        engine=detector.engine.description,
        parameters=parameters,
        gflops=flops / 1e9,
        # The median passes over the first image, which pays for compiling.
        fps=1 / sorted(seconds)[(len(seconds) - 1) // 2],
        max_detections=detector.max_detections,
        seen_in_training=repeats,
        allow_leaks=card.training.allow_leaks,
        findings=tuple(findings),
    )
    if output is not None:
        _write(result, curves, absolute(output), [each.path for each in dataset.samples], run)
    return result


def _chosen(dataset: Dataset, split: str) -> tuple[list[Sample], list[Finding]]:
    """Return a split's labelled images, and the findings so far."""
    if split not in (known := (*dataset.splits, "all")):
        raise UsageError(f"{dataset.root} has no split {split!r}; choose {' or '.join(known)}")
    chosen = tuple(each for each in dataset.samples if split in (each.split, "all"))
    part = msgspec.structs.replace(dataset, samples=chosen)
    # A fault in another split changes no score here.
    own = set(map(str, part.files))
    others = set(map(str, dataset.files)) - own

    def concerns(item: Finding) -> bool:
        folder = take_split(input_name(Path(item.path), dataset.root))[0]
        return (
            split == "all"
            or item.path in own
            or (item.path not in others and folder in (None, split))
        )

    findings = [*filter(concerns, dataset.findings), *unlabelled_findings(part, "it is not scored")]
    if not (samples := [each for each in chosen if each.labelled]):
        raise InputError(f"{dataset.root}: no labelled image to score", findings)
    return samples, findings


def _classes(
    samples: Sequence[Sample], known: Sequence[str], root: Path, findings: list[Finding]
) -> list[str]:
    """Return the model's classes, then any others, whose defects all count as missed."""
    used = {each.label: sample for sample in reversed(samples) for each in sample.defects}
    unknown = sorted(used.keys() - set(known))
    if unknown and len(unknown) == len(used):
        raise InputError(
            f"{root}: the model knows none of the classes {', '.join(unknown)}; "
            f"its own are {', '.join(known)}, and --rename OLD=NEW maps them"
        )
    for name in unknown:
        message = f"the model has no class {name!r}{near_match(name, known)}; it counts as missed"
        item = finding("class-unknown", used[name].label_path or used[name].path, message)
        fix = "Map it with --rename OLD=NEW, or leave it out with --drop."
        findings.append(msgspec.structs.replace(item, severity="warning", fix=fix))
    return [*known, *unknown]


def _write(
    result: Evaluation, curves: Curves, root: Path, inputs: list[Path], run: RunOptions
) -> None:
    from xrayprep_detector import plots

    files = {
        Record(REPORT, "result"): json_bytes(result),
        Record(CURVES, "result"): plots.precision_recall(result, curves),
        Record(CONFUSION, "result"): plots.confusion_matrix(result),
    }
    with open_folder(root, force=run.force) as folder:
        folder.claim([record.path for record in files], inputs, run.runner)
        folder.begin(folder.head, ())
        for record, data in files.items():
            folder.write(record, data)
        folder.finish()
