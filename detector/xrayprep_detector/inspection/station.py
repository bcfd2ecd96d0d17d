"""A station: the one way from an image to its recorded answer, for `detect` and `serve` alike."""

from __future__ import annotations

import dataclasses
import hashlib
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from xrayprep.errors import FileError
from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions, Src
from xrayprep.images import decode_image, encode_image
from xrayprep.store import RunOptions, suits_windows
from xrayprep.text import StrPath
from xrayprep_detector.backends.engine import Engine, Heatmap
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.images import LoadedImage, load_image
from xrayprep_detector.inference.results import DetectionList, snapshot
from xrayprep_detector.inspection.acceptance import Limits, Verdict
from xrayprep_detector.inspection.checks import as_spoilt, examined
from xrayprep_detector.inspection.history import (
    Drift,
    RecentFrames,
    RecentGrain,
    RecentPictures,
    picture_hash,
)
from xrayprep_detector.inspection.inputs import InputFile
from xrayprep_detector.inspection.judging import judge_image, with_doubts
from xrayprep_detector.inspection.measuring import Scale
from xrayprep_detector.inspection.outcome import Outcome, PartOutcome
from xrayprep_detector.inspection.parts import OpenPart, Parts
from xrayprep_detector.inspection.record import (
    FORMAT_VERSION,
    Entry,
    ImageEntry,
    PartEntry,
    RecordedPart,
    Recorder,
)
from xrayprep_detector.inspection.saving import Saver, To, kinds_to_write, open_saver, small_frame
from xrayprep_detector.inspection.settings import settings_of
from xrayprep_detector.inspection.spoilt import GHOST, UNWRITTEN, Comparison

_LONGEST_NAME = 100


class Upload(NamedTuple):
    """An image file's bytes, and its name, which is only ever taken as text."""

    name: str
    data: bytes


class Arrival(NamedTuple):
    """A file as `Station.load` leaves it: ready for the network, or with what is wrong with it."""

    file: InputFile
    image: LoadedImage | Finding
    component: str | None = None
    sha256: str | None = None
    pixels: str | None = None
    frame: bytes | None = None
    comparison: Comparison | None = None


class Inspected(NamedTuple):
    """An image that the network has seen, and whose answer is not yet given."""

    arrival: Arrival
    outcome: Outcome
    heat: NDArray[np.float32] | None = None


