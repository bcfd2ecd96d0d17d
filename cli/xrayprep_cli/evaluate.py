"""`xrayprep evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import xrayprep
import xrayprep_detector
from xrayprep_cli import detector_options, options
from xrayprep_cli.console import print_findings, print_json, print_table, say, show


@options.grouped(detector=detector_options.loading, read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    detector: "xrayprep_detector.Detector",
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="The images to score; by default test, or else val, or else all."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A folder for the figures, precision-recall curves and confusion matrix.",
        ),
    ] = None,
    threshold: detector_options.Threshold = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Score a trained model on labelled images."""
    with options.watched(run) as run:
        result = xrayprep_detector.evaluate(
            options.source(src),
            detector,
            output,
            split=split,
            threshold=threshold,
            read=read,
            run=run,
        )
    print_findings(result.findings)
    if result.seen_in_training and split != "train":
        say(f"warning: the model was trained on {result.seen_in_training} of these very images")
    if result.allow_leaks:
        say("warning: the model was trained with --allow-leaks, so these scores may flatter")
    if not result.defects:
        say("warning: these images have no defect, so only the false calls mean anything")
    (print_json if as_json else _print_result)(result)
    say(f"plots: {output}" if output else "-o OUT also draws the curves and the confusion matrix")


def _print_result(result: "xrayprep_detector.Evaluation") -> None:
    sizes = {"small": result.ap_small, "medium": result.ap_medium, "large": result.ap_large}
    show(f"{result.split}: {result.images} image(s), {result.defects} defect(s)")
    by_size = ", ".join(f"{name} {_share(value)}" for name, value in sizes.items())
    show(f"AP50 {result.ap50:.3f}, AP {result.ap:.3f} ({by_size})")
    show(
        f"at threshold {result.threshold:.2f}: recall {result.recall:.3f}, precision "
        f"{result.precision:.3f}, {result.false_calls_per_image:.2f} false calls per image"
    )
    show(
        f"{result.model}: {result.parameters / 1e6:.2f} M parameters, {result.gflops:.2f} GFLOPs, "
        f"{result.fps:.1f} frames per second ({result.engine}), "
        f"at most {result.max_detections} detections per image"
    )
    print_table(
        ("class", "defects", "AP50", "AP", "recall", "false calls"),
        (
            (name, own.defects, *map(_share, (own.ap50, own.ap, own.recall)), own.false_calls)
            for name, own in result.classes.items()
        ),
    )


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
