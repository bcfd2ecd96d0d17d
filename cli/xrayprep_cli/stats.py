"""`xrayprep stats`."""

from pathlib import Path
from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.console import print_findings, print_json, say, short, shortened
from xrayprep_cli.summaries import exit_if_bad, print_groups, print_stats, verdict


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Also write a page with charts, contrast, a gallery and validate's findings.",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Decides which defects the page samples.")
    ] = 0,
    config: options.Config = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Count images, and defects by class, split, group and size."""
    import msgspec

    source, report = options.source(src), None
    if html:
        rules = options.rules_for(src, config)
        with options.watched(run) as run:
            report = xrayprep.report(source, html, seed=seed, rules=rules, read=read, run=run)
    counted = report.validation.dataset if report else source
    dataset = xrayprep.load(counted, read, skip_bad=True, workers=run.workers)
    stats = report.stats if report else xrayprep.stats(dataset, skip_bad=True)
    findings, more = dataset.findings, {}
    if report:
        codes = ("image-unreadable", "image-missing")
        undecodable = [each for each in report.validation.errors if each.code in codes]
        findings = tuple(dict.fromkeys((*findings, *undecodable)))
        more = {"report": short(str(report.path))}
    print_findings(findings)
    if as_json:
        print_json(msgspec.structs.asdict(stats) | {"findings": shortened(findings)} | more)
    else:
        print_stats(stats)
        print_groups(stats)
    if report:
        say(f"validation {verdict(report.validation)}")
        say(f"report: {more['report']}")
    exit_if_bad(findings, run)
