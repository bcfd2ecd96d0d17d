"""Working ahead on items that may be slow to come."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], workers: int
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, and each as soon as it is ready.

    Unlike `map_ordered`, it draws the items on a thread of their own, so that no result waits
    for the next item. It draws at most `workers` items beyond the one that the caller holds.
    """
    results: SimpleQueue[Future[R] | BaseException | None] = SimpleQueue()
    room, closed = threading.Semaphore(workers), threading.Event()
    pool = ThreadPoolExecutor(workers)

    def feed() -> None:
        try:
            for item in items:
                results.put(pool.submit(function, item))
                room.acquire()
                if closed.is_set():
                    return
            results.put(None)
        except BaseException as error:
            results.put(error)

    # A daemon, since nothing can interrupt its wait for an item that never comes.
    threading.Thread(target=feed, name="xrayprep-feed", daemon=True).start()
    try:
        while (result := results.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            yield result.result()
            room.release()
    finally:
        closed.set()
        room.release()
        pool.shutdown(cancel_futures=True)
