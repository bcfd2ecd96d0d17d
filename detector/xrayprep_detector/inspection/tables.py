"""The files that cover all of a folder's images: a CSV table, and COCO results.

Each adds to what earlier runs wrote there, and holds one answer per image, the latest. Only the
table of a folder with a record keeps every answer.
"""

from __future__ import annotations

import codecs
import csv
import io
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import replace

from xrayprep.dataset import Sample
from xrayprep.errors import InputError, OutputError
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, Src, fold, settle_classes
from xrayprep.loading import inspect
from xrayprep.store import OutputFolder, input_name, is_held, patiently
from xrayprep.text import ascii_json, parse_json, printable, read_text
from xrayprep_detector.inspection.outcome import Outcome
from xrayprep_detector.inspection.record import (
    RECORD_NAME,
    Entry,
    ImageEntry,
    PartEntry,
    read_record,
)

CSV = "detections.csv"
COCO_IMAGES = "coco-images.json"
COLUMNS = (
    *("path", "status", "verdict", "label", "score", "x", "y", "width", "height"),
    *("width_mm", "height_mm", "plane", "note", "runner_up", "runner_up_score"),
    *("area", "length", "diameter", "area_mm2", "length_mm", "diameter_mm", "outline"),
    *("part", "time", "number"),
)

_HEAD = ",".join(COLUMNS).encode() + b"\r\n"
_MARK = codecs.BOM_UTF8
"""Starts a table that is not ASCII. Without it, Excel reads the locale's code page."""
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')
"""Where a spreadsheet sees a formula begin; in many locales it parts cells at semicolons."""


class CsvTable:
    """A row per detection, and one for each image that is sound or was not read."""

    def __init__(self, folder: OutputFolder) -> None:
        self._rows = _earlier_rows(folder)

    def add(self, outcome: Outcome, sample: Sample | None) -> None:
        """Take an answer."""
        cells = {"part": outcome.part, "note": outcome.error}
        self._rows[_cell(str(outcome.path))] = _image_rows(outcome, cells)

    def files(self) -> dict[str, bytes]:
        """Return the table as UTF-8."""
        data = b"".join([_HEAD, *self._rows.values()])
        return {CSV: data if data.isascii() else _MARK + data}


