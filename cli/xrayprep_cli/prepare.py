"""`xrayprep prepare`."""

import inspect
from typing import Annotated, Literal

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.augment import augmenting
from xrayprep_cli.console import CHECK_FAILED, print_findings, say, short
from xrayprep_cli.split import Prune, Ratios, Resplit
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
    augmentation=augmenting,
    read=options.reading,
    run=options.running_anywhere,
)
def command(
    *,
    context: typer.Context,
    src: options.Src,
    output: options.Out,
    ratios: Ratios = "7:2:1",
    group_by: options.GroupBy = None,
    resplit: Resplit = False,
    prune: Prune = False,
    keep_splits: Annotated[
        bool, typer.Option("--keep-splits", help="Keep the source's splits, as by default.")
    ] = False,
    enhance: Annotated[
        bool | None,
        typer.Option(help="Enhance the images, or keep their pixels; by default as OUT has them."),
    ] = None,
    recipe: "xrayprep.Recipe",
    image_format: Annotated[
        Literal["jpg", "png", "tif"] | None,
        typer.Option("--format", help="jpg and png have 8 bits, tif 16; by default OUT's, or jpg."),
    ] = None,
    quality: Annotated[
        int | None,
        typer.Option(min=1, max=100, metavar="N", help="JPEG quality; by default OUT's, or 95."),
    ] = None,
    augmentation: "xrayprep.Augmentation",
    seed: options.Seed = 0,
    to: Annotated[
        options.LabelFormat | None,
        typer.Option(help="The label format to write; by default OUT's, or coco."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the output has warnings.")
    ] = False,
    config: options.Config = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Make a dataset or add to one: split, enhance, augment, validate and report."""
    import msgspec

    rules = options.rules_for(src, config)
    sources = map(context.get_parameter_source, inspect.signature(options.enhancing).parameters)
    if enhance is None and all(each and each.name == "DEFAULT" for each in sources):
        chosen: xrayprep.Recipe | str | None = "auto"
    else:
        chosen = None if enhance is False else recipe
    with options.watched(run) as run:
        result = xrayprep.prepare(
            options.source(src),
            output,
            ratios=ratios,
            group_by=group_by,
            resplit=resplit,
            prune=prune,
            keep_splits=keep_splits,
            recipe=chosen,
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
    print_result(result, as_json=as_json, changes=True, **more)
    print_grouping(result.split, as_json=as_json)
    if not as_json:
        print_stats(result.stats)
    print_findings(result.validation.findings)
    say(f"validation of the output {verdict(result.validation)}")
    say(f"report: {more['report']}")
    if any(item.code == "leak" for item in result.validation.errors):
        say("the dataset is written, but its splits leak; run this again with --resplit")
    exit_if_bad(result.findings, run)
    if not result.validation.passed:
        raise typer.Exit(CHECK_FAILED)