@contextmanager
def open_station(
    model: Detector | StrPath,
    output: StrPath | None = None,
    *,
    to: To | Collection[To] = (),
    threshold: float | None = None,
    scale: Scale | None = None,
    limits: Limits | None = None,
    parts: Parts | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Iterator[Station]:
    """Open a station that is given whole parts. The arguments are those of `detect`.

    Example:
        `with open_station("wheel.onnx", "shift") as station: station.inspect_part(uploads)`

    Raises:
        InputError: The record in `output` is damaged.
        OutputError: The folder cannot be written.
        UsageError: Files were asked for without `output`, or a limit names an unknown class.
    """
    kinds = kinds_to_write(to, output, None)
    station = Station(model, threshold, scale, limits, parts or Parts(), None, read)
    with station.writing(output, kinds, run or RunOptions()):
        yield station


class Station:
    """A model with its limits and its record; `open_station` makes one.

    Attributes:
        detector: The model.
        settings: Our version, the model's hash, the threshold, limits and options, as recorded.
        parts: How images are gathered, if they are.
        saver: What writes its files, if it has a folder.
    """

    def __init__(
        self,
        model: Detector | StrPath,
        threshold: float | None,
        scale: Scale | None,
        limits: Limits | None,
        parts: Parts | None,
        heatmap: Heatmap | None,
        read: ReadOptions | None,
    ) -> None:
        loaded = model if isinstance(model, Detector) else Detector.load(model)
        self.detector = dataclasses.replace(loaded, engine=cast(Engine, _InTurn(loaded.engine)))
        self.parts = parts
        self.saver: Saver | None = None
        self._limits = Limits() if parts and limits is None else limits
        if self._limits is not None:
            self._limits.check_classes(self.detector.card.classes)
        self._scale, self._heatmap, self._read = scale or Scale(), heatmap, read or ReadOptions()
        self.settings = settings_of(loaded, threshold, self._scale, self._limits, parts, self._read)
        self._answering = threading.Lock()
        self._drift, self._recent, self._grain = Drift(), RecentFrames(), RecentGrain()
        self._views = (parts and parts.views) or 1
        self._pictures = RecentPictures(self._views)
        self._number = 0

    @property
    def drift(self) -> tuple[str, ...]:
        """How the latest frames have moved away from the training frames, if they have."""
        return self._drift.report

    def warm_up(self) -> None:
        """Pay for imports and compiling now, so that the first part takes no longer than others."""
        width, height = self.detector.card.preprocessing.canvas
        noise = np.random.default_rng(0).integers(4096, size=(height, width), dtype=np.uint16)
        pixels = decode_image(encode_image(noise, ".tif"), "noise", grey=True).pixels
        self.detector.detect(pixels)
        if self._heatmap:
            self.detector.heatmap(self.detector.prepare(pixels), kind=self._heatmap)
        training = self.detector.card.training
        if reference := training.raw_frames or training.enhanced_frames:
            reference.fits(reference.frames[0])
            _ = reference.drift_limits

    def inspect_part(
        self, images: Sequence[Upload | StrPath], name: str | None = None
    ) -> PartOutcome:
        """Inspect all the views of one part, record the answer, and return it.

        Several threads may call this at once. An image that cannot be read is an undecided view.

        Args:
            images: Paths, or files that came as bytes.
            name: The part; by default what the images' names or DICONDE tags say.

        Raises:
            OutputError: The answer could not be recorded, and so there is none.
        """
        views = [self.inspect(self.load(_input_file(each))) for each in images]
        stated = [each.outcome.part for each in views]
        labels = [each.outcome.sent or str(each.outcome.path) for each in views]
        doubts = (self.parts or Parts()).mix_ups(stated, name)
        part = OpenPart(next(filter(None, [name, *stated, *labels]), ""), doubts=doubts)
        with self.answering() as lines:
            outcomes = []
            for view in views:
                outcome, entry = self.enter(view, part.name, lines)
                outcomes.append(outcome)
                part.images.append(entry)
            answer = self.close_part(part, lines, by_path=False)
        if outcomes:
            outcomes[-1] = self.with_table_faults(outcomes[-1])
        last = lines[-1]
        stated_part = last.part, last.number, last.time, last.verdict, last.reasons
        recorded = RecordedPart(*stated_part, tuple(part.images))
        return replace(answer, images=tuple(outcomes), recorded=recorded)

    @contextmanager
    def writing(
        self,
        output: StrPath | None,
        kinds: Collection[To],
        run: RunOptions,
        source: Src = (),
        listed: Sequence[InputFile] | None = None,
    ) -> Iterator[None]:
        """Hold a folder, if there is one. It gets a record of verdicts, and of any stream."""
        if self._limits is not None or not listed:
            kinds = {*kinds, "record"}
        classes = self.detector.card.classes
        with (
            nullcontext()
            if output is None
            else open_saver(output, kinds, classes, source, listed, self._read, run)
        ) as self.saver:
            if recorder := self._recorder:
                self._number = recorder.last
                self._pictures = RecentPictures(self._views, () if listed else recorder.latest)
            yield

    def load(self, file: InputFile) -> Arrival:
        """Read, prepare and check a file, on any thread."""
        card, component, sha256 = self.detector.card, None, None
        try:
            data = file.contents(self._read)
            sha256 = hashlib.sha256(data).hexdigest() if self._recorder or file.stamp else None
            sample = file.sample(self._read, data)
            component = sample.header.component
            image = load_image(sample, card.preprocessing, None, training=card.training, data=data)
            image, comparison = examined(image, card)
        except FileError as error:
            return Arrival(file, error.finding, component, sha256)
        compared = self._limits is not None or file.stamp
        pixels = picture_hash(image.pixels) if compared else None
        frame = small_frame(image.prepared) if self._recorder else None
        return Arrival(file, image, component, sha256, pixels, frame, comparison)

    def beside_recent(self, arrival: Arrival) -> Arrival:
        """Return an image with a doubt if it has rows of one that was lately inspected."""
        image = arrival.image
        if (
            isinstance(image, Finding)
            or image.doubts
            or not self._recent.is_partly_old(image.pixels)
        ):
            return arrival
        return arrival._replace(image=as_spoilt(image, UNWRITTEN))

    def inspect(self, arrival: Arrival) -> Inspected:
        """Find, measure and judge an image's defects, on any thread."""
        arrival = self.beside_recent(arrival)
        file, image, heat = arrival.file, arrival.image, None
        detector, threshold, limits = self.detector, self.settings.threshold, self._limits
        if isinstance(image, Finding):
            verdict = None if limits is None else Verdict("undecided", (image.message,))
            outcome = Outcome(file.path, None, image.message, None, verdict, findings=(image,))
        else:
            if self._grain.add(image.pixels) and not image.doubts:
                arrival = arrival._replace(image=(image := as_spoilt(image, GHOST)))
            if not image.doubts:
                self._recent.add(image.pixels)
                if arrival.comparison:
                    frame, reference = arrival.comparison
                    self._drift.add(reference.offsets(frame), reference.drift_limits)
            [found] = detector.find_by_class([image.prepared], threshold=threshold)
            if self._heatmap:
                heat = detector.heatmap(image.prepared, threshold=threshold, kind=self._heatmap)
            outcome = judge_image(
                image, found, detector, threshold=threshold, scale=self._scale, limits=limits
            )
            if file.uploaded:  # There is no file to read again.
                shown = (lambda: image.pixels) if arrival.frame else snapshot(image.prepared)
                kept = DetectionList(outcome.detections or (), detector.card.classes, shown)
                outcome = replace(outcome, detections=kept)
        name = file.sent if file.uploaded and file.sent else file.name
        part = (self.parts or Parts()).name_of(name, arrival.component)
        outcome = replace(outcome, sent=file.sent, part=part, drift=self.drift)
        return Inspected(arrival, outcome, heat)

    @contextmanager
    def answering(self) -> Iterator[list[Entry]]:
        """Yield a list for `enter` and `close_part` to fill, and then record all of it or none."""
        lines: list[Entry] = []
        with self._answering:
            try:
                yield lines
                if self.saver and lines:
                    self.saver.record(lines)
            finally:
                if self._recorder:
                    self._number = self._recorder.last

    def enter(
        self, view: Inspected, part: str | None, lines: list[Entry]
    ) -> tuple[Outcome, ImageEntry]:
        """Write an image's files and add its line, as a view of `part` or else by itself."""
        arrival, outcome, heat = view
        file, image, frame = arrival.file, arrival.image, None
        name = part or outcome.part or file.name
        path = file.sent if file.uploaded and file.sent else str(file.path)
        frozen = arrival.pixels and self._pictures.add(arrival.pixels, name, path)
        if frozen and isinstance(image, LoadedImage) and not image.doubts:
            outcome = with_doubts(outcome, as_spoilt(image, frozen))
        head = self._head(name, outcome.verdict)
        outcome = replace(outcome, part=part or outcome.part, gathered=part is not None)
        if self._recorder:
            outcome = replace(outcome, number=head["number"])
        if self.saver and isinstance(image, Finding):
            outcome = self.saver.withdraw(file, outcome)
        elif self.saver and isinstance(image, LoadedImage):
            frame = self.saver.keep_frame(arrival.frame) if arrival.frame else None
            outcome = self.saver.save(file, image, outcome, heat)
        size = image.prepared.original if isinstance(image, LoadedImage) else (None, None)
        correction = image.sample.header.correction if isinstance(image, LoadedImage) else None
        placed, picture = outcome.assessment, outcome.picture
        entry = ImageEntry(
            **head,
            gathered=outcome.gathered,
            path=path,
            sha256=arrival.sha256,
            pixels=arrival.pixels,
            stamp=file.stamp,
            calibration=correction.digest if correction else None,
            width=size[0],
            height=size[1],
            detections=None if outcome.detections is None else tuple(outcome.detections),
            error=outcome.error,
            pixel_size=outcome.pixel_size,
            view=placed.view if placed else None,
            zones=tuple(placed.zones) if placed else (),
            breaches=tuple(placed.breaches) if placed else (),
            drift=outcome.drift,
            frame=frame,
            picture=self.saver.relative(picture) if self.saver and picture else None,
        )
        lines.append(entry)
        return outcome, entry

    def close_part(self, part: OpenPart, lines: list[Entry], *, by_path: bool) -> PartOutcome:
        """Give a part its verdict, and add its line. With `by_path`, one path is one view."""
        required = self._limits.view_names if self._limits is not None else ()
        verdict = part.verdict(self.parts.views if self.parts else None, by_path, required)
        numbers = tuple(each.number for each in part.images)
        lines.append(entry := PartEntry(**self._head(part.name, verdict), images=numbers))
        paths = tuple(each.path for each in part.images)
        return PartOutcome(part.name, verdict, paths, entry.number if self._recorder else None)

    def with_table_faults(self, outcome: Outcome) -> Outcome:
        """Return an outcome with a warning if the CSV table has fallen behind the record."""
        faults = self.saver.table_faults if self.saver else ()
        return replace(outcome, findings=(*outcome.findings, *faults))

    @property
    def _recorder(self) -> Recorder | None:
        return self.saver.recorder if self.saver else None

    def _head(self, part: str, verdict: Verdict | None) -> dict[str, Any]:
        """Return what the next line has, whichever its kind."""
        self._number += 1
        return asdict(self.settings) | {
            "version": FORMAT_VERSION,
            "number": self._number,
            "time": datetime.now().astimezone(),
            "part": part,
            "verdict": verdict and verdict.result,
            "reasons": verdict.reasons if verdict else (),
        }


class _InTurn:
    """An engine that runs for one thread at a time, while the others work before and after it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if not callable(member := getattr(self._engine, name)):
            return member

        def in_turn(*arguments: Any) -> Any:
            with self._lock:
                return member(*arguments)

        return in_turn


def _input_file(image: Upload | StrPath) -> InputFile:
    if not isinstance(image, Upload):
        path = Path(image).absolute()
        return InputFile(path, path.name)
    # Files are named after it, so only the harmless part of a client's name is kept.
    last = re.split(r"[/\\]", image.name)[-1][-_LONGEST_NAME:]
    name = re.sub(r"[^\w.-]", "_", last, flags=re.ASCII).strip(".") or "image"
    name = name if suits_windows(name) else f"_{name}"
    return InputFile(Path(name), name, sent=image.name or name, data=image.data, uploaded=True)
