"""`xrayprep simulate`."""

from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import print_result


def command(
    output: options.Out,
    count: Annotated[int, typer.Option(min=1, help="The number of images.")] = 20,
    size: Annotated[int, typer.Option(help="Pixels a side.")] = 2048,
    seed: options.Seed = 0,
    sound_share: Annotated[
        float, typer.Option(min=0, max=1, help="The share without a defect.")
    ] = 0.2,
    defect_size: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="MIN MAX", help="A defect's length in pixels; by default by its kind."
        ),
    ] = None,
    contrast: Annotated[
        tuple[float, float],
        typer.Option(metavar="MIN MAX", help="A defect's peak contrast over the noise."),
    ] = (4, 10),
    to: Annotated[options.LabelFormat, typer.Option(help="The label format to write.")] = "labelme",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Draw labelled 16-bit radiographs of simulated wheels."""
    with options.watched(options.running(workers, force)) as run:
        result = xrayprep.simulate(
            output,
            count=count,
            size=size,
            seed=seed,
            sound_share=sound_share,
            defect_size=defect_size,
            contrast_to_noise=contrast,
            to=to,
            run=run,
        )
    print_result(result, as_json=as_json)