class RecordTable:
    """The same table for a folder with a record: a row is added for each answer, and none goes.

    Its rows follow from the record. So whatever a kill, a spreadsheet's lock or a deletion left
    out is made up for, without holding any row in memory.

    Raises:
        OutputError: Without `force`, a table is there that is not ours, or was edited.
    """

    def __init__(self, folder: OutputFolder, *, force: bool) -> None:
        self._folder, self._path = folder, folder.root / CSV
        self._whole: tuple[int, int] | None = None
        self._edited: tuple[int, int] | None = None
        self._ascii = self._marked = self._held = False
        if self._path.is_symlink():
            raise OutputError(f"{self._path} is a link; the table must be a file of its own")
        if earlier := _earlier_rows(folder):
            folder.move(folder.staging.put(CSV, b"".join([_HEAD, *earlier.values()])), CSV)
        # A table that was left open in a spreadsheet must not keep a line from starting.
        if self._path.exists() and (faults := self.add(())) and not self._held:
            if not force:
                errors = [replace(each, severity="error") for each in faults]
                raise OutputError(f"refusing to replace 1 file in {folder.root}", errors)
            self._path.unlink()

    def add(self, entries: Sequence[Entry]) -> list[Finding]:
        """Add the rows of what was just recorded, or return why that cannot be done now."""
        try:
            # No answer waits for the table; the start and the end of a run do.
            return self._add(entries) if entries else patiently(self._add, ())
        except OSError as error:
            self._held = is_held(error)
            return [self._fault(f"cannot write it: {error.strerror}")]

    def _add(self, entries: Sequence[Entry]) -> list[Finding]:
        whole, self._whole = self._whole, None
        with open(self._path, "a+b") as file:
            if (stamp := self._stamp()) == whole:
                self._continue_with(file, b"".join(map(_entry_rows, entries)))
            elif stamp == self._edited or not self._caught_up(file):
                self._edited = stamp
                return [self._fault("it was edited, or xrayprep did not write it")]
        if not (self._ascii or self._marked):
            self._mark()
        self._whole = self._stamp()
        return []

    def _caught_up(self, file: BinaryIO) -> bool:
        """Add what the table lacks, and return False if it is no beginning of what it should be."""
        file.seek(0)
        self._ascii, self._marked = True, file.read(len(_MARK)) == _MARK
        file.seek(len(_MARK) if self._marked else 0)
        if not self._continue_with(file, _HEAD):
            return False
        # Rows from before the record have no number, which is the last cell.
        while (row := file.readline()).endswith(b",\r\n"):
            self._ascii &= row.isascii()
        file.seek(-len(row), os.SEEK_CUR)
        record = self._folder.root / RECORD_NAME
        rows = map(_entry_rows, read_record(record) if record.exists() else ())
        return all(self._continue_with(file, each) for each in rows) and not file.read(1)

    def _continue_with(self, file: BinaryIO, data: bytes) -> bool:
        """Pass over these bytes, add those that the file's end cuts off, or return False."""
        self._ascii &= data.isascii()
        there = file.read(len(data))
        if data.startswith(there) and len(there) < len(data):
            file.write(data[len(there) :])
        return data.startswith(there)

    def _mark(self) -> None:
        marked = self._folder.staging.put(CSV, _MARK)
        try:
            with open(self._path, "rb") as old, open(marked, "ab") as new:
                shutil.copyfileobj(old, new)
            os.replace(marked, self._path)
        except OSError:
            os.unlink(marked)  # While the table is held, each answer would leave another copy.
            raise
        self._marked = True

    def _stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def _fault(self, cause: str) -> Finding:
        fix = "Close the table, or move it away; it is then written again in full."
        return Finding("would-overwrite", "warning", str(self._path), cause, fix)


def _earlier_rows(folder: OutputFolder) -> dict[str, bytes]:
    """Return the rows, by path, that runs without a record left in an unedited table."""
    rows: dict[str, bytes] = defaultdict(bytes)
    for row in (folder.unedited(CSV) or b"").splitlines(keepends=True)[1:]:
        cells = next(csv.reader([row.decode()]))
        # An earlier release wrote fewer columns.
        padding = b"," * (len(COLUMNS) - len(cells))
        rows[cells[0]] += row.rstrip(b"\r\n") + padding + b"\r\n"
    return rows


def _entry_rows(entry: Entry) -> bytes:
    note = " | ".join(entry.reasons)
    time = entry.time.isoformat(timespec="milliseconds")
    cells = {"part": entry.part, "note": note, "time": time, "number": entry.number}
    if isinstance(entry, PartEntry):
        return _rows([cells | {"status": "part", "verdict": entry.verdict}])
    verdict = None if entry.gathered else entry.verdict
    return _image_rows(entry, cells | {"verdict": verdict, "note": entry.error or note})


def _image_rows(image: Outcome | ImageEntry, cells: dict[str, Any]) -> bytes:
    found = image.detections
    status = "unreadable" if found is None else "defect" if found else "sound"
    plane = image.pixel_size and image.pixel_size.plane
    cells = cells | {"path": str(image.path), "status": status, "plane": plane}
    return _rows([cells | each.row() for each in found or ()] or [cells])


