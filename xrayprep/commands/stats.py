"""A source's figures, as numbers or as a page."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from xrayprep.dataset.model import Dataset
from xrayprep.errors import InputError
from xrayprep.findings import finding
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.loading.source import inspect, load
from xrayprep.reporting.statistics import Stats, count
from xrayprep.store.files import check_sealed, write_sealed
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import REPORT_NAME
from xrayprep.text import StrPath
from xrayprep.validation.rules import Rules

if TYPE_CHECKING:
    from xrayprep.commands.validate import Validation
    from xrayprep.parallel.runner import Runner
    from xrayprep.store.plan import Task


@dataclass(frozen=True)
class Report:
    """The page that `report` wrote, and the figures and findings on it."""

    path: Path
    stats: Stats
    validation: Validation


def stats(
    source: Src,
    *,
    read: ReadOptions | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
) -> Stats:
    """Count a source's images, and its defects by class, split, group and size.

    Thousands of LabelMe files are read by up to `workers` processes; by default, as many as fit.

    Raises:
        InputError: Some input is bad, and `skip_bad` does not allow counting the rest.
    """
    return count(load(source, read, skip_bad=skip_bad, workers=workers))


def report(
    source: Src,
    file: StrPath,
    *,
    seed: int = 0,
    rules: Rules | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Report:
    """Validate a source, and write one self-contained HTML page about it.

    Bad input does not stop it: that is listed among the page's findings.

    Args:
        source: What to read.
        file: The page to write.
        seed: Decides which defects are measured and shown.
        rules: Settings for the validation.
        read: How to read the source.
        run: Workers, progress, and whether to replace a file that is not our own.

    Raises:
        UsageError: The file is one of the inputs.
        OutputError: The file is not an unedited one of ours, and `run.force` is not set.
    """
    # Counting alone needs neither the copy search nor the templates.
    from xrayprep.commands.validate import reading_under, validate
    from xrayprep.reporting.page import render_page

    rules, run = rules or Rules(), run or RunOptions()
    read, path = reading_under(rules, read), absolute(file)
    dataset = inspect(source, read)
    check_sealed(path, inputs=_inputs(source, dataset, read, path), force=run.force)
    validation = validate(dataset, rules=rules, run=run)
    figures = count(dataset)
    runner = _page_runner(dataset, run)
    page = render_page(
        dataset, figures, validation.findings, runner, seed=seed, group_by=rules.group_by
    )
    _refuse_vanished(dataset, validation)
    write_sealed(path, page, force=run.force)
    return Report(path, figures, validation)


def report_prepared(
    source: Dataset,
    tasks: Sequence[Task],
    result: Result,
    figures: Stats,
    validation: Validation,
    *,
    seed: int,
    run: RunOptions,
) -> Path:
    """Write the page that compares a prepared dataset with its input, and return its path.

    Args:
        source: The input, with the findings met before writing.
        tasks: The work that was done; each one's first product is its unmoved image.
        result: What was written.
        figures: The output's figures.
        validation: The output's findings.
        seed: Decides which defects are measured and shown.
        run: Workers, progress, and whether to replace a file that is not our own.
    """
    from xrayprep.reporting.page import PreparedFrom, render_page

    # Lineage would not do as the link: it leads past a derived input, to that one's original.
    written = {sample.path: sample for sample in result.dataset.samples}
    pairs = [
        (task.sample, after)
        for task in tasks
        if (after := written.get(result.output / task.products[0].placed.image))
    ]
    # Warnings met in writing are left out, since a rerun that writes nothing would not meet them.
    inputs = replace(
        source,
        samples=tuple(sample for sample, _ in pairs),
        findings=(*source.findings, *result.errors),
    )
    made = {result.output / product.placed.image for task in tasks for product in task.products}
    outputs = {(each.path, each.label_path): after for each, after in pairs}
    before = PreparedFrom(inputs, outputs, whole=written.keys() <= made)
    # Findings count shapes as the written label files do, so they need the dataset as read back.
    dataset = replace(validation.dataset, classes=result.dataset.classes)
    runner = _page_runner(dataset, run)
    page = render_page(dataset, figures, validation.findings, runner, seed=seed, before=before)
    _refuse_vanished(inputs, validation)
    path = result.output / REPORT_NAME
    write_sealed(path, page, force=run.force)
    return path


def _page_runner(dataset: Dataset, run: RunOptions) -> Runner:
    """Return this machine's workers. Measuring a defect is many small calls, so threads idle."""
    return dataclasses.replace(run.runner_for(dataset.samples), portable=True)


def _refuse_vanished(dataset: Dataset, validation: Validation) -> None:
    """Refuse a page that may lack an image, with no finding on it to say so."""
    reported = {item.path for item in validation.errors}
    gone = [
        finding("image-missing", each.path, "it vanished during the run")
        for each in dataset.samples
        if not os.path.exists(each.path) and str(each.path) not in reported
    ]
    if gone:
        raise InputError("the report is not written", gone)


def _inputs(source: Src, dataset: Dataset, read: ReadOptions, page: Path) -> Iterator[Path]:
    """Yield the files that the page must not replace, even by force."""
    yield from dataset.files
    for named in (source, read.labels, *(item.path for item in dataset.findings)):
        if isinstance(named, str | os.PathLike):
            yield Path(named)
    # Class lists, manifests and the like are read too, though no sample names them.
    inside = dataset.scanned and page.resolve().is_relative_to(dataset.scanned.resolve())
    if inside and page.suffix.lower() not in (".html", ".htm"):
        yield page
