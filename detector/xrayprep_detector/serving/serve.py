"""`serve`: a station on a port, from its start to its stop."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from xrayprep.errors import UsageError, XrayprepError
from xrayprep.formats import ReadOptions, absolute
from xrayprep.store import RunOptions
from xrayprep.text import StrPath
from xrayprep_detector.extras import require
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inspection.acceptance import Limits
from xrayprep_detector.inspection.measuring import Scale
from xrayprep_detector.inspection.parts import Parts
from xrayprep_detector.inspection.saving import To
from xrayprep_detector.inspection.station import open_station
from xrayprep_detector.serving.settings import ServeOptions

if TYPE_CHECKING:
    from fastapi import FastAPI

_WORKERS = 3
"""While one has the network, one decodes the next part and one waits for the disk."""
_IDLE_SECONDS = 75
"""A connection that is closed just as its client sends again loses that request."""


@contextmanager
def serve(
    model: Detector | StrPath,
    output: StrPath,
    options: ServeOptions | None = None,
    *,
    to: To | Collection[To] = (),
    threshold: float | None = None,
    scale: Scale | None = None,
    limits: Limits | None = None,
    parts: Parts | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Iterator[str]:
    """Answer over HTTP, on other threads, for as long as the block lasts. Yield the URL.

    When the block ends, the requests that were taken still get their answers.

    Args:
        model: A detector, or a model's path.
        output: The folder for the record. One that is there is continued.
        options: The address, the token and the bounds.
        to: What to write beside the record, as in `detect`; by default nothing.
        threshold: The lowest score to report; by default the model's own.
        scale: The pixel size, if it is not only to be read from DICOM files.
        limits: What a part may have; by default any defect rejects it.
        parts: How many views a part must have, and what names it.
        read: How to read the images.
        run: How many parts are worked on at once, and whether files may be replaced.

    Raises:
        InputError: The model or the record is damaged.
        OutputError: The folder cannot be written.
        UsageError: The port is taken, or the `serve` extra is missing.
    """
    require("serve", "a station on HTTP")
    from xrayprep_detector.serving.app import make_app

    options, read, run = options or ServeOptions(), read or ReadOptions(), run or RunOptions()
    with (
        _listen(options) as listener,
        open_station(
            model,
            output,
            to=to or "record",
            threshold=threshold,
            scale=scale,
            limits=limits,
            parts=parts,
            read=read,
            run=run,
        ) as station,
        ThreadPoolExecutor(run.workers or _WORKERS, "xrayprep-station") as workers,
    ):
        workers.submit(station.warm_up).result()
        with _running(make_app(station, absolute(output), options, read, workers), listener):
            host = f"[{options.host}]" if ":" in options.host else options.host
            yield f"http://{host}:{listener.getsockname()[1]}"


def _listen(options: ServeOptions) -> socket.socket:
    host = "127.0.0.1" if options.host.lower() == "localhost" else options.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, options.port), family=family)
    except (OSError, TypeError) as error:  # The latter for a name that IDNA cannot spell.
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise UsageError(f"cannot listen on {options.host}, port {options.port}: {cause}") from None
    # Connections inherit this. Without it, an answer's body waits for its header to be confirmed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


@contextmanager
def _running(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    """Run uvicorn on a thread, where it leaves the process's signals and logging alone."""
    import uvicorn

    config = uvicorn.Config(
        app,
        lifespan="off",
        http="h11",  # It bounds the size of a header.
        ws="none",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    server = uvicorn.Server(config)

    def run() -> None:
        # Windows' default loop closes the port for good if a client breaks off while connecting.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(server.serve([listener]))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while not server.started:
            thread.join(0.01)
            if not thread.is_alive():
                raise XrayprepError("the HTTP server did not start")
        yield
    finally:
        server.should_exit = True
        thread.join()
