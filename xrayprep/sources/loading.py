"""Loading any source as a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from xrayprep.batch.manifest import Record, read_manifest
from xrayprep.dataset.model import SPLITS, Dataset, Sample
from xrayprep.errors import FileError, InputError
from xrayprep.findings import Finding, errors_in
from xrayprep.formats.registry import FORMATS, Format, format_named
from xrayprep.sources.classes import settle_classes
from xrayprep.sources.listing import fold, list_source
from xrayprep.sources.locating import locate_images
from xrayprep.sources.options import ReadOptions, Src
from xrayprep.sources.reading import Entry, Reading, take_split
from xrayprep.sources.samples import bare_sample, labelled_sample

_HARMLESS = ("shape-outside", "id-zero", "class-tables-differ", "leak")
"""Errors for `validate` that reading repairs without doubt."""


def load(source: Src, options: ReadOptions | None = None, *, skip_bad: bool = False) -> Dataset:
    """Read images and labels in any supported format. Pixels are not decoded.

    Args:
        source: An image, a label file, a folder or several paths.
        options: How to read it.
        skip_bad: Leave out bad files and shapes, which stay listed in the dataset's `findings`.

    Raises:
        InputError: There is no input, or some of it is bad; it lists every fault.
    """
    dataset = inspect(source, options)
    findings = tuple(
        replace(item, severity="warning") if item.code in _HARMLESS else item
        for item in dataset.findings
    )
    refuse_bad(findings, skip_bad=skip_bad)
    if not dataset.samples:
        raise InputError(f"{dataset.root}: no usable image", findings)
    return replace(dataset, findings=findings)


def refuse_bad(findings: Sequence[Finding], *, skip_bad: bool) -> None:
    """Raise `InputError` if there are errors that the user has not chosen to skip."""
    if (errors := errors_in(findings)) and not skip_bad:
        count = f"{len(errors)} fault{'s' * (len(errors) > 1)}"
        raise InputError(f"{count} in the input; repair, or leave out with --skip-bad", findings)


def inspect(source: Src, options: ReadOptions | None = None) -> Dataset:
    """Like `load`, but return whatever is usable with every fault in `findings`."""
    if isinstance(source, Dataset):
        return source
    options = options or ReadOptions()
    reading = Reading(list_source(source, options), options)
    listing = reading.listing
    records, recorded_classes = _lineage(reading)
    previews = {path for path, record in records.items() if record.role == "preview"}
    listing.images = [image for image in listing.images if image not in previews]
    chosen = _recognise(reading)
    entries = locate_images(list(chosen.read(reading)), reading) if chosen else []
    used = {annotation.label for entry in entries for annotation in entry.annotations}
    known = recorded_classes if reading.classes is None else reading.classes
    classes, names = settle_classes(known, used, options)

    samples: list[Sample] = []
    allowed = dict.fromkeys(classes)
    for entry in entries:
        try:
            samples.append(labelled_sample(entry, reading, allowed, names))
        except FileError as error:
            listing.findings.append(error.finding)
    samples.extend(_unlabelled(entries, reading))
    if not (samples or errors_in(listing.findings)):
        where = listing.scanned or "the given paths"
        raise InputError(f"{where}: no images found", listing.findings)

    stated = {entry.image for entry in entries if entry.name}
    samples = [_with_lineage(each, records) for each in _in_splits(samples, stated)]
    order = {None: -1} | {split: index for index, split in enumerate(SPLITS)}
    return Dataset(
        samples=tuple(sorted(samples, key=lambda sample: (order[sample.split], sample.name))),
        classes=classes,
        format=chosen.name if chosen else None,
        root=listing.root,
        scanned=listing.scanned,
        findings=tuple(dict.fromkeys(listing.findings)),
        encoding=options.encoding,
        extra=reading.extra,
    )


def _recognise(reading: Reading) -> Format | None:
    """Return the format to read, and report label files of other formats."""
    if reading.options.format:
        return format_named(reading.options.format)
    chosen: Format | None = None
    for name, suffixes in FORMATS.items():
        if not reading.listing.with_suffix(*suffixes):
            continue
        if chosen and FORMATS[chosen.name] == suffixes:
            continue  # The chosen reader sees these files, and reports them itself.
        candidate = format_named(name)
        if not (sign := candidate.recognise(reading)):
            continue
        if chosen is None:
            chosen = candidate
            continue
        message = (
            f"{name} labels beside {chosen.name} labels are not read; --from {name} reads them"
        )
        reading.report("file-ignored", sign, message)
        for path in reading.listing.with_suffix(*suffixes):
            reading.doubt(path)
    if chosen is None and reading.listing.with_suffix(".json"):
        # No JSON file is recognisable, but a damaged one must not pass unnoticed.
        for _ in format_named("labelme").read(reading):
            pass
        if any(item.code == "label-malformed" for item in reading.listing.findings):
            return format_named("labelme")
    return chosen


def _unlabelled(entries: list[Entry], reading: Reading) -> Iterator[Sample]:
    claimed = {entry.image for entry in entries}
    for image in reading.listing.images:
        if image in claimed:
            continue
        try:
            sample = bare_sample(image, reading)
        except FileError as error:
            reading.listing.findings.append(error.finding)
            continue
        sound = reading.options.unlabelled_as_sound and fold(image.stem) not in reading.doubtful
        yield replace(sample, annotations=()) if sound else sample


def _in_splits(samples: list[Sample], stated: set[Path | None]) -> list[Sample]:
    """Read splits from folder names, unless one stray folder merely has such a name."""
    found = [(None, s.name) if s.path in stated else take_split(s.name) for s in samples]
    splits = {sample.split or split for sample, (split, _) in zip(samples, found, strict=True)}
    if None in splits and len(splits) <= 2 and "train" not in splits:
        return samples
    return [
        replace(sample, split=sample.split or split, name=name) if split else sample
        for sample, (split, name) in zip(samples, found, strict=True)
    ]


def _lineage(reading: Reading) -> tuple[dict[Path, Record], list[str]]:
    """Return what our manifests record of each file, and their class table."""
    records: dict[Path, Record] = {}
    classes: list[str] = []
    listing = reading.listing
    for path in listing.manifests:
        try:
            manifest = read_manifest(path)
        except FileError as error:
            listing.findings.append(error.finding)
            continue
        own = {path.parent / name: record for name, record in manifest.records.items()}
        # A manifest above the source may be about other files altogether.
        if (
            not listing.scanned
            or listing.scanned in (path.parent, *path.parents)
            or not own.keys().isdisjoint(listing.images)
        ):
            records |= own
            classes += manifest.head.classes
            if not manifest.head.finished:
                reading.report("unfinished", path, "the run that wrote this folder did not finish")
    return records, classes


def _with_lineage(sample: Sample, records: dict[Path, Record]) -> Sample:
    record = records.get(sample.path)
    if record is None:
        return sample
    return replace(sample, source=record.source, group=record.group or sample.group)
