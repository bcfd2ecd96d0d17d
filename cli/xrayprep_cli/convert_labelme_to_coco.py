"""`xrayprep convert-labelme-to-coco`."""

from pathlib import Path
from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import (
    exit_if_bad,
    print_result,
)


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.json", help="The file to write.")
    ],
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Write one COCO file; the images stay where they are."""
    with options.watched(run) as run:
        result = xrayprep.convert_labelme_to_coco(options.source(src), output, read=read, run=run)
    print_result(result, as_json=as_json)
    exit_if_bad(result.findings, run)
