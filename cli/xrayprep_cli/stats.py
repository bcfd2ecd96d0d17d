"""`xrayprep stats`."""

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.console import print_findings, print_json, shortened
from xrayprep_cli.summaries import exit_if_bad, print_groups, print_stats


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Count images, and defects by class, split, group and size."""
    import msgspec

    dataset = xrayprep.load(options.source(src), read, skip_bad=True)
    stats = xrayprep.stats(dataset, skip_bad=True)
    print_findings(dataset.findings)
    if as_json:
        print_json(msgspec.structs.asdict(stats) | {"findings": shortened(dataset.findings)})
    else:
        print_stats(stats)
        print_groups(stats)
    exit_if_bad(dataset.findings, run)
