"""`xrayprep qualify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import xrayprep
import xrayprep_detector
from xrayprep.errors import UsageError, counted
from xrayprep_cli import detector_options, inspection_options, options
from xrayprep_cli.console import CHECK_FAILED, print_findings, print_json, say, show

if TYPE_CHECKING:
    from xrayprep_detector import Detector, Limits, Planting, Qualification, Requirements


def _model(
    weights: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The model to qualify. Without it, SRC is a table."),
    ] = None,
    device: detector_options.Device = "auto",
    precision: detector_options.Precision = "auto",
    max_detections: detector_options.MaxDetections = None,
    flips: detector_options.Flips = False,
) -> "Detector | None":
    if weights is None:
        return None
    return detector_options.loading(weights, device, precision, max_detections, flips)


def _requiring(
    max_a90_95: Annotated[
        str | None,
        typer.Option("--max-a90-95", metavar="SIZE", help="The a90/95 to show, such as 1.5mm."),
    ] = None,
    min_found: Annotated[
        float | None, typer.Option(metavar="SHARE", help="The share of defects to be found.")
    ] = None,
    max_rejected: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The share of sound parts that may fail to pass."),
    ] = None,
    max_passed: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The share of defective parts that may pass."),
    ] = None,
) -> "Requirements":
    return xrayprep_detector.Requirements(max_a90_95, min_found, max_rejected, max_passed)


def _limiting(
    limits: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.toml", help="The station's limits; by default any defect rejects a part."
        ),
    ] = None,
) -> "Limits | None":
    return xrayprep_detector.load_limits(limits) if limits else None


def _planting(
    plant: Annotated[
        bool,
        typer.Option("--plant", help="Plant defects of stepped sizes into the sound images."),
    ] = False,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="pore, the default, or shrinkage, crack or inclusion. Repeatable."
        ),
    ] = None,
    defect_size: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="MIN MAX", help="Their lengths, such as 0.5mm 4mm; by default 4 32 px."
        ),
    ] = None,
    contrast: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="MIN MAX",
            help="Their peaks over the noise at those lengths; by default half the length in px.",
        ),
    ] = None,
    negative: Annotated[
        bool, typer.Option("--negative", help="Thick metal is bright, as on film.")
    ] = False,
) -> "Planting | None":
    if plant:
        return xrayprep_detector.Planting(
            defect_size, contrast, kind or ("pore",), negative or None
        )
    if kind or defect_size or contrast or negative:
        raise UsageError("--kind, --defect-size, --contrast and --negative need --plant")
    return None


@options.grouped(
    require=_requiring,
    plant=_planting,
    scale=inspection_options.measuring,
    limits=_limiting,
    read=options.reading,
    run=options.running,
    detector=_model,
)
def command(
    *,
    src: Annotated[
        str,
        typer.Argument(metavar="SRC", help="Labelled images, or a hit-or-miss table as CSV."),
    ],
    detector: "Detector | None",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="A folder for the report."),
    ] = None,
    require: "Requirements",
    split: Annotated[
        Literal["train", "val", "test", "all"] | None,
        typer.Option(help="The images to use; by default test, or else val, or else all."),
    ] = None,
    group_by: options.GroupBy = None,
    measure: Annotated[
        Literal["length", "diameter"] | None,
        typer.Option(help="What a flaw's size is; by default its length."),
    ] = None,
    size_axis: Annotated[
        Literal["linear", "log"] | None,
        typer.Option(help="Fit against the size or its logarithm; by default the data decide."),
    ] = None,
    threshold: detector_options.Threshold = None,
    scale: "xrayprep_detector.Scale",
    limits: "Limits | None",
    plant: "Planting | None",
    seed: options.Seed = 0,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Show from which size a model or an inspector finds defects.

    Each figure has its 95% bound. With a requirement, exit 1 unless the bound meets it.
    """
    with options.watched(run) as run:
        result = xrayprep_detector.qualify(
            options.source(src),
            detector,
            output,
            require=require,
            axis=size_axis,
            split=split,
            group_by=group_by,
            threshold=threshold,
            scale=scale,
            limits=limits,
            measure=measure,
            plant=plant,
            seed=seed,
            read=read,
            run=run,
        )
    print_findings(result.findings)
    for note in result.notes:
        say(f"note: {note}")
    (print_json if as_json else _print_result)(result)
    say(f"report: {output / 'qualification.html'}" if output else "-o OUT also writes a report")
    if result.passed is False:
        raise typer.Exit(CHECK_FAILED)


def _print_result(result: "Qualification") -> None:
    from xrayprep_detector.qualification.rates import percent

    caveat = f" ({result.caveat})" if result.caveat else ""
    flaws = f"{counted(result.flaws, 'distinct flaw')} in {counted(result.flawed_parts, 'part')}"
    show(f"{counted(len(result.trials), 'trial')} of {flaws}")
    if result.curve:
        sizes = {"a50": result.a50, "a90": result.a90, "a90/95": result.a90_95}
        show(", ".join(f"{name} {result.size(size)}" for name, size in sizes.items()) + caveat)
    else:
        show("too little evidence for a50, a90 or a90/95:")
        for lack in result.needed:
            show(f"  {lack}")
    rates = (
        ("defects found", result.found, "least", caveat),
        (
            "sound parts rejected",
            result.sound_rejected,
            "most",
            caveat * (result.basis != "planted"),
        ),
        ("defective parts passed", result.defective_passed, "most", caveat),
    )
    for name, rate, side, remark in rates:
        if rate.bound is None:
            show(f"{name}: not tested")
        else:
            bound = f"at {side} {percent(rate.bound, up=side == 'most')} with 95% confidence"
            show(f"{name}: {rate.count:,} of {rate.total:,} ({rate.rate:.1%}), {bound}{remark}")
    show(f"false calls: {result.false_call_summary}")
    for check in result.checks:
        show(f"{'met' if check.passed else 'not met'}: {check.reason}{caveat}")
