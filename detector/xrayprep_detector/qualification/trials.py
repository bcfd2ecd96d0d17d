"""The observations that a qualification rests on, and which of them are not independent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from xrayprep_detector.evaluation.resampling import bootstrap

Floats = NDArray[np.float64]

RESAMPLES = 1999
_CELLS_AT_ONCE = 2**18


class Trial(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    """One chance to find one flaw.

    Attributes:
        part: The part that has the flaw. Trials of one part are not taken as independent.
        flaw: Tells the flaws of a part apart. Several views of one flaw share it.
        size: The flaw's size.
        hit: Whether it was found.
        place: The image, or the line of the table.
        label: The flaw's class, if it is known.
    """

    part: str
    flaw: str
    size: float
    hit: bool
    place: str = ""
    label: str = ""


def views_per_flaw(trials: Sequence[Trial]) -> NDArray[np.intp]:
    """Return the number of trials of each distinct flaw."""
    return np.array(list(Counter((each.part, each.flaw) for each in trials).values()), np.intp)


def resampled(parts: NDArray[np.intp], resamples: int, seed: int) -> Iterator[Floats]:
    """Draw whole parts with replacement, and yield how often each trial is in each resample.

    The resamples come as rows, a few at a time, so that memory stays bounded.
    """
    rng, rows = np.random.default_rng(seed), max(1, _CELLS_AT_ONCE // len(parts))
    for done in range(0, resamples, rows):
        count = min(rows, resamples - done)
        yield bootstrap(parts.tolist(), count, int(rng.integers(2**63))).astype(np.float64)
