"""Keeping the allocator and Python's cycle collector from slowing a long run."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_OBJECTS_BETWEEN = 200_000


@functools.cache
def keep_freed_memory() -> None:
    """Have the allocator reuse one image's working arrays for the next.

    Faulting them in afresh takes up to half as long as the work itself. glibc keeps up to twice the
    size of the largest block that has been freed, counting blocks under 32 MB, so this frees
    one. The block is never touched, so it costs nothing there or with any other allocator.
    """
    np.empty(30 * 2**20, np.uint8)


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
