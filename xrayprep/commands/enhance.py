"""Enhancing every image of a source."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from xrayprep import enhancement
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.enhancement.recipe import Recipe, load_recipe
from xrayprep.errors import FileError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats import take_split
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import FORMATS, Format, Placed, in_split
from xrayprep.images.pixels import Pixels
from xrayprep.images.writer import JPEG_QUALITY
from xrayprep.loading.source import load, refuse_bad
from xrayprep.store.making import input_name
from xrayprep.store.plan import (
    Plan,
    Product,
    Step,
    Task,
    format_to_write,
    in_format,
    place,
    rewritten,
    with_suffix,
)
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import check_apart, write_plan
from xrayprep.text import StrPath

ImageFormat = Literal["jpg", "png", "tif"]


@dataclass(frozen=True)
class Enhancer:
    """A recipe and the kind of file that it writes."""

    recipe: Recipe
    format: ImageFormat
    quality: int

    def __post_init__(self) -> None:
        if self.format not in ("jpg", "png", "tif"):
            raise UsageError(f"--format must be jpg, png or tif, not {self.format!r}")
        if not 1 <= self.quality <= 100:
            raise UsageError(f"--quality must be from 1 to 100, not {self.quality}")

    @functools.cached_property
    def step(self) -> Step:
        """The pixel work."""
        return Step(self.recipe.settings, self._apply, self._window, portable=True)

    def _window(self, pixels: Pixels) -> dict[str, Any]:
        window = enhancement.recipe_window(pixels, self.recipe)
        return {"window": tuple(window)} | ({"bends": window.bends} if window.bends else {})

    def _apply(
        self, pixels: Pixels, window: tuple[float, float], bends: enhancement.Bends = ()
    ) -> Pixels:
        dtype = np.uint16 if self.format == "tif" else np.uint8
        shown = enhancement.Window(*window, bends)
        return enhancement.enhance_image(pixels, self.recipe, dtype=dtype, window=shown)

    def product(self, sample: Sample, placing: Callable[[Sample], Placed]) -> Product:
        """Return the enhanced image of a sample. One that already is this is only copied.

        Raises:
            FileError: It was enhanced before, but differently.
        """
        bits = 16 if self.format == "tif" else 8
        result = rewritten(sample, f".{self.format}", bits=bits, recipe=self.step.settings)
        if sample.header.recipe is None:
            return Product(placing(result), self.step, quality=self.quality)
        if sample.header == result.header:
            return Product(placing(result), copied=True)
        other = (
            "another recipe" if sample.header.recipe != self.step.settings else "another --format"
        )
        raise FileError(
            finding("already-enhanced", sample.path, f"it is already enhanced, with {other}")
        )


def enhancer(recipe: Recipe | StrPath, format: ImageFormat, quality: int) -> Enhancer:
    """Return the enhancer for a recipe, its name or its TOML file."""
    return Enhancer(recipe if isinstance(recipe, Recipe) else load_recipe(recipe), format, quality)


def enhance(
    source: Src,
    output: StrPath,
    *,
    recipe: Recipe | StrPath = "default",
    format: ImageFormat = "jpg",
    quality: int = JPEG_QUALITY,
    preview: bool = False,
    to: str | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Result:
    """Enhance each image to `output/<relative path>`; its labels follow.

    Bad files do not stop the others: look at the result's `errors`.

    Args:
        source: What to read.
        output: The folder to write.
        recipe: The settings, a built-in recipe's name, or a TOML file.
        format: `jpg` or `png` at 8 bits, or `tif` at 16.
        quality: JPEG quality.
        preview: Also write each image's stages side by side, under `output/previews`.
        to: The label format to write; by default the source's.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
    """
    run = run or RunOptions()
    chosen = enhancer(recipe, format, quality)
    check_apart(source, output)
    dataset = load(source, read, skip_bad=True)
    layout = format_to_write(dataset, to)
    dataset = in_format(dataset, layout)
    sheet = Step(
        {"preview": chosen.step.settings},
        lambda pixels: enhancement.preview_sheet(pixels, chosen.recipe),
        portable=True,
    )
    tasks = []
    findings: list[Finding] = list(dataset.findings)
    # Labels with a faulty shape would pass for complete ones in the output.
    faulty = {item.path for item in findings if item.severity == "error" and not run.skip_bad}
    for sample in dataset.samples:
        trusted = (
            replace(sample, annotations=None, doubtful=True)
            if str(sample.label_path) in faulty
            else sample
        )
        try:
            products = [
                chosen.product(trusted, functools.partial(_mirror, sample, dataset, layout))
            ]
        except FileError as error:
            findings.append(error.finding)
            continue
        if trusted is not sample and sample.labelled:
            message = (
                "its labels are withheld until they are mended; --skip-bad keeps the good shapes"
            )
            findings.append(
                replace(finding("unlabelled", sample.path, message), fix="Repair its labels.")
            )
        if preview and products[0].step:
            name = with_suffix(f"previews/{in_split(sample)}", ".jpg")
            products.append(Product(Placed(sample, name, None), sheet, role="preview"))
        tasks.append(Task(sample, products))
    if layout and layout.index_files:
        refuse_bad(findings, skip_bad=run.skip_bad)
    plan = Plan(replace(dataset, findings=tuple(findings)), layout, tasks, per_image=True)
    return write_plan(plan, output, run)


def _mirror(before: Sample, dataset: Dataset, layout: Format | None, sample: Sample) -> Placed:
    """Keep the source's own paths, unless the labels go into a layout of their own."""
    if (layout and layout.name) != dataset.format or dataset.format in ("coco", "masks"):
        return place(sample, layout)
    suffix = posixpath.splitext(sample.name)[1]
    relative = input_name(before.path, dataset.root)
    if before.embedded or relative.startswith("../"):
        relative = in_split(before)
    # A split that the path does not show would be lost, unless the format lists it.
    shown = take_split(relative)[0]
    if sample.split not in (None, shown) and (shown or not (layout and layout.index_files)):
        return place(sample, layout)
    image = with_suffix(relative, suffix)
    if layout is None or not sample.labelled:
        return Placed(sample, image, None)
    if layout.name == "labelme" or before.label_path is None:
        beside = posixpath.splitext(image)[0] + FORMATS[layout.name][0]
        return Placed(sample, image, beside)
    label = input_name(before.label_path, dataset.root)
    return place(sample, layout) if label.startswith("../") else Placed(sample, image, label)
