"""Keeping Python's cycle collector out of the way while labels are built."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN = 200_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Look for cycles seldom. Labels are many small objects, all in use, which it would revisit.

    Not for work on pixels, where one forgotten cycle can hold a whole image.
    """
    usual, *older = gc.get_threshold()
    if not 0 < usual < _OBJECTS_BETWEEN:  # The caller's choice, or another thread's, stands.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN, *older)
    try:
        yield
    finally:
        gc.set_threshold(usual, *older)
