"""Scoring a model on labelled images."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import msgspec
from msgspec.structs import asdict, replace

from xrayprep.dataset import Dataset, Record, Sample
from xrayprep.errors import FileError, InputError, UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, Src, absolute, take_split
from xrayprep.loading import load, refuse_bad
from xrayprep.parallel import guarded, map_ordered
from xrayprep.store import RunOptions, check_apart, input_name, open_folder, unlabelled_findings
from xrayprep.text import StrPath, parse_json, read_text
from xrayprep_detector.evaluation.gallery import Scored, gallery_page
from xrayprep_detector.evaluation.metrics import Curves, Scores, ground_truth, score
from xrayprep_detector.evaluation.operating import Calls, OperatingCurves, SizeRecall
from xrayprep_detector.evaluation.reports import json_bytes
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import LoadedImage, load_image

REPORT = "evaluation.json"
CURVES = "precision_recall.png"
CONFUSION = "confusion.png"
OPERATING = "operating.png"
GALLERY = "gallery.html"
RUN_SPLITS = "splits.json"


class Evaluation(Scores, frozen=True, kw_only=True):
    """A model's scores, and what it costs.

    Attributes:
        split: The images that were scored: `train`, `val`, `test` or `all`.
        recall_by_size: The recall at the threshold, for each range of sizes that occurs.
        sound_images: Images without a defect or an ignored region.
        sound_rejected: The share of them with a detection, or None if there is none.
        defective_images: Images with a defect.
        defective_passed: The share of them without any detection, or None.
        curves: These figures at every threshold.
        target_recall: The recall for which the threshold was picked on these very images, if any.
        target_reached: Whether some threshold gives it. If not, this one gives the most recall.
        model: The model's name.
        engine: The device and the precision.
        parameters: The network's parameters, folded for inference.
        gflops: Its billions of operations for one image, on average and over all its tiles.
        fps: Images per second through the network, one at a time and without decoding.
        max_detections: The most detections that an image can get.
        seen_in_training: Scored images that the model was trained on, raw or derived.
        allow_leaks: The model was trained without a check for leaks.
        model_labelled: Scored images whose labels are a model's, and still flagged as unchecked.
        findings: Warnings, and the bad files that were left out.
    """

    split: str
    recall_by_size: list[SizeRecall]
    sound_images: int
    sound_rejected: float | None
    defective_images: int
    defective_passed: float | None
    curves: OperatingCurves
    target_recall: float | None
    target_reached: bool | None
    model: str
    engine: str
    parameters: int
    gflops: float
    fps: float
    max_detections: int
    seen_in_training: int
    allow_leaks: bool
    model_labelled: int
    findings: tuple[Finding, ...]


def evaluate(
    source: Src,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    threshold: float | None = None,
    target_recall: float | None = None,
    run_folder: StrPath | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Evaluation:
    """Score a model. Classes are matched by name, whatever their ids in the source.

    Args:
        source: Labelled images in any format, raw or enhanced.
        model: A detector, or a model's path.
        output: A folder for the figures, the plots and a gallery of the mistakes.
        split: `train`, `val`, `test` or `all`; by default `test`, else `val`, else `all`.
        threshold: The score from which a detection counts; by default the model's own.
        target_recall: Instead, pick the highest threshold that finds this share of the defects.
            The default split is then `val` before `test`.
        run_folder: The model's training run, which knows the `val` that it held out of a source
            without one; by default the folder of the model's path.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        InputError: An image is bad, none is labelled, or the model knows none of the classes.
        UsageError: There is no such split, or `target_recall` cannot be used.
    """
    if target_recall is not None and threshold is not None:
        raise UsageError("--target-recall picks the threshold, so leave out --threshold")
    if target_recall is not None and not 0 < target_recall <= 1:
        raise UsageError(f"--target-recall must be above 0 and at most 1, not {target_recall}")
    run = run or RunOptions()
    detector = model if isinstance(model, Detector) else Detector.load(model)
    card, threshold = detector.card, detector.card.threshold_or_own(threshold)
    if output is not None:
        check_apart(source, output)
    dataset = load(source, read, skip_bad=True)
    run_folder = run_folder or (None if isinstance(model, Detector) else Path(model).parent)
    if run_folder and split in ("train", "val") and "val" not in dataset.splits:
        dataset = _as_trained(dataset, Path(run_folder, RUN_SPLITS))
    preferred = ("test", "val") if target_recall is None else ("val", "test")
    split = split or next((each for each in preferred if each in dataset.splits), "all")
    samples, findings = _chosen(dataset, split)
    classes = _classes(samples, card.classes, dataset.root, findings)

    @guarded
    def look(sample: Sample) -> LoadedImage:
        return load_image(sample, card.preprocessing, dataset.encoding)

    scored: list[Scored] = []
    seconds = []
    repeats = 0
    runner = run.runner_for(samples)
    looks = zip(samples, map_ordered(look, samples, workers=runner.count), strict=True)
    for done, (sample, seen) in enumerate(looks, 1):
        if isinstance(seen, Finding):
            findings.append(seen)
        else:
            start = perf_counter()
            [found] = detector.find([seen.prepared])
            seconds.append(perf_counter() - start)
            scored.append(Scored(sample, ground_truth(sample, classes), found))
            findings += seen.findings
            repeats += card.training.has_seen(sample, seen.digest)
        if run.progress:
            run.progress("evaluate", done, len(samples))
    refuse_bad(findings, skip_bad=run.skip_bad)
    if not scored:
        raise InputError(f"{dataset.root}: no usable image", findings)

    truths, detections = [each.truth for each in scored], [each.found for each in scored]
    calls = Calls(truths, detections)
    if target_recall is not None:
        threshold = calls.threshold_for(target_recall) or threshold
    scores, curves = score(truths, detections, classes, threshold)
    there = calls.curves([threshold])
    views = sum(len(card.preprocessing.views((s.width, s.height))) for s, _, _ in scored)
    parameters, flops = detector.engine.cost(*card.preprocessing.canvas)
    result = Evaluation(
        **asdict(scores),
        split=split,
        recall_by_size=calls.recall_by_size(threshold),
        sound_images=len(calls.sound),
        sound_rejected=next(iter(there.sound_rejected), None),
        defective_images=len(calls.defective),
        defective_passed=next(iter(there.defective_passed), None),
        curves=calls.curves(),
        target_recall=target_recall,
        target_reached=None if target_recall is None else scores.recall >= target_recall,
        model=card.name,
        engine=detector.engine.description,
        parameters=parameters,
        gflops=flops * views / len(scored) * (4 if detector.flips else 1) / 1e9,
        # The median passes over the first image, which pays for compiling.
        fps=1 / sorted(seconds)[(len(seconds) - 1) // 2],
        max_detections=detector.max_detections,
        seen_in_training=repeats,
        allow_leaks=card.training.allow_leaks,
        model_labelled=sum("model-labelled" in each.sample.provenance for each in scored),
        findings=tuple(findings),
    )
    if output is not None:
        page = gallery_page(scored, classes, threshold, dataset.encoding, runner)
        _write(result, curves, page, absolute(output), [s.path for s in dataset.samples], run)
    return result


def _as_trained(dataset: Dataset, path: Path) -> Dataset:
    """Return the dataset with the `train` and `val` that a run made of it, if the run did."""
    if not os.path.isfile(path):
        return dataset
    try:
        names = parse_json(read_text(path), path, msgspec.json.Decoder(dict[str, list[str]]))
    except FileError as error:
        raise InputError("cannot tell which images the run held out", [error.finding]) from None
    splits = {name: split for split in ("train", "val") for name in names.get(split, ())}
    pool = "train" if "train" in dataset.splits else None
    if not splits.keys() <= {each.name for each in dataset.samples if each.split == pool}:
        return dataset
    samples = [
        replace(each, split=splits.get(each.name)) if each.split == pool else each
        for each in dataset.samples
    ]
    return replace(dataset, samples=tuple(samples))


def _chosen(dataset: Dataset, split: str) -> tuple[list[Sample], list[Finding]]:
    """Return a split's labelled images, and the findings so far."""
    if split not in (known := (*dataset.splits, "all")):
        raise UsageError(f"{dataset.root} has no split {split!r}; choose {' or '.join(known)}")
    chosen = tuple(each for each in dataset.samples if split in (each.split, "all"))
    part = replace(dataset, samples=chosen)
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
        findings.append(replace(item, severity="warning", fix=fix))
    return [*known, *unknown]


def _write(
    result: Evaluation, curves: Curves, page: bytes, root: Path, inputs: list[Path], run: RunOptions
) -> None:
    from xrayprep_detector.evaluation import plots

    files = {
        Record(REPORT, "result"): json_bytes(result),
        Record(CURVES, "result"): plots.precision_recall(result, curves),
        Record(CONFUSION, "result"): plots.confusion_matrix(result),
        Record(OPERATING, "result"): plots.operating_curves(result),
        Record(GALLERY, "result"): page,
    }
    with open_folder(root, force=run.force) as folder:
        folder.claim([record.path for record in files], inputs, run.runner)
        folder.begin(folder.head, ())
        for record, data in files.items():
            folder.write(record, data)
        folder.finish()
