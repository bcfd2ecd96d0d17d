"""Writing `detect`'s answers into a folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.dataset import Record, Sample
from xrayprep.drawing import draw_annotations
from xrayprep.errors import FileError, OutputError
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, Src, absolute, fold
from xrayprep.images import encode_image
from xrayprep.store import OutputFolder, RunOptions, input_name, open_folder, with_suffix
from xrayprep.text import StrPath
from xrayprep_detector.inference.images import LoadedImage
from xrayprep_detector.inspection.intake import Item
from xrayprep_detector.inspection.measuring import Measured
from xrayprep_detector.inspection.outcome import Outcome, as_annotation
from xrayprep_detector.inspection.ownership import claim_afresh, unedited
from xrayprep_detector.inspection.prelabels import Prelabels, is_prelabel
from xrayprep_detector.inspection.tables import CocoResults, CsvTable, Table

To: TypeAlias = Literal["pictures", "labelme", "coco", "csv"]

_TABLE_SHARE = 0.05
"""The most of a stream's time that goes to rewriting its tables."""


class Look(NamedTuple):
    """An image that was read, and the reasons why it cannot pass whatever is found in it."""

    sample: Sample
    seen: LoadedImage
    doubts: tuple[str, ...] = ()


class Known(NamedTuple):
    """A source that could be listed before the first answer, and its images."""

    source: Src
    items: Sequence[Item]


class Saver:
    """Writes the answers of one run; `open_saver` makes one."""

    def __init__(
        self,
        folder: OutputFolder,
        to: Collection[To],
        classes: Sequence[str],
        known: Known | None,
        read: ReadOptions,
        run: RunOptions,
    ) -> None:
        self._folder, self._classes = folder, classes
        self._streamed, self._draws = known is None, "pictures" in to
        self._prelabels = Prelabels(folder, read.encoding, run) if "labelme" in to else None
        # LabelMe would take a picture for the image of the label file beside it.
        apart = self._prelabels or any(map(is_prelabel, folder.records.values()))
        self._pictures = "pictures/" if apart else ""
        earlier = functools.partial(unedited, folder)
        self._tables: list[Table] = [CsvTable(earlier)] if "csv" in to else []
        if "coco" in to:
            source = known.source if known else None
            self._tables.append(CocoResults(source, read, classes, folder.root, earlier))
        self._owners: dict[str, str] = {}
        self._due = 0.0

        items = (
            [each for each in known.items if not isinstance(each.known, Finding)] if known else []
        )
        if collisions := list(filter(None, map(self._collision, items))):
            raise OutputError("some outputs would share a name", collisions)
        if self._prelabels and any(_same(folder.root / each.name, each.path) for each in items):
            raise OutputError(
                f"{folder.root} holds the images themselves; give pre-labels a folder of their own"
            )
        pictures = [self._picture(each) for each in items] if self._draws else []
        self._claim([*pictures, *self._table_files()], [each.path for each in items])
        head = folder.head
        if self._prelabels:
            table = tuple(dict.fromkeys((*head.classes, *classes)))
            head = replace(head, format="labelme", classes=table)
        folder.begin(head, ())

    def save(
        self,
        item: Item,
        look: Look | None,
        outcome: Outcome,
        heat: NDArray[np.float32] | None = None,
    ) -> Outcome:
        """Write an image's files, and return its outcome with them, or with why there are none."""
        if fault := self._overlap(item) or (look and self._collision(item)):
            outcome = _noted(outcome, fault)
        elif look is None:
            self._remove(item)
        else:
            if self._draws:
                outcome = _tried(outcome, lambda done: self._draw(item, look, done, heat))
            if self._prelabels:
                outcome = _tried(outcome, lambda done: self._label(item, look, done))
        for table in self._tables:
            table.add(outcome, look.sample if look else None)
        if self._streamed and (start := monotonic()) >= self._due:
            outcome = self._keep_up(outcome)
            self._due = start + (monotonic() - start) / _TABLE_SHARE
        return outcome

    def save_tables(self) -> None:
        """Write the files that cover all images, as they stand."""
        for table in self._tables:
            self._save_table(table)

    def _save_table(self, table: Table) -> None:
        files = table.files()
        self._claim(files, ())
        for name, data in files.items():
            self._folder.write(Record(name, "result"), data)

    def _keep_up(self, outcome: Outcome) -> Outcome:
        """Rewrite a stream's tables. One that a spreadsheet holds or saved must not stop a line."""
        for table in self._tables:
            try:
                self._save_table(table)
            except OutputError as error:
                if error.__cause__ and not isinstance(error.__cause__, PermissionError):
                    raise
                whole = finding("would-overwrite", self._folder.root, error.summary)
                fix = "Close the table, or move it away; it is then written again in full."
                faults = error.findings or [whole]
                outcome = _noted(
                    outcome, *(replace(f, severity="warning", fix=fix) for f in faults)
                )
        return outcome

    def _table_files(self) -> dict[str, bytes]:
        return {name: data for table in self._tables for name, data in table.files().items()}

    def _picture(self, item: Item) -> str:
        return self._pictures + with_suffix(item.name, ".png")

    def _collision(self, item: Item) -> Finding | None:
        """Return the fault if another image of this run gives files of the same name."""
        if not (self._draws or self._prelabels):
            return None
        stem = with_suffix(item.name, "")
        if (other := self._owners.setdefault(fold(stem), str(item.path))) == str(item.path):
            return None
        message = f"it and {other} would both be written as {stem}"
        return finding("name-collision", item.path, message, other=other)

    def _overlap(self, item: Item) -> Finding | None:
        """Keep a stream's files away from its inputs, since the later ones are not yet known."""
        root = self._folder.root
        inside = Path(os.path.realpath(item.path.parent)).is_relative_to(os.path.realpath(root))
        if not (self._streamed and inside and (self._draws or self._prelabels)):
            return None
        fault = finding("would-overwrite", item.path, f"it lies in the output folder {root}")
        return replace(fault, fix="Choose an output folder that holds none of the images.")

    def _claim(self, paths: Collection[str], inputs: Collection[Path]) -> None:
        folder = self._folder
        for path in paths:
            if path in folder.records and folder.records[path].role not in ("preview", "result"):
                raise OutputError(
                    f"{folder.root / path} belongs to a dataset; choose another folder"
                )
        claim_afresh(folder, paths, inputs)

    def _draw(
        self, item: Item, look: Look, outcome: Outcome, heat: NDArray[np.float32] | None
    ) -> Outcome:
        name, found = self._picture(item), outcome.detections or []
        self._claim([name], [item.path])
        captions = [
            f"{each.label} {each.score:.2f}"
            + (f", {max(each.size_mm):.3g} mm" if isinstance(each, Measured) else "")
            for each in found
        ]
        boxes = [as_annotation(each) for each in found]
        picture = draw_annotations(
            look.seen.pixels, boxes, self._classes, captions=captions, heat=heat
        )
        record = Record(name, "preview", input=input_name(item.path, self._folder.root))
        self._folder.write(record, encode_image(picture, ".png"))
        return replace(outcome, picture=self._folder.root / name)

    def _label(self, item: Item, look: Look, outcome: Outcome) -> Outcome:
        assert self._prelabels is not None
        done = self._prelabels.write(item, look.sample, look.seen.digest, outcome.detections or [])
        return _noted(outcome, done) if isinstance(done, Finding) else replace(outcome, labels=done)

    def _remove(self, item: Item) -> None:
        """Let no earlier answer stand in for an image that can no longer be read."""
        folder, picture = self._folder, self._picture(item)
        stale = self._prelabels.outdated(item) if self._prelabels else []
        owner = self._owners.get(fold(with_suffix(item.name, "")), str(item.path))
        ours = unedited(folder, picture) and folder.records[picture].role == "preview"
        if self._draws and ours and owner == str(item.path):
            stale.append(picture)
        if stale:
            claim_afresh(folder, stale, [item.path])
            folder.begin(folder.head, stale)


