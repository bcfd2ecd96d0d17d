"""Carrying out a plan: the one path by which datasets reach the disk."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from xrayprep.batch.files import remove_sealed
from xrayprep.batch.folder import OutputFolder, open_folder
from xrayprep.batch.manifest import FORMAT_VERSION, Head, Record
from xrayprep.dataset.model import Dataset
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding
from xrayprep.formats.registry import Format, Placed, format_named
from xrayprep.output.earlier import PER_IMAGE, earlier_batches, orphans, stale_files
from xrayprep.output.making import make
from xrayprep.output.options import Result, RunOptions
from xrayprep.output.plan import Plan, check_names, paths_of, splits_apart
from xrayprep.sources.listing import absolute, is_description
from xrayprep.sources.options import StrPath

REPORT_NAME = "report.html"


def check_apart(source: object, output: StrPath) -> None:
    """Refuse an output folder that overlaps a source folder, whatever links lead there."""
    folder = source.scanned if isinstance(source, Dataset) else source
    if isinstance(folder, str | os.PathLike) and is_description(folder):
        folder = absolute(folder).parent
    if isinstance(folder, str | os.PathLike) and os.path.isdir(folder):
        inner, outer = Path(os.path.realpath(folder)), Path(os.path.realpath(output))
        if inner.is_relative_to(outer) or outer.is_relative_to(inner):
            both = f"the output {os.fspath(output)} and the source {os.fspath(folder)}"
            raise UsageError(f"{both} overlap; choose an output folder outside the source")


def write_plan(plan: Plan, output: StrPath, run: RunOptions) -> Result:
    """Write a plan's images, then their labels, keeping whatever is already up to date.

    Raises:
        OutputError: Names collide, a file may not be replaced, or writing fails.
        InputError: An image turns out to be bad, and the dataset may not go without it.
    """
    check_apart(plan.dataset, output)
    plan = splits_apart(plan)
    check_names(plan.tasks)
    if not plan.tasks:
        raise InputError(f"{plan.dataset.root}: no usable image", plan.dataset.findings)
    products = [product for task in plan.tasks for product in task.products]
    planned = set(paths_of(products))
    with open_folder(absolute(output), force=run.force) as folder:
        stale = stale_files(plan, planned, folder, force=run.force)
        kept = {p for p, r in folder.records.items() if r.role in PER_IMAGE} - planned - stale
        layout = plan.format or (
            format_named(folder.head.format) if kept and folder.head.format else None
        )
        earlier, dataset = earlier_batches(plan.dataset, layout, kept, folder)
        expected = [product.placed for product in products if product.role == "image"]
        index = index_files(layout, [*earlier, *expected], dataset)
        old_index = {path for path, record in folder.records.items() if record.role == "index"}
        stale |= old_index - set(index)
        folder.claim(planned | stale | set(index), plan.dataset.files, run.runner)

        split = plan.whole or (folder.head.split and bool(kept))
        unfinished = orphans(layout, earlier, kept, folder)
        head = Head(
            FORMAT_VERSION,
            format=layout.name if layout else None,
            split=split,
            classes=dataset.classes,
        )
        # An old list of images must not outlive the images that it lists.
        folder.begin(head, sorted(stale | (old_index if stale and not kept else set())))
        remove_sealed(folder.root / REPORT_NAME)  # It describes what was here before.
        outcomes = run.runner.map("write", lambda task: make(task, plan, folder), plan.tasks)
        made = [each for each in outcomes if not isinstance(each, Finding)]
        failures = [each for each in outcomes if isinstance(each, Finding)]
        findings = [
            *plan.dataset.findings,
            *(layout.cautions(expected, earlier) if layout and layout.cautions else ()),
            *unfinished,
            *failures,
            *(item for each in made for item in each.findings),
        ]
        may_go_on = run.skip_bad or (plan.per_image and not index)
        if failures and not may_go_on:
            summary = f"{folder.root} is left unfinished; repair the input, or pass --skip-bad"
            raise InputError(summary, findings)
        placed = [image for each in made for image in each.images]
        write_labels(layout, placed, earlier, dataset, folder)
        folder.finish(whole=not unfinished)
    written = sum(each.written for each in made)
    result = replace(
        dataset,
        samples=tuple(each.sample for each in placed),
        format=layout.name if layout else None,
        root=folder.root,
        scanned=folder.root,
        findings=(),
    )
    return Result(folder.root, result, written, len(placed) - written, len(stale), tuple(findings))


def index_files(
    layout: Format | None, placed: Sequence[Placed], dataset: Dataset
) -> dict[str, bytes]:
    """Return the files that list a whole dataset, if its format has any."""
    labelled = sorted(
        (each for each in placed if each.sample.labelled), key=lambda each: each.image
    )
    return (
        layout.index_files(labelled, dataset) if layout and layout.index_files and labelled else {}
    )


def write_labels(
    layout: Format | None,
    placed: Sequence[Placed],
    earlier: Sequence[Placed],
    dataset: Dataset,
    folder: OutputFolder,
) -> None:
    """Write the new images' label files, then the files that list them with the earlier ones."""
    if layout and layout.label_files:
        # The earlier images are not written again, but the new files must be like theirs.
        files = layout.label_files([*placed, *earlier], dataset)
        for each, data in zip(placed, files, strict=False):
            if each.label:
                record = Record(each.label, "label", input=folder.records[each.image].input)
                folder.write(record, data)
    for path, data in index_files(layout, [*earlier, *placed], dataset).items():
        folder.write(Record(path, "index"), data)
