"""Scoring a model on labelled images."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from time import perf_counter

from msgspec.structs import asdict

from xrayprep.dataset import Record, Sample
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, Src, absolute
from xrayprep.loading import load, refuse_bad
from xrayprep.parallel import Runner
from xrayprep.store import RunOptions, check_apart, open_folder
from xrayprep.text import StrPath, ascii_json
from xrayprep_detector.evaluation.gallery import ScoredImage, gallery_page
from xrayprep_detector.evaluation.metrics import Curves, ground_truth, score
from xrayprep_detector.evaluation.operating import Calls
from xrayprep_detector.evaluation.result import Evaluation
from xrayprep_detector.evaluation.selection import (
    as_trained,
    classes_to_score,
    labelled_in,
    left_out,
    real_and_checked,
)
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import load_image
from xrayprep_detector.inference.tiling import views_of

REPORT = "evaluation.json"
CURVES = "precision_recall.png"
CONFUSION = "confusion.png"
OPERATING = "operating.png"
GALLERY = "gallery.html"
RUN_SPLITS = "splits.json"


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
            Unless `train` or `all` is asked for, only real, checked images that are new to the
            model are scored.
        threshold: The score from which a detection counts; by default the model's own.
        target_recall: Instead, pick the highest threshold that finds this share of the defects.
            The default split is then `val` before `test`.
        run_folder: The model's training run, which knows the `val` that it held out of a source
            without one; by default the folder of the model's path.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        InputError: An image is bad, none can be a test, or the model knows no class.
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

    # 1. Choose the images. Unless all or the training images were asked for, they are a test.
    dataset, is_test = load(source, read, skip_bad=True), split not in ("train", "all")
    run_folder = run_folder or (None if isinstance(model, Detector) else Path(model).parent)
    if run_folder and split in ("train", "val") and "val" not in dataset.splits:
        dataset = as_trained(dataset, Path(run_folder, RUN_SPLITS))
    preferred = ("test", "val") if target_recall is None else ("val", "test")
    split = split or next((each for each in preferred if each in dataset.splits), "all")
    labelled, findings = labelled_in(dataset, split)
    samples = real_and_checked(labelled, dataset.root, findings) if is_test else labelled
    classes = classes_to_score(samples, card.classes, dataset.root, findings)

    # 2. Run the model. Only an image's bytes tell whether it was trained on.
    runner = run.runner_for(samples)
    scored = _predict(detector, samples, classes, dataset.encoding, runner, findings)
    refuse_bad(findings, skip_bad=run.skip_bad)
    if not scored:
        raise InputError(f"{dataset.root}: no usable image", findings)
    seen = [each.sample for each in scored if each.seen_in_training]
    if is_test and not card.training.allow_leaks:
        if len(seen) == len(scored):
            split = "train"
        else:
            findings += [left_out(each, "the model was trained on it or its part") for each in seen]
            scored = [each for each in scored if not each.seen_in_training]

    # 3. Score.
    truths, detections = [each.truth for each in scored], [each.found for each in scored]
    calls = Calls(truths, detections)
    if target_recall is not None:
        threshold = calls.threshold_for(target_recall) or threshold
    scores, curves = score(truths, detections, classes, threshold)
    there = calls.curves([threshold])
    sizes = [(each.sample.width, each.sample.height) for each in scored]
    views = sum(len(views_of(size, card.preprocessing)) for size in sizes)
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
        fps=1 / median_low(each.seconds for each in scored),
        max_detections=detector.max_detections,
        seen_in_training=len(seen),
        allow_leaks=card.training.allow_leaks,
        model_labelled=sum("model-labelled" in each.provenance for each in labelled),
        left_out=sum(each.code == "not-a-test" for each in findings),
        findings=tuple(findings),
    )
    if output is not None:
        page = gallery_page(scored, classes, threshold, dataset.encoding, runner)
        _write(result, curves, page, absolute(output), [s.path for s in dataset.samples], run)
    return result


def _predict(
    detector: Detector,
    samples: Sequence[Sample],
    classes: Sequence[str],
    encoding: str | None,
    runner: Runner,
    findings: list[Finding],
) -> list[ScoredImage]:
    """Run the model on each image that can be read, and add the others to `findings`."""
    scored, card = [], detector.card
    read = functools.partial(
        load_image,
        preprocessing=card.preprocessing,
        encoding=encoding,
        training=card.training,
    )
    for image in runner.each("evaluate", read, samples):
        if isinstance(image, Finding):
            findings.append(image)
            continue
        start = perf_counter()
        [found] = detector.find([image.prepared])
        seconds, sample = perf_counter() - start, image.sample
        seen = card.training.has_seen(sample, image.digest)
        scored.append(ScoredImage(sample, ground_truth(sample, classes), found, seconds, seen))
        findings += image.findings
    return scored


def _write(
    result: Evaluation, curves: Curves, page: bytes, root: Path, inputs: list[Path], run: RunOptions
) -> None:
    from xrayprep_detector.evaluation import plots

    files = {
        Record(REPORT, "result"): ascii_json(result, indent=2),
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
