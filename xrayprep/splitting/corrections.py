"""Taking corrections from `review`'s copy into a dataset, and keeping them there.

A correction changes an image's labels and those of its augmented copies, and nothing else. Three
versions decide what happens: the labels as they were reviewed, as the copy has them now, and as
the dataset has them. The source still has the old labels, so the manifest records the correction,
and a later run on that source does not undo it. Where two sides changed, the run is refused.
"""

from __future__ import annotations

import dataclasses
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import OutputError, counted
from xrayprep.findings import Finding, finding
from xrayprep.formats.labelme import REVIEW_KEY
from xrayprep.formats.paths import absolute
from xrayprep.geometry import Transform, transform_sample
from xrayprep.images.header import split_suffix
from xrayprep.store.contents import Stored
from xrayprep.store.folder import OutputFolder
from xrayprep.store.making import input_name, label_digest
from xrayprep.store.plan import Correction
from xrayprep.store.review_copy import is_saved


def take_corrections(
    source: Dataset, stored: Sequence[Stored], folder: OutputFolder, *, force: bool
) -> tuple[Dataset, list[Stored]]:
    """Return the source less the reviewed images that the folder has, and those as corrected.

    Raises:
        OutputError: Without `force`, an image's labels have also changed in the dataset.
    """
    if not any(each.reviewed for each in source.samples):
        return source, list(stored)
    pairs = _reviewed_images(source.samples, stored)
    corrected, conflicts = {}, []
    for old, sample in pairs.items():
        assert sample.reviewed and sample.label_path
        if not is_saved(sample.label_path):
            continue
        earlier, now, own = old.correction, _versions(old), label_digest(sample)
        new = _correction(sample, folder, old.record.label_digest)
        [edit] = new.taken
        if earlier:
            taken = tuple(dict.fromkeys((*earlier.taken, edit)))
            new = replace(new, replaces=earlier.replaces, taken=taken)
        if not (earlier and _same_file(earlier, new, folder)):
            # An earlier round's copy must not undo what a later round made of its edit.
            if own == new.reviewed or own in now or (earlier and edit in earlier.taken):
                continue
            if new.reviewed not in now:
                message = f"{old.record.path} has got other labels since it was reviewed"
                conflicts.append(_conflict(sample, message, "Delete this file"))
        corrected[old] = dataclasses.replace(old, samples=_relabelled(old, sample, folder), new=new)
    _refuse(conflicts, folder, force=force)
    unmarked = _unmarked(source.samples)
    gone = {*(sample.path for sample in pairs.values()), *unmarked}
    rest = tuple(each for each in source.samples if each.path not in gone)
    findings = (*source.findings, *unmarked.values(), *_left_behind(corrected, stored))
    # What the copy lacks is not gone from the dataset's sources.
    source = replace(source, samples=rest, scanned=None, findings=findings)
    return source, [corrected.get(each, each) for each in stored]


def keep_corrections(
    source: Dataset, known: Mapping[Path, Stored], folder: OutputFolder, *, force: bool
) -> tuple[Dataset, dict[Path, Correction]]:
    """Return the source with the labels that were corrected since, and what to record of those.

    Raises:
        OutputError: Without `force`, a corrected image's labels have also changed in the source.
    """
    samples, corrections, conflicts, findings = [], {}, [], list(source.findings)
    for sample in source.samples:
        old = known.get(sample.path)
        if sample.reviewed:  # It is new to the folder, and its own source may yet follow.
            corrections[sample.path] = _correction(sample, folder, sample.reviewed.labels)
        elif old and old.samples and (earlier := old.new or old.correction):
            own, was = label_digest(sample), old.samples[0]
            if own in _versions(old):
                # Without a label file, these are the dataset's labels on the original image.
                caught_up = replace(earlier, replaces=own)
                corrections[sample.path] = caught_up if sample.label_path else earlier
            elif earlier.replaces in (own, ""):
                sample, corrections[sample.path] = _with_labels(sample, was), earlier
            elif earlier.replaces not in _versions(old):
                message = f"it has changed, but {old.record.path} was corrected in {earlier.file}"
                conflicts.append(_conflict(sample, message, "Undo the change"))
        elif old and old.correction:
            message = f"{old.record.path} or its labels were deleted, and with them a correction"
            fix = f"Give {absolute(folder.root / old.correction.file).parent} to `prepare` again."
            findings.append(replace(finding("not-kept", sample.path, message), fix=fix))
        samples.append(sample)
    _refuse(conflicts, folder, force=force)
    drawn = (each.label for s in samples if s.path in corrections for each in s.defects)
    classes = tuple(dict.fromkeys((*source.classes, *drawn)))
    source = replace(source, samples=tuple(samples), classes=classes, findings=tuple(findings))
    return source, corrections


