"""Loading any source as a dataset."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.model import SPLITS, Dataset, Sample, labels_of
from xrayprep.errors import FileError, InputError, counted
from xrayprep.findings import Finding, errors_in
from xrayprep.formats.classes import settle_classes
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.listing import list_source
from xrayprep.formats.paths import fold, take_split
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.loading.labels import read_labels
from xrayprep.loading.lineage import Lineage
from xrayprep.loading.samples import bare_sample, labelled_sample

_HARMLESS = ("shape-outside", "id-zero", "class-tables-differ", "rows-mixed", "leak", "split-empty")
"""Errors for `validate` that reading repairs without doubt."""


def load(
    source: Src,
    options: ReadOptions | None = None,
    *,
    skip_bad: bool = False,
    workers: int | None = 1,
) -> Dataset:
    """Read images and labels in any supported format. Pixels are not decoded.

    Args:
        source: An image, a label file, a folder or several paths.
        options: How to read it.
        skip_bad: Leave out bad files and shapes, which stay listed in the dataset's `findings`.
        workers: How many processes may read thousands of LabelMe files; None for as many as fit.

    Raises:
        InputError: There is no input, or some of it is bad; it lists every fault.
    """
    dataset = inspect(source, options, workers=workers)
    findings = tuple(
        replace(item, severity="warning") if item.code in _HARMLESS else item
        for item in dataset.findings
    )
    refuse_bad(findings, skip_bad=skip_bad)
    if not dataset.samples:
        raise InputError("no image is usable", findings)
    return replace(dataset, findings=findings)


def refuse_bad(findings: Sequence[Finding], *, skip_bad: bool) -> None:
    """Raise `InputError` if there are errors that the user has not chosen to skip."""
    if (errors := errors_in(findings)) and not skip_bad:
        count = counted(len(errors), "fault")
        raise InputError(f"{count} in the input; repair, or leave out with --skip-bad", findings)


def inspect(source: Src, options: ReadOptions | None = None, *, workers: int | None = 1) -> Dataset:
    """Like `load`, but return whatever is usable with every fault in `findings`."""
    if isinstance(source, Dataset):
        return source
    options = options or ReadOptions()
    listing = list_source(source, options)
    lineage = Lineage(listing)
    if listing.manifests:
        listing.images = [image for image in listing.images if not lineage.is_preview(image)]
        reports = filter(lineage.is_preview, listing.with_suffix(".json", ".csv", ".jsonl"))
        listing.discard(set(reports))
    chosen, entries, context = read_labels(LoadContext(listing, options, workers))
    listing = context.listing
    used = {label for entry in entries for label in labels_of(entry.drawn)}
    known = lineage.classes if context.classes is None else context.classes
    classes, names = settle_classes(known, used, options)

    samples: list[Sample] = []
    allowed = dict.fromkeys(classes)
    for entry in entries:
        try:
            samples.append(labelled_sample(entry, context, allowed, names))
        except FileError as error:
            listing.findings.append(error.finding)
    samples.extend(_unlabelled(entries, context, lineage))
    if not (samples or errors_in(listing.findings)):
        where = listing.scanned or "the given paths"
        reasons = [replace(item, severity="error") for item in listing.findings]
        raise InputError(f"{where}: no images found", reasons)

    stated = {entry.image for entry in entries if entry.name}
    samples = [
        lineage.applied(each) for each in _in_splits(samples, stated, scanned=bool(listing.scanned))
    ]
    order = {None: -1} | {split: index for index, split in enumerate(SPLITS)}
    dataset = Dataset(
        samples=tuple(sorted(samples, key=lambda sample: (order[sample.split], sample.name))),
        classes=classes,
        format=chosen,
        root=listing.root,
        scanned=listing.scanned,
        findings=tuple(dict.fromkeys(listing.findings)),
        encoding=options.encoding,
        extra=context.extra,
    )
    if chosen is None:
        dataset = _from_whole(dataset, lineage, options)
    return lineage.on_originals(dataset, options) if options.originals else dataset


def _unlabelled(entries: list[Entry], context: LoadContext, lineage: Lineage) -> Iterator[Sample]:
    listing = context.listing
    claimed = {entry.image for entry in entries}
    # An unreadable label file that is named after no image could be any image's.
    broken = {
        fold(Path(item.path).stem) for item in listing.findings if item.code == "label-malformed"
    }
    all_in_doubt = bool(broken) and not broken <= listing.by_stem.keys()
    for image in listing.images:
        if image in claimed:
            continue
        try:
            sample = bare_sample(image, context)
        except FileError as error:
            listing.findings.append(error.finding)
            continue
        if all_in_doubt or fold(image.stem) in context.unread_stems or lineage.withheld(image):
            yield replace(sample, doubtful=True)
        elif context.options.unlabelled_as_sound:
            yield replace(sample, annotations=())
        else:
            yield sample


def _from_whole(part: Dataset, lineage: Lineage, options: ReadOptions) -> Dataset:
    """Give images their labels from the dataset that we wrote around them."""
    home = lineage.labelled_home([sample.path for sample in part.samples])
    if home is None or home == part.scanned:
        return part
    whole = inspect(home, dataclasses.replace(options, images=None, originals=False))
    known = {sample.path: sample for sample in whole.samples}
    samples = [
        replace(known[each.path], name=each.name, split=each.split)
        if each.path in known
        else replace(each, annotations=None, doubtful=True)
        for each in part.samples
    ]
    own = {str(path) for each in samples for path in (each.path, each.label_path)}
    findings = dict.fromkeys((*part.findings, *(f for f in whole.findings if f.path in own)))
    return replace(
        whole,
        samples=tuple(samples),
        root=part.root,
        scanned=part.scanned,
        findings=tuple(findings),
    )


def _in_splits(samples: list[Sample], stated: set[Path | None], *, scanned: bool) -> list[Sample]:
    """Read splits from folder names, unless one stray folder merely has such a name."""
    found = [(None, s.name) if s.path in stated else take_split(s.name) for s in samples]
    splits = {sample.split or split for sample, (split, _) in zip(samples, found, strict=True)}
    if scanned and len(splits - {None}) < 2 and "train" not in splits:
        return samples
    return [
        replace(sample, split=sample.split or split, name=name) if split else sample
        for sample, (split, name) in zip(samples, found, strict=True)
    ]
