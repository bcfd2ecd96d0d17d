"""`xrayprep review`."""

import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import typer

import xrayprep
import xrayprep_detector
from xrayprep.errors import UsageError, counted
from xrayprep_cli import detector_options, options
from xrayprep_cli.console import print_findings, print_json, print_table, say, short, show

_ROWS_SHOWN = 10
_POOR_AGREEMENT = 0.5


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: options.Out,
    limit: Annotated[
        str | None,
        typer.Option(
            "--time", metavar="15m", help="Fit the whole command into this time; by default 15m."
        ),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Instead, train each fold for so many passes.")
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(metavar="N", help="Models to train, each judging the rest; by default 3."),
    ] = None,
    pretrained: detector_options.Pretrained = False,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Train nothing; judge the images new to this model."),
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Train nothing; use an earlier review's predictions.jsonl, COCO results, a folder "
            "of YOLO predictions or the JSON lines of detect.",
        ),
    ] = None,
    split: Annotated[
        Literal["train", "val", "test", "all"], typer.Option(help="The images to judge.")
    ] = "all",
    group_by: options.GroupBy = None,
    unlabelled: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="More images, from which to choose what to label next."),
    ] = None,
    next_count: Annotated[
        int, typer.Option("--next", min=0, metavar="N", help="How many of those to list.")
    ] = 50,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Decides the folds and their training.")
    ] = 0,
    device: detector_options.Device = "auto",
    precision: detector_options.Precision = "auto",
    config: options.Config = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Rank likely label errors, and list what to label next."""
    started = time.monotonic()
    training = pretrained or any(each is not None for each in (limit, epochs, folds))
    if sum(map(bool, (training, weights, predictions))) > 1:
        raise UsageError(
            "give --weights, --predictions or flags for training, and only one of them"
        )
    model: xrayprep_detector.Detector | xrayprep_detector.Predictions | xrayprep_detector.Folds
    if weights:
        model = xrayprep_detector.Detector.load(weights, device=device, precision=precision)
    elif predictions:
        model = xrayprep_detector.Predictions(predictions)
    else:
        from xrayprep_detector.training.settings import DEFAULT_BACKBONE, parse_duration

        settings = xrayprep_detector.TrainOptions(
            epochs=epochs,
            time=None if limit is None else parse_duration(limit),
            pretrained=DEFAULT_BACKBONE if pretrained else None,
        )
        model = xrayprep_detector.Folds(
            count=xrayprep_detector.Folds.count if folds is None else folds,
            options=settings,
            device=device,
            precision=precision,
            note=say,
            started=started,
        )
    with options.watched(run) as run:
        result = xrayprep_detector.review(
            options.source(src),
            output,
            model,
            split=split,
            unlabelled=unlabelled,
            next_count=next_count,
            group_by=group_by or options.rules_for(src, config).group_by,
            seed=seed,
            read=read,
            run=run,
        )
    print_findings(result.findings)
    (print_json if as_json else _print_result)(result)
    if result.agreement is not None and result.agreement < _POOR_AGREEMENT:
        say(
            f"warning: the model finds only {result.agreement:.0%} of the labels, so many suspects "
            "are its own errors; a longer --time or --pretrained helps"
        )
    say(f"page: {output / 'review.html'}")
    if result.suspects:
        say(f"correct {output / 'labelme'} in LabelMe, then give that folder to `xrayprep prepare`")


def _print_result(result: "xrayprep_detector.Review") -> None:
    kinds = Counter(each.kind for each in result.suspects)
    doubted = len({each.path for each in result.suspects})
    line = (
        f"{counted(kinds.total(), 'suspect')} in {doubted:,} of {counted(result.images, 'image')}"
    )
    counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items()))
    show(f"{line}: {counts}" if counts else line)
    if result.next:
        first = short(str(result.next[0]))
        show(f"to label next: {counted(len(result.next), 'image')} in next.txt, first {first}")
    if result.suspects:
        print_table(
            ("image", "doubt", "score"),
            (
                (short(str(each.path)), each.question, f"{each.score:.2f}")
                for each in result.suspects[:_ROWS_SHOWN]
            ),
        )
