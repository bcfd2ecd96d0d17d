"""The one worker pool: ordered results, bounded memory, per-file errors."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from xrayprep.errors import FileError, UsageError
from xrayprep.findings import Finding

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with the step's name, the items done and the items in all."""

_MAX_DEFAULT_WORKERS = 16
_QUEUED_PER_WORKER = 4


def default_workers() -> int:
    """Return the number of cores that this process may use, at most 16."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _MAX_DEFAULT_WORKERS)


def map_ordered(
    function: Callable[[T], R], items: Iterable[T], *, workers: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computed on threads.

    Only a few items per worker are in flight, so memory does not grow with their number.
    Threads suffice because decoding, filtering and encoding all release the interpreter lock.
    """
    workers = default_workers() if workers is None else workers
    if workers == 1:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    with _single_threaded_opencv():
        pool = ThreadPoolExecutor(workers)
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) >= workers * _QUEUED_PER_WORKER:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def guarded(function: Callable[[T], R]) -> Callable[[T], R | Finding]:
    """Return `function`, made to give the finding of a `FileError` instead of raising it."""

    def call(item: T) -> R | Finding:
        try:
            return function(item)
        except FileError as error:
            return error.finding

    return call


@contextmanager
def _single_threaded_opencv() -> Iterator[None]:
    """Stop OpenCV's own threads from competing with ours, and restore them afterwards."""
    import cv2

    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


@dataclass(frozen=True)
class Runner:
    """How a job spreads its work and reports on it."""

    workers: int | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"workers must be at least 1, not {self.workers}")

    @property
    def count(self) -> int:
        """The number of workers."""
        return self.workers or default_workers()

    def map(self, step: str, function: Callable[[T], R], items: Sequence[T]) -> list[R | Finding]:
        """Return each item's result, or the finding of the `FileError` that it raised."""
        results: list[R | Finding] = []
        for result in map_ordered(
            guarded(function), items, workers=max(1, min(self.count, len(items)))
        ):
            results.append(result)
            if self.progress:
                self.progress(step, len(results), len(items))
        return results
