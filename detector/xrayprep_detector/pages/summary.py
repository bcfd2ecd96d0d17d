"""The counts behind a shift's page. They are taken part by part, and the parts are not kept."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from xrayprep_detector.inspection.record import ImageEntry, RecordedPart, Settings

MAX_LISTED = 200
CELLS = 40
"""Along the longer side of a map."""

_MAX_BARS = 48
_BAR_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720)
_DAY_MINUTES = 24 * 60
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


@dataclass
class Run:
    """How often something came up, when it first and last did, and its latest wording."""

    first: datetime
    last: datetime
    text: str = ""
    count: int = 0

    def add(self, time: datetime, text: str = "") -> None:
        """Count it once more. Times need not come in order."""
        self.first, self.last = min(self.first, time), max(self.last, time)
        self.text, self.count = text, self.count + 1


@dataclass
class DefectMap:
    """Where the defects of one view lie.

    Attributes:
        name: Its reference picture, or else its place among a part's views.
        backdrop: The image of that view with the fewest defects.
        images: How many were counted.
        cells: The number of defects by column and row.
        breaking: Likewise, of those that break a limit.
    """

    name: str
    backdrop: ImageEntry
    images: int = 0
    cells: Counter[tuple[int, int]] = field(default_factory=Counter)
    breaking: Counter[tuple[int, int]] = field(default_factory=Counter)


class Bar(NamedTuple):
    """The parts of a stretch of time by verdict, and under `drift` those that came with drift."""

    start: datetime
    counts: Counter[str]

    @property
    def total(self) -> int:
        """The number of parts."""
        return self.counts.total() - self.counts["drift"]


class Summary:
    """What a shift's parts come to.

    Attributes:
        verdicts: The number of parts by verdict; `unjudged` if there were no limits.
        period: When the first and the last got its verdict.
        images: The number of their images.
        classes: The number of defects by class.
        breaches: The number of rejected parts by the zone and the limit that they break.
        doubts: The causes of undecided parts.
        drift: The reports of drift.
        settings: Each model, threshold and set of limits that was in force.
        held: The latest parts that were rejected or undecided.
    """

    def __init__(self) -> None:
        self.verdicts: Counter[str] = Counter()
        self.period: Run | None = None
        self.images = 0
        self.classes: Counter[str] = Counter()
        self.breaches: Counter[tuple[str | None, str]] = Counter()
        self.doubts: dict[str, Run] = {}
        self.drift: dict[str, Run] = {}
        self.settings: list[tuple[Settings, Run]] = []
        self.held: deque[RecordedPart] = deque(maxlen=MAX_LISTED)
        self._maps: dict[tuple[str, int | None, int | None], DefectMap] = {}
        self._minutes: dict[datetime, Counter[str]] = defaultdict(Counter)

    @property
    def reject_rate(self) -> float | None:
        """The share of rejects among the parts that passed or were rejected, if any did."""
        decided = self.verdicts["pass"] + self.verdicts["reject"]
        return self.verdicts["reject"] / decided if decided else None

    def add(self, part: RecordedPart) -> None:
        """Count a part."""
        verdict, drift = part.verdict or "unjudged", [d for i in part.images for d in i.drift]
        self.verdicts[verdict] += 1
        self.period = self.period or Run(part.time, part.time)
        self.period.add(part.time)
        minute = self._minutes[part.time.replace(second=0, microsecond=0)]
        minute.update([verdict, "drift"] if drift else [verdict])
        _note(self.drift, drift, part.time)
        if verdict == "reject":
            self.breaches.update({(b.zone, b.measure) for i in part.images for b in i.breaches})
        if verdict == "undecided":
            _note(self.doubts, _causes(part), part.time)
        if verdict in ("reject", "undecided"):
            self.held.append(part._replace(images=()))
        for place, image in enumerate(part.images, 1):
            self._add_image(image)
            # A spoilt frame says nothing about the part, and a lost one puts views out of place.
            if "undecided" not in (verdict, image.verdict):
                self._add_defects(image, image.view or f"View {place}")

    def _add_image(self, image: ImageEntry) -> None:
        self.images += 1
        settings = image.settings
        run = next((run for known, run in self.settings if known == settings), None)
        if run is None:
            self.settings.append((settings, run := Run(image.time, image.time)))
        run.add(image.time)

    def _add_defects(self, image: ImageEntry, view: str) -> None:
        if not (image.width and image.height):
            return
        chart = self._maps.setdefault((view, image.width, image.height), DefectMap(view, image))
        chart.images += 1
        if len(image.detections or ()) < len(chart.backdrop.detections or ()):
            chart.backdrop = image
        pitch = max(image.width, image.height) / CELLS
        breaking = {at for breach in image.breaches for at in breach.detections}
        for at, defect in enumerate(image.detections or ()):
            left, top, width, height = defect.bbox
            column, row = int((left + width / 2) / pitch), int((top + height / 2) / pitch)
            chart.cells[column, row] += 1
            if at in breaking:
                chart.breaking[column, row] += 1
            self.classes[defect.label] += 1

    def maps(self) -> list[DefectMap]:
        """Return the maps of the views that have defects, those with the most first."""
        charts = (each for each in self._maps.values() if each.cells)
        return sorted(charts, key=lambda each: -each.cells.total())

    def bars(self) -> tuple[int, list[Bar]]:
        """Return a bar's length in minutes, and the bars from the first part to the last."""
        first, last = min(self._minutes), max(self._minutes)
        least = ((last - first) / timedelta(minutes=1) + 1) / _MAX_BARS
        days = _DAY_MINUTES * math.ceil(least / _DAY_MINUTES)
        minutes = next((each for each in _BAR_MINUTES if each >= least), days)
        step = timedelta(minutes=minutes)
        start = first - (first - first.replace(hour=0, minute=0)) % step
        bars = [Bar(start + at * step, Counter()) for at in range((last - start) // step + 1)]
        for minute, counts in self._minutes.items():
            bars[(minute - start) // step].counts.update(counts)
        return minutes, bars


def _causes(part: RecordedPart) -> list[str]:
    """Return why a part is undecided, without its files' names."""
    own = [each.reasons[0] for each in part.images if each.verdict == "undecided" and each.reasons]
    return own or list(part.reasons[:1])


def _note(runs: dict[str, Run], texts: list[str], time: datetime) -> None:
    """Count each text once. Texts that differ only in their numbers are the same."""
    for kind, text in {_NUMBER.sub("", each): each for each in texts}.items():
        runs.setdefault(kind, Run(time, time)).add(time, text)
