"""Uses of the runner, for the server to call: the test process may have threads of its own."""

import multiprocessing
import os
import threading

import pytest

from xrayprep.errors import FileError, OutputError
from xrayprep.findings import finding
from xrayprep.parallel.runner import Runner

MANY = range(300)
FORKING = Runner(3, portable=True)


def spread():
    def work(number):
        if number % 100 == 50:
            raise FileError(finding("image-missing", str(number), "gone"))
        return number, os.getpid()

    return os.getpid(), FORKING.map("work", work, MANY)


def spread_beside_a_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        return spread()
    finally:
        done.set()
        thread.join()


def spread_where_no_process_may_start(allowed=0):
    turns = iter(range(allowed))

    def limited(fork=os.fork):
        if next(turns, None) is None:
            raise BlockingIOError
        return fork()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fork", limited)
        return spread()


def spread_where_one_process_may_start():
    outcome = spread_where_no_process_may_start(allowed=1)
    for process in multiprocessing.active_children():
        process.join(30)
    assert not multiprocessing.active_children()
    return outcome


def fail():
    def work(number):
        if number == 200:
            raise OutputError("no room", [finding("would-overwrite", "a", "b")])

    FORKING.map("work", work, MANY)
