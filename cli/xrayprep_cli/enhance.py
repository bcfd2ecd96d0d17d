"""`xrayprep enhance`."""

from typing import Annotated

import typer

import xrayprep
from xrayprep_cli import options
from xrayprep_cli.summaries import exit_if_bad, print_result


@options.grouped(recipe=options.enhancing, read=options.reading, run=options.running_anywhere)
def command(
    *,
    src: options.Src,
    output: options.Out,
    recipe: "xrayprep.Recipe",
    image_format: options.ImageFormat = "jpg",
    quality: options.Quality = 95,
    preview: Annotated[
        bool,
        typer.Option(
            "--preview", help="Also write each image's stages side by side, in OUT/previews."
        ),
    ] = False,
    to: options.To = None,
    read: "xrayprep.ReadOptions",
    run: "xrayprep.RunOptions",
    as_json: options.Json = False,
) -> None:
    """Bring out faint defects; labels follow their images."""
    with options.watched(run) as run:
        result = xrayprep.enhance(
            options.source(src),
            output,
            recipe=recipe,
            format=image_format,
            quality=quality,
            preview=preview,
            to=to,
            read=read,
            run=run,
        )
    print_result(result, as_json=as_json, recipe=recipe)
    exit_if_bad(result.findings, run)
