"""Worker processes on this machine, for items so small that threads would only take turns.

They are forked, so they start at once, inherit their work and never import the caller's script
again. The standard library's pools can hang when a worker is killed, and outlive a killed parent;
here each worker has a pipe of its own, and either end sees the other go.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

from xrayprep.errors import WorkerError
from xrayprep.parallel.chunks import Work

R = TypeVar("R")

_MOST_PER_CHUNK = 32
_LEAST_CHUNKS_PER_WORKER = 8
_CHUNKS_IN_HAND = 2
"""A worker has its next chunk before it ends this one."""
_CHUNKS_AHEAD_PER_WORKER = 8
"""Bounds the results that wait for a slow chunk before them."""
_STOPS = {signal.SIGINT, signal.SIGTERM}


def can_fork() -> bool:
    """Return whether forking is safe: another thread could hold a lock that a child then needs."""
    alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return sys.platform == "linux" and alone


def map_forked(work: Work[Any, R], workers: int) -> Iterator[R]:
    """Yield the results in order.

    Raises:
        WorkerError: A worker was killed.
    """
    # What the first item imports and caches, every worker inherits.
    yield work.function(work.items[0])
    size = len(work.items) // (workers * _LEAST_CHUNKS_PER_WORKER)
    chunks = work.chunks(max(1, min(size, _MOST_PER_CHUNK)), start=1)
    processes: dict[Connection, BaseProcess] = {}
    try:
        with contextlib.suppress(OSError):  # A limit on processes leaves fewer, or none.
            for _ in range(workers):
                _start(work, processes)
        for data in _answers(chunks, processes) if processes else map(work.run, chunks):
            yield from work.results(data)
    finally:
        for pipe, process in processes.items():
            pipe.close()
            process.kill()
        for process in processes.values():
            process.join()


def _start(work: Work[Any, Any], processes: dict[Connection, BaseProcess]) -> None:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(work, theirs, [ours, *processes]), daemon=True)
    # Ctrl-C waits until the child has its own handlers, and the parent knows of the child.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        with theirs:
            process.start()
        processes[ours] = process
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(work: Work[Any, Any], pipe: Connection, parents_ends: list[Connection]) -> None:
    """Answer chunks until the parent closes the pipe or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    gc.freeze()  # A collection would touch, and so copy, every page of the parent's objects.
    for each in parents_ends:
        each.close()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(work.run(pipe.recv()))


def _answers(chunks: list[range], processes: dict[Connection, BaseProcess]) -> Iterator[bytes]:
    """Hand each chunk to a worker that is free, and yield the answers in order."""
    in_hand: dict[Connection, deque[int]] = {pipe: deque() for pipe in processes}
    ready: dict[int, bytes] = {}
    sent = 0
    for wanted in range(len(chunks)):
        last = min(len(chunks), wanted + _CHUNKS_AHEAD_PER_WORKER * len(processes))
        while wanted not in ready:
            for pipe, numbers in in_hand.items():
                while sent < last and len(numbers) < _CHUNKS_IN_HAND:
                    with _alive(processes[pipe]):
                        pipe.send(chunks[sent])
                    numbers.append(sent)
                    sent += 1
            for pipe in cast(list[Connection], wait(processes)):
                with _alive(processes[pipe]):
                    data = pipe.recv_bytes()
                ready[in_hand[pipe].popleft()] = data
        yield ready.pop(wanted)


@contextlib.contextmanager
def _alive(process: BaseProcess) -> Iterator[None]:
    """Say how a worker ended, if its pipe turns out to be closed."""
    try:
        yield
    except (EOFError, OSError) as error:
        process.join()
        code = process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        advice = "; if memory ran out, try fewer --workers" * (code == -signal.SIGKILL)
        raise WorkerError(f"a worker process ended early ({cause}){advice}") from error
