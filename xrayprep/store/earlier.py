"""What becomes of the files that earlier runs left in an output folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.manifest import Record, digest_of
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import FileError, OutputError
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions
from xrayprep.formats.registry import Format, Placed
from xrayprep.loading.pixels import sample_bytes
from xrayprep.loading.source import inspect
from xrayprep.store.folder import OutputFolder
from xrayprep.store.making import input_name
from xrayprep.store.plan import Plan, paths_of

PER_IMAGE = ("image", "label", "preview")
"""The roles of files that are made from one input."""


def stale_files(plan: Plan, planned: set[str], folder: OutputFolder, *, force: bool) -> set[str]:
    """Return the files of earlier runs that this one replaces without writing them again.

    Raises:
        OutputError: Without `force`, the run would lose what other inputs made.
    """
    old = {path: record for path, record in folder.records.items() if record.role in PER_IMAGE}
    head = folder.head
    if not old or plan.kept is not None:
        staying = (path for each in plan.kept or () for path in (each.image, each.label))
        return set(old) - planned - set(staying)
    products = [product for task in plan.tasks for product in task.products]
    only_previews = all(each.role == "preview" for each in products)
    if only_previews and any(record.role != "preview" for record in old.values()):
        # Not even by force: a run removes what earlier runs made from the same inputs.
        raise OutputError(f"{folder.root} holds a dataset; draw into a folder of its own")
    left_out = [Path(item.path) for item in plan.dataset.findings if item.code == "unlabelled"]
    inputs = (*(task.sample.path for task in plan.tasks), *left_out)
    mine = {input_name(path, folder.root) for path in inputs}
    others = {path for path, record in old.items() if record.input not in mine}
    if plan.whole and head.split:
        if not head.placed and _mirrors(plan, others, planned, folder):
            return set(old) - planned
        clash = True
    else:
        other_format = plan.format and head.format and plan.format.name != head.format
        adds = any(each.role == "image" and each.placed.image not in old for each in products)
        clash = bool(others - planned and (plan.whole or other_format or (head.split and adds)))
    if clash:
        if force:
            return set(old) - planned
        kind = "a split dataset" if head.split else f"other {head.format or 'unlabelled'} images"
        advice = "choose another folder, or pass --force to replace all of that"
        advice = f"add to it with `prepare` or `split`, {advice}" if head.split else advice
        raise OutputError(f"{folder.root} holds {kind}, which this cannot be added to; {advice}")
    if not (force or plan.whole):
        _check_other_inputs(plan, old, mine, folder)
        _check_labels_seen(plan, old, folder)
    # A moved input is known by the name that it is written under, and takes its old files along.
    moved = {old[path].input for path in others & planned if old[path].role == "image"}
    replaced = mine | moved
    return {path for path, record in old.items() if record.input in replaced} - planned


def _mirrors(plan: Plan, others: set[str], planned: set[str], folder: OutputFolder) -> bool:
    """Return whether this source has the originals of other inputs' files, and gave those that go.

    That is so once it has been moved or divided anew, and a copy of it is to follow.
    """
    scanned = plan.dataset.scanned or folder.root
    originals = set()
    for sample in (task.sample for task in plan.tasks if others):
        with contextlib.suppress(FileError):  # Reported when the image is made.
            own = sample.source and sample.source.digest
            originals.add(own or digest_of(sample_bytes(sample, plan.dataset.encoding)))
    return all(
        (each.path in planned or absolute(folder.root / (each.input or "")).is_relative_to(scanned))
        and (each.source is None or {each.source.digest, each.input_digest} & originals)
        for each in (folder.records[path] for path in others)
    )


def _check_labels_seen(plan: Plan, old: dict[str, Record], folder: OutputFolder) -> None:
    """Refuse to drop an image's labels merely because this source does not include them."""
    if plan.dataset.scanned and plan.dataset.format:
        return
    had = {record.input for record in old.values() if record.labels == "written"}
    losing = [
        finding("would-overwrite", sample.path, "it had labels in an earlier run, and has none now")
        for sample in (task.sample for task in plan.tasks if had)
        if not sample.label_path and input_name(sample.path, folder.root) in had
    ]
    if losing:
        raise OutputError(
            f"refusing to remove labels from {folder.root}; name a source that has them", losing
        )


def orphans(
    layout: Format | None, earlier: Sequence[Placed], kept: set[str], folder: OutputFolder
) -> list[Finding]:
    """Return the images whose run stopped before it wrote their labels."""
    listed = {each.image for each in earlier if each.sample.labelled}
    filed = {record.input for record in folder.records.values() if record.role == "label"}
    message = "an earlier run left it without its labels, so the folder stays unfinished"
    return [
        replace(finding("unfinished", folder.root / path, message), severity="warning")
        for path in sorted(kept)
        if (record := folder.records[path]).labels == "written"
        and (path not in listed if layout and layout.index_files else record.input not in filed)
        and os.path.lexists(folder.root / path)
    ]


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


def earlier_batches(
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
    placed = (as_placed(sample, layout, folder) for sample in before.samples)
    return [each for each in placed if each.image in kept], dataset


def as_placed(sample: Sample, layout: Format | None, folder: OutputFolder) -> Placed:
    """Return a sample that lies in the folder with the paths of its own files."""
    label = sample.label_path if layout and layout.label_files else None
    image = input_name(sample.path, folder.root)
    return Placed(sample, image, input_name(label, folder.root) if label else None)