def _same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _noted(outcome: Outcome, *findings: Finding) -> Outcome:
    return replace(outcome, findings=(*outcome.findings, *findings))


def _tried(outcome: Outcome, write: Callable[[Outcome], Outcome]) -> Outcome:
    """Note a refusal that concerns one image alone. A failing disk still ends the run."""
    try:
        return write(outcome)
    except FileError as error:
        return _noted(outcome, error.finding)
    except OutputError as error:
        if error.__cause__:
            raise
        whole = finding("would-overwrite", outcome.path, error.summary)
        return _noted(outcome, *error.findings or [replace(whole, fix="Choose another output.")])


@contextmanager
def open_saver(
    output: StrPath,
    to: Collection[To],
    classes: Sequence[str],
    known: Known | None,
    read: ReadOptions,
    run: RunOptions,
) -> Iterator[Saver]:
    """Hold a folder for a run, whose images are `known` or else arrive one by one.

    Raises:
        OutputError: Names collide, or a file may not be replaced.
    """
    with open_folder(absolute(output), force=run.force) as folder:
        saver = Saver(folder, to, classes, known, read, run)
        try:
            yield saver
        except OutputError:
            raise
        except BaseException:
            # Being stopped is how a stream ends. Half of a listed source must not look whole.
            if known is None:
                saver.save_tables()
                folder.finish()
            raise
        saver.save_tables()
        folder.finish()
