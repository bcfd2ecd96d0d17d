"""Carrying out a plan: the one path by which datasets reach the disk."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from xrayprep.batch.folder import OutputFolder, open_folder
from xrayprep.batch.manifest import FORMAT_VERSION, Head, Record, digest_of
from xrayprep.dataset.model import Dataset
from xrayprep.errors import FileError, InputError, OutputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats.registry import Format, Placed, format_named
from xrayprep.output.making import input_name, make
from xrayprep.output.options import Result, RunOptions
from xrayprep.output.plan import Plan, check_names, paths_of, splits_apart
from xrayprep.sources.listing import absolute
from xrayprep.sources.loading import inspect
from xrayprep.sources.options import ReadOptions, StrPath
from xrayprep.sources.samples import sample_bytes


def check_apart(source: object, output: StrPath) -> None:
    """Refuse an output folder that overlaps a source folder, whatever links lead there."""
    folder = source.scanned if isinstance(source, Dataset) else source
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
        stale = _stale(plan, planned, folder, force=run.force)
        kept = {p for p, r in folder.records.items() if r.role != "index"} - planned - stale
        layout = plan.format or (
            format_named(folder.head.format) if kept and folder.head.format else None
        )
        earlier, dataset = _earlier_batches(plan.dataset, layout, kept, folder)
        expected = [product.placed for product in products if product.role == "image"]
        index = index_files(layout, [*earlier, *expected], dataset)
        old_index = {path for path, record in folder.records.items() if record.role == "index"}
        stale |= old_index - set(index)
        inputs = {p for s in plan.dataset.samples for p in (s.path, s.label_path) if p}
        folder.claim(planned | stale | set(index), inputs, run.runner)

        split = plan.whole and any(each.sample.split for each in expected)
        head = Head(
            FORMAT_VERSION,
            format=layout.name if layout else None,
            split=split,
            classes=dataset.classes,
        )
        # An old list of images must not outlive the images that it lists.
        folder.begin(head, sorted(stale | (old_index if stale and not kept else set())))
        outcomes = run.runner.map(
            "write", lambda task: make(task, folder, dataset.encoding), plan.tasks
        )
        made = [each for each in outcomes if not isinstance(each, Finding)]
        failures = [each for each in outcomes if isinstance(each, Finding)]
        findings = [
            *plan.dataset.findings,
            *(layout.cautions(expected, earlier) if layout and layout.cautions else ()),
            *failures,
            *(item for each in made for item in each.findings),
        ]
        may_go_on = run.skip_bad or (plan.per_image and not index)
        if failures and not may_go_on:
            summary = f"{folder.root} is left unfinished; repair the input, or pass --skip-bad"
            raise InputError(summary, findings)
        placed = [image for each in made for image in each.images]
        write_labels(layout, placed, earlier, dataset, folder)
        folder.finish()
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


def _stale(plan: Plan, planned: set[str], folder: OutputFolder, *, force: bool) -> set[str]:
    """Return the files of earlier runs that this one replaces without writing them again."""
    old = {path: record for path, record in folder.records.items() if record.role != "index"}
    if plan.whole or not old:
        return set(old) - planned
    left_out = [Path(item.path) for item in plan.dataset.findings if item.code == "unlabelled"]
    mine = {
        input_name(path, folder.root) for path in (*(t.sample.path for t in plan.tasks), *left_out)
    }
    others = {path for path, record in old.items() if record.input not in mine}
    head = folder.head
    other_format = plan.format and head.format and plan.format.name != head.format
    if others - planned and (head.split or other_format):
        if force:
            return set(old) - planned
        kind = "a split dataset" if head.split else f"a {head.format} dataset"
        advice = "choose another folder, or pass --force to replace it"
        raise OutputError(f"{folder.root} holds {kind} that this cannot be added to; {advice}")
    if not force:
        _check_other_inputs(plan, old, mine, folder)
    # A moved input is known by the name that it is written under, and takes its old files along.
    moved = {old[path].input for path in others & planned if old[path].role == "image"}
    return {path for path, record in old.items() if record.input in mine | moved} - planned


def _check_other_inputs(
    plan: Plan, old: dict[str, Record], mine: set[str], folder: OutputFolder
) -> None:
    """Refuse to replace an earlier batch's file with one made from another picture."""
    clashes = []
    for task in plan.tasks:
        for path in paths_of(task.products):
            record = old.get(path)
            if record is None or record.input is None or record.input in mine:
                continue
            image = record if record.role == "image" else old.get(task.products[0].placed.image)
            try:
                same = image and image.input_digest == digest_of(
                    sample_bytes(task.sample, plan.dataset.encoding)
                )
            except FileError:
                break  # Reported when the image is made.
            if not same and os.path.lexists(folder.root / path):
                other = absolute(folder.root / record.input)
                message = f"it would replace {path}, which an earlier run made from {other}"
                clashes.append(finding("name-collision", task.sample.path, message, other=other))
            break
    if clashes:
        raise OutputError(
            "some outputs would share a name; --force replaces the earlier ones", clashes
        )


def _earlier_batches(
    dataset: Dataset, layout: Format | None, kept: set[str], folder: OutputFolder
) -> tuple[list[Placed], Dataset]:
    """Return the images that stay, if an index must list them, and the joint class table."""
    if not kept:
        return [], dataset
    # Earlier label files hold class ids, so the table may only grow at its end.
    dataset = replace(
        dataset, classes=tuple(dict.fromkeys((*folder.head.classes, *dataset.classes)))
    )
    if not (layout and layout.index_files and folder.head.format):
        return [], dataset
    before = inspect(folder.root, ReadOptions(format=layout.name))
    earlier = []
    for sample in before.samples:
        if (image := input_name(sample.path, folder.root)) in kept:
            label = (
                sample.label_path
                and layout.label_files
                and input_name(sample.label_path, folder.root)
            )
            earlier.append(Placed(sample, image, label or None))
    return earlier, dataset
