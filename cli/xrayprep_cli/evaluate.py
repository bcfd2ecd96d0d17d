"""`xrayprep evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import xrayprep
import xrayprep_detector
from xrayprep.errors import counted
from xrayprep_cli import detector_options, options
from xrayprep_cli.console import CHECK_FAILED, print_findings, print_json, print_table, say, show


@options.grouped(detector=detector_options.loading, read=options.reading, run=options.running)
def command(
    *,
    context: typer.Context,
    src: options.Src,
    detector: "xrayprep_detector.Detector",
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(
            help="The images to score; by default test, or else val, or else all. "
            "Given as train or all, it also scores images that are no fair test."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A folder for the figures, the plots and a gallery of the mistakes.",
        ),
    ] = None,
    threshold: detector_options.Threshold = None,
    target_recall: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Pick the highest threshold that finds this share of the defects, by default on "
            "val. Exit 1 if none does.",
        ),
    ] = None,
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
            target_recall=target_recall,
            run_folder=Path(context.params["weights"]).parent,
            read=read,
            run=run,
        )
    print_findings(result.findings)
    if result.seen_in_training and split != "train":
        say(f"warning: the model was trained on {result.seen_in_training} of these very images")
    if result.allow_leaks:
        say("warning: the model was trained with --allow-leaks, so these scores may flatter")
    if result.model_labelled:
        images = counted(result.model_labelled, "image")
        say(f"warning: the labels of {images} are a model's, and unchecked")
    if result.left_out:
        say(f"warning: the scores leave out {counted(result.left_out, 'image')}, as no fair test")
    if not result.defects:
        say("warning: these images have no defect, so only the false calls mean anything")
    (print_json if as_json else _print_result)(result)
    say(f"plots and gallery: {output}" if output else "-o OUT also writes plots and a gallery")
    if result.target_recall is not None:
        _report_target(result)


def _report_target(result: "xrayprep_detector.Evaluation") -> None:
    target, threshold = f"a recall of {result.target_recall:g}", result.threshold
    if not result.target_reached:
        say(f"no threshold reaches {target} here; the most is {result.recall:.3f}, at {threshold}")
        raise typer.Exit(CHECK_FAILED)
    say(f"--threshold {threshold} gives {target} or more here")
    if result.split == "test":
        say(
            "warning: it was picked on the test split, so these figures flatter and are no test; "
            "pick it with --split val"
        )
    else:
        say("it was picked on these very images, so check it on others, such as --split test")


def _print_result(result: "xrayprep_detector.Evaluation") -> None:
    sizes = {"small": result.ap_small, "medium": result.ap_medium, "large": result.ap_large}
    show(f"{result.split}: {counted(result.images, 'image')}, {counted(result.defects, 'defect')}")
    by_size = ", ".join(f"{name} {_share(value)}" for name, value in sizes.items())
    ap50 = f"AP50 {result.ap50:.3f} (small {_share(result.ap50_small)})"
    show(f"{ap50}, AP {result.ap:.3f} ({by_size})")
    show(
        f"at threshold {result.threshold:.3g}: recall {result.recall:.3f}, precision "
        f"{result.precision:.3f}, {result.false_calls_per_image:.2f} false calls per image"
    )
    shares = {
        "sound images rejected": (result.sound_rejected, result.sound_images),
        "defective images passed": (result.defective_passed, result.defective_images),
    }
    for name, (share, count) in shares.items():
        if share is not None:
            show(f"{name}: {round(share * count)} of {count} ({share:.1%})")
        else:
            show(f"{name}: not known, since there is none here")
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
    if result.recall_by_size:
        print_table(
            ("longer side (px)", "defects", "recall"),
            ((each.name, each.defects, _share(each.recall)) for each in result.recall_by_size),
        )


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
