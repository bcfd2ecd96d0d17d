"""Reading back the dataset in an output folder, and knowing its images when they come again."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from xrayprep.dataset.manifest import Record
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import InputError
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions
from xrayprep.loading.source import inspect
from xrayprep.store.files import write_atomically
from xrayprep.store.folder import OutputFolder
from xrayprep.store.making import CORRECTED, input_name
from xrayprep.store.plan import Correction

_FINGERPRINTS_NAME = ".xrayprep-fingerprints"


@dataclass(frozen=True, eq=False)
class Stored:
    """One input of an earlier run, as the output folder holds it.

    Attributes:
        input: Where it lay then.
        file: Its image in the folder.
        record: That image's record.
        samples: That image with its labels, then the copies made of it. Empty if it has no
            split, or cannot be read with its labels.
        new: The correction that this run has made to `samples`, and has yet to write.
    """

    input: Path
    file: Path
    record: Record
    samples: list[Sample]
    new: Correction | None = None

    @property
    def correction(self) -> Correction | None:
        """The correction that an earlier run recorded."""
        recorded = (self.record.steps or {}).get(CORRECTED)
        return msgspec.convert(recorded, Correction) if recorded else None


def read_stored(folder: OutputFolder) -> list[Stored]:
    """Return what earlier runs made of each of their inputs. No image is decoded."""
    inputs = defaultdict(list)
    for record in folder.records.values():
        if record.role == "image":
            inputs[record.input or record.path, record.input_digest].append(record)
    usable = {}
    if inputs:
        with contextlib.suppress(InputError):
            written = inspect(folder.root, ReadOptions(format=folder.head.format)).samples
            usable = {
                input_name(each.path, folder.root): each
                for each in written
                if each.split and (each.labelled or not folder.head.format)
            }
    stored = []
    for (name, _), records in sorted(inputs.items()):
        # A copy's name is longer. A stopped `--resplit` may have left the image in two places.
        records.sort(key=lambda r: (r.path not in usable, len(_stem(r.path)), r.path))
        samples = [usable[each.path] for each in records if each.path in usable]
        if "transform" in (records[0].steps or {}):
            samples = []  # Only its copies are left.
        samples[1:] = [
            each
            for each in samples[1:]
            if each.split == samples[0].split and each.name != samples[0].name
        ]
        stored.append(
            Stored(absolute(folder.root / name), folder.root / records[0].path, records[0], samples)
        )
    return stored


def recognise(
    dataset: Dataset, digests: Mapping[Path, str], stored: Sequence[Stored]
) -> dict[Path, Stored]:
    """Return which of a source's images the folder has, by their paths in the source.

    An image is known by its bytes or its lineage, together with its path or file name. Under
    another file name it may as well be a copy in a new batch, so it counts as renamed only if
    the old file left this source, or left its folder along with most of the others.
    """
    by_content = defaultdict(list)
    for each in stored:
        for digest in {each.record.input_digest, each.record.source and each.record.source.digest}:
            by_content[digest].append(each)
    present = set(digests.values())
    totals = Counter(each.input.parent for each in stored)
    found = Counter(each.input.parent for each in stored if each.record.input_digest in present)

    def renamed(sample: Sample, old: Stored) -> bool:
        inside = dataset.scanned is not None and old.input.is_relative_to(dataset.scanned)
        return (
            digests[sample.path] == old.record.input_digest
            and (inside or 2 * found[old.input.parent] > totals[old.input.parent])
            and is_gone(old, digests)
        )

    known: dict[Path, Stored] = {}
    taken: set[Stored] = set()
    for same in (
        lambda sample, old: sample.path == old.input,
        lambda sample, old: sample.path.stem == old.input.stem,
        lambda sample, old: bool(old.correction) and _stem(sample.name) == _stem(old.record.path),
        renamed,
    ):
        for sample in dataset.samples:
            if sample.path in known or sample.path not in digests:
                continue
            hashes = (digests[sample.path], sample.source and sample.source.digest)
            candidates = (
                each for digest in hashes if digest for each in by_content.get(digest, ())
            )
            if old := next((c for c in candidates if c not in taken and same(sample, c)), None):
                known[sample.path] = old
                taken.add(old)
    return known


def is_gone(old: Stored, digests: Mapping[Path, str]) -> bool:
    """Return whether an input is no longer where it lay, given the hashes of a source's files."""
    if old.input in digests:
        return digests[old.input] != old.record.input_digest
    return not os.path.lexists(old.input)


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def read_fingerprints(folder: OutputFolder) -> dict[str, bytes]:
    """Return the stored fingerprints by file hash. They only save time, so may be missing."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        data = (folder.root / _FINGERPRINTS_NAME).read_bytes()
        return msgspec.msgpack.decode(data, type=dict[str, bytes])
    return {}


def write_fingerprints(folder: OutputFolder, fingerprints: Mapping[str, bytes]) -> None:
    """Store the fingerprints, so that the next batch decodes none of these images."""
    used = {
        digest for each in folder.records.values() for digest in (each.digest, each.input_digest)
    }
    current = {digest: each for digest, each in fingerprints.items() if digest in used}
    data = msgspec.msgpack.encode(current, order="deterministic")
    write_atomically(folder.root / _FINGERPRINTS_NAME, data)
