"""`xrayprep augment`."""

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import exit_if_bad, print_result


@options.grouped(
    augmentation=options.augmenting, read=options.reading, run=options.running_anywhere
)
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
    print_result(result, as_json=as_json)
    exit_if_bad(result.findings, run)
