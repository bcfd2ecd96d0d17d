"""The `xrayprep` command."""

from __future__ import annotations

import io
import logging
import os
import sys
from typing import Annotated

import typer

from xrayprep._version import __version__
from xrayprep.errors import FindingsError, XrayprepError
from xrayprep_cli import (
    augment,
    convert,
    convert_labelme_to_coco,
    detect,
    draw,
    enhance,
    evaluate,
    export,
    prepare,
    simulate,
    split,
    stats,
    train,
    validate,
)
from xrayprep_cli.console import BAD_INPUT, print_error, print_findings

_COMMANDS = (
    prepare,
    enhance,
    augment,
    split,
    convert,
    convert_labelme_to_coco,
    validate,
    stats,
    draw,
    simulate,
    train,
    evaluate,
    detect,
    export,
)
_CLOSED_PIPE = 141

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in _COMMANDS:
    _name = _module.__name__.rpartition(".")[2].replace("_", "-")
    _summary = (_module.command.__doc__ or "").partition("\n")[0]
    app.command(_name, short_help=_summary)(_module.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"xrayprep {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Turn folders of industrial X-ray images into a dataset that can be trusted.

    Exit status: 0 done, 1 a check failed, 2 bad usage or input.
    """


def run(arguments: list[str] | None = None) -> int:
    """Run one command line and return its exit status."""
    try:
        try:
            app(arguments, prog_name="xrayprep")
        finally:
            sys.stdout.flush()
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
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except OSError as error:
        print_error(str(error))
    return BAD_INPUT


def main() -> None:
    """Set up the process, then run its command line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    # Decoders log about files that we go on to report ourselves.
    for name in ("tifffile", "imagecodecs", "pydicom", "py.warnings"):
        logging.getLogger(name).disabled = True
    logging.captureWarnings(True)
    sys.exit(run())
