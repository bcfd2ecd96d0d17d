"""The `xrayprep` process: how it starts, and how every kind of failure ends it."""

from __future__ import annotations

import errno
import io
import logging
import os
import signal
import sys
import threading

from xrayprep.errors import FindingsError, XrayprepError
from xrayprep_cli.console import BAD_INPUT, print_error, print_findings, short
from xrayprep_cli.piping import set_input_aside
from xrayprep_cli.tuning import tune_process

_CLOSED_PIPE = 141
_STDOUT = "standard output"
_STOPS = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
if sys.platform == "win32":  # It is how one program stops another there.
    _STOPS[signal.SIGBREAK] = "Ctrl-Break"


def run(arguments: list[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    from xrayprep_cli.app import build_app

    try:
        try:
            # On Windows, Typer would replace the pattern in `--drop cr*` by files that it matches.
            app = build_app(sys.argv[1:] if arguments is None else arguments)
            app(arguments, prog_name="xrayprep", windows_expand_args=False)
        finally:
            _flush()
    except SystemExit as end:
        # Typer ends a command whose pipe closes with the status of a failed check.
        return _CLOSED_PIPE if isinstance(end.__context__, BrokenPipeError) else int(end.code or 0)
    except FindingsError as error:
        print_findings(error.findings)
        print_error(error.summary)
    except XrayprepError as error:
        print_error(str(error))
    except MemoryError:
        print_error("out of memory; try fewer --workers")
    except OSError as error:
        if _is_closed_pipe(error):
            return _CLOSED_PIPE
        cause = error.strerror or str(error)
        print_error(f"{error.filename}: {cause}" if error.filename else cause)
    return BAD_INPUT


def _is_closed_pipe(error: OSError) -> bool:
    invalid = error.errno == errno.EINVAL and error.filename in (None, _STDOUT)
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and invalid)


def _flush() -> None:
    """Flush standard output, or else drop what it holds, so that the failure is met only once."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = _STDOUT
        raise


class _OneLine(logging.Formatter):
    """Prints the library's messages as the commands print theirs."""

    def format(self, record: logging.LogRecord) -> str:
        from xrayprep.text import printable

        return printable(short(record.getMessage()))


def _catch_stops() -> list[signal.Signals]:
    """Have SIGTERM unwind the run as Ctrl-C does, and return the list of signals that came."""
    received: list[signal.Signals] = []

    def stop(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    def unraisable(event: sys.UnraisableHookArgs) -> None:
        # An interruption that lands in a finaliser is dropped there, so it is sent again.
        if received and event.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, received[:1]).start()
        elif not received:
            sys.__unraisablehook__(event)

    sys.unraisablehook = unraisable
    for number in _STOPS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    return received


def main() -> None:
    """Set up the process, then run its command line."""
    tune_process(sys.argv[1:])
    if sys.platform == "win32":
        set_input_aside()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    logging.basicConfig(handlers=[handler])
    # These log about files and connections that we go on to report ourselves.
    for name in (
        "tifffile",
        "imagecodecs",
        "pydicom",
        "py.warnings",
        "timm.models._builder",
        "distributed.client",
    ):
        logging.getLogger(name).disabled = True
    logging.captureWarnings(True)
    received: list[signal.Signals] = []
    try:
        received = _catch_stops()
        status = run()
        for number in _STOPS:
            signal.signal(number, signal.SIG_DFL)
    except BaseException:
        # Libraries turn an interruption into errors of their own, such as a failed import.
        if not received:
            sys.excepthook(*sys.exc_info())
        # Python's own status, 1, would pass for a verdict.
        status = BAD_INPUT
    if received:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN)
        print_error(f"stopped by {_STOPS[received[0]]}")
        status = 128 + received[0]
    sys.exit(status)
