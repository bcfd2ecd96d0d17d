"""`detect`: running a model over many images, one answer at a time."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, cast, overload

from xrayprep.dataset import Dataset
from xrayprep.errors import FileError, UsageError
from xrayprep.formats import ReadOptions, Src
from xrayprep.parallel import map_ordered
from xrayprep.store import RunOptions, check_apart
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Heatmap
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inspection.acceptance import Limits
from xrayprep_detector.inspection.inputs import InputFile, list_inputs, stream_inputs, with_pauses
from xrayprep_detector.inspection.measuring import Scale
from xrayprep_detector.inspection.outcome import Outcome, PartOutcome
from xrayprep_detector.inspection.parts import Gatherer, OpenPart, Parts
from xrayprep_detector.inspection.record import read_record
from xrayprep_detector.inspection.saving import To, kinds_to_write
from xrayprep_detector.inspection.station import Arrival, Inspected, Station
from xrayprep_detector.inspection.watching import HotFolder, Watcher

_MAX_DECODERS = 4
"""By default. They feed one network, and each holds an image in memory."""


@overload
def detect(
    source: Src | HotFolder,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    parts: None = None,
    **options: Any,
) -> Generator[Outcome, None, None]: ...
@overload
def detect(
    source: Src | HotFolder,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    parts: Parts | None,
    **options: Any,
) -> Generator[Outcome | PartOutcome, None, None]: ...
def detect(  # type: ignore[misc]
    source: Src | HotFolder,
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    to: To | Collection[To] = (),
    threshold: float | None = None,
    scale: Scale | None = None,
    limits: Limits | None = None,
    parts: Parts | None = None,
    heatmap: Heatmap | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Generator[Outcome | PartOutcome, None, None]:
    """Yield an outcome for every image, while the next ones are decoded. A bad one stops nothing.

    Args:
        source: An image, a folder, a list of paths, or a label file that names images; these are
            answered in the order of their paths. Or an iterator of paths, which is drawn on from
            another thread once the model is warm; each is answered without waiting for the next.
            Or a `HotFolder`, of which the files that the record in `output` has are passed over.
        model: A detector, or a model's path.
        output: A folder for the files that `to` names. With verdicts or a stream, it also gets
            the record, and each answer is on the disk before it is yielded.
        to: `pictures` (the default), `labelme`, `coco`, `csv` or `record`, or several of them.
        threshold: The lowest score to report; by default the model's own.
        scale: The pixel size, if it is not only to be read from DICOM files.
        limits: Give each image a verdict; with `Limits()`, any defect rejects it.
        parts: Gather the images into parts, and yield a `PartOutcome` after each one's last view.
        heatmap: Lay a Grad-CAM map of this kind over each picture.
        read: How to read the source.
        run: Workers, progress, and whether files that are not ours may be replaced.

    Raises:
        InputError: There is no image, or the record in `output` is damaged.
        OutputError: Names would collide, or files that are not ours be replaced.
        UsageError: Files were asked for without `output`, or a limit names an unknown class.
    """
    kinds = kinds_to_write(to, output, heatmap)
    run, read = run or RunOptions(), read or ReadOptions()
    station = Station(model, threshold, scale, limits, parts, heatmap, read)
    if output is not None:
        check_apart(source.path if isinstance(source, HotFolder) else source, output)
    if isinstance(source, HotFolder) and parts and not parts.views:
        raise UsageError("a watched folder has no end, so say with --views when a part is complete")

    # 1. List the images, unless they arrive one by one.
    whole = source if isinstance(source, str | os.PathLike | Dataset | Collection) else None
    listed = None if whole is None else list_inputs(whole, read)
    # A model that cannot draw heat maps is to say so before anything is written or promised.
    if heatmap or not listed:
        station.warm_up()

    with station.writing(output, kinds, run, whole or (), listed):
        line = _Line(station, listed, read)
        yield from line.resume()
        # 2. Read, prepare and check each one, on other threads and a little ahead.
        decoders = run.workers or min(run.runner.count, _MAX_DECODERS)
        with closing(_arrivals(station, source, listed, read, decoders)) as arrivals:
            for done, arrival in enumerate(arrivals, 1):
                yield from line.give_up_overdue()
                # 3. Find, measure and judge its defects. 4. Write its files, and only then answer.
                if arrival:
                    yield from line.answer(station.inspect(arrival))
                if run.progress and listed:
                    run.progress("detect", done, len(listed))
        yield from line.finish()


def _arrivals(
    station: Station,
    source: Src | HotFolder,
    listed: Sequence[InputFile] | None,
    read: ReadOptions,
    decoders: int,
) -> Generator[Arrival | None, None, None]:
    """Yield each image, loaded, and perhaps None now and then while a stream is idle."""
    if isinstance(source, HotFolder):
        recorder = station.saver and station.saver.recorder
        record = read_record(recorder.path) if recorder and recorder.last else ()
        return Watcher(source, read, station, record).arrivals(decoders)
    files: Iterable[InputFile | None] = listed or ()
    if not listed:
        stream = stream_inputs(cast("Iterable[StrPath]", source), read)
        # On Windows, Ctrl-C does not end a wait for a lock, so the caller must wake now and then.
        wakes = (station.parts and station.parts.views) or sys.platform == "win32"
        files = with_pauses(stream) if wakes else stream
    return map_ordered(
        lambda file: station.load(file) if file else None, files, workers=decoders, stream=True
    )


class _Line:
    """Gives each image's answer, and its part's when no further view is to come."""

    def __init__(
        self, station: Station, listed: Sequence[InputFile] | None, read: ReadOptions
    ) -> None:
        self._station, self._listed = station, bool(listed)
        self._parts = station.parts or Parts()
        self._gatherer = Gatherer(self._parts)
        # A list shows where a part ends, so a view too many is seen before the verdict.
        self._to_come = Counter(
            self._listed_part(each, read) for each in (station.parts and listed) or ()
        )

    def resume(self) -> Iterator[PartOutcome]:
        """Take up the parts that a stopped station left open, or close those that cannot go on."""
        saver, parts = self._station.saver, self._parts
        for image in saver.recorder.waiting.values() if saver and saver.recorder else ():
            self._gatherer.add(image)
        goes_on = self._station.parts and not self._listed
        for part in self._gatherer.waiting():
            age = (datetime.now(UTC) - part.images[-1].time).total_seconds()
            # Much later, its name may be another part's. A list brings all its views again.
            if not (goes_on and age <= parts.wait):
                part.doubts.append("the station was stopped before it had a verdict")
            if part.doubts or self._gatherer.is_complete(part):
                answer = self._close(part)
                yield from [answer] if goes_on else []

    def answer(self, view: Inspected) -> list[Outcome | PartOutcome]:
        """Record an image, with its part if that is now complete, and return their answers."""
        station, name = self._station, view.outcome.part
        closed: list[PartOutcome] = []
        with station.answering() as lines:
            own = (name or view.arrival.file.name) if station.parts else None
            outcome, entry = station.enter(view, own, lines)
            if own is not None:
                part = self._gatherer.add(entry) if name else self._alone(OpenPart(own, [entry]))
                if not name or self._is_last(part):
                    part = self._gatherer.take(part) if name else part
                    closed.append(station.close_part(part, lines, by_path=self._parts.by_name))
        return [station.with_table_faults(outcome), *closed]

    def give_up_overdue(self) -> Iterator[PartOutcome]:
        """Close the parts of a stream whose next view has not come in time."""
        while not self._listed and (part := self._gatherer.overdue()):
            yield self._close(part)

    def finish(self) -> Iterator[PartOutcome]:
        """Close every open part, at the end of the input."""
        return map(self._close, self._gatherer.waiting())

    def _close(self, part: OpenPart) -> PartOutcome:
        with self._station.answering() as lines:
            taken = self._gatherer.take(part)
            return self._station.close_part(taken, lines, by_path=self._parts.by_name)

    def _alone(self, part: OpenPart) -> OpenPart:
        """Return the part of an image that names none, which may be another part's view."""
        if self._parts.group_by != "none" and self._parts.views != 1:
            part.doubts.append(self._parts.why_nameless())
        return part

    def _is_last(self, part: OpenPart) -> bool:
        if not self._listed:
            return self._gatherer.is_complete(part)
        self._to_come[part.name] -= 1
        return self._to_come[part.name] == 0

    def _listed_part(self, file: InputFile, read: ReadOptions) -> str | None:
        try:
            component = None if self._parts.by_name else file.sample(read).header.component
        except FileError:
            return None
        return self._parts.name_of(file.name, component)
