"""Writing `detect`'s answers into a folder."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from time import monotonic
from typing import Literal, TypeAlias, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.dataset import Record
from xrayprep.errors import FileError, OutputError, UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.formats import ReadOptions, Src, absolute
from xrayprep.geometry import scale_image
from xrayprep.images import encode_image
from xrayprep.store import (
    OutputFolder,
    OutputNames,
    RunOptions,
    input_name,
    is_held,
    open_folder,
    with_suffix,
)
from xrayprep.text import StrPath
from xrayprep_detector.inference.images import LoadedImage
from xrayprep_detector.inference.preprocessing import Prepared
from xrayprep_detector.inference.tiling import scaled
from xrayprep_detector.inspection.inputs import InputFile
from xrayprep_detector.inspection.outcome import Outcome
from xrayprep_detector.inspection.pictures import draw_outcome
from xrayprep_detector.inspection.prelabels import Prelabels, is_prelabel
from xrayprep_detector.inspection.record import RECORD_NAME, Entry, Recorder
from xrayprep_detector.inspection.tables import CocoResults, CsvTable, RecordTable

To: TypeAlias = Literal["pictures", "labelme", "coco", "csv", "record"]

_TABLE_SHARE = 0.05
"""The most of a stream's time that goes to rewriting its tables."""
_FRAME_SIDE = 1024
_FRAME_QUALITY = 85


def kinds_to_write(to: To | Collection[To], output: StrPath | None, heatmap: str | None) -> set[To]:
    """Return the kinds of file that were asked for or are implied, or raise `UsageError`."""
    kinds: set[To] = {to} if isinstance(to, str) else set(to)
    for kind in kinds - set(known := get_args(To)):
        raise UsageError(f"--to takes {', '.join(known)}, not {kind!r}{near_match(kind, known)}")
    if output is None and (kinds or heatmap):
        flag = "--to writes files" if kinds else "--heatmap draws"
        raise UsageError(f"{flag}, so it needs -o OUT")
    return kinds | {"pictures"} if heatmap or not kinds else kinds


def small_frame(image: Prepared) -> bytes:
    """Return a JPEG of what the network saw, which the record keeps when the file is long gone."""
    levels = image.levels
    grey = (levels >> 8).astype(np.uint8) if levels.dtype == np.uint16 else levels
    size = scaled(image.size, min(1, _FRAME_SIDE / max(image.size)))
    return encode_image(scale_image(grey, size), ".jpg", quality=_FRAME_QUALITY)


@contextmanager
def open_saver(
    output: StrPath,
    to: Collection[To],
    classes: Sequence[str],
    source: Src,
    listed: Sequence[InputFile] | None,
    read: ReadOptions,
    run: RunOptions,
) -> Iterator[Saver]:
    """Hold a folder for a run, whose images are `listed` or else arrive one by one.

    A folder that has a record goes on with it, since its pictures and rows must stay as they are.

    Raises:
        InputError: Its record is damaged.
        OutputError: Names collide, or a file may not be replaced.
    """
    with open_folder(absolute(output), force=run.force) as folder:
        prelabels = Prelabels(folder, read.encoding, force=run.force) if "labelme" in to else None
        recorded = "record" in to or os.path.lexists(folder.root / RECORD_NAME)
        recorder = Recorder(folder.root) if recorded else None
        rows = RecordTable(folder, force=run.force) if recorder and "csv" in to else None
        tables: list[CsvTable | CocoResults] = []
        if "csv" in to and not recorder:
            tables.append(CsvTable(folder))
        if "coco" in to:
            tables.append(CocoResults(folder, source if listed else None, read, classes))
        draws = "pictures" in to
        saver = Saver(
            folder, classes, draws, prelabels, tables, recorder, rows, streamed=not listed
        )
        saver.begin([each for each in listed or () if not isinstance(each.known, Finding)])
        try:
            with closing(recorder) if recorder else nullcontext():
                yield saver
        except BaseException as error:
            # Being stopped is how a stream ends. Half of a listed source must not look whole.
            if not (listed or isinstance(error, OutputError)):
                saver.finish()
            raise
        saver.finish()


