"""Planning the dataset that an output folder is to hold once a batch has joined it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.manifest import FORMAT_VERSION, Head
from xrayprep.dataset.model import Sample
from xrayprep.errors import counted
from xrayprep.formats.paths import fold
from xrayprep.formats.registry import Format
from xrayprep.images.header import split_suffix
from xrayprep.splitting.batch import Batch
from xrayprep.splitting.dividing import Division, pooled
from xrayprep.store.contents import Stored
from xrayprep.store.earlier import as_placed
from xrayprep.store.folder import OutputFolder
from xrayprep.store.making import input_name, label_digest
from xrayprep.store.plan import Plan, Product, Task, unchanged


def plan_growth(batch: Batch, division: Division, product: Callable[[Sample], Product]) -> Plan:
    """Return the plan of the whole dataset.

    Args:
        batch: The source, and what the folder holds.
        division: Where each image goes.
        product: Says what to make of an image of the source.
    """
    folder, layout, resplit = batch.folder, batch.layout, batch.options.resplit
    places = {each.path: each for each in division.samples}
    own = [each for each in batch.source.samples if each.path in places]
    strays = sum(each.split not in (None, places[each.path].split) for each in own)
    if strays and not resplit:
        note = f"the source has {counted(strays, 'image')} in another split; the dataset's hold"
        division.report.hints.append(note)
    held = {path: each for path, each in batch.corrections.items() if path in batch.known}
    if differ := sum(held[s.path].replaces != label_digest(s) for s in own if s.path in held):
        division.report.hints.append(f"the corrected labels of {counted(differ, 'image')} are kept")
    others = [each for each in batch.others if each.file in places]
    named = [*_named(own, batch.known, others), *(each.samples[0] for each in others)]
    samples = [
        replace(each, split=places[each.path].split, group=places[each.path].group)
        for each in (pooled(named) if resplit else named)
    ]
    tasks = [
        Task(sample, [product(sample)], correction=batch.corrections.get(sample.path))
        for sample in samples[: len(own)]
    ]
    kept, anew = [], resplit or _labels_outdated(batch)
    for old, now in zip(others, samples[len(own) :], strict=True):
        if anew or old.new:
            tasks += _moves(old, now, layout, folder)
        else:
            kept += [as_placed(each, layout, folder) for each in old.samples]
    dataset = replace(batch.source, samples=tuple(samples[: len(own)]), findings=division.findings)
    return Plan(
        replace(dataset, classes=_classes(batch)),
        layout,
        tasks,
        kept=kept,
        head=Head(FORMAT_VERSION, group_by=batch.options.group_by, placed=division.placed),
        from_output=len(tasks) > len(own) or bool(held),
        decoded=not batch.known,
    )


def _labels_outdated(batch: Batch) -> bool:
    """Return whether the earlier images' labels must be written again, to be like the new ones."""
    layout = batch.layout and batch.layout.name
    if batch.folder.head.format != layout:
        return True
    if layout != "yolo":
        return False
    from xrayprep.formats.yolo.write_yolo import has_outlines

    corrected = any(each.new for each in batch.others)
    return corrected or (has_outlines(batch.source.samples) and not has_outlines(batch.earlier))


def _classes(batch: Batch) -> tuple[str, ...]:
    """Return the class table. Label files and models hold its ids, so it grows only at its end."""
    old, new = batch.folder.head.classes, batch.source.classes
    if not batch.others and not set(old) <= set(new):
        return new
    drawn = (each.label for sample in batch.earlier for each in sample.defects)
    return tuple(dict.fromkeys((*old, *drawn, *new)))


def _moves(old: Stored, now: Sample, layout: Format | None, folder: OutputFolder) -> list[Task]:
    """Return the tasks that move an image within the folder; its copies only stay in its split."""
    was, *copies = old.samples
    pairs = [
        (was, now),
        *((s, replace(s, group=now.group)) for s in copies if s.split == now.split),
    ]
    return [
        Task(
            before,
            [unchanged(after, layout)],
            folder.records[input_name(before.path, folder.root)],
            old.new,
        )
        for before, after in pairs
    ]


def _named(
    samples: Sequence[Sample], held: Mapping[Path, Stored], others: Collection[Stored]
) -> list[Sample]:
    """Return the samples under names that no other batch has. An image keeps the one it has."""
    staying = (*others, *(held[each.path] for each in samples if each.path in held))
    taken = {_stem(s.name) for old in staying for s in old.samples}
    wanted = {_stem(each.name) for each in samples}
    named = []
    for sample in samples:
        stem, suffix = split_suffix(sample.name)
        old = held.get(sample.path)
        if old and (fold(stem) in taken or old.input.exists()):
            stem = split_suffix(old.samples[0].name)[0]
        elif fold(stem) in taken:
            numbered = (f"{stem}~{number}" for number in itertools.count(2))
            stem = next(n for n in numbered if fold(n) not in taken and fold(n) not in wanted)
            taken.add(fold(stem))
        named.append(replace(sample, name=stem + suffix))
    return named


def _stem(name: str) -> str:
    return fold(split_suffix(name)[0])
