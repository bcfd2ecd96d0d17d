"""`xrayprep export`."""

from pathlib import Path
from typing import Annotated

import typer

from xrayprep_cli import options
from xrayprep_cli.console import print_json, show


def command(
    *,
    weights: Annotated[
        Path, typer.Option(metavar="FILE", help="A checkpoint, such as RUN/best.safetensors.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")
    ],
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE", help="The one for the file to carry, if not the model's own."
        ),
    ] = None,
    max_detections: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Make room for more detections than in training."),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Write a model as ONNX, which `detect` and `evaluate` run without torch."""
    from xrayprep_detector.exporting.export import export

    result = export(
        weights, output, threshold=threshold, max_detections=max_detections, force=force
    )
    if as_json:
        print_json(result)
        return
    size = "any size of" if result.any_size else f"{result.width}×{result.height}"
    show(
        f"{result.path}: {result.model}, {size} input, "
        f"threshold {result.threshold:.3g}, {result.bytes / 1e6:.1f} MB; "
        f"it agrees with the checkpoint to {result.difference:.1e}"
    )
