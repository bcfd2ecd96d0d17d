"""Options and checks that `train`, `evaluate` and `detect` share."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from xrayprep.errors import UsageError

if TYPE_CHECKING:
    from xrayprep_detector import Detector

_EXTRA = ("torch", "safetensors", "scipy", "numba", "hotcoco", "matplotlib")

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


def require_extra() -> None:
    """Say how to install the detector's libraries, if one is missing."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise UsageError(
            f"this command needs the `detector` extra ({', '.join(missing)} missing): "
            'run pip install ".[detector]" in the source folder'
        )


def loading(
    weights: Annotated[
        Path, typer.Option(metavar="FILE", help="A checkpoint, such as RUN/best.safetensors.")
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
    require_extra()
    from xrayprep_detector import Detector

    return Detector.load(
        weights, device=device, precision=precision, max_detections=max_detections, flips=flips
    )
