"""`xrayprep split`."""

from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.console import CHECK_FAILED
from xrayprep_cli.summaries import exit_if_bad, print_grouping, print_result, print_splits

Ratios = Annotated[
    str, typer.Option(metavar="A:B:C", help="The shares of train, val and test for new images.")
]
Resplit = Annotated[
    bool,
    typer.Option("--resplit", help="Divide all images anew; old scores and models no longer hold."),
]
Prune = Annotated[
    bool,
    typer.Option(
        "--prune", help="Drop images whose file is gone from SRC; with --force, from anywhere."
    ),
]


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: options.Out,
    ratios: Ratios = "7:2:1",
    group_by: options.GroupBy = None,
    resplit: Resplit = False,
    prune: Prune = False,
    seed: options.Seed = 0,
    to: options.To = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Divide into train, val and test without leaks, or add to such a dataset."""
    with options.watched(run) as run:
        result = xrayprep.split(
            options.source(src),
            output,
            ratios=ratios,
            seed=seed,
            group_by=group_by,
            resplit=resplit,
            prune=prune,
            to=to,
            read=read,
            run=run,
        )
    stats = xrayprep.stats(result.dataset)
    print_result(result, as_json=as_json, changes=True, grouping=result.split, splits=stats.splits)
    print_grouping(result.split, as_json=as_json)
    if not as_json:
        print_splits(stats)
    exit_if_bad(result.findings, run)
    if result.split.leaking:
        raise typer.Exit(CHECK_FAILED)
