"""`xrayprep detect`."""

import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

import xrayprep
import xrayprep_detector
from xrayprep_cli import detector_options, options
from xrayprep_cli.console import BAD_INPUT, CHECK_FAILED, print_findings, print_json, say, short


@options.grouped(detector=detector_options.loading, read=options.reading)
def command(
    *,
    src: options.Src,
    detector: "xrayprep_detector.Detector",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="A folder for the images with their boxes drawn."
        ),
    ] = None,
    threshold: detector_options.Threshold = None,
    heatmap: Annotated[
        bool, typer.Option("--heatmap", help="Lay a Grad-CAM map over each picture; needs -o.")
    ] = False,
    heatmap_kind: Annotated[
        Literal["plain", "sharp"],
        typer.Option(help="plain is Grad-CAM as published; sharp keeps each cell's own gradient."),
    ] = "sharp",
    fail_on_defect: Annotated[
        bool, typer.Option("--fail-on-defect", help="Exit 1 if any image has a detection.")
    ] = False,
    read: "xrayprep.ReadOptions",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="The output is always JSON.")] = False,
) -> None:
    """Find defects in raw or enhanced images; one JSON line each."""
    if detector.card.training.ap50 == 0:
        say("warning: this model found no defect in its own validation images")
    run = options.running(workers, force)
    findings: list[xrayprep.Finding] = []
    images = rejected = unread = 0
    # On a terminal the lines themselves show the progress.
    with nullcontext(run) if sys.stdout.isatty() else options.watched(run) as run:
        outcomes = xrayprep_detector.detect(
            options.source(src),
            detector,
            output,
            threshold=threshold,
            heatmap=heatmap_kind if heatmap else None,
            read=read,
            run=run,
        )
        with closing(outcomes):
            for each in outcomes:
                picture = each.picture and short(str(each.picture))
                line = {"detections": each.detections, "error": each.error, "picture": picture}
                present = {key: value for key, value in line.items() if value is not None}
                print_json({"path": short(str(each.path))} | present)
                sys.stdout.flush()
                images += 1
                rejected += bool(each.detections)
                unread += each.error is not None
                findings += each.findings
    print_findings(findings)
    say(f"{images} image(s): {rejected} with defects" + f", {unread} not read" * bool(unread))
    if unread:
        raise typer.Exit(BAD_INPUT)
    if fail_on_defect and rejected:
        raise typer.Exit(CHECK_FAILED)
