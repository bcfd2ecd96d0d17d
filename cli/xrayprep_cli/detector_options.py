"""Options that `train`, `evaluate` and `detect` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from xrayprep_detector import Detector

Device = Annotated[
    str, typer.Option(metavar="NAME", help="cpu, cuda, cuda:1 and so on; auto prefers CUDA.")
]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16"],
    typer.Option(help="auto is bfloat16 where the hardware has it."),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="SCORE", help="The lowest score that counts; by default the one the model carries."
    ),
]


def loading(
    weights: Annotated[
        Path, typer.Option(metavar="FILE", help="RUN/best.safetensors, or an exported .onnx file.")
    ],
    device: Device = "auto",
    precision: Precision = "auto",
    max_detections: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most detections per image; by default as in training."),
    ] = None,
    flips: Annotated[
        bool,
        typer.Option("--flips", help="Also look at three mirror images; takes four times as long."),
    ] = False,
) -> "Detector":
    """Return the model, loaded."""
    from xrayprep_detector import Detector

    return Detector.load(
        weights, device=device, precision=precision, max_detections=max_detections, flips=flips
    )
