"""The main job: from raw images and labels to a training-ready dataset."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from xrayprep.commands.augment import add_copies
from xrayprep.commands.enhance import Enhancer, ImageFormat, enhancer
from xrayprep.commands.split import SplitReport, joined, split_dataset
from xrayprep.commands.stats import report_prepared
from xrayprep.commands.validate import Validation, reading_under, validate
from xrayprep.dataset.manifest import MANIFEST_NAME
from xrayprep.dataset.model import Dataset
from xrayprep.enhancement.recipe import Recipe
from xrayprep.errors import FileError, UsageError, counted
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import Format, format_named
from xrayprep.images.writer import JPEG_QUALITY
from xrayprep.loading.source import inspect, load, refuse_bad
from xrayprep.reporting.statistics import Stats, count
from xrayprep.simulation.augmentation import Augmentation
from xrayprep.splitting.assigning import Ratios
from xrayprep.splitting.grouping import check_group_by
from xrayprep.store.files import check_sealed
from xrayprep.store.plan import Plan, Task, for_format, place, unchanged
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import REPORT_NAME, check_apart, writing_plan
from xrayprep.text import StrPath
from xrayprep.validation.rules import Rules


@dataclass(frozen=True, kw_only=True)
class Prepared(Result):
    """What `prepare` wrote.

    Attributes:
        split: How it divided the images, unless it kept the source's splits.
        stats: The output's figures.
        validation: The findings in the output, as read back from the disk.
        report: The page that compares the output with the input.
    """

    split: SplitReport | None
    stats: Stats
    validation: Validation
    report: Path


def prepare(
    source: Src,
    output: StrPath,
    *,
    ratios: Ratios = "7:2:1",
    group_by: str | None = None,
    keep_splits: bool = False,
    recipe: Recipe | StrPath | None = "default",
    format: ImageFormat = "jpg",
    quality: int = JPEG_QUALITY,
    augmentation: Augmentation | None = None,
    seed: int = 0,
    to: str = "coco",
    rules: Rules | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Prepared:
    """Split, enhance, augment `train`, write the dataset, then validate it and report.

    Args:
        source: What to read.
        output: The folder to write; an earlier dataset there is replaced as a whole.
        ratios: The shares of train, val and test.
        group_by: `folder`, or a regular expression whose captures name an image's part.
        keep_splits: Keep the source's own splits instead of dividing it anew.
        recipe: The enhancement, or None to keep the pixels as they are.
        format: `jpg` or `png` at 8 bits, or `tif` at 16.
        quality: JPEG quality.
        augmentation: How many copies of each training image, and how they differ.
        seed: Decides the split, the copies and the report's sample.
        to: The label format.
        rules: Settings for the final validation. Their `group_by` also serves the split.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
    """
    run = run or RunOptions()
    layout = format_named(to)
    chosen = None if recipe is None else enhancer(recipe, format, quality)
    check_apart(source, output)
    check_sealed(Path(output, REPORT_NAME), force=run.force)
    dataset = for_format(load(source, read, skip_bad=True), layout)
    rules = rules or Rules()
    rules = replace(rules, group_by=group_by or rules.group_by)
    check_group_by(dataset.samples, rules.group_by)
    report = None
    if not keep_splits:
        dataset, report = split_dataset(
            dataset, ratios=ratios, seed=seed, group_by=rules.group_by, run=run
        )
    elif stray := next((sample for sample in dataset.samples if not sample.split), None):
        raise UsageError(f"--keep-splits: {stray.path} is in no train, val or test split")
    while True:
        tasks, planned = _originals(dataset, chosen, layout)
        refuse_bad(planned.findings, skip_bad=run.skip_bad)
        findings = add_copies(tasks, augmentation or Augmentation(), seed, layout)
        planned = replace(planned, findings=(*planned.findings, *findings))
        plan = Plan(planned, layout, tasks, replaces=True, decoded=not keep_splits)
        with writing_plan(plan, output, run) as (result, finish):
            validation = _validate_own(result.output, rules, run)
            # Enhancement can bring out that two images are one picture where the raw ones hid it.
            mended, moved = joined(dataset, _leaking_inputs(validation, tasks, result.output))
            if report is None or not moved:
                stats = count(result.dataset)
                page = report_prepared(
                    planned, tasks, result, stats, validation, seed=seed, run=run
                )
                finish()
                return Prepared(
                    **vars(result), split=report, stats=stats, validation=validation, report=page
                )
        dataset = mended
        report = dataclasses.replace(
            report,
            hints=[
                *report.hints,
                f"{counted(moved, 'image')} changed split to join copies that showed only in the "
                "output",
            ],
        )


def _validate_own(output: Path, rules: Rules, run: RunOptions) -> Validation:
    """Validate the folder that this run holds, which counts as unfinished until it has a report."""
    written = inspect(output, reading_under(rules))
    own = ("unfinished", str(output / MANIFEST_NAME))
    findings = tuple(item for item in written.findings if (item.code, item.path) != own)
    return validate(replace(written, findings=findings), rules=rules, run=run)


def _leaking_inputs(
    validation: Validation, tasks: list[Task], output: Path
) -> list[tuple[Path, Path]]:
    """Return the pairs of inputs whose outputs leak."""
    inputs = {
        str(output / each.placed.image): task.sample.path
        for task in tasks
        for each in task.products
    }
    return [
        (inputs[item.path], inputs[item.other])
        for item in validation.findings
        if item.code == "leak" and item.path in inputs and item.other in inputs
    ]


def _originals(
    dataset: Dataset, chosen: Enhancer | None, layout: Format
) -> tuple[list[Task], Dataset]:
    """Return a task per sample, and the dataset with findings for those that allow none."""
    tasks, findings = [], list(dataset.findings)
    placing = functools.partial(place, layout=layout)
    for sample in dataset.samples:
        try:
            product = chosen.product(sample, placing) if chosen else unchanged(sample, layout)
            tasks.append(Task(sample, [product]))
        except FileError as error:
            findings.append(error.finding)
    return tasks, replace(dataset, findings=tuple(findings))
