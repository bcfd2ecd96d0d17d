"""The one worker pool: ordered results, bounded memory, per-file errors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from xrayprep.errors import FileError, UsageError
from xrayprep.findings import Finding
from xrayprep.parallel.chunks import Work
from xrayprep.parallel.resources import default_workers

if TYPE_CHECKING:
    from xrayprep.parallel.cluster import Cluster

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with the step's name, the items done and the items in all."""

_QUEUED_PER_WORKER = 4
_SMALL_PIXELS = 1024**2
"""Up to this size, so much of an image's time goes to Python that processes beat threads."""
_MANY_ITEMS = 128
"""From this number, that gain outweighs starting them."""
_CHUNK_PIXELS = 2**26
_MOST_PER_CHUNK = 256


def map_ordered(
    function: Callable[[T], R], items: Iterable[T], *, workers: int | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, computed on threads.

    Only a few items per worker are in flight, so memory does not grow with their number.
    Threads suit large images: decoding, filtering and encoding release the interpreter lock.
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
        workers = max(1, min(self.count, len(items)))
        if self.portable and self.cluster and items:
            size = min(_CHUNK_PIXELS // max(1, self.pixels), _MOST_PER_CHUNK)
            yield from self.cluster.map(Work(function, items), size)
            return
        small = len(items) >= _MANY_ITEMS and self.pixels <= _SMALL_PIXELS
        if self.portable and small and workers > 1:
            from xrayprep.parallel.processes import can_fork, map_forked

            if can_fork():
                with _single_threaded_opencv():
                    yield from map_forked(Work(function, items), workers)
                return
        yield from map_ordered(function, items, workers=workers)
