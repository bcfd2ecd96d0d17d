"""Adding a source to the dataset in an output folder, in which every image keeps its split."""

from __future__ import annotations

import dataclasses
import itertools
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.manifest import FORMAT_VERSION, Head, digest_of
from xrayprep.dataset.model import SPLITS, Dataset, Sample, Source
from xrayprep.errors import OutputError, counted
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import fold, take_split
from xrayprep.formats.registry import Format
from xrayprep.loading.pixels import sample_bytes
from xrayprep.splitting.dividing import History, SplitOptions, SplitReport, divide, pooled
from xrayprep.splitting.survey import survey
from xrayprep.store.contents import Stored, is_gone, read_fingerprints, recognise
from xrayprep.store.earlier import as_placed
from xrayprep.store.folder import OutputFolder
from xrayprep.store.making import input_name
from xrayprep.store.plan import Plan, Task, unchanged
from xrayprep.store.run_options import RunOptions


@dataclass
class Growth:
    """What a dataset is to become.

    Attributes:
        dataset: The source's images, each with its name, split and group in the dataset.
        kept: Earlier images that stay as they lie.
        moved: Earlier images that go to another split or label format, from the folder itself.
        head: What the manifest is to remember.
        fingerprints: Those of all the images, by file hash.
        report: How the images were divided.
    """

    dataset: Dataset
    kept: list[Stored]
    moved: list[Task]
    head: Head
    fingerprints: Mapping[str, bytes]
    report: SplitReport

    def plan(self, tasks: list[Task], layout: Format | None, folder: OutputFolder) -> Plan:
        """Return the plan of the whole dataset, given a task for each image of the source."""
        kept = [as_placed(each, layout, folder) for old in self.kept for each in old.samples]
        # An image that the folder knew has not been decoded in this run.
        decoded = not folder.records
        tasks = [*tasks, *self.moved]
        return Plan(self.dataset, layout, tasks, kept=kept, head=self.head, decoded=decoded)


def grow(
    dataset: Dataset,
    stored: Sequence[Stored],
    folder: OutputFolder,
    layout: Format | None,
    options: SplitOptions,
    run: RunOptions,
) -> Growth:
    """Decide where each image of a source goes, and what becomes of those that are there.

    Raises:
        OutputError: Without `run.force`, the folder holds images that would be lost.
    """
    head = folder.head
    group_by = options.group_by or head.group_by
    digests = _digests(dataset, run) if stored else {}
    known = recognise(dataset, digests, stored)
    known |= _exported_again(dataset, stored, known, run)
    dataset, known = _without_unchecked(dataset, known)
    others = _staying(dataset, stored, known, digests, layout, options, run)
    gone = [
        finding("source-gone", each.input, f"it is gone; the dataset has it as {each.record.path}")
        for each in others
        if _inside(each, dataset) and is_gone(each, digests)
    ]

    def earlier(sample: Sample, old: Stored) -> Sample:
        """Return a sample as the dataset knows it."""
        was, record = old.samples[0], old.record
        group = sample.group if sample is not was else None
        if group_by == head.group_by and (was.group or not group):
            group = was.group
        source = record.source or Source(was.name, record.input_digest)
        return replace(
            sample, split=was.split, group=group, source=source, digest=record.input_digest
        )

    held = {path: old for path, old in known.items() if old.samples}
    new = [each for each in dataset.samples if each.path not in held]
    old = [earlier(each, held[each.path]) for each in dataset.samples if each.path in held]
    old += [earlier(each.samples[0], each) for each in others]
    fingerprints = read_fingerprints(folder)
    if options.resplit:
        regrouped = [each for each in old if each.path not in held]
        new, history = [replace(s, split=None) for s in (*dataset.samples, *regrouped)], History()
    else:
        successors = {each.input: each.samples[0].split or "" for each in others}
        history = History(old, fingerprints, head.placed or _placed(stored), successors)
    history, findings, report = divide(
        replace(dataset, samples=tuple(new)),
        history,
        dataclasses.replace(options, group_by=group_by),
        run,
    )

    places = {each.path: each for each in history.samples}
    if strays := sum(s.split not in (None, places.get(s.path, s).split) for s in dataset.samples):
        note = f"the source has {counted(strays, 'image')} in another split than the dataset"
        report.hints.extend([] if options.resplit else [f"{note}, whose splits hold"])
    named = _named([each for each in dataset.samples if each.path in places], held, others)
    named += [each.samples[0] for each in others if each.samples[0].path in places]
    samples = {
        each.path: replace(each, split=places[each.path].split, group=places[each.path].group)
        for each in (pooled(named) if options.resplit else named)
    }
    kept, moved = [], []
    for each in others:
        was, now = each.samples[0], samples.pop(each.samples[0].path, None)
        same = now and (now.split, now.name) == (was.split, was.name)
        if same and head.format == (layout and layout.name) and not options.resplit:
            kept.append(each)
        elif now:
            copies = each.samples[1:] if now.split == was.split else []
            for before, after in [(was, now), *((s, replace(s, group=now.group)) for s in copies)]:
                record = folder.records[input_name(before.path, folder.root)]
                moved.append(Task(before, [unchanged(after, layout)], record))
    # Label files and trained models hold class ids, so the table grows only at its end.
    classes = dataset.classes
    if others or set(head.classes) < set(classes) or (held and set(head.classes) == set(classes)):
        classes = tuple(dict.fromkeys((*head.classes, *classes)))
    dataset = replace(dataset, samples=tuple(samples.values()), findings=(*findings, *gone))
    return Growth(
        replace(dataset, classes=classes),
        kept,
        moved,
        Head(FORMAT_VERSION, group_by=group_by, placed=dict(history.placed)),
        fingerprints | dict(history.fingerprints),
        report,
    )


