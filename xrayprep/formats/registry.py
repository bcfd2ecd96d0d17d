"""What a label format provides, and the table of formats."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.sources.reading import Entry, Reading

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
        label_file: Returns one image's label file, if the format has such files.
        index_files: Returns the files that describe the whole dataset, by relative path.
        losses: Yields a `not-kept` finding for each kind of thing that it cannot hold, if any.
    """

    name: str
    recognise: Callable[[Reading], Path | None]
    read: Callable[[Reading], Iterable[Entry]]
    place: Callable[[Sample], Placed]
    label_file: Callable[[Placed, Dataset], bytes] | None
    index_files: Callable[[Sequence[Placed], Dataset], dict[str, bytes]] | None
    losses: Callable[[Dataset], Iterable[Finding]] | None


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