class Saver:
    """Writes the answers of one run; `open_saver` makes one.

    Attributes:
        recorder: The folder's record, if it has one. No picture is then ever replaced.
        table_faults: Why the CSV table is behind the record, if it is.
    """

    def __init__(
        self,
        folder: OutputFolder,
        classes: Sequence[str],
        draws: bool,
        prelabels: Prelabels | None,
        tables: Sequence[CsvTable | CocoResults],
        recorder: Recorder | None,
        rows: RecordTable | None,
        *,
        streamed: bool,
    ) -> None:
        self._folder, self._classes, self._streamed = folder, classes, streamed
        self._draws, self._prelabels, self._tables = draws, prelabels, tables
        self.recorder, self._rows = recorder, rows
        self.table_faults: list[Finding] = []
        # LabelMe would take a picture for the image of the label file beside it.
        apart = prelabels or any(map(is_prelabel, folder.records.values()))
        self._pictures = "pictures/" if apart else ""
        self._names = OutputNames()
        self._replaces = draws and not recorder
        self._tables_due = 0.0

    def begin(self, files: Sequence[InputFile]) -> None:
        """Check that the files of these images may be written, before any is."""
        root, head = self._folder.root, self._folder.head
        if self._replaces or self._prelabels:
            self._names.check((with_suffix(each.name, ""), each.path) for each in files)
        if self._prelabels:
            if any(os.path.realpath(root / f.name) == os.path.realpath(f.path) for f in files):
                advice = "give pre-labels a folder of their own"
                raise OutputError(f"{root} holds the images themselves; {advice}")
            classes = tuple(dict.fromkeys((*head.classes, *self._classes)))
            head = replace(head, format="labelme", classes=classes)
        names = [self._picture(each) for each in files] if self._replaces else []
        names += [name for table in self._tables for name in table.files()]
        self._claim(names, [each.path for each in files])
        self._folder.begin(head, ())

    def save(
        self,
        file: InputFile,
        image: LoadedImage,
        outcome: Outcome,
        heat: NDArray[np.float32] | None,
    ) -> Outcome:
        """Write an image's files, and return its outcome with them, or with why there are none."""
        faults = list(filter(None, [self._inside_output(file) or self._collision(file)]))
        if not faults:
            with _refusals(faults, file.path):
                if self._draws:
                    outcome = replace(outcome, picture=self._draw(file, image, outcome, heat))
            with _refusals(faults, file.path):
                if self._prelabels:
                    labels = self._prelabels.write(file, image, outcome.detections or [])
                    outcome = replace(outcome, labels=labels)
        return self._tabled(outcome, image, faults)

    def withdraw(self, file: InputFile, outcome: Outcome) -> Outcome:
        """Let no earlier answer stand in for an image that can no longer be read."""
        if fault := self._inside_output(file):
            return self._tabled(outcome, None, [fault])
        folder, picture = self._folder, self._picture(file)
        stale = self._prelabels.outdated(file) if self._prelabels else []
        ours = folder.unedited(picture) and folder.records[picture].role == "preview"
        if self._replaces and ours and not self._names.clash(with_suffix(file.name, ""), file.path):
            stale.append(picture)
        if stale:
            folder.claim(stale, [file.path])
            folder.begin(folder.head, stale)
        return self._tabled(outcome, None, [])

    def keep_frame(self, jpeg: bytes) -> str:
        """Store a `small_frame` under its own hash, and return its relative path."""
        digest = hashlib.sha256(jpeg).hexdigest()[:32]
        return self._keep([f"frames/{digest[:2]}/{digest}.jpg"], jpeg)

    def record(self, entries: Sequence[Entry]) -> None:
        """Put answers on the disk, if there is a record, or raise `OutputError`."""
        if self.recorder:
            self.recorder.append(entries)
        if self._rows:
            self.table_faults = self._rows.add(entries)

    def relative(self, path: Path) -> str:
        """Return the path of one of its files within the folder."""
        return path.relative_to(self._folder.root).as_posix()

    def finish(self) -> None:
        """Write the files that cover all images, and mark the folder as finished."""
        for table in self._tables:
            self._write_table(table)
        self._folder.finish()
        if self._rows and (faults := self._rows.add(())):
            errors = [replace(each, severity="error") for each in faults]
            raise OutputError("the CSV table lacks rows that the record has", errors)

    def _tabled(
        self, outcome: Outcome, image: LoadedImage | None, faults: list[Finding]
    ) -> Outcome:
        """Enter an outcome in the tables, which a stream rewrites now and then."""
        for table in self._tables:
            table.add(outcome, image.sample if image else None)
        if self._streamed and (start := monotonic()) >= self._tables_due:
            for table in self._tables:
                faults += self._try_table(table)
            self._tables_due = start + (monotonic() - start) / _TABLE_SHARE
        return replace(outcome, findings=(*outcome.findings, *faults))

    def _try_table(self, table: CsvTable | CocoResults) -> list[Finding]:
        """Rewrite a table. One that a spreadsheet holds or saved must not stop a line."""
        try:
            self._write_table(table)
        except OutputError as error:
            if error.__cause__ and not isinstance(error.__cause__, PermissionError):
                raise
            whole = finding("would-overwrite", self._folder.root, error.summary)
            fix = "Close the table, or move it away; it is then written again in full."
            return [replace(f, severity="warning", fix=fix) for f in error.findings or [whole]]
        return []

    def _write_table(self, table: CsvTable | CocoResults) -> None:
        files = table.files()
        self._claim(files, ())
        for name, data in files.items():
            self._folder.write(Record(name, "result"), data)

    def _draw(
        self,
        file: InputFile,
        image: LoadedImage,
        outcome: Outcome,
        heat: NDArray[np.float32] | None,
    ) -> Path:
        name, found = self._picture(file), outcome.detections or ()
        picture = draw_outcome(image.pixels, found, self._classes, outcome.assessment, heat)
        data, root = encode_image(picture, ".png"), self._folder.root
        if self.recorder:
            stem = f"{name.removesuffix('.png')}~{outcome.number}"
            later = (f"{stem}~{count}.png" for count in itertools.count(2))
            return root / self._keep(itertools.chain([name, f"{stem}.png"], later), data)
        self._claim([name], [file.path])
        self._folder.write(Record(name, "preview", input=input_name(file.path, root)), data)
        return root / name

    def _keep(self, names: Iterable[str], data: bytes) -> str:
        """Write a picture under the first name that is free or already holds it; return that."""
        folder = self._folder
        for name in names:
            path = folder.root / name
            if not os.path.lexists(path):
                break
            with suppress(OSError):
                if path.stat().st_size == len(data) and path.read_bytes() == data:
                    return name
        else:
            return name  # Its own name tells that it is damaged.
        folder.claim([name], ())
        if self._pictures:  # Beside pre-labels, only the manifest tells a picture from an image.
            folder.write(Record(name, "preview"), data)
            return name
        # The manifest is held in memory, and would grow with every part.
        folder.move(folder.staging.put(name, data), name)
        return name

    def _picture(self, file: InputFile) -> str:
        return self._pictures + with_suffix(file.name, ".png")

    def _collision(self, file: InputFile) -> Finding | None:
        """Return the fault if another image of this run gives files of the same name."""
        if not (self._replaces or self._prelabels):
            return None
        return self._names.take(with_suffix(file.name, ""), file.path)

    def _inside_output(self, file: InputFile) -> Finding | None:
        """Keep a stream's files away from its inputs, since the later ones are not yet known."""
        root = self._folder.root
        inside = Path(os.path.realpath(file.path.parent)).is_relative_to(os.path.realpath(root))
        if file.uploaded or not (self._streamed and inside and (self._draws or self._prelabels)):
            return None
        fault = finding("would-overwrite", file.path, f"it lies in the output folder {root}")
        return replace(fault, fix="Choose an output folder that holds none of the images.")

    def _claim(self, paths: Collection[str], inputs: Collection[Path]) -> None:
        root, records = self._folder.root, self._folder.records
        for path in paths:
            if path in records and records[path].role not in ("preview", "result"):
                raise OutputError(f"{root / path} belongs to a dataset; choose another folder")
        self._folder.claim(paths, inputs)


@contextmanager
def _refusals(faults: list[Finding], image: Path) -> Iterator[None]:
    """Collect a refusal that concerns one image alone. A failing disk still ends the run."""
    try:
        yield
    except FileError as error:
        faults.append(error.finding)
    except OutputError as error:
        if error.__cause__ and not is_held(error.__cause__):
            raise
        whole = finding("would-overwrite", image, error.summary)
        fix = "Close that file." if error.__cause__ else "Choose another output."
        faults += error.findings or [replace(whole, fix=fix)]
