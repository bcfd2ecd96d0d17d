"""Keeping a bounded amount of work under way, in order, whatever does the work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

TASKS_PER_WORKER = 4
"""How many may be under way, so that a slow one does not leave the other workers idle."""

_TASK_PIXELS = 2**22
_MAX_CHUNK = 256


def chunks(positions: range, workers: int, pixels: int) -> Iterator[range]:
    """Yield runs of positions: long enough to be worth sending, and several for each worker."""
    share = len(positions) // (2 * workers * TASKS_PER_WORKER)
    size = max(1, min(share, _TASK_PIXELS // max(1, pixels), _MAX_CHUNK))
    return (positions[start : start + size] for start in range(0, len(positions), size))


def prefetch(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """Yield the items, with `count` of them drawn at any time. Drawing a future starts its work."""
    drawn: deque[T] = deque()
    for item in items:
        drawn.append(item)
        if len(drawn) >= count:
            yield drawn.popleft()
    while drawn:
        yield drawn.popleft()


def prefetch_on_thread(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """Like `prefetch`, but no item waits for those after it to come."""
    drawn: SimpleQueue[T | BaseException | None] = SimpleQueue()
    room, closed = threading.Semaphore(count), threading.Event()

    def draw() -> None:
        try:
            for item in items:
                drawn.put(item)
                room.acquire()
                if closed.is_set():
                    return
            drawn.put(None)
        except BaseException as error:
            drawn.put(error)

    # A daemon, since nothing can interrupt its wait for an item that never comes.
    threading.Thread(target=draw, name="xrayprep-prefetch", daemon=True).start()
    try:
        while (item := drawn.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item
            room.release()
    finally:
        closed.set()
        room.release()
