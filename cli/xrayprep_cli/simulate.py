"""`xrayprep simulate`."""

from typing import Annotated, Any

import typer

import xrayprep
from xrayprep.errors import UsageError
from xrayprep_cli import options
from xrayprep_cli.summaries import exit_if_bad, print_result

_FLAGS = {
    "kinds": "--kind",
    "contrast_to_noise": "--contrast",
    "read": "an option for reading a source",
}


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    output: options.Out,
    onto: Annotated[
        str | None,
        typer.Option(metavar="SRC", help="Put defects into copies of these raw radiographs."),
    ] = None,
    count: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="The number of new images: 20, or with --onto one of each."
        ),
    ] = None,
    seed: options.Seed = 0,
    size: Annotated[
        int | None, typer.Option(metavar="PIXELS", help="Pixels a side; by default 2048.")
    ] = None,
    sound_share: Annotated[
        float | None,
        typer.Option(
            min=0, max=1, metavar="SHARE", help="The share without a defect; by default 0.2."
        ),
    ] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only pore, shrinkage, crack or inclusion. Repeatable."),
    ] = None,
    defect_size: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="MIN MAX", help="A defect's length in pixels; by default by its kind."
        ),
    ] = None,
    contrast: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="MIN MAX", help="A defect's peak over the noise; by default 4 10."),
    ] = None,
    defects: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="MIN MAX", help="New defects per copy; by default 1 4."),
    ] = None,
    moved_share: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="The share that are real ones, moved; 0.5 if SRC is split, else 0.",
        ),
    ] = None,
    negative: Annotated[
        bool, typer.Option("--negative", help="Thick metal is bright, as on film.")
    ] = False,
    to: Annotated[
        options.LabelFormat | None,
        typer.Option(help="The label format to write; by default the source's, or labelme."),
    ] = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Draw labelled radiographs of simulated wheels, or put defects into real ones."""
    shared = _given(count=count, seed=seed, to=to)
    for_wheels = _given(
        size=size,
        kinds=kind,
        sound_share=sound_share,
        defect_size=defect_size,
        contrast_to_noise=contrast,
    )
    for_onto = _given(
        defects=defects,
        moved_share=moved_share,
        negative=negative or None,
        read=None if read == xrayprep.ReadOptions() else read,
    )
    for name in for_onto if onto is None else for_wheels:
        flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
        raise UsageError(f"{flag} {'needs' if onto is None else 'does not go with'} --onto")
    with options.watched(run) as run:
        if onto is None:
            result = xrayprep.simulate(output, **shared, **for_wheels, run=run)
        else:
            from xrayprep.commands.simulate_onto import simulate_onto

            result = simulate_onto(options.source(onto), output, **shared, **for_onto, run=run)
    print_result(result, as_json=as_json)
    exit_if_bad(result.findings, run)


def _given(**values: Any) -> dict[str, Any]:
    """Return the flags that were passed, so that the others keep the library's defaults."""
    return {name: value for name, value in values.items() if value is not None}