def _rows(rows: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(_row([row.get(column) for column in COLUMNS]) for row in rows)


def _cell(text: str) -> str:
    return _FORMULA.sub(r"\1'", printable(text))


def _row(cells: Sequence[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(_cell(each) if isinstance(each, str) else each for each in cells)
    return line.getvalue().encode()


@dataclass
class _Results:
    """The detections for one COCO file, by its ids."""

    name: str
    categories: dict[str, int | str]
    by_image: dict[int | str, list[dict[str, Any]]] = field(default_factory=dict)

    def put(self, image: int | str, outcome: Outcome) -> None:
        self.by_image[image] = [
            {"image_id": image, "category_id": self.categories[each.label]} | each.coco()
            for each in outcome.detections or ()
        ]

    def encoded(self) -> bytes:
        return ascii_json([each for found in self.by_image.values() for each in found])


class CocoResults:
    """`X.results.json` for each COCO file `X.json` that lists an image.

    Images that none lists are numbered in `coco-images.json`. That has no `annotations`, lest it
    be read as a dataset of sound parts.
    """

    def __init__(
        self, folder: OutputFolder, source: Src | None, read: ReadOptions, classes: Sequence[str]
    ) -> None:
        self._root = folder.root
        self._theirs: list[_Results] = []
        self._ids: dict[Path, tuple[_Results, int | str]] = {}
        for name, stated, samples in _coco_files(source, read):
            _, renamed = settle_classes(list(stated), (), read)
            known = {new: stated[old] for old, new in renamed.items() if new}
            self._theirs.append(results := _Results(name, _numbered(known, classes)))
            self._ids |= {s.path: (results, s.image_id) for s in samples if s.image_id is not None}

        own = json.loads(folder.unedited(COCO_IMAGES) or '{"images": [], "categories": []}')
        known = {each["name"]: each["id"] for each in own["categories"]}
        self._own = _Results(_results_name(COCO_IMAGES), _numbered(known, classes))
        self._images = {each["file_name"]: each for each in own["images"]}
        self._last_id = max((each["id"] for each in own["images"]), default=0)
        self._needs_own = not self._theirs
        for each in json.loads((own["images"] and folder.unedited(self._own.name)) or "[]"):
            self._own.by_image.setdefault(each["image_id"], []).append(each)

    def add(self, outcome: Outcome, sample: Sample | None) -> None:
        """Take an answer."""
        if outcome.path in self._ids:
            results, image = self._ids[outcome.path]
            return results.put(image, outcome)
        name = input_name(outcome.path, self._root)
        if sample:
            self._needs_own = True
            self._last_id += name not in self._images
            entry = self._images.setdefault(name, {"id": self._last_id, "file_name": name})
            entry |= {"width": sample.width, "height": sample.height}
            self._own.put(entry["id"], outcome)
        elif name in self._images:
            self._needs_own = True
            self._own.by_image.pop(self._images.pop(name)["id"], None)
        return None

    def files(self) -> dict[str, bytes]:
        """Return the results, and our list of images if any needs it."""
        files = {each.name: each.encoded() for each in self._theirs}
        if self._needs_own:
            content = {
                "info": {"description": "The images of model-labelled results by xrayprep"},
                "categories": [{"id": id_, "name": n} for n, id_ in self._own.categories.items()],
                "images": list(self._images.values()),
            }
            files |= {COCO_IMAGES: ascii_json(content), self._own.name: self._own.encoded()}
        return files


def _results_name(coco: str) -> str:
    return str(PurePosixPath(coco).with_suffix(".results.json"))


def _numbered(known: dict[str, Any], classes: Sequence[str]) -> dict[str, int | str]:
    """Return the known category ids, and unused ones for the other classes."""
    last = max((each for each in known.values() if isinstance(each, int)), default=0)
    new = [name for name in classes if name not in known]
    return known | {name: number for number, name in enumerate(new, last + 1)}


def _coco_files(
    source: Src | None, read: ReadOptions
) -> Iterator[tuple[str, dict[str, Any], list[Sample]]]:
    """Yield each COCO file's name for results, its category ids, and its samples."""
    try:
        dataset = None if source is None else inspect(source, read)
    except InputError:
        return
    if dataset is None or dataset.format != "coco":
        return
    files = defaultdict(list)
    for sample in dataset.samples:
        if sample.label_path:
            files[sample.label_path].append(sample)
    # Some tools give every split's file one name, and tell them apart by folder.
    alike = len({fold(path.name) for path in files}) < len(files)
    for path, samples in files.items():
        name = input_name(path, dataset.root).replace("/", "_") if alike else path.name
        content = parse_json(read_text(path, dataset.encoding), path, msgspec.json.Decoder())
        ids = {str(each["name"]): each["id"] for each in reversed(content["categories"])}
        yield _results_name(name), ids, samples