def _digests(dataset: Dataset, run: RunOptions) -> dict[Path, str]:
    """Hash the source's files. Those that cannot be read are named when they are decoded."""
    runner = run.runner_for(dataset.samples)
    hashes = runner.map(
        "hash", lambda s: digest_of(sample_bytes(s, dataset.encoding)), dataset.samples
    )
    pairs = zip(dataset.samples, hashes, strict=True)
    return {sample.path: each for sample, each in pairs if not isinstance(each, Finding)}


def _exported_again(
    dataset: Dataset, stored: Sequence[Stored], known: Mapping[Path, Stored], run: RunOptions
) -> dict[Path, Stored]:
    """Return the files that have other bytes than before, but show the same picture."""
    taken = set(known.values())
    before = {each.input.with_suffix(""): each for each in stored if each not in taken}
    pairs = [
        (sample, before.pop(sample.path.with_suffix("")))
        for sample in dataset.samples
        if sample.path not in known and sample.path.with_suffix("") in before
    ]
    # What a stopped run made of a file has no place in the dataset yet.
    same = {sample.path: old for sample, old in pairs if not old.samples}
    if pairs := [(sample, old) for sample, old in pairs if old.samples]:
        changed = replace(dataset, samples=tuple(sample for sample, _ in pairs))
        earlier = [(old.samples[0], b"") for _, old in pairs]
        seen = survey(changed, run.runner_for(changed.samples, portable=True), earlier=earlier)
        for new, at in seen.earlier_copies:
            if seen.samples[new].path == pairs[at][0].path:
                same[pairs[at][0].path] = pairs[at][1]
    return same


def _without_unchecked(
    dataset: Dataset, known: Mapping[Path, Stored]
) -> tuple[Dataset, dict[Path, Stored]]:
    """Leave out a model's labels for the images that the dataset has with checked ones."""
    unchecked = {
        sample.path
        for sample in dataset.samples
        if "model-labelled" in sample.provenance and sample.path in known
        for was in known[sample.path].samples[:1]
        if "model-labelled" not in was.provenance
    }
    message = "it is model-labelled, so the dataset keeps the checked labels that it has"
    findings = (finding("model-labelled", path, message) for path in sorted(unchecked))
    samples = tuple(each for each in dataset.samples if each.path not in unchecked)
    return (
        replace(dataset, samples=samples, findings=(*dataset.findings, *findings)),
        {path: old for path, old in known.items() if path not in unchecked},
    )


def _inside(old: Stored, dataset: Dataset) -> bool:
    return dataset.scanned is not None and old.input.is_relative_to(dataset.scanned)


def _staying(
    dataset: Dataset,
    stored: Sequence[Stored],
    known: Mapping[Path, Stored],
    digests: Mapping[Path, str],
    layout: Format | None,
    options: SplitOptions,
    run: RunOptions,
) -> list[Stored]:
    """Return the earlier images that this source does not bring again, less those to prune."""
    taken = set(known.values())
    others = [each for each in stored if each not in taken]
    if options.prune:
        # A batch elsewhere may only have been archived, or lie on a disk that is not mounted.
        others = [
            each
            for each in others
            if not ((run.force or _inside(each, dataset)) and is_gone(each, digests))
        ]
    usable = [each for each in others if each.samples and each.samples[0].labelled == bool(layout)]
    message = "an earlier run left it without a split or readable labels like this source's"
    lost = [
        finding("would-overwrite", each.file, message)
        for each in sorted(set(others) - set(usable), key=lambda each: each.file)
        if each.file.exists()
    ]
    if lost and not run.force:
        advice = "finish that run, choose another folder, or pass --force to drop them"
        raise OutputError(f"the output holds other images that this cannot join; {advice}", lost)
    return usable


def _placed(stored: Iterable[Stored]) -> dict[str, list[str]]:
    """Return the splits of images that can no longer be read, from a manifest that lists none."""
    placed: dict[str, list[str]] = {split: [] for split in SPLITS}
    for each in stored:
        if each.record.source and (split := take_split(each.record.path)[0]):
            placed[split].append(each.record.source.digest or each.record.source.name)
    return placed


def _named(
    samples: Sequence[Sample], held: Mapping[Path, Stored], others: Collection[Stored]
) -> list[Sample]:
    """Return the samples under names that no other batch has. An image keeps the one it has."""
    staying = (*others, *(held[each.path] for each in samples if each.path in held))
    taken = {_stem(s.name) for old in staying for s in old.samples}
    wanted = {_stem(each.name) for each in samples}
    named = []
    for sample in samples:
        stem, suffix = posixpath.splitext(sample.name)
        old = held.get(sample.path)
        if old and (fold(stem) in taken or old.input.exists()):
            stem = posixpath.splitext(old.samples[0].name)[0]
        elif fold(stem) in taken:
            numbered = (f"{stem}~{number}" for number in itertools.count(2))
            stem = next(n for n in numbered if fold(n) not in taken and fold(n) not in wanted)
            taken.add(fold(stem))
        named.append(replace(sample, name=stem + suffix))
    return named


def _stem(name: str) -> str:
    return fold(posixpath.splitext(name)[0])
