"""Workers on a Dask cluster, which see the same files under the same paths as this process."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import re
import sys
import threading
import time
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from xrayprep._version import __version__
from xrayprep.errors import UsageError, WorkerError, install_advice
from xrayprep.findings import Finding
from xrayprep.parallel.queues import TASKS_PER_WORKER, chunks, prefetch

R = TypeVar("R")

CONNECT_SECONDS = 10.0
PATIENCE_SECONDS = 120.0
"""How long a cluster may have no worker."""

_ADDRESS = re.compile(r"((tcp|tls|ucxx?|wss?)://)?[^\s/]+:\d{1,5}/?")
_POLL_SECONDS = 1.0
_LEAST_CHUNKS_IN_FLIGHT = 64
_FILES_COMPARED = 8
_BYTES_COMPARED = 2**16
_SHAPE_THE_BYTES = ("numpy", "opencv-python-headless", "imagecodecs", "simplejpeg", "tifffile")
_SHARE = "every worker needs the input, any calibration and the output under this machine's paths"

_loading = threading.Lock()
_unpacked = functools.lru_cache(maxsize=2)(pickle.loads)

log = logging.getLogger("xrayprep")


@dataclass(frozen=True)
class Cluster:
    """A running scheduler, and the files that its workers must reach.

    Attributes:
        address: Such as `tcp://host:8786`.
        reads: The inputs.
        writes: A folder that exists already, if the workers are to write.
    """

    address: str
    reads: Sequence[Path] = ()
    writes: Path | None = None

    def __post_init__(self) -> None:
        # Dask would take an empty address as leave to start a cluster of its own.
        if not _ADDRESS.fullmatch(self.address):
            example = "such as tcp://host:8786"
            raise UsageError(f"--scheduler takes an address {example}, not {self.address!r}")

    def check(self) -> None:
        """Raise `WorkerError` unless the cluster can do the work."""
        with self._connected():
            pass

    def map(self, work: Callable[[range], list[R]], count: int, pixels: int) -> Iterator[R]:
        """Yield the results for `count` images of about `pixels` each, in order.

        Dask repeats the chunks of a worker that dies.

        Raises:
            WorkerError: The cluster cannot do the work, or is lost.
        """
        with self._connected() as client:
            import cloudpickle  # type: ignore[import-untyped]

            threads = max(1, sum(client.nthreads().values()))
            name = uuid.uuid4().hex
            # As a task's result it can be made again; scattered data would die with its worker.
            packed = client.submit(bytes, cloudpickle.dumps(work), key=f"xrayprep-work-{name}")
            run = _chunk_task()
            futures = (
                (chunk, client.submit(run, packed, chunk, key=f"xrayprep-{name}-{chunk.start}"))
                for chunk in chunks(range(count), threads, pixels)
            )
            for chunk, future in prefetch(futures, _window(threads)):
                answer = self._result(client, future)
                if isinstance(answer, str):
                    raise WorkerError(f"a worker of {self.address} {answer}")
                if isinstance(results := pickle.loads(answer), Exception):
                    raise results
                for position, result in zip(chunk, results, strict=True):
                    if isinstance(result, Finding):
                        yield self._confirmed(result, work(range(position, position + 1))[0])
                    else:
                        yield result
            client.run(_forget, on_error="ignore")

    def _confirmed(self, theirs: Finding, own: R) -> R:
        """Let no image count as bad, and be skipped, for what only a worker lacks."""
        if isinstance(own, Finding):
            return own
        raise WorkerError(
            f"a worker of {self.address} fails on {theirs.path}, and this machine does not: "
            f"{theirs.message}; {_SHARE}, the same extras, and enough memory"
        )

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            import distributed
        except ImportError as error:
            advice = install_advice("cluster")
            raise UsageError(f"--scheduler needs the `cluster` extra: {advice}") from error
        dask: Any = distributed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            try:
                client = dask.Client(self.address, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError, RuntimeError) as error:
                # Dask starts the cause with its connector's repr.
                cause = re.sub(r"^in <.*?>: ", "", str(error.__cause__ or error))
                message = f"cannot reach a Dask scheduler at {self.address}: {cause}"
                raise WorkerError(message) from error
            try:
                self._check_workers(client)
                yield client
            except dask.KilledWorker as error:
                advice = "if memory ran out, give each more, or fewer threads"
                message = f"workers of {self.address} died again and again on one chunk; {advice}"
                raise WorkerError(message) from error
            except Exception as error:
                if client.status == "running" and not isinstance(error, OSError | CancelledError):
                    raise
                message = f"lost the Dask scheduler at {self.address}, or it cancelled the work"
                raise WorkerError(message) from error
            finally:
                with contextlib.suppress(OSError):
                    client.close(timeout=CONNECT_SECONDS)

    def _check_workers(self, client: Any) -> None:
        if not client.nthreads():
            log.warning("waiting for a worker to join %s", self.address)
            # A task that waits is what makes an adaptive cluster start one.
            self._result(client, client.submit(int, pure=False))
        # Code is sent only to its own Python version; another may crash on it.
        python = ".".join(map(str, sys.version_info[:2]))
        for worker, versions in client.get_versions()["workers"].items():
            if not (theirs := versions["packages"]["python"]).startswith(f"{python}."):
                raise WorkerError(f"worker {worker} has Python {theirs}, and this is {python}")
        step = max(1, len(self.reads) // _FILES_COMPARED)
        survey = _survey_task([str(path) for path in self.reads[::step]], self.writes)
        own, differing = survey(), set()
        for worker, seen in client.run(survey, on_error="ignore").items():
            if seen["version"]:
                raise WorkerError(f"worker {worker} {seen['version']}")
            for path, start in own["files"].items():
                # A file that is bad here as well is reported as any bad file is.
                if not isinstance(start, str) and (found := seen["files"][path]) != start:
                    cause = found if isinstance(found, str) else "it has another file there"
                    raise WorkerError(f"worker {worker} cannot read {path}: {cause}; {_SHARE}")
            if seen["writes"]:
                where = f"{self.writes}: {seen['writes']}"
                raise WorkerError(f"worker {worker} cannot write to {where}; {_SHARE}")
            differing |= {name for name, _ in seen["libraries"] ^ own["libraries"]}
        if differing:
            names = ", ".join(sorted(differing))
            log.warning("warning: workers have other versions of %s, so bytes may differ", names)

    def _result(self, client: Any, future: Any) -> Any:
        """Wait for a task, but not for ever on a cluster that has lost its workers."""
        seen = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                return future.result(_POLL_SECONDS)
            if client.nthreads():
                seen = time.monotonic()
            elif time.monotonic() - seen > PATIENCE_SECONDS:
                raise WorkerError(f"{self.address} has had no worker for {PATIENCE_SECONDS:.0f} s")


def _window(threads: int) -> int:
    """Return how many chunks may be under way, with room for workers that join later."""
    return max(threads * TASKS_PER_WORKER, _LEAST_CHUNKS_IN_FLIGHT)


# The tasks below are closures, which are sent as code. So the scheduler needs no xrayprep, and a
# worker without it, or with another version, can still say so.


def _version_task() -> Callable[[], str | None]:
    wanted = __version__

    def complaint() -> str | None:
        try:
            from xrayprep._version import __version__ as found
        except ImportError:
            return f"has no xrayprep; install {wanted} there"
        return None if found == wanted else f"has xrayprep {found}; install {wanted} there"

    return complaint


def _survey_task(files: list[str], folder: Path | None) -> Callable[[], dict[str, Any]]:
    complaint = _version_task()

    def start_of(path: str) -> tuple[int, bytes] | str:
        try:
            with open(path, "rb") as file:
                return os.path.getsize(path), file.read(_BYTES_COMPARED)
        except OSError as error:
            return str(error.strerror)

    def survey() -> dict[str, Any]:
        from importlib import metadata

        refusal, libraries = None, set()
        try:
            if folder:
                (folder / uuid.uuid4().hex).touch()
        except OSError as error:
            refusal = error.strerror
        for name in _SHAPE_THE_BYTES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                libraries.add((name, metadata.version(name)))
        starts = {path: start_of(path) for path in files}
        return {"version": complaint(), "files": starts, "writes": refusal, "libraries": libraries}

    return survey


def _chunk_task() -> Callable[[bytes, range], bytes | str]:
    complaint = _version_task()

    def run(packed: bytes, chunk: range) -> bytes | str:
        if text := complaint():  # It may have joined after the check.
            return text
        from xrayprep.parallel import cluster

        return cluster._run_chunk(packed, chunk)

    return run


def _run_chunk(packed: bytes, chunk: range) -> bytes:
    """In a worker, return the results or the exception, as bytes that Dask does not look into."""
    with _loading:
        work = _unpacked(packed)
    try:
        return pickle.dumps(work(chunk))
    except Exception as error:
        error.add_note(f"In a worker:\n{traceback.format_exc()}")
        return pickle.dumps(error)


def _forget() -> None:
    _unpacked.cache_clear()
