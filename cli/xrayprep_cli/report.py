"""`xrayprep report`."""

from pathlib import Path
from typing import Annotated

import typer

import xrayprep_detector
from xrayprep.errors import counted
from xrayprep_cli import options
from xrayprep_cli.console import say


def command(
    *,
    record: Annotated[
        Path, typer.Argument(metavar="RECORD", help="The output folder of detect or serve.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")
    ],
    part: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Write this part's page instead; with * or ?, one for each match."
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When the shift began: 06:00 or 2026-03-01T06:00."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="When it ended.")] = None,
    force: options.Force = False,
) -> None:
    """Write a shift's summary, or a part's printable page, from a record."""
    verdicts = xrayprep_detector.report(
        record, output, part=part, since=since, until=until, force=force
    )
    words = {"pass": "passed", "reject": "rejected", "undecided": "undecided"}
    counts = "".join(f", {verdicts[key]:,} {word}" for key, word in words.items() if verdicts[key])
    say(f"wrote {output}: {counted(verdicts.total(), 'part')}{counts}")
