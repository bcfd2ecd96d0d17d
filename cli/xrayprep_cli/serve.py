"""`xrayprep serve`."""

import functools
import inspect
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import xrayprep
import xrayprep_detector
from xrayprep_cli import detector_options, inspection_options, options
from xrayprep_cli.console import say

if TYPE_CHECKING:
    from xrayprep_detector.inspection.acceptance import Limits
    from xrayprep_detector.inspection.measuring import Scale
    from xrayprep_detector.inspection.parts import Parts
    from xrayprep_detector.inspection.saving import To


def _listening(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but this machine's own needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            envvar="XRAYPREP_TOKEN",
            help="What clients must send. Other users can see a flag, so prefer the variable.",
        ),
    ] = None,
    max_request: Annotated[int, typer.Option(metavar="MB", help="Refuse a larger request.")] = 256,
    max_queue: Annotated[
        int, typer.Option(metavar="N", help="Refuse a request while this many are unanswered.")
    ] = 16,
) -> "xrayprep_detector.ServeOptions":
    from xrayprep_detector.extras import require

    # Before the model loads, or a plain install would first be sent for `onnx`, a part of this.
    require("serve", "a station on HTTP")
    return xrayprep_detector.ServeOptions(host, port, token, max_request, max_queue)


def _narrowed(
    group: Callable[..., object], applies: Callable[[str], bool]
) -> Callable[..., object]:
    """Return a group of `detect`'s flags with only those that apply to a request."""
    narrowed = functools.partial(group)
    flags = [each for each in inspect.signature(group).parameters.values() if applies(each.name)]
    narrowed.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return narrowed


@options.grouped(
    listening=_listening,
    detector=detector_options.loading,
    scale=inspection_options.measuring,
    limits=_narrowed(inspection_options.judging, lambda flag: flag != "fail_on_defect"),
    parts=detector_options.gathering,
    read=_narrowed(options.reading, lambda flag: flag in ("page", "raw", "dark", "flat")),
)
def command(
    *,
    listening: "xrayprep_detector.ServeOptions",
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder for the record.")
    ] = detector_options.RECORD_FOLDER,
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND", help="Also write csv or pictures, as detect does. Repeatable."
        ),
    ] = None,
    threshold: detector_options.Threshold = None,
    scale: "Scale",
    limits: "Limits | None",
    parts: "Parts | None",
    detector: "xrayprep_detector.Detector",
    read: "xrayprep.ReadOptions",
    force: options.Force = False,
) -> None:
    """Give a verdict on each part that is sent over HTTP, and record it.

    POST /inspect takes one part's views in the field images. The address itself is a page for
    operators. Without limits, any defect rejects a part.
    """
    detector_options.warn_if_untrained(detector)
    with xrayprep_detector.serve(
        detector,
        output,
        listening,
        to=cast("list[To]", to or []),
        threshold=threshold,
        scale=scale,
        limits=limits,
        parts=parts,
        read=read,
        run=options.running(force=force),
    ) as url:
        say(f"ready at {url} and recording in {output}; Ctrl-C stops it")
        while True:  # On Windows, Ctrl-Break is noticed only between two sleeps.
            time.sleep(0.25)
