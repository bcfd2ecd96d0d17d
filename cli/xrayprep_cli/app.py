"""The table of commands."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Annotated

import typer

from xrayprep._version import __version__
from xrayprep_cli.flags import PlainGroup
from xrayprep_cli.help import PAGES, PanelCommand


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Return the application. If a command line names a command, only that one is loaded."""
    app = typer.Typer(
        cls=PlainGroup,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        epilog="Example: xrayprep prepare raw/ -o dataset/",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in [each for each in arguments[:1] if each in PAGES] or PAGES:
        command = importlib.import_module(f"xrayprep_cli.{name.replace('-', '_')}").command
        summary = (command.__doc__ or "").partition("\n")[0]
        app.command(name, cls=PanelCommand, short_help=summary)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"xrayprep {__version__}")
        raise typer.Exit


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
