"""`xrayprep train`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import xrayprep
from xrayprep.errors import counted
from xrayprep_cli import detector_options, options
from xrayprep_cli.console import print_findings, print_json, say, short, show

if TYPE_CHECKING:
    from xrayprep.parallel.runner import Progress
    from xrayprep_detector import TrainResult
    from xrayprep_detector.training.state import Callbacks, Epoch

_BAR_STEPS = 1000


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="RUN", help="The folder to write.")
    ],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="fcn (the default), wheel-n, wheel-s, deim-n, deim-s, lmhd-n or lmhd.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Passes over the training images.")
    ] = None,
    limit: Annotated[
        str | None,
        typer.Option(
            "--time", metavar="15m", help="Fit the whole command into this time: 90s, 15m, 1h30m."
        ),
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(metavar="PIXELS", help="The input's long side, a multiple of 32."),
    ] = None,
    tile: Annotated[
        bool | None,
        typer.Option(
            "--tile/--no-tile",
            help="Work on tiles at native scale, or on whole images scaled to the input.",
        ),
    ] = None,
    pretrained: detector_options.Pretrained = False,
    pretrained_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="That backbone's timm name; resnet18.a1_in1k if none."),
    ] = None,
    pretrained_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Its weights as safetensors, instead of a download."),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Fine-tune this checkpoint, also on other classes."),
    ] = None,
    simulate: Annotated[
        bool | None,
        typer.Option(
            "--simulate/--no-simulate",
            help="Plant defects in the training images; always done if they have none.",
        ),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Plant only pore, shrinkage, crack or inclusion. Repeatable."
        ),
    ] = None,
    defect_size: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="MIN MAX", help="The lengths that must be found, in millimetres."),
    ] = None,
    pixel_size: Annotated[
        float | None,
        typer.Option(metavar="MM", help="Millimetres per pixel at the part; by default DICOM's."),
    ] = None,
    negative: Annotated[
        bool, typer.Option("--negative", help="Thick metal is bright, as on film.")
    ] = False,
    false_calls: Annotated[
        float | None,
        typer.Option(
            metavar="RATE",
            help="With no real defect, the false calls per sound image that set the threshold; "
            "by default 0.05.",
        ),
    ] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", help="Images per step, over all processes.")
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(metavar="default|paper", help="The optimiser, schedule and augmentation."),
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="RATE", help="The peak rate, instead of the recipe's.")
    ] = None,
    device: detector_options.Device = "auto",
    precision: detector_options.Precision = "auto",
    seed: Annotated[
        int | None, typer.Option(help="With --epochs on a CPU, the same seed gives the same bytes.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in RUN, with its own settings.")
    ] = False,
    allow_leaks: Annotated[
        bool,
        typer.Option("--allow-leaks", help="Do not check val and test; the checkpoint records it."),
    ] = False,
    group_by: options.GroupBy = None,
    config: options.Config = None,
    cache: Annotated[
        int,
        typer.Option(min=0, metavar="MB", help="Memory for decoded images; the rest go to TMPDIR."),
    ] = 2048,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Train a defect detector, even without defects; what is not given is chosen and printed."""
    started = time.monotonic()
    from msgspec.structs import replace

    import xrayprep_detector
    from xrayprep_detector.training.settings import DEFAULT_BACKBONE, parse_duration

    pretrained = bool(pretrained or pretrained_name or pretrained_file)
    settings = xrayprep_detector.TrainOptions(
        model=model,
        recipe=recipe,
        epochs=epochs,
        time=None if limit is None else parse_duration(limit),
        image_size=image_size,
        tile=tile,
        pretrained=(pretrained_name or DEFAULT_BACKBONE) if pretrained else None,
        pretrained_file=str(pretrained_file) if pretrained_file else None,
        weights=str(weights) if weights else None,
        simulate=simulate,
        kinds=tuple(sorted(set(kind))) if kind else None,
        defect_size=defect_size,
        pixel_size=pixel_size,
        negative=negative or None,
        false_calls=false_calls,
        batch=batch,
        learning_rate=learning_rate,
        seed=seed,
        allow_leaks=allow_leaks or None,
    )
    rules = options.rules_for(src, config)
    with options.watched(run) as run:
        result = xrayprep_detector.train(
            options.source(src),
            output,
            settings,
            resume=resume,
            device=device,
            precision=precision,
            cache_bytes=cache << 20,
            rules=replace(rules, group_by=group_by or rules.group_by),
            read=read,
            run=run,
            callbacks=_callbacks(run.progress),
            started=started,
        )
    if result:
        print_findings(result.findings)
        (print_json if as_json else _print_result)(result)


def _callbacks(bar: "Progress | None") -> "Callbacks":
    from xrayprep_detector import Callbacks

    begun = False

    def step(progress: float, _: float) -> None:
        nonlocal begun
        if bar:
            # A bar starts anew whenever it is told of a first item.
            bar("train", max(2, round(progress * _BAR_STEPS)) if begun else 1, _BAR_STEPS)
            begun = True

    return Callbacks(note=lambda line: say(short(line)), step=step, epoch=_print_epoch)


def _print_epoch(epoch: "Epoch", left: float) -> None:
    scores = "" if epoch.ap50 is None else f"  AP50 {epoch.ap50:.3f}  AP {epoch.ap:.3f}"
    skipped = f"  {counted(epoch.skipped, 'step')} skipped" if epoch.skipped else ""
    say(f"epoch {epoch.epoch:>3}  {_clock(left)} left  loss {epoch.loss:.2f}{scores}{skipped}")


def _print_result(result: "TrainResult") -> None:
    from xrayprep_detector.training.job import PLANTED_SCORE

    epochs, steps = counted(result.epochs, "epoch"), counted(result.steps, "step")
    show(f"trained {epochs}, {steps}, in {_clock(result.seconds)}")
    for name, scores in ((result.validated_on, result.val), ("test", result.test)):
        if scores and not scores.defects:
            rate = scores.false_calls_per_image
            show(f"{name}: no defects to find; {rate:.2f} false calls per image")
        elif scores:
            show(
                f"{name}: AP50 {scores.ap50:.3f}, AP {scores.ap:.3f}; at threshold "
                f"{scores.threshold:.2f}, recall {scores.recall:.3f} with "
                f"{scores.false_calls_per_image:.2f} false calls per image"
            )
    if result.validated_on.startswith("planted"):
        show(PLANTED_SCORE)
    show(f"model: {short(str(result.best))}")


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
