"""What the readers and writers of label formats provide, and the tables of both."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from xrayprep.dataset.model import Annotation, Dataset, Sample
from xrayprep.errors import UsageError, counted, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats.entries import Entry, LoadContext

READERS = {
    "labelme": ("labelme", (".json",)),
    "coco": ("coco.read_coco", (".json",)),
    "label-studio": ("label_studio", (".json",)),
    "voc": ("voc", (".xml",)),
    "cvat": ("cvat", (".xml",)),
    "table": ("table", (".csv", ".tsv", ".txt")),
    "yolo": ("yolo.read_yolo", (".txt", ".yaml", ".yml")),
    "masks": ("masks.read_masks", ()),
}
"""Each readable format's module and file endings, in the order of preference."""

_WRITERS = {
    "labelme": "labelme",
    "coco": "coco.write_coco",
    "voc": "voc",
    "yolo": "yolo.write_yolo",
    "masks": "masks.write_masks",
}

FORMATS = {name: READERS[name][1] for name in _WRITERS} | {"masks": (".png",)}
"""Each writable format's file endings, the label files' first."""


class Reader(Protocol):
    """The module that reads a format."""

    def recognise(self, context: LoadContext) -> bool:
        """Return whether any file of the source is in this format."""

    def read(self, context: LoadContext) -> Iterable[Entry]:
        """Yield an entry per labelled image, and report whatever it cannot use."""


class Placed(NamedTuple):
    """A sample, and the paths of its image and label file relative to the output folder."""

    sample: Sample
    image: str
    label: str | None


@dataclass(frozen=True)
class Format:
    """A label format that can be written.

    Attributes:
        name: Its key in `FORMATS`.
        place: Returns where a sample's files go in the format's own layout.
        label_files: Yields each image's label file in turn, if the format has such files.
        index_files: Returns the files that describe the whole dataset, by relative path.
        losses: Yields a `not-kept` finding for each kind of thing that it cannot hold, if any.
        place_apart: Replaces `place` if that gives images of two splits one path.
        index_paths: Returns the paths of `index_files`, for which it needs no annotations.
        cautions: Yields findings about the new files, given them and those of earlier batches,
            or refuses them.
    """

    name: str
    place: Callable[[Sample], Placed]
    losses: Callable[[Dataset], Iterable[Finding]]
    label_files: Callable[[Sequence[Placed], Dataset], Iterator[bytes]] | None = None
    index_files: Callable[[Sequence[Placed], Dataset], dict[str, bytes]] | None = None
    place_apart: Callable[[Sample], Placed] | None = None
    index_paths: Callable[[Sequence[Placed]], set[str]] = lambda _: set()
    cautions: Callable[[Sequence[Placed], Sequence[Placed]], Iterable[Finding]] | None = None


def reader_named(name: str) -> Reader:
    """Return a format's reader, importing its module on first use."""
    _check_name(name, READERS, "read")
    return cast(Reader, importlib.import_module(f"xrayprep.formats.{READERS[name][0]}"))


def format_named(name: str) -> Format:
    """Return a format to write, importing its module on first use."""
    _check_name(name, _WRITERS, "write")
    return cast(Format, importlib.import_module(f"xrayprep.formats.{_WRITERS[name]}").FORMAT)


def _check_name(name: str, known: Collection[str], use: str) -> None:
    if name not in known:
        choices = f"{near_match(name, known)}; choose from {', '.join(known)}"
        raise UsageError(f"unknown label format {name!r} to {use}{choices}")


def in_split(sample: Sample) -> str:
    """Return a sample's name behind its split's folder, if it has a split."""
    return f"{sample.split}/{sample.name}" if sample.split else sample.name


def not_kept(dataset: Dataset, count: Callable[[Sample], int], what: str) -> Iterator[Finding]:
    """Yield one finding for a kind of loss if any sample suffers it, naming the first."""
    hit = [(sample, number) for sample in dataset.samples if (number := count(sample))]
    if hit:
        first, total = hit[0][0], sum(number for _, number in hit)
        where = f"{total} in {counted(len(hit), 'image')}"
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
