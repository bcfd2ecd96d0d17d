"""The one parallel map: ordered results, bounded memory, per-file errors."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from xrayprep.errors import FileError, UsageError, WorkerError
from xrayprep.findings import Finding
from xrayprep.parallel.queues import TASKS_PER_WORKER, chunks, prefetch, prefetch_on_thread
from xrayprep.parallel.resources import default_workers

if TYPE_CHECKING:
    from xrayprep.parallel.cluster import Cluster

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with the step's name, the items done and the items in all."""

_SMALL_PIXELS = 1024**2
_MANY_SMALL, _MANY_LARGE = 128, 24
"""From this number of images, what processes gain over threads outweighs starting them."""


def map_ordered(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    workers: int | None = None,
    stream: bool = False,
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, computed on threads.

    Only a few items per worker are in flight, so memory does not grow with their number.
    Decoding, filtering and encoding release the interpreter lock, so threads do overlap.

    Args:
        function: The work.
        items: What to do it on.
        workers: The number of threads; by default, as many as fit.
        stream: The items may be slow to come. They are then drawn on a thread of their own, one
            per worker beyond the caller's, so that no result waits for the next item.
    """
    workers = default_workers() if workers is None else workers
    if workers == 1 and not stream:
        yield from map(function, items)
        return
    # Between a stream's items, the caller's own code runs, for as long as it likes.
    with nullcontext() if stream else _single_threaded_opencv():
        yield from _map_on(ThreadPoolExecutor(workers), function, items, workers, stream=stream)


def map_forked(function: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    """Like `map_ordered` for work that holds the interpreter lock: on processes, or else in turn.

    The function must change nothing in this process, and its results must pickle.
    """
    each = (range(at, at + 1) for at in range(len(items)))
    forked = _forked(lambda chunk: [function(items[at]) for at in chunk], each, workers)
    yield from forked or map(function, items)


def _forked(
    work: Callable[[range], list[R]], runs: Iterable[range], workers: int
) -> Iterator[R] | None:
    """Start processes and return their results for runs of positions, or None if there are none."""
    if workers < 2:
        return None
    from xrayprep.parallel.processes import fork_pool, run_chunk

    def results(pool: Executor) -> Iterator[R]:
        try:
            for each in _map_on(pool, run_chunk, runs, workers, stream=False):
                yield from each
        except BrokenExecutor as error:
            advice = "if memory ran out, try fewer --workers"
            raise WorkerError(f"a worker process ended early; {advice}") from error

    pool = fork_pool(work, workers)
    return results(pool) if pool else None


def _map_on(
    pool: Executor, function: Callable[[T], R], items: Iterable[T], workers: int, *, stream: bool
) -> Iterator[R]:
    futures = (pool.submit(function, item) for item in items)
    if stream:
        started = prefetch_on_thread(futures, workers)
    else:
        started = prefetch(futures, workers * TASKS_PER_WORKER)
    try:
        for future in started:
            yield future.result()
    finally:
        started.close()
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
    if threads == 1:  # Perhaps by another map's doing, which then restores them.
        yield
        return
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


@dataclass(frozen=True)
class Runner:
    """How a job spreads its work and reports on it.

    Attributes:
        workers: How many work at once on this machine; by default, as many as fit.
        progress: Told of each item that is done.
        portable: The function may run in other processes, and more than once: it changes nothing
            in this one's memory, and its results can be pickled.
        pixels: The size of a typical item's image.
        cluster: Where portable work goes, if it is not to be done on this machine.
    """

    workers: int | None = None
    progress: Progress | None = None
    portable: bool = False
    pixels: int = 0
    cluster: Cluster | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"workers must be at least 1, not {self.workers}")

    @property
    def count(self) -> int:
        """The number of workers."""
        return self.workers or default_workers()

    def map(self, step: str, function: Callable[[T], R], items: Sequence[T]) -> list[R | Finding]:
        """Return each item's result, or the finding of the `FileError` that it raised."""
        return list(self.each(step, function, items))

    def each(
        self, step: str, function: Callable[[T], R], items: Sequence[T]
    ) -> Generator[R | Finding, None, None]:
        """Like `map`, but yield the results as they come. Closing it stops the workers."""
        with closing(self._spread(guarded(function), items)) as results:
            for done, result in enumerate(results, 1):
                if self.progress:
                    self.progress(step, done, len(items))
                yield result

    def _spread(self, function: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
        def work(chunk: range) -> list[R]:
            return [function(items[position]) for position in chunk]

        workers = max(1, min(self.count, len(items)))
        if self.portable and self.cluster and items:
            yield from self.cluster.map(work, len(items), self.pixels)
            return
        many = _MANY_SMALL if self.pixels <= _SMALL_PIXELS else _MANY_LARGE
        if not (self.portable and len(items) >= many and workers > 1):
            yield from map_ordered(function, items, workers=workers)
            return
        with _single_threaded_opencv():
            yield function(items[0])  # What it imports and caches, every worker inherits.
            forked = _forked(work, chunks(range(1, len(items)), workers, self.pixels), workers)
            yield from forked or map_ordered(function, items[1:], workers=workers)