def _unmarked(samples: Sequence[Sample]) -> dict[Path, Finding]:
    """Return a fault for each image of the copy that would join as a new one, under its rank."""
    copies = {each.path.parent for each in samples if each.reviewed}
    message = f"it has lost its label file or the key {REVIEW_KEY}, which say what it stands for"
    fix = "Correct it in LabelMe, in a new review. For a sound image, save it without shapes."
    return {
        each.path: replace(finding("label-malformed", each.path, message), fix=fix)
        for each in samples
        if each.digest and not each.reviewed and each.path.parent in copies
    }


def _reviewed_images(samples: Sequence[Sample], stored: Sequence[Stored]) -> dict[Stored, Sample]:
    """Pair the images of the copy with the dataset's: by file and name, by file, or by original."""
    by_file, by_original = defaultdict(list), defaultdict(list)
    for old in (each for each in stored if each.samples):
        for digest in {old.record.digest, old.record.input_digest}:
            by_file[digest].append(old)
        if old.record.source and old.record.source.digest:
            by_original[old.record.source.digest].append(old)

    def candidates(sample: Sample) -> tuple[list[Stored], ...]:
        assert sample.reviewed
        same = by_file[sample.reviewed.image]
        related = by_original[(sample.source and sample.source.digest) or sample.reviewed.image]
        named = [each for each in same if _stem(each.samples[0]) == _stem(sample)]
        # A flipped or planted copy shares its original, but not its name.
        derived = [
            each for each in related if _stem(sample) in _stems_before_numbering(each.samples[0])
        ]
        placed = [each for each in named if each.samples[0].split == sample.split]
        return placed, named, same, derived

    pairs: dict[Stored, Sample] = {}
    waiting = {each.path: (each, candidates(each)) for each in samples if each.reviewed}
    for step in range(4):
        for sample, choices in list(waiting.values()):
            if free := [each for each in choices[step] if each not in pairs]:
                pairs[free[0]] = waiting.pop(sample.path)[0]
    return pairs


def _stem(sample: Sample) -> str:
    return split_suffix(sample.name)[0]


def _stems_before_numbering(sample: Sample) -> tuple[str, str]:
    return _stem(sample), _stem(sample).rpartition("~")[0]


def _correction(sample: Sample, folder: OutputFolder, replaces: str) -> Correction:
    assert sample.reviewed and sample.label_path
    file, reviewed = input_name(sample.label_path, folder.root), sample.reviewed.labels
    edit = digest_of(ascii((file, reviewed, label_digest(sample))).encode())
    return Correction(file, reviewed, replaces, (edit,))


def _same_file(earlier: Correction, new: Correction, folder: OutputFolder) -> bool:
    """Return whether two corrections are from one label file, whose folder may have moved."""
    alike = len({(posixpath.basename(each.file), each.reviewed) for each in (earlier, new)}) == 1
    return alike and (earlier.file == new.file or not (folder.root / earlier.file).exists())


def _versions(old: Stored) -> set[str]:
    """Return the hash of an image's labels as its format has them, and as they were given."""
    return {label_digest(old.samples[0]), *([] if old.new else [old.record.label_digest])}


def _with_labels(sample: Sample, labelled: Sample) -> Sample:
    kinds = {*sample.provenance} - {"model-labelled"} | {*labelled.provenance} & {"model-labelled"}
    return replace(
        sample,
        annotations=labelled.annotations,
        reserved=labelled.reserved,
        provenance=tuple(sorted(kinds)),
        extra=labelled.extra or sample.extra,
    )


def _relabelled(old: Stored, corrected: Sample, folder: OutputFolder) -> list[Sample]:
    """Return an image with the corrected labels, then its copies with those moved as they were."""
    was, *copies = old.samples
    samples = [_with_labels(was, corrected)]
    for copy in copies:
        steps = folder.records[input_name(copy.path, folder.root)].steps or {}
        transform = msgspec.convert(steps.get("transform", {}), Transform)
        samples.append(_with_labels(copy, transform_sample(corrected, transform)))
    return samples


def _left_behind(corrected: Iterable[Stored], stored: Sequence[Stored]) -> Iterator[Finding]:
    """Name the copies of corrected images that came ready-made, whose moves are not known."""
    originals = {each.record.source: each.record.path for each in corrected}
    fix = "Delete it, or build a new dataset from the review's copy, which has no such images."
    for each in stored:
        if "augmented" in each.record.provenance and each.record.source in originals:
            message = f"it is a copy of {originals[each.record.source]}, but keeps its old labels"
            yield replace(finding("not-kept", each.file, message), fix=fix)


def _conflict(sample: Sample, message: str, remedy: str) -> Finding:
    item = finding("would-overwrite", sample.label_path or sample.path, message)
    return replace(
        item, fix=f"{remedy} to keep the dataset's labels, or pass --force to use these."
    )


def _refuse(conflicts: list[Finding], folder: OutputFolder, *, force: bool) -> None:
    if conflicts and not force:
        images = counted(len(conflicts), "image")
        raise OutputError(
            f"the labels of {images} were changed here and in {folder.root}", conflicts
        )
