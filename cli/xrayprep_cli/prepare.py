"""`xrayprep prepare`."""

from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.console import CHECK_FAILED, print_findings, say, short
from xrayprep_cli.summaries import (
    exit_if_bad,
    print_grouping,
    print_result,
    print_stats,
    validation_json,
    verdict,
)


@options.grouped(
    recipe=options.enhancing,
    augmentation=options.augmenting,
    read=options.reading,
    run=options.running_anywhere,
)
def command(
    *,
    src: options.Src,
    output: options.Out,
    ratios: options.Ratios = "7:2:1",
    group_by: options.GroupBy = None,
    keep_splits: Annotated[
        bool,
        typer.Option(
            "--keep-splits", help="Keep the source's own splits instead of dividing it anew."
        ),
    ] = False,
    enhance: Annotated[bool, typer.Option(help="Enhance the images, or keep their pixels.")] = True,
    recipe: "xrayprep.Recipe",
    image_format: options.ImageFormat = "jpg",
    quality: options.Quality = 95,
    augmentation: "xrayprep.Augmentation",
    seed: options.Seed = 0,
    to: Annotated[options.LabelFormat, typer.Option(help="The label format to write.")] = "coco",
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the output has warnings.")
    ] = False,
    config: options.Config = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Split, enhance, augment train, write COCO, validate and report."""
    import msgspec

    rules = options.rules_for(src, config)
    with options.watched(run) as run:
        result = xrayprep.prepare(
            options.source(src),
            output,
            ratios=ratios,
            group_by=group_by,
            keep_splits=keep_splits,
            recipe=recipe if enhance else None,
            format=image_format,
            quality=quality,
            augmentation=augmentation,
            seed=seed,
            to=to,
            rules=msgspec.structs.replace(rules, strict=strict or rules.strict),
            read=read,
            run=run,
        )
    more = {
        "grouping": result.split,
        "stats": result.stats,
        "validation": validation_json(result.validation),
        "report": short(str(result.report)),
    }
    print_result(result, as_json=as_json, **more)
    if result.split:
        print_grouping(result.split, as_json=as_json)
    if not as_json:
        print_stats(result.stats)
    print_findings(result.validation.findings)
    say(f"validation of the output {verdict(result.validation)}")
    say(f"report: {more['report']}")
    exit_if_bad(result.findings, run)
    if not result.validation.passed:
        raise typer.Exit(CHECK_FAILED)
