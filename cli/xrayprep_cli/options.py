"""Options that several commands share.

A group of options is a function from flags to a library object. `grouped` spreads a group's flags
into a command, which then receives the finished object.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from xrayprep.errors import UsageError
from xrayprep_cli.console import progress_bar
from xrayprep_cli.piping import piped_paths

if TYPE_CHECKING:
    from xrayprep import ReadOptions, Recipe, Rules, RunOptions

LabelFormat = Literal["coco", "labelme", "yolo", "voc", "masks"]
SourceFormat = Literal["coco", "labelme", "yolo", "voc", "masks", "table", "cvat", "label-studio"]

Src = Annotated[
    str,
    typer.Argument(
        metavar="SRC", help="An image, a folder, a label file, or - for paths on standard input."
    ),
]
Out = Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help="The folder to write.")]
To = Annotated[
    LabelFormat | None, typer.Option(help="The label format to write; by default the source's.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same bytes.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Workers = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="By default one per core, as far as memory allows."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS", help="Work on this Dask cluster, which must see the same files."
    ),
]
Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Replace output files that xrayprep did not write, or that were edited."
    ),
]
SkipBad = Annotated[
    bool, typer.Option("--skip-bad", help="Leave out bad files and shapes instead of failing.")
]
GroupBy = Annotated[
    str | None,
    typer.Option(
        metavar="folder|REGEX|none",
        help="What names a part, whose images stay in one split: its folder, a pattern's captures, "
        "or none. By default it is told from folders, names and DICONDE IDs.",
    ),
]
ImageFormat = Annotated[
    Literal["jpg", "png", "tif"],
    typer.Option("--format", help="jpg and png have 8 bits; tif has 16."),
]
Quality = Annotated[int, typer.Option(min=1, max=100, metavar="N", help="JPEG quality.")]


def grouped(
    **groups: Callable[..., object],
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace each named parameter of a command by the flags of its group."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            built = {
                name: group(**{flag: values.pop(flag) for flag in flags[name]})
                for name, group in groups.items()
            }
            command(**values, **built)

        parameters = [
            each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for each in (flags[name].values() if name in groups else [own])
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def source(src: str) -> str | list[str]:
    """Return `SRC`, or for `-` the paths on standard input, one per line or ended by NUL."""
    return src if src != "-" else list(piped_paths())


def reading(
    source_format: Annotated[
        SourceFormat | None,
        typer.Option("--from", help="The source's label format; by default it is recognised."),
    ] = None,
    images: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The folder that a COCO file's names, or piped paths, start from."
        ),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The class names in order, one per line; others are errors."
        ),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Mask images, paired with the images by name or number."),
    ] = None,
    columns: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES", help="A box table's columns in order, such as image,x1,y1,x2,y2,label."
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The code page of label files that are not Unicode, such as gbk."
        ),
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OLD=NEW", help="Rename or merge classes; OLD may hold * and ?. Repeatable."
        ),
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Leave out a class. Repeatable.")
    ] = None,
    unlabelled_as_sound: Annotated[
        bool,
        typer.Option(
            "--unlabelled-as-sound", help="Take images without a label file as free of defects."
        ),
    ] = False,
    originals: Annotated[
        bool,
        typer.Option("--originals", help="Put the labels of enhanced images on their raw images."),
    ] = False,
    page: Annotated[
        str | None,
        typer.Option(metavar="N|mean", help="The page of stacks to read, from 0, or their mean."),
    ] = None,
    raw: Annotated[
        str | None,
        typer.Option(
            metavar="WxH[:DTYPE[:OFFSET]]",
            help="Frames without a header: their size, NumPy type (<u2) and bytes to skip.",
        ),
    ] = None,
    dark: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Subtract this dark field: a file or a folder of frames."
        ),
    ] = None,
    flat: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Correct gain and bad pixels by this flat field, file or folder."
        ),
    ] = None,
    line_width: Annotated[
        float, typer.Option(metavar="PIXELS", help="The thickness of lines and points.")
    ] = 10,
) -> "ReadOptions":
    """Return how to read the source."""
    from xrayprep import ReadOptions

    pairs = [text.rpartition("=") for text in rename or ()]
    if not all(old and new.strip() for old, _, new in pairs):
        raise UsageError("--rename takes OLD=NEW")
    if page not in (None, "mean") and not page.isdecimal():
        raise UsageError(f"--page takes a number from 0, or mean, not {page!r}")
    return ReadOptions(
        format=source_format,
        images=images,
        labels=labels,
        masks=masks,
        columns=columns,
        encoding=encoding,
        rename={old: new for old, _, new in pairs},
        drop=drop or (),
        unlabelled_as_sound=unlabelled_as_sound,
        page=None if page is None else "mean" if page == "mean" else int(page),
        line_width=line_width,
        originals=originals,
        raw=raw,
        dark=dark,
        flat=flat,
    )


def running(
    workers: Workers = None, force: Force = False, skip_bad: SkipBad = False
) -> "RunOptions":
    """Return how to run a job that writes."""
    from xrayprep import RunOptions

    return RunOptions(workers, force=force, skip_bad=skip_bad)


def running_anywhere(
    workers: Workers = None,
    scheduler: Scheduler = None,
    force: Force = False,
    skip_bad: SkipBad = False,
) -> "RunOptions":
    """Return how to run a job that a cluster can take."""
    return dataclasses.replace(running(workers, force, skip_bad), scheduler=scheduler)


@contextmanager
def watched(run: "RunOptions") -> Iterator["RunOptions"]:
    """Yield the options with a progress bar that lasts as long as the block."""
    with progress_bar() as progress:
        yield dataclasses.replace(run, progress=progress)


def enhancing(
    recipe: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE.toml",
            help="default, strong (for labelling by eye), fixed, fixed-strong or a file.",
        ),
    ] = "default",
    alpha: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="Blend original and result at 1 : alpha; 0.5 in the default recipe."
        ),
    ] = None,
    fusion: Annotated[
        bool | None, typer.Option(help="Exposure fusion.", show_default=False)
    ] = None,
    emphasis: Annotated[
        bool | None, typer.Option(help="High-frequency emphasis.", show_default=False)
    ] = None,
    unsharp: Annotated[
        bool | None, typer.Option(help="Unsharp masking.", show_default=False)
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=NUMBER",
            help="Any recipe setting, such as unsharp_sigma=3. Repeatable.",
        ),
    ] = None,
) -> "Recipe":
    """Return the recipe with the flags' changes."""
    from xrayprep.enhancement.recipe import changed, load_recipe

    changes: dict[str, object] = {}
    for text in settings or ():
        name, _, value = text.partition("=")
        try:
            changes[name.replace("-", "_")] = int(value) if value.isdecimal() else float(value)
        except ValueError:
            raise UsageError(f"--set takes NAME=NUMBER, not {text!r}") from None
    flags = {"alpha": alpha, "fusion": fusion, "emphasis": emphasis, "unsharp": unsharp}
    return changed(load_recipe(recipe), changes | {k: v for k, v in flags.items() if v is not None})


Config = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml",
        help="Settings of the checks; by default the nearest xrayprep.toml or pyproject.toml.",
    ),
]


def rules_for(src: str, config: Path | None) -> "Rules":
    """Return the rules in `config`, or else the nearest to the source or the working folder."""
    from xrayprep import find_rules, load_rules

    return load_rules(config) if config else find_rules(*([] if src == "-" else [src]), ".")[0]
