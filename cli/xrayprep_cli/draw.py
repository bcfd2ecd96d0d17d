"""`xrayprep draw`."""

from typing import Annotated, Literal

import typer

import xrayprep
from xrayprep.errors import counted
from xrayprep_cli import options
from xrayprep_cli.console import print_findings, print_json, short, shortened, show
from xrayprep_cli.summaries import exit_if_bad


@options.grouped(read=options.reading, run=options.running)
def command(
    *,
    src: options.Src,
    output: options.Out,
    image_format: Annotated[
        Literal["png", "jpg"],
        typer.Option("--format", help="jpg is smaller, but blurs the smallest defects."),
    ] = "png",
    names: Annotated[bool, typer.Option(help="Write each defect's class beside it.")] = True,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Draw the labels onto 8-bit pictures, to check them by eye."""
    with options.watched(run) as run:
        result = xrayprep.draw(
            options.source(src), output, format=image_format, names=names, read=read, run=run
        )
    print_findings(result.findings)
    folder, up_to_date = short(str(result.output)), len(result.pictures) - result.written
    if as_json:
        print_json(
            {
                "output": folder,
                "images": len(result.pictures),
                "written": result.written,
                "up_to_date": up_to_date,
                "removed": result.removed,
                "findings": shortened(result.findings),
            }
        )
    else:
        line = f"{folder}: {counted(len(result.pictures), 'picture')}"
        if up_to_date:
            line += f"; {up_to_date:,} already up to date"
        if result.removed:
            line += f"; {counted(result.removed, 'outdated file')} removed"
        show(line)
    exit_if_bad(result.findings, run)
