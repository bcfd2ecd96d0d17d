"""Comparing a source with the dataset that it is to join: what is new, known or gone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import SPLITS, Dataset, Sample, Source
from xrayprep.errors import OutputError
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import take_split
from xrayprep.formats.registry import Format
from xrayprep.loading.pixels import sample_bytes
from xrayprep.splitting.corrections import keep_corrections, take_corrections
from xrayprep.splitting.parts import testable
from xrayprep.splitting.survey import survey
from xrayprep.splitting.ties import History
from xrayprep.store.contents import Stored, is_gone, read_fingerprints, recognise
from xrayprep.store.folder import OutputFolder
from xrayprep.store.plan import Correction
from xrayprep.store.run_options import RunOptions


@dataclass(frozen=True)
class SplitOptions:
    """What a run may change of a dataset; see `xrayprep.split`."""

    group_by: str | None = None
    resplit: bool = False
    prune: bool = False


@dataclass(frozen=True)
class Batch:
    """A source beside the dataset in an output folder.

    Attributes:
        source: All of the source.
        folder: The output.
        layout: The label format that it is to have.
        known: What the folder has of the source's images, by their paths.
        others: What else it has that is to stay.
        new: The images that need a split.
        history: Those that keep theirs.
        options: With the folder's `group_by`, if none was given.
        corrections: For the source's images whose labels are from a review, by their paths.
    """

    source: Dataset
    folder: OutputFolder
    layout: Format | None
    known: dict[Path, Stored]
    others: list[Stored]
    new: Dataset
    history: History
    options: SplitOptions
    corrections: dict[Path, Correction]

    @property
    def earlier(self) -> list[Sample]:
        """The images of `others`, without the copies made of them."""
        return [each.samples[0] for each in self.others]

    def with_other_recipe(self, recipe: dict[str, Any] | None = None) -> list[Stored]:
        """Return the earlier images that have not this recipe, or by default the source's."""
        if not (recipe or self.source.samples):  # It brings nothing but corrections.
            return []
        recipe = recipe or self.source.samples[0].header.recipe
        return [each for each in self.others if each.record.recipe != recipe]


def match_batch(
    source: Dataset,
    stored: Sequence[Stored],
    folder: OutputFolder,
    layout: Format | None,
    options: SplitOptions,
    run: RunOptions,
) -> Batch:
    """Find which of a source's images the folder has, and which of the folder's are to stay.

    Raises:
        OutputError: Without `run.force`, the folder holds images or corrections that would be lost.
    """
    group_by = options.group_by or folder.head.group_by
    source, stored = take_corrections(source, stored, folder, force=run.force)
    digests = _digests(source, run) if stored else {}
    known = recognise(source, digests, stored)
    known |= _exported_again(source, stored, known, run)
    source, known = _without_unchecked(source, known)
    source, corrections = keep_corrections(source, known, folder, force=run.force)
    others = _staying(source, stored, known, digests, layout, run, prune=options.prune)
    findings = (*_findings(source, others, digests), *_deleted(stored, known))
    source = replace(source, findings=findings)

    def as_known(sample: Sample, old: Stored, stated_group: str | None) -> Sample:
        was, record = old.samples[0], old.record
        return replace(
            sample,
            split=was.split,
            group=(was.group if group_by == folder.head.group_by else None) or stated_group,
            source=record.source or Source(was.name, record.input_digest),
            digest=record.input_digest,
        )

    known = {path: old for path, old in known.items() if old.samples}
    rest = [as_known(each.samples[0], each, None) for each in others]
    fingerprints = read_fingerprints(folder)
    if options.resplit:
        # An earlier image that may not be tested stays in train, since it cannot be left out.
        free = testable([*rest, *source.samples])
        new = [replace(each, split=None) for each in source.samples]
        new += [
            replace(s, split=None if ok else "train") for s, ok in zip(rest, free, strict=False)
        ]
        history = History(fingerprints=fingerprints)
    else:
        new = [each for each in source.samples if each.path not in known]
        again = [as_known(s, known[s.path], s.group) for s in source.samples if s.path in known]
        placed = folder.head.placed or _placed(stored)
        successors = {each.input: each.samples[0].split or "" for each in others}
        history = History([*again, *rest], fingerprints, placed, successors)
    options = SplitOptions(group_by, options.resplit, options.prune)
    waiting = replace(source, samples=tuple(new))
    return Batch(source, folder, layout, known, others, waiting, history, options, corrections)


def _findings(
    source: Dataset, others: Sequence[Stored], digests: Mapping[Path, str]
) -> Iterator[Finding]:
    """Yield the source's findings, and name the images that stay though it no longer has them."""
    staying = {str(each.input) for each in others}
    for item in source.findings:
        if item.code == "unlabelled" and item.path in staying:
            yield replace(item, message="it has no labels now; the dataset keeps those that it had")
        else:
            yield item
    for each in others:
        if _inside(each, source) and is_gone(each, digests):
            message = f"it is gone; the dataset has it as {each.record.path}"
            yield finding("source-gone", each.input, message)


def _deleted(stored: Sequence[Stored], known: Mapping[Path, Stored]) -> Iterator[Finding]:
    """Name the images that were deleted from the folder, and that this source does not restore."""
    restored = set(known.values())
    for each in stored:
        if not (each.samples or each in restored or each.file.exists()):
            item = finding("image-missing", each.file, "it was deleted, so its labels are dropped")
            fix = f"To restore it to its split, add {each.input.parent} again."
            yield replace(item, severity="warning", fix=fix)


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
    run: RunOptions,
    *,
    prune: bool,
) -> list[Stored]:
    """Return the earlier images that this source does not bring again, less those to prune."""
    taken = set(known.values())
    others = [each for each in stored if each not in taken]
    if prune:
        # A batch elsewhere may only have been archived, or lie on a disk that is not mounted.
        others = [
            each
            for each in others
            if not ((run.force or _inside(each, dataset)) and is_gone(each, digests))
        ]
    usable = [each for each in others if each.samples and each.samples[0].labelled == bool(layout)]
    lack = "left it without a split or readable labels like this source's"
    lost = [
        finding("would-overwrite", each.file, f"a run on {each.input.parent} {lack}")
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
