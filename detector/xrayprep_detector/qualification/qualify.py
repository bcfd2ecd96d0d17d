"""`qualify`: from a detector and test images, or from a table, to the report."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

import xrayprep
from xrayprep.errors import UsageError, counted
from xrayprep.formats import ReadOptions, Src, absolute
from xrayprep.store import RunOptions, check_apart, write_results
from xrayprep.text import StrPath, ascii_json
from xrayprep_detector.qualification.evidence import Evidence, from_table
from xrayprep_detector.qualification.hit_miss_table import SUFFIXES
from xrayprep_detector.qualification.pod import MIN_PARTS, Axis, probability_of_detection
from xrayprep_detector.qualification.rates import found_rate
from xrayprep_detector.qualification.requirements import Requirements
from xrayprep_detector.qualification.result import Qualification

if TYPE_CHECKING:
    from xrayprep_detector.inference.detector import Detector
    from xrayprep_detector.inspection.acceptance import Limits
    from xrayprep_detector.inspection.measuring import Scale
    from xrayprep_detector.qualification.examining import Measure
    from xrayprep_detector.qualification.planting import Planting

REPORT = "qualification.html"
FIGURES = "qualification.json"


def qualify(
    source: Src,
    model: Detector | StrPath | None = None,
    output: StrPath | None = None,
    *,
    require: Requirements | None = None,
    axis: Axis | None = None,
    split: str | None = None,
    group_by: str | None = None,
    threshold: float | None = None,
    scale: Scale | None = None,
    limits: Limits | None = None,
    measure: Measure | None = None,
    plant: Planting | None = None,
    seed: int = 0,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Qualification:
    """Show from which size defects are found, and how often a part gets the wrong verdict.

    Args:
        source: Labelled images that the model has not seen, or without a model a hit-or-miss table.
        model: A detector, or a model's path.
        output: A folder for the report and its figures as JSON.
        require: What must be shown for the result to have `passed`.
        axis: Fit against the size, `linear`, or its logarithm, `log`. By default the data decide.
        split: `train`, `val`, `test` or `all`; by default `test`, else `val`, else `all`.
        group_by: What names a part: `folder`, `none` or a regular expression.
        threshold: The score from which a detection counts; by default the model's own.
        scale: The pixel size, if it is not only to be read from DICOM files.
        limits: They judge the detections for the verdict, and the labels for what it should be.
            By default, any defect rejects a part.
        measure: A flaw's size is its `length`, the default, or its `diameter`.
        plant: Take only the sound images, and plant these defects into them.
        seed: For planting, and for resampling parts.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        InputError: A file is bad, no image can be a test, or the model was trained on one.
        UsageError: A setting does not fit the source, or the parts cannot be told.
    """
    read, run, require = read or ReadOptions(), run or RunOptions(), require or Requirements()
    if (
        axis not in (None, "linear", "log")
        or measure not in (None, "length", "diameter")
        or seed < 0
    ):
        raise UsageError(
            "axis is linear or log, measure is length or diameter, and seed at least 0"
        )
    if output is not None:
        check_apart(source, output)
    if model is None:
        for_images = {
            "--split": split,
            "--group-by": group_by,
            "--threshold": threshold,
            "--pixel-size": scale and (scale.pixel_size or scale.magnification),
            "--limits": limits,
            "--measure": measure,
            "--plant": plant,
        }
        table = _table(source, [flag for flag, value in for_images.items() if value is not None])
        evidence, inputs = from_table(table, read), {table}
    else:
        # A table needs none of this, and starts sooner without it.
        from xrayprep_detector.evaluation.outputs import loaded
        from xrayprep_detector.inspection.acceptance import Limits
        from xrayprep_detector.inspection.measuring import Scale
        from xrayprep_detector.qualification.examining import Examiner
        from xrayprep_detector.qualification.from_images import ImageStudy

        detector, limits = loaded(model), limits or Limits()
        limits.check_classes(detector.card.classes)
        threshold = detector.card.threshold_or_own(threshold)
        examiner = Examiner(
            detector, threshold, scale or Scale(), limits, measure or "length", read.encoding
        )
        study = ImageStudy(
            source, examiner, split=split, group_by=group_by, planting=plant, read=read, run=run
        )
        require.size_in(study.unit)  # A unit that does not fit is told before the long part.
        evidence, inputs = study.evidence(seed), study.inputs
    result = _analyse(evidence, require, axis, seed)
    if output is not None:
        from xrayprep_detector.qualification.report import report_page

        files = {REPORT: report_page(result), FIGURES: ascii_json(result, indent=2)}
        write_results(output, files, inputs, run)
    return result


def _table(source: Src, for_images: list[str]) -> Path:
    if not (isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in SUFFIXES):
        raise UsageError(
            "give --weights to qualify a model on images, or a hit-or-miss table as CSV"
        )
    if for_images:
        raise UsageError(f"{for_images[0]} concerns images, and needs --weights")
    return absolute(source)


def _analyse(
    evidence: Evidence, require: Requirements, axis: Axis | None, seed: int
) -> Qualification:
    pod = probability_of_detection(evidence.trials, evidence.unit, axis=axis, seed=seed)
    notes = list(evidence.notes)
    if pod.flawed_parts < min(pod.flaws, MIN_PARTS):
        notes.append(
            f"The flaws are in only {counted(pod.flawed_parts, 'part')}, so the bound on found "
            "defects holds for other parts only if they are just as easy to inspect."
        )
    result = Qualification(
        **asdict(pod),
        unit=evidence.unit,
        basis=evidence.basis,
        found=found_rate(evidence.trials),
        sound_rejected=evidence.sound_rejected,
        defective_passed=evidence.defective_passed,
        undecided=evidence.undecided,
        false_calls=evidence.false_calls,
        opportunities=evidence.opportunities,
        subject=replace(evidence.subject, xrayprep=xrayprep.__version__),
        notes=tuple(notes),
        trials=tuple(evidence.trials),
        findings=tuple(evidence.findings),
    )
    checks = tuple(require.check(result))
    return replace(result, checks=checks, passed=all(c.passed for c in checks) if checks else None)
