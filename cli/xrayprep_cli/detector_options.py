"""Options that the commands which train or run a model share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from xrayprep_cli.console import say

if TYPE_CHECKING:
    from xrayprep_detector import Detector
    from xrayprep_detector.inspection.parts import Parts

RECORD_FOLDER = Path("inspections")
"""Where a station keeps its record, unless `-o` says otherwise."""

Device = Annotated[
    str, typer.Option(metavar="NAME", help="cpu, cuda, cuda:1 and so on; auto prefers CUDA.")
]
Precision = Annotated[
    Literal["auto", "float32", "bfloat16"],
    typer.Option(help="auto is bfloat16 where the hardware has it."),
]
Pretrained = Annotated[
    bool,
    typer.Option("--pretrained", help="Start from an ImageNet backbone; it is downloaded once."),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="SCORE", help="The lowest score that counts; by default the one the model carries."
    ),
]
MaxDetections = Annotated[
    int | None,
    typer.Option(metavar="N", help="The most detections per image; by default as in training."),
]
Flips = Annotated[
    bool,
    typer.Option("--flips", help="Also look at three mirror images; takes four times as long."),
]


def loading(
    weights: Annotated[
        Path, typer.Option(metavar="FILE", help="RUN/best.safetensors, or an exported .onnx file.")
    ],
    device: Device = "auto",
    precision: Precision = "auto",
    max_detections: MaxDetections = None,
    flips: Flips = False,
) -> "Detector":
    """Return the model, loaded."""
    from xrayprep_detector import Detector

    return Detector.load(
        weights, device=device, precision=precision, max_detections=max_detections, flips=flips
    )


def warn_if_untrained(detector: "Detector") -> None:
    """Warn of a model that would pass any part."""
    if detector.card.training.ap50 == 0:
        say("warning: this model found no defect in its own validation images")


def gathering(
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="folder|REGEX|diconde",
            help="Give one verdict for each part, named by its folder, a pattern's captures, or "
            "its DICONDE component ID.",
        ),
    ] = None,
    views: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="A part is undecided unless N different views come. Without --group-by, the "
            "DICONDE component ID names it.",
        ),
    ] = None,
) -> "Parts | None":
    """Return how images are gathered into parts, or None if each stands alone."""
    if group_by is None and views is None:
        return None
    from xrayprep_detector.inspection.parts import Parts

    return Parts(group_by, views)
