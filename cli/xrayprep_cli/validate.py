"""`xrayprep validate`."""

import itertools
from typing import Annotated, Literal

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.console import (
    CHECK_FAILED,
    print_json,
    say,
    shortened,
    show,
)
from xrayprep_cli.summaries import (
    validation_json,
    verdict,
)


@options.grouped(read=options.reading)
def command(
    *,
    src: options.Src,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    output_format: Annotated[
        Literal["table", "json", "junit", "github"],
        typer.Option("--format", help="How to print the findings."),
    ] = "table",
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Do not report this code. Repeatable.")
    ] = None,
    group_by: options.GroupBy = None,
    image_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="PIXELS",
            help="The long side, for a trainer that scales and takes no tiles.",
        ),
    ] = None,
    config: options.Config = None,
    read: "xrayprep.ReadOptions",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Check every image and label, and look for leaks; exit 1 on errors."""
    import msgspec

    from xrayprep.validation.rendering import as_github, as_junit

    rules = options.rules_for(src, config)
    rules = msgspec.structs.replace(
        rules,
        strict=strict or rules.strict,
        ignore=(*rules.ignore, *(code for codes in ignore or () for code in codes.split(","))),
        group_by=group_by or rules.group_by,
        image_size=image_size or rules.image_size,
    )
    with options.watched(options.running_anywhere(workers, scheduler)) as run:
        result = xrayprep.validate(options.source(src), rules=rules, read=read, run=run)
    findings = shortened(result.findings)
    if as_json or output_format == "json":
        print_json(validation_json(result))
    elif output_format == "table":
        _print_table(findings)
        show(verdict(result))
    else:
        print(as_junit(findings) if output_format == "junit" else as_github(findings))
        say(verdict(result))
    if not result.passed:
        raise typer.Exit(CHECK_FAILED)


def _print_table(findings: list["xrayprep.Finding"]) -> None:
    """Print one unwrapped row per message, so that paths can be searched for and clicked."""
    from xrayprep.findings import folded

    width = max((len(item.code) for item in findings), default=0)
    for (severity, code), alike in itertools.groupby(findings, lambda f: (f.severity, f.code)):
        items = list(alike)
        for line in folded(items):
            show(f"{severity:<7}  {code:<{width}}  {line}")
        show(f"{'':<7}  {'':<{width}}  -> {items[0].fix}")
