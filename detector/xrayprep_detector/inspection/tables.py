"""The files that cover all of a folder's images: a CSV table, and COCO results.

Each holds one answer per image, the latest, and adds to what earlier runs wrote there.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from xrayprep.dataset import Sample
from xrayprep.errors import InputError
from xrayprep.formats import ReadOptions, Src, fold, settle_classes
from xrayprep.loading import inspect
from xrayprep.store import OutputFolder, input_name
from xrayprep.text import ascii_json, parse_json, printable, read_text
from xrayprep_detector.inspection.outcome import Outcome

CSV = "detections.csv"
COCO_IMAGES = "coco-images.json"
COLUMNS = (
    *("path", "status", "verdict", "label", "score", "x", "y", "width", "height"),
    *("width_mm", "height_mm", "plane", "note", "runner_up", "runner_up_score"),
)

_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')
"""Where a spreadsheet sees a formula begin; in many locales it parts cells at semicolons."""


class CsvTable:
    """A row per detection, and one for each image that is sound or was not read."""

    def __init__(self, folder: OutputFolder) -> None:
        self._rows: dict[str, bytes] = defaultdict(bytes)
        for row in (folder.unedited(CSV) or b"").splitlines(keepends=True)[1:]:
            cells = next(csv.reader([row.decode()]))
            # An earlier release wrote fewer columns.
            padding = b"," * (len(COLUMNS) - len(cells))
            self._rows[cells[0]] += row.rstrip(b"\r\n") + padding + b"\r\n"

    def add(self, outcome: Outcome, sample: Sample | None) -> None:
        """Take an answer."""
        path, found, verdict = str(outcome.path), outcome.detections, outcome.verdict
        status = "unreadable" if found is None else "defect" if found else "sound"
        plane = outcome.pixel_size.plane if outcome.pixel_size else ""
        note = outcome.error or " | ".join(verdict.reasons if verdict else ())
        result = verdict.result if verdict else ""
        image = {"path": path, "status": status, "verdict": result, "plane": plane, "note": note}
        rows = [image | each.row() for each in found or ()] or [image]
        self._rows[_cell(path)] = b"".join(
            _row([row.get(column, "") for column in COLUMNS]) for row in rows
        )

    def files(self) -> dict[str, bytes]:
        """Return the table as UTF-8."""
        data = b"".join([_row(COLUMNS), *self._rows.values()])
        # Without a byte-order mark, Excel reads the locale's code page.
        return {CSV: data if data.isascii() else "\ufeff".encode() + data}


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
            {"image_id": image, "category_id": self.categories[each.label]}
            | {"bbox": each.bbox, "score": each.score}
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
