"""What a label format provides, and the table of formats."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xrayprep.dataset.model import Annotation, Dataset, Sample
from xrayprep.errors import UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats.entries import Entry, LoadContext

FORMATS = {
    "labelme": (".json",),
    "coco": (".json",),
    "voc": (".xml",),
    "yolo": (".txt", ".yaml", ".yml"),
}
"""Each format's file endings, the label files' first, in the order of preference."""


class Placed(NamedTuple):
    """A sample, and the paths of its image and label file relative to the output folder."""

    sample: Sample
    image: str
    label: str | None


@dataclass(frozen=True)
class Format:
    """A label format.

    Attributes:
        name: Its key in `FORMATS`.
        recognise: Returns a file that shows the source to be in this format, or None.
        read: Yields an entry per labelled image, and reports whatever it cannot use.
        place: Returns where a sample's files go in the format's own layout.
        label_files: Yields each image's label file in turn, if the format has such files.
        index_files: Returns the files that describe the whole dataset, by relative path.
        losses: Yields a `not-kept` finding for each kind of thing that it cannot hold, if any.
        place_apart: Replaces `place` if that gives images of two splits one path.
        index_paths: Returns the paths of `index_files`, for which it needs no annotations.
        cautions: Yields findings about the new files, given them and those of earlier batches.
    """

    name: str
    recognise: Callable[[LoadContext], Path | None]
    read: Callable[[LoadContext], Iterable[Entry]]
    place: Callable[[Sample], Placed]
    label_files: Callable[[Sequence[Placed], Dataset], Iterator[bytes]] | None
    index_files: Callable[[Sequence[Placed], Dataset], dict[str, bytes]] | None
    losses: Callable[[Dataset], Iterable[Finding]] | None
    place_apart: Callable[[Sample], Placed] | None = None
    index_paths: Callable[[Sequence[Placed]], set[str]] = lambda _: set()
    cautions: Callable[[Sequence[Placed], Sequence[Placed]], Iterable[Finding]] | None = None


def format_named(name: str) -> Format:
    """Return a format, importing its module on first use."""
    if name not in FORMATS:
        hint = near_match(name, FORMATS)
        raise UsageError(f"unknown label format {name!r}{hint}; choose from {', '.join(FORMATS)}")
    chosen: Format = importlib.import_module(f"xrayprep.formats.{name}").FORMAT
    return chosen


def in_split(sample: Sample) -> str:
    """Return a sample's name behind its split's folder, if it has a split."""
    return f"{sample.split}/{sample.name}" if sample.split else sample.name


def not_kept(dataset: Dataset, count: Callable[[Sample], int], what: str) -> Iterator[Finding]:
    """Yield one finding for a kind of loss if any sample suffers it, naming the first."""
    hit = [(sample, number) for sample in dataset.samples if (number := count(sample))]
    if hit:
        first, total = hit[0][0], sum(number for _, number in hit)
        where = f"{total} in {len(hit)} image{'s' * (len(hit) > 1)}"
        yield finding("not-kept", first.label_path or first.path, f"{what} ({where})")


def defects_not_kept(
    dataset: Dataset, tests: Mapping[str, Callable[[Annotation], bool]]
) -> Iterator[Finding]:
    """Yield a finding for each kind of loss whose test some defect meets."""
    for what, test in tests.items():
        yield from not_kept(dataset, functools.partial(_count, test), what)


def _count(test: Callable[[Annotation], bool], sample: Sample) -> int:
    return sum(map(test, sample.defects))


def written_as(name: str) -> str:
    """Return the format in which labels of this format are written by default."""
    return name if name in FORMATS else "coco"
