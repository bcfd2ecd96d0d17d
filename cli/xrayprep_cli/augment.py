"""`xrayprep augment`."""

from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import exit_if_bad, print_result


def augmenting(
    copies: Annotated[
        int, typer.Option(metavar="N", help="Copies of each image, besides the original.")
    ] = 2,
    max_shift: Annotated[
        float, typer.Option(metavar="SHARE", help="The longest shift, as a share of each side.")
    ] = 0.1,
    flips: Annotated[bool, typer.Option(help="Mirror the copies.")] = True,
    quarter_turns: Annotated[
        bool, typer.Option("--quarter-turns", help="Also turn them by 90 degrees.")
    ] = False,
) -> "xrayprep.Augmentation":
    """Return how copies differ from their source."""
    return xrayprep.Augmentation(copies, max_shift, flips, quarter_turns)


@options.grouped(augmentation=augmenting, read=options.reading, run=options.running_anywhere)
def command(
    *,
    src: options.Src,
    output: options.Out,
    augmentation: "xrayprep.Augmentation",
    seed: options.Seed = 0,
    to: options.To = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Add flipped and shifted copies; of splits, only train grows."""
    with options.watched(run) as run:
        result = xrayprep.augment(
            options.source(src),
            output,
            augmentation=augmentation,
            seed=seed,
            to=to,
            read=read,
            run=run,
        )
    print_result(result, as_json=as_json, changes=True)
    exit_if_bad(result.findings, run)
