"""`xrayprep evaluate`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import xrayprep
import xrayprep_detector
from xrayprep.errors import UsageError, counted
from xrayprep_cli import detector_options, options
from xrayprep_cli.console import CHECK_FAILED, print_findings, print_json, print_table, say, show

_DEFECTS_LISTED = 10


def _loader(**flags: Any) -> Callable[[Path], "xrayprep_detector.Detector"]:
    """Return a function that loads weights. Its flags are those of `detect`, but `--weights`."""
    return functools.partial(detector_options.loading, **flags)


_flags = inspect.signature(detector_options.loading).parameters
_loader.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [flag for name, flag in _flags.items() if name != "weights"]
)


@options.grouped(load=_loader, read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    weights: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="RUN/best.safetensors, or an exported .onnx file. A second model is compared "
            "with the first.",
        ),
    ] = None,
    predictions: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="Any model's COCO results, folder of YOLO prediction files, or JSON lines from "
            "detect; in place of --weights, or to compare with them.",
        ),
    ] = None,
    load: Callable[[Path], "xrayprep_detector.Detector"],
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
    threshold: Annotated[
        list[float] | None,
        typer.Option(
            metavar="SCORE",
            help="The lowest score that counts; by default the one the model carries, and 0 for "
            "predictions. Give it twice for two models.",
        ),
    ] = None,
    target_recall: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Pick the highest threshold that finds this share of the defects, by default on "
            "val. Exit 1 if none does.",
        ),
    ] = None,
    iou: Annotated[
        float,
        typer.Option(
            metavar="SHARE", help="The overlap that finds a defect, in every figure but AP."
        ),
    ] = 0.5,
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="folder|REGEX|none",
            help="What names a part, since the intervals resample whole parts. By default it is "
            "told as in prepare.",
        ),
    ] = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled images, or compare two."""
    weights, predictions = weights or [], predictions or []
    thresholds: list[float | None] = [*threshold] if threshold else [None]
    names = [str(each) for each in (*weights, *predictions)]
    if not 1 <= len(names) <= 2:
        raise UsageError("give one model, or two to compare, with --weights or --predictions")
    if len(thresholds) > len(names):
        raise UsageError("give --threshold once, or once for each of two models")
    models: list[Any] = [*map(load, weights), *map(xrayprep_detector.Predictions, predictions)]
    result: xrayprep_detector.Evaluation | xrayprep_detector.Comparison
    with options.watched(run) as run:
        settings: dict[str, Any] = {
            "split": split,
            "target_recall": target_recall,
            "iou": iou,
            "group_by": group_by,
            "run_folder": weights[0].parent if weights else None,
            "output": output,
            "read": read,
            "run": run,
        }
        source = options.source(src)
        if models[1:]:
            settings |= {"thresholds": (thresholds[0], thresholds[-1]), "names": tuple(names)}
            result = xrayprep_detector.compare(source, *models, **settings)
            results = [result.first, result.second]
        else:
            settings |= {"threshold": thresholds[0], "name": names[0]}
            result = xrayprep_detector.evaluate(source, *models, **settings)
            results = [result]

    from xrayprep_detector.evaluation import summary

    print_findings(dict.fromkeys(item for each in results for item in each.findings))
    cautions = (summary.cautions(each, on_purpose=split == "train") for each in results)
    for caution in dict.fromkeys(text for own in cautions for text in own):
        say(f"warning: {caution}")
    if as_json:
        print_json(result)
    else:
        _print_result(result, results)
    if predictions and threshold is None and target_recall is None:
        say("every prediction counts; --threshold or --target-recall sets the lowest score")
    say(f"plots and gallery: {output}" if output else "-o OUT also writes plots and a gallery")
    if target_recall is not None:
        _report_target(results)


def _report_target(results: "list[xrayprep_detector.Evaluation]") -> None:
    for each in results:
        target, whose = (
            f"a recall of {each.target_recall:g}",
            f"{each.name}: " if results[1:] else "",
        )
        if each.target_reached:
            say(f"{whose}--threshold {each.threshold} gives {target} or more here")
        else:
            most = f"the most is {each.recall:.3f}, at {each.threshold}"
            say(f"{whose}no threshold reaches {target} here; {most}")
    if not all(each.target_reached for each in results):
        raise typer.Exit(CHECK_FAILED)
    if results[0].split == "test":
        say(
            "warning: it was picked on the test split, so these figures flatter and are no test; "
            "pick it with --split val"
        )
    else:
        say("it was picked on these very images, so check it on others, such as --split test")


def _print_result(
    result: "xrayprep_detector.Evaluation | xrayprep_detector.Comparison",
    results: "list[xrayprep_detector.Evaluation]",
) -> None:
    from xrayprep_detector.evaluation import summary

    show(summary.images_line(results[0]))
    if isinstance(result, xrayprep_detector.Evaluation):
        lines = [summary.model_line(result), *summary.verdict_lines(result)]
    else:
        lines = [
            f"{key}: {summary.model_line(getattr(result, key))}" for key in ("first", "second")
        ]
    for line in lines:
        show(line)
    for table in summary.tables(result):
        print_table(*table)
    if not isinstance(result, xrayprep_detector.Evaluation):
        _print_only(result)


def _print_only(result: "xrayprep_detector.Comparison") -> None:
    for which, defects in (("first", result.only_first), ("second", result.only_second)):
        show("")
        show(f"only the {which} finds {counted(len(defects), 'defect')}")
        for each in defects[:_DEFECTS_LISTED]:
            show(f"  {each.image}: {each.label} at {each.bbox[0]:.0f}, {each.bbox[1]:.0f}")
        if more := defects[_DEFECTS_LISTED:]:
            show(f"  and {len(more)} more; --json lists all")
