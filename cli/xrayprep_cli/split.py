"""`xrayprep split`."""

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import exit_if_bad, print_grouping, print_result, print_splits


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: options.Out,
    ratios: options.Ratios = "7:2:1",
    group_by: options.GroupBy = None,
    seed: options.Seed = 0,
    to: options.To = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Divide into train, val and test, by class and without leaks."""
    with options.watched(run) as run:
        result = xrayprep.split(
            options.source(src),
            output,
            ratios=ratios,
            seed=seed,
            group_by=group_by,
            to=to,
            read=read,
            run=run,
        )
    stats = xrayprep.stats(result.dataset)
    print_result(result, as_json=as_json, grouping=result.split, splits=stats.splits)
    print_grouping(result.split, as_json=as_json)
    if not as_json:
        print_splits(stats)
    exit_if_bad(result.findings, run)
