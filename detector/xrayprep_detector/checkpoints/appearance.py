"""What a frame looks like, in a few numbers, and how far that is from the training frames."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from xrayprep.images import Pixels
from xrayprep_detector.checkpoints.flaws import FAINTEST, Flaws, floats, measure_flaws, percentiles

_LINES = 96
"""About how many rows, and columns, are read at full resolution."""
_SAMPLED = 16_000
"""About how many of their pixels give the levels, the noise and the sharpness."""
_THUMBNAIL = 128


class Appearance(NamedTuple):
    """Measures that change little with a part's pose. All but the shares are base-2 logarithms.

    Attributes:
        long_side: In pixels.
        short_side: In pixels.
        level: The level of its bright areas.
        contrast: The range of its levels, over `level`.
        burnt: The share of pixels at the highest level.
        black: The share of pixels at the lowest level.
        repeated: The share of rows or columns that are of one level, or the same as the last.
        seam: The greatest step between two whole rows or columns, over that of their neighbours.
        noise: The usual difference between neighbouring pixels, over the range.
        sharpness: The steepest steps over one pixel, over those over four, along the worse axis.
        fine: The strength of fine structure, over the range.
        medium: Likewise, of structure four times as large.
        coarse: Likewise, of structure sixteen times as large.
        shadows: The lower quartile of its levels, as a share of the range.
        middle: Likewise, the median.
        lights: Likewise, the upper quartile.
        grain: The noise in its brighter half, over that in its darker half.
        skew: From -1 to 1, whether its strongest details are dark or bright.
        flaws: Further measures, each for one kind of fault.
    """

    long_side: float
    short_side: float
    level: float
    contrast: float
    burnt: float
    black: float
    repeated: float
    seam: float
    noise: float
    sharpness: float
    fine: float
    medium: float
    coarse: float
    shadows: float
    middle: float
    lights: float
    grain: float
    skew: float
    flaws: Flaws | None = None

    @property
    def measures(self) -> tuple[float, ...]:
        """All but its `flaws`."""
        return self[:-1]

    def inverted(self) -> Appearance:
        """Return the appearance of the frame's negative, over the same range of levels."""
        return self._replace(
            burnt=self.black,
            black=self.burnt,
            shadows=1 - self.lights,
            middle=1 - self.middle,
            lights=1 - self.shadows,
            grain=-self.grain,
            skew=-self.skew,
        )


_TOLERANCE = np.array(
    Appearance(
        long_side=0.2,
        short_side=0.2,
        level=0.4,
        contrast=0.3,
        burnt=0.03,
        black=0.03,
        repeated=0.02,
        seam=0.6,
        noise=0.4,
        sharpness=0.1,
        fine=0.2,
        medium=0.2,
        coarse=0.2,
        shadows=0.08,
        middle=0.08,
        lights=0.08,
        grain=0.2,
        skew=0.1,
    ).measures
)
"""Differences that mean nothing, however alike the training frames were."""
_MARGIN = 2
"""Over the root of the number of frames, the share of a measure's range that is added to it."""
_FURTHER = 1.3
"""How much further from the training frames a frame may be than they are from each other."""
_FEW = 10
"""Over the root of the number of frames, the distance that is allowed on top of that."""
_CLOSER = 0.7
"""The share of a frame's distance under which that of its negative shows it to be inverted."""
_CLEARLY = 0.5
"""And the least by which it must be closer."""
_BURNT = _PATTERN = Appearance._fields.index("burnt")

_ANY = math.inf
_FLAW_TOLERANCE = np.array(
    [
        Flaws(
            0.35, _ANY, white=0.3, patchy=1, edge=0.15, comb=0.3, floor=0.7, stuck=_ANY, crisp=0.05
        ),
        Flaws(
            0.35,
            0.15,
            white=_ANY,
            patchy=_ANY,
            edge=_ANY,
            comb=0.3,
            floor=_ANY,
            stuck=0.008,
            crisp=_ANY,
        ),
    ]
)
"""How far below, and above, those of the most similar training frames a flaw's measure may be."""
_NEIGHBOURS = 16

DRIFTING = "level", "contrast", "noise", "sharpness"
"""The measures that an ageing tube or detector moves."""
DRIFT_FRAMES = 20
"""Drift is the mean of so many frames."""
_DRIFTING = [Appearance._fields.index(each) for each in DRIFTING]
_SHAPE = [
    Appearance._fields.index(each)
    for each in ("long_side", "short_side", "medium", "coarse", "shadows", "middle", "lights")
]
_DRIFT_SHARE = 0.25
"""Of a measure's tolerance, so that drift shows well before a frame is out of range."""


