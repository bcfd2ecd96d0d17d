"""Carrying out a plan: the one path by which datasets reach the disk."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from xrayprep.dataset.manifest import FORMAT_VERSION, MANIFEST_NAME, Head, Record
from xrayprep.dataset.model import SPLITS, Dataset
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding
from xrayprep.formats.listing import is_description
from xrayprep.formats.paths import absolute
from xrayprep.formats.registry import Format, Placed, format_named
from xrayprep.parallel.runner import Runner
from xrayprep.store.earlier import PER_IMAGE, earlier_batches, orphans, stale_files
from xrayprep.store.files import remove_sealed
from xrayprep.store.folder import OutputFolder, open_folder
from xrayprep.store.making import Context, as_written, make
from xrayprep.store.plan import Plan, check_listable, check_names, paths_of, splits_apart
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.text import StrPath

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
    with open_folder(absolute(output), force=run.force) as folder:
        result = write_into(folder, plan, run)
        folder.finish()
    return result


def write_results(
    output: StrPath, files: Mapping[str, bytes], inputs: Collection[Path], run: RunOptions
) -> None:
    """Write some reports into a folder, by name. Whatever else it holds is left alone.

    Raises:
        OutputError: One would replace an input, or without `run.force` a file that is not ours.
    """
    with open_folder(absolute(output), force=run.force) as folder:
        folder.claim(files.keys(), inputs)
        folder.begin(folder.head, ())
        for name, data in files.items():
            folder.write(Record(name, "result"), data)
        folder.finish()


def write_into(folder: OutputFolder, plan: Plan, run: RunOptions) -> Result:
    """Like `write_plan`, in a folder that the caller holds and then finishes."""
    plan.tasks = splits_apart(plan)
    check_names(plan.tasks)
    if not (plan.tasks or plan.kept):
        raise InputError(f"{plan.dataset.root}: no usable image", plan.dataset.findings)
    products = [product for task in plan.tasks for product in task.products]
    planned = set(paths_of(products))
    stale = stale_files(plan, planned, folder, force=run.force)
    kept = {p for p, r in folder.records.items() if r.role in PER_IMAGE} - planned - stale
    layout = plan.format or (
        format_named(folder.head.format) if kept and folder.head.format else None
    )
    earlier, dataset = plan.kept or [], plan.dataset
    if plan.kept is None:
        earlier, dataset = earlier_batches(dataset, layout, kept, folder)
    expected = [product.placed for product in products if product.role == "image"]
    listed = [each for each in (*earlier, *expected) if each.sample.labelled]
    index = layout.index_paths(listed) if layout and listed else set()
    check_listable(plan.tasks, index)
    cautions = list(layout.cautions(expected, earlier)) if layout and layout.cautions else []
    old_index = {path for path, record in folder.records.items() if record.role == "index"}
    stale |= old_index - index
    runner = run.runner_for(
        [task.sample for task in plan.tasks],
        portable=all(each.step.portable for each in products if each.step),
        writes=folder.staging.scratch,
    )
    folder.claim(planned | stale | index, plan.dataset.files, runner)
    if runner.cluster:
        runner.cluster.check()  # While the folder is still as it was.

    before = {
        path: record
        for path in planned | stale
        if (record := folder.records.get(path)) and record.role in ("image", "preview")
        if os.path.lexists(folder.root / path)
    }
    unfinished = orphans(layout, earlier, kept, folder) if plan.kept is None else []
    folder.incomplete = bool(unfinished)
    head = replace(
        plan.head or (folder.head if kept else Head(FORMAT_VERSION)),
        format=layout.name if layout else None,
        split=plan.whole or (folder.head.split and bool(kept)),
        classes=dataset.classes,
    )
    if plan.kept or plan.from_output:
        # After a power cut, a rerun could not make these again: they hold other batches too.
        moved = paths_of(each for task in plan.tasks if task.record for each in task.products)
        folder.staging.flushed.update([MANIFEST_NAME], index, moved)
    if plan.from_output:
        folder.begin(replace(head, format=folder.head.format), ())
    else:
        # An old list of images must not outlive the images that it lists.
        outlived = stale and not kept and plan.kept is None
        folder.begin(head, sorted(stale | (old_index if outlived else set())))
    remove_sealed(folder.root / REPORT_NAME)  # It describes what was here before.
    images = _write_images(plan, folder, runner)
    findings = [
        *plan.dataset.findings,
        *cautions,
        *unfinished,
        *images.failures,
        *images.doubts,
    ]
    may_go_on = (run.skip_bad and not plan.from_output) or (plan.per_image and not index)
    if images.failures and not may_go_on:
        summary = f"{folder.root} is left unfinished; repair the input, or pass --skip-bad"
        raise InputError(summary, findings)
    write_labels(layout, images.placed, earlier, dataset, folder)
    if plan.from_output:
        folder.begin(head, sorted(stale))
    dataset = replace(dataset, format=head.format, root=folder.root, findings=tuple(findings))
    return _result(dataset, images, plan.kept, before, stale)


def _result(
    dataset: Dataset,
    images: _Images,
    kept: Sequence[Placed] | None,
    before: dict[str, Record],
    stale: set[str],
) -> Result:
    samples = [each.sample for each in (*images.placed, *(kept or ()))]
    if kept is not None:
        samples.sort(key=lambda each: (SPLITS.index(each.split or "train"), each.name))
    return Result(
        dataset.root,
        replace(dataset, samples=tuple(samples), scanned=dataset.root, findings=()),
        written=sum(fresh for _, fresh in images.files),
        up_to_date=sum(not fresh for _, fresh in images.files),
        added=sum(new.path not in before for new, _ in images.files),
        changed=sum(_changed(before.get(new.path, new), new) for new, _ in images.files),
        removed=len(before.keys() & stale),
        findings=tuple(dict.fromkeys(dataset.findings)),
    )


def _changed(old: Record, new: Record) -> bool:
    # Older manifests have no hash of the labels.
    relabelled = old.label_digest not in ("", new.label_digest)
    return relabelled or old.digest != new.digest


class _Images(NamedTuple):
    placed: list[Placed]
    files: list[tuple[Record, bool]]
    failures: list[Finding]
    doubts: list[Finding]


def _write_images(plan: Plan, folder: OutputFolder, runner: Runner) -> _Images:
    """Have the workers make each task's files, and move those into place as they come."""
    images = _Images([], [], [], [])
    context = Context(folder.staging, plan.dataset.encoding, bool(plan.format), plan.decoded)
    with closing(runner.each("write", functools.partial(make, context), plan.tasks)) as outcomes:
        for task, made in zip(plan.tasks, outcomes, strict=True):
            if isinstance(made, Finding):
                images.failures.append(made)
                continue
            images.doubts.extend(made.findings)
            for product, staged, fresh in zip(task.products, made.files, made.fresh, strict=True):
                folder.commit(staged)
                if product.role == "image":
                    images.placed.append(as_written(product.placed, staged.record, folder.root))
                # A preview counts only where it is all that is made of its input.
                if product.role == task.products[0].role:
                    images.files.append((staged.record, fresh))
    return images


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
    # Between two of these files a full disk could lose the labels of an image that changes split.
    indexes = index_files(layout, [*earlier, *placed], dataset).items()
    for staged in [folder.staging.stage(Record(path, "index"), data) for path, data in indexes]:
        folder.commit(staged)
