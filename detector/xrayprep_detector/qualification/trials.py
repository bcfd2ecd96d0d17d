"""The observations that a qualification rests on, and which of them are not independent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray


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
