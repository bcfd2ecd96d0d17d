"""The table of commands."""

from __future__ import annotations

from typing import Annotated

import typer

from xrayprep._version import __version__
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
    qualify,
    report,
    review,
    serve,
    simulate,
    split,
    stats,
    train,
    validate,
)
from xrayprep_cli.help import PanelCommand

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
    qualify,
    review,
    detect,
    serve,
    report,
    export,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Example: xrayprep prepare raw/ -o dataset/",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in _COMMANDS:
    _name = _module.__name__.rpartition(".")[2].replace("_", "-")
    _summary = (_module.command.__doc__ or "").partition("\n")[0]
    app.command(_name, cls=PanelCommand, short_help=_summary)(_module.command)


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