def measure(pixels: Pixels) -> Appearance:
    """Return the appearance of a grey frame of any type, from a bounded sample of its pixels."""
    if min(pixels.shape) < 8:
        pixels = np.pad(pixels, (0, 8), "edge")
    # An odd step meets both fields of an interlaced frame.
    rows, columns = (floats(each[:: len(each) // _LINES | 1]) for each in (pixels, pixels.T))
    low, *quartiles, high = percentiles(_runs(rows, 1)[0], 1, 25, 50, 75, 99)
    span = high - low or float(np.ptp(rows)) or 1.0
    level = max(abs(low), abs(high)) or 1.0

    def log(amount: float | np.floating) -> float:
        return math.log2(float(amount) / span + FAINTEST)

    def steepest(lines: NDArray[np.float32], step: int) -> float:
        run = _runs(lines, step + 1)
        return log(*percentiles(abs(run[step] - run[0]), 99))

    # Clipped areas have no noise, and say nothing of the rest.
    (left, centres, right), least, most = _runs(rows, 3), rows.min(), rows.max()
    burnt, black = rows == most, rows == least
    exposed = (centres > least) & (centres < most)
    ripple, centres = abs(left + right - 2 * centres)[exposed], centres[exposed]
    brighter = centres > (percentiles(centres, 50)[0] if centres.size else 0)
    reduced = _reduced(pixels)
    small = cv2.resize(reduced, (_THUMBNAIL, _THUMBNAIL), interpolation=cv2.INTER_AREA)
    blurred = [small, *(cv2.blur(small, (side, side)) for side in (3, 11, 43))]
    bands = [(finer - coarser) / span for finer, coarser in itertools.pairwise(blurred)]
    cubes = bands[1] * bands[1] * bands[1]
    fine, medium, coarse = (log(abs(band).mean() * span) for band in bands)
    shadows, middle, lights = ((each - low) / span for each in quartiles)
    return Appearance(
        math.log2(max(pixels.shape)),
        math.log2(min(pixels.shape)),
        math.log2(level),
        math.log2(span / level),
        float(burnt.mean()),
        float(black.mean()),
        max(_repeated(rows), _repeated(columns)),
        max(_seam(rows, span), _seam(columns, span)),
        log(_usual(ripple)),
        min(steepest(each, 1) - steepest(each, 4) for each in (rows, columns)),
        fine,
        medium,
        coarse,
        shadows,
        middle,
        lights,
        log(_usual(ripple[brighter])) - log(_usual(ripple[~brighter])),
        float(cubes.sum() / (abs(cubes).sum() or 1)),
        measure_flaws(pixels, reduced, span),
    )


def _runs(lines: NDArray[np.float32], length: int) -> list[NDArray[np.float32]]:
    """Return a sample of runs of neighbouring pixels: their first, their second, and so on."""
    step = lines.size // _SAMPLED | 1
    return [lines[:, at : lines.shape[1] - length + at + 1 : step] for at in range(length)]


def _reduced(pixels: Pixels) -> NDArray[np.float32]:
    """Return a frame at about twice a thumbnail's size. A few pixels in each of its are plenty."""
    step = max(1, min(pixels.shape) // (4 * _THUMBNAIL))
    values = floats(pixels[::step, ::step])
    factor = max(1, round(min(values.shape) / (2 * _THUMBNAIL)))
    size = values.shape[1] // factor, values.shape[0] // factor
    return np.asarray(cv2.resize(values, size, interpolation=cv2.INTER_AREA), np.float32)


def _usual(sizes: NDArray[np.float32]) -> float:
    """Return the mean of the smaller three quarters: no edges, and no jumps as a median has."""
    count = len(sizes) * 3 // 4
    return float(np.partition(sizes, count)[:count].mean()) if count else 0.0


def _repeated(lines: NDArray[np.float32]) -> float:
    """Return the share of places along the lines at which all are equal, or as at the last."""
    return float(((lines == lines[0]).all(0)[1:] | (np.diff(lines) == 0).all(0)).mean())


def _seam(lines: NDArray[np.float32], span: float) -> float:
    """Return how far the greatest step across all lines stands out. A real edge is not so sharp."""
    steps = abs(np.diff(lines)).mean(0) + span * FAINTEST
    around = np.maximum(steps[:-4], steps[4:])
    return math.log2((steps[2:-2] / around).max())


def _rounded(frame: Appearance) -> Appearance:
    flaws = frame.flaws and Flaws(*np.round(frame.flaws, 3).tolist())
    return Appearance._make([*np.round(frame.measures, 3).tolist(), flaws])


class Reference(msgspec.Struct, frozen=True, dict=True):
    """The appearance of a model's training frames, each by itself, since they may be of many kinds.

    Attributes:
        frames: One row of measures for each.
    """

    frames: tuple[Appearance, ...]

    @classmethod
    def of(cls, frames: Sequence[Appearance]) -> Reference:
        """Return the reference for these frames, rounded to keep a model's header short."""
        return cls(tuple(map(_rounded, frames)))

    def __repr__(self) -> str:
        return f"<Reference of {len(self.frames)} frames>"

    def outside(self, frame: Appearance) -> set[str]:
        """Return the name of each measure that is out of range, as in `noise high`."""
        least, most = self._table.min(0), self._table.max(0)
        margin = _TOLERANCE + (most - least) * _MARGIN / math.sqrt(len(self.frames))
        sides = np.array([least - margin > frame.measures, most + margin < frame.measures])
        names = _named(frame._fields, sides)
        if frame.flaws and self._flaws is not None:
            alike = np.argsort(self._distances(frame))[:_NEIGHBOURS]
            beyond = _beyond(np.array(frame.flaws), self._flaws[alike]) > self._flaw_margins
            names |= _named(Flaws._fields, beyond)
            # Some views may show much bare beam, but what is burnt out in the others hides defects.
            if frame.burnt > self._table[alike, _BURNT].max() + self._burnt_margin:
                names.add("burnt high")
        return names

    def offsets(self, frame: Appearance) -> NDArray[np.float64]:
        """Return how a frame's `DRIFTING` measures differ from those of frames of like shape."""
        return self._offsets(frame, slice(_NEIGHBOURS))

    @cached_property
    def drift_limits(self) -> NDArray[np.float64]:
        """The mean `offsets` beyond which frames have drifted: more than any run of its own has."""
        own = np.array([self._offsets(each, self._others) for each in self.frames])
        runs = sliding_window_view(own, min(len(own), DRIFT_FRAMES), axis=0).mean(2)
        # Few frames make few runs, and their own mean is uncertain too.
        chance = 3 * own.std(0) * math.sqrt(1 / DRIFT_FRAMES + 1 / len(own))
        return np.asarray(
            np.maximum(abs(runs).max(0), chance) + _DRIFT_SHARE * _TOLERANCE[_DRIFTING]
        )

    def distance(self, frame: Appearance) -> float:
        """Return how far the most similar training frame is; beyond 1, none is like it."""
        return float(self._distances(frame).min()) / self._reach

    def is_inverted(self, frame: Appearance) -> bool:
        """Return whether a frame's negative is clearly more like the training frames than it is."""
        # A negative's range of levels depends on what it was subtracted from.
        own, negative = (
            float(self._distances(each, slice(_PATTERN, None)).min())
            for each in (frame, frame.inverted())
        )
        return negative < min(_CLOSER * own, own - _CLEARLY, self._reach)

    def fits(self, frame: Appearance) -> bool:
        """Return whether a frame could be one of the training frames."""
        return not (self.outside(frame) or self.distance(frame) > 1 or self.is_inverted(frame))

    def _distances(
        self, frame: Appearance, used: slice | list[int] = slice(None)
    ) -> NDArray[np.float64]:
        differences = (self._table - frame.measures) / self._units
        return np.asarray(np.linalg.norm(differences[:, used], axis=1))

    def _offsets(self, frame: Appearance, nearest: slice) -> NDArray[np.float64]:
        alike = np.argsort(self._distances(frame, _SHAPE))[nearest]
        return np.asarray((frame.measures - self._table[alike].mean(0))[_DRIFTING])

    @property
    def _others(self) -> slice:
        """Which of the frames nearest to one of its own are its neighbours."""
        return slice(1, _NEIGHBOURS + 1) if len(self.frames) > 1 else slice(1)

    @cached_property
    def _table(self) -> NDArray[np.float64]:
        return np.array([each.measures for each in self.frames])

    @cached_property
    def _flaws(self) -> NDArray[np.float64] | None:
        flaws = [each.flaws for each in self.frames]
        return np.array(flaws) if all(flaws) else None

    @cached_property
    def _flaw_margins(self) -> NDArray[np.float64]:
        """The tolerance, on top of the furthest that any of its own frames is from its like."""
        assert self._flaws is not None
        own = self._own_margins(self._flaws, np.ptp(self._flaws, axis=0))
        return np.asarray(_FLAW_TOLERANCE + own)

    @cached_property
    def _burnt_margin(self) -> float:
        burnt = self._table[:, _BURNT]
        among_alike = np.median(np.ptp(burnt[self._alike], axis=1))
        return float(_TOLERANCE[_BURNT] / 2 + self._own_margins(burnt, among_alike)[1])

    def _own_margins(self, values: NDArray[np.float64], spread: ArrayLike) -> NDArray[np.float64]:
        """Return how far any frame's values lie below and above its like's; more for few frames."""
        alike, count = values[self._alike].swapaxes(0, 1), len(values)
        few = np.multiply(spread, _NEIGHBOURS / count + 1 / math.sqrt(count))
        return np.asarray(_beyond(values, alike).max(1).clip(0) + few)

    @cached_property
    def _alike(self) -> NDArray[np.intp]:
        """The neighbours of each of its own frames."""
        return np.array([np.argsort(self._distances(each))[self._others] for each in self.frames])

    @cached_property
    def _units(self) -> NDArray[np.float64]:
        return np.asarray(np.maximum(self._table.std(0), _TOLERANCE))

    @cached_property
    def _reach(self) -> float:
        gaps = [np.sort(self._distances(each))[:2].max() for each in self.frames]
        return _FURTHER * max(1, float(np.percentile(gaps, 99))) + _FEW / math.sqrt(len(gaps))


def _beyond(values: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return how far each value is below the least of the others, and above the greatest."""
    return np.array([others.min(0) - values, values - others.max(0)])


def _named(fields: Sequence[str], sides: NDArray[np.bool_]) -> set[str]:
    return {f"{fields[at]} {('low', 'high')[side]}" for side, at in np.argwhere(sides)}
