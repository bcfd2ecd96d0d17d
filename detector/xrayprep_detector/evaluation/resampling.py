"""Resampling whole parts, since the views and the defects of one part are not independent."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray


def numbered(parts: Sequence[Hashable]) -> NDArray[np.intp]:
    """Return each item's part as a number from 0, in the order in which parts first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in parts], np.intp)


def bootstrap(parts: Sequence[Hashable], count: int, seed: int = 0) -> NDArray[np.int64]:
    """Draw whole parts with replacement, as many as there are, `count` times over.

    Args:
        parts: The part of each item, such as an image or a view of a defect.
        count: The number of resamples.
        seed: The same seed gives the same resamples.

    Returns:
        How often each item is in each resample, (count, items).
    """
    numbers = numbered(parts)
    total = int(numbers.max()) + 1
    drawn = np.random.default_rng(seed).multinomial(total, np.full(total, 1 / total), count)
    return drawn[:, numbers]
