"""Worker processes on this machine, which do not take turns at the interpreter as threads do.

They are forked, so they start at once, inherit their work and never import the caller's script
again.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

_STOPS = {signal.SIGINT, signal.SIGTERM}

_inherited: list[Callable[[range], list[Any]]] = []
"""In a worker, its work."""


def fork_pool(work: Callable[[range], list[Any]], workers: int) -> ProcessPoolExecutor | None:
    """Return processes in which `run_chunk` calls `work`, or None if none can be forked."""
    # Another thread could hold a lock that a child then needs.
    alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    if sys.platform != "linux" or not alone:
        return None
    others = set(multiprocessing.active_children())
    # Ctrl-C waits until the workers have their own handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    try:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (work,))
        pool.submit(int)  # The first task starts them all.
    except (OSError, RuntimeError):  # A limit on processes, or no semaphores.
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def run_chunk(chunk: range) -> list[Any]:
    """In a worker, return the results for some positions."""
    return _inherited[0](chunk)


def _start(work: Callable[[range], list[Any]]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    gc.freeze()  # A collection would touch, and so copy, every page of the parent's objects.
    # glibc keeps freed memory up to the largest block that it has seen freed, below 32 MB, so one
    # image's arrays serve the next. This process is our own to tune.
    np.empty(30 * 2**20, np.uint8)
    _inherited.append(work)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """The pool's workers would otherwise outlive a killed parent, and hold its locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
