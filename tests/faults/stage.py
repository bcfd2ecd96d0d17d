"""Runs command lines as real processes, and has a fault strike them at a chosen moment.

A moment is a call that opens, moves, makes or deletes a file in the working folder, so a seed
picks the same ones on a machine of any speed. The processes are forked from one server, which has
already imported what they need.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import itertools
import json
import os
import resource
import selectors
import signal
import sys
import tempfile
import traceback
from typing import NamedTuple

from xrayprep_cli.main import main

_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
_CAPABILITY_VERSION = 0x20080522
_HUNG_SECONDS = 240
_NOT_NEEDED_AGAIN = ("torch", "onnxscript", "sympy")
_TORN_BYTES = 20

_watchers, _at_exit = [], []


class Moment(NamedTuple):
    path: str
    writes: bool


class Ended(NamedTuple):
    code: int
    out: str
    err: str


def start():
    """Set up the server."""
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
    sys.addaudithook(_audit)


def warm_detector(source, output):
    """Add the preset `tiny`, and train it for a step. Scoring starts threads that no fork has."""
    import xrayprep_detector
    from xrayprep_detector.models.config import PRESETS, TINY
    from xrayprep_detector.training.curves import training_curves
    from xrayprep_detector.training.state import Callbacks

    def stop(*_):
        raise InterruptedError

    PRESETS["tiny"] = TINY
    options = xrayprep_detector.TrainOptions(model="tiny", epochs=1, batch=3)
    settings = {"device": "cpu", "precision": "float32", "callbacks": Callbacks(step=stop)}
    with contextlib.suppress(InterruptedError):
        xrayprep_detector.train(source, output, options, **settings)
    training_curves([])


def trace_once(cache):
    """Have `export` reuse its first ONNX graph, since tracing a network takes many seconds."""
    from xrayprep_detector.exporting import onnx_graph

    def to_onnx(*arguments, trace=onnx_graph.to_onnx):
        if not cache.exists():
            cache.write_bytes(trace(*arguments))
        return cache.read_bytes()

    onnx_graph.to_onnx = to_onnx


def _audit(event, arguments):
    if _watchers and event in _EVENTS and not isinstance(arguments[0], int):
        path = os.path.relpath(os.fsdecode(arguments[0]))
        if not path.startswith(".."):
            writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            _watchers[0](Moment(path, writes))


def rehearse(folder, arguments):
    """Run a command unbroken, and return its moments."""
    with tempfile.TemporaryFile("a+b", buffering=0) as log:
        ended = perform(folder, arguments, _logged, log)
        assert ended.code == 0, ended.err
        log.seek(0)
        *moments, modules = map(json.loads, log.read().splitlines())
    for name in modules:  # Later runs then start with these.
        if name.partition(".")[0] not in _NOT_NEEDED_AGAIN:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    gc.freeze()
    return [Moment(*each) for each in moments]


def _logged(log):
    def note(content):
        if os.getpid() == pid:
            log.write(f"{json.dumps(content)}\n".encode())

    pid = os.getpid()
    _watchers.append(note)
    _at_exit.append(lambda: note(list(sys.modules)))


def perform(folder, arguments, fault=None, *settings):
    """Run a command in a process of its own, after `fault(*settings)` has set it up."""
    return _Process(folder, arguments, fault, settings).end()


def overlap(folder, first, second, moment):
    """Halt one run at a moment, start another, and go on once that one waits or has ended."""
    halted = _Process(folder, first, signalled, (moment, signal.SIGSTOP))
    os.waitid(os.P_PID, halted.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    other = _Process(folder, second, _telling_of_locks, ())
    try:
        other.read(until=b"waiting")
    finally:
        os.killpg(halted.pid, signal.SIGCONT)
    return halted.end(), other.end()


class _Process:
    def __init__(self, folder, arguments, fault, settings):
        (out, own_out), (err, own_err) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            _become(folder, arguments, fault, settings, own_out, own_err)
        os.close(own_out)
        os.close(own_err)
        self._texts = {out: b"", err: b""}
        self._selector = selectors.DefaultSelector()
        for pipe in self._texts:
            self._selector.register(pipe, selectors.EVENT_READ)

    def read(self, until=None):
        """Read until the pipes close, which they do only when no worker is left either."""
        while self._selector.get_map() and not (until and until in b"".join(self._texts.values())):
            if not (ready := self._selector.select(2 * _HUNG_SECONDS)):
                os.killpg(self.pid, signal.SIGKILL)
                raise TimeoutError(f"the run or its workers did not end: {self._texts}")
            for key, _ in ready:
                self._texts[key.fd] += (data := os.read(key.fd, 2**16))
                if not data:
                    self._selector.unregister(key.fd)
                    os.close(key.fd)

    def end(self):
        self.read()
        self._selector.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return Ended(code, *(text.decode() for text in self._texts.values()))


def _become(folder, arguments, fault, settings, out, err):
    code = 70
    try:
        os.setpgid(0, 0)
        os.chdir(folder)
        os.dup2(out, 1)
        os.dup2(err, 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w", buffering=1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        sys.argv[1:] = arguments
        if fault:
            fault(*settings)
        main()
    except SystemExit as end:
        code = end.code
        for call in _at_exit:
            call()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _at(moment, strike):
    """Call `strike` at this process's nth moment; its workers have none."""
    count, pid = itertools.count(), os.getpid()
    _watchers.append(lambda _: os.getpid() == pid and next(count) == moment and strike())


def signalled(moment, number):
    """A terminal's Ctrl-C reaches the workers too; `kill` reaches only the process."""
    _at(moment, lambda: os.kill(0 if number == signal.SIGINT else os.getpid(), number))


def disk_fills(moment, fatal=False):
    """From then on the kernel cuts each write short, and fails the next or kills the process."""
    if fatal:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _at(moment, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (_TORN_BYTES, _TORN_BYTES)))


def vanishes(path, reads):
    """Move a file away just as it is opened, after it was opened `reads` times."""
    count = itertools.count()
    _watchers.append(
        lambda at: at.path == path and next(count) == reads and os.rename(path, "gone")
    )


def unprivileged():
    """Give up every capability, so that permissions bind root as they do anyone."""
    header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def worker_killed(path):
    """Kill the worker process that opens a file."""
    pid = os.getpid()
    _watchers.append(
        lambda at: at.path == path and os.getpid() != pid and signal.raise_signal(signal.SIGKILL)
    )


def signalled_by_worker(path, number):
    """Signal the run while one of its worker processes opens a file."""
    pid = os.getpid()
    target = 0 if number == signal.SIGINT else pid
    _watchers.append(lambda at: at.path == path and os.getpid() != pid and os.kill(target, number))


def output_is_full():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def _telling_of_locks():
    """A wait for a single file's lock is so brief that the command does not mention it."""
    import fcntl

    sys.addaudithook(
        lambda event, arguments: (
            event == "fcntl.flock" and arguments[1] == fcntl.LOCK_EX and os.write(2, b"waiting\n")
        )
    )
