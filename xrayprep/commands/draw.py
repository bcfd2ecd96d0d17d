"""Drawing a source's labels onto its images."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.drawing import draw_annotations, font_for
from xrayprep.errors import UsageError
from xrayprep.findings import Finding, errors_in
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import Placed, in_split
from xrayprep.images.pixels import Pixels
from xrayprep.loading.source import load
from xrayprep.store.plan import Plan, Product, Step, Task, rewritten
from xrayprep.store.run_options import RunOptions
from xrayprep.store.writing import check_apart, write_plan
from xrayprep.text import StrPath

log = logging.getLogger("xrayprep")


@dataclass(frozen=True)
class Drawn:
    """What `draw` wrote.

    Attributes:
        output: The folder.
        pictures: One file for each image that could be read.
        written: How many of them were made anew; the others were up to date.
        removed: Pictures of earlier runs that no longer belong.
        findings: Warnings, and the bad files and shapes that were left out.
    """

    output: Path
    pictures: tuple[Path, ...] = field(repr=False)
    written: int
    removed: int
    findings: tuple[Finding, ...] = field(repr=False)

    @property
    def errors(self) -> list[Finding]:
        """The bad files and shapes that were left out."""
        return errors_in(self.findings)


def draw(
    source: Src,
    output: StrPath,
    *,
    format: Literal["png", "jpg"] = "png",
    names: bool = True,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Drawn:
    """Write each image to `output/<split>/<name>` in 8 bits, with its defects outlined.

    The pictures are recorded as previews, so no command reads them back as data. Bad files do not
    stop the others: look at the result's `errors`.

    Args:
        source: What to read.
        output: The folder to write. It may hold earlier drawings, but no dataset.
        format: `png`, or `jpg`, which is smaller but blurs the smallest defects.
        names: Write each defect's class beside it.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.

    Raises:
        OutputError: The output holds a dataset, or a file that may not be replaced.
    """
    run = run or RunOptions()
    if format not in ("png", "jpg"):
        raise UsageError(f"--format must be png or jpg, not {format!r}")
    check_apart(source, output)
    dataset = load(source, read, skip_bad=True)
    if names:
        _warn_of_missing_font(dataset)
    ids = {name: index for index, name in enumerate(dataset.classes)}

    def task(sample: Sample) -> Task:
        def apply(pixels: Pixels) -> Pixels:
            captions = None if names else [""] * len(sample.defects)
            return draw_annotations(pixels, sample.defects, dataset.classes, captions=captions)

        drawn = rewritten(sample, f".{format}", bits=8, recipe=None)
        step = Step({"draw": _digest(sample, ids, names=names)}, apply, portable=True)
        return Task(sample, [Product(Placed(drawn, in_split(drawn), None), step, role="preview")])

    tasks = list(map(task, dataset.samples))
    # A folder of pictures has no class table to hand on to whatever is written there later.
    plan = Plan(replace(dataset, classes=()), None, tasks, per_image=True)
    result = write_plan(plan, output, run)
    failed = {item.path for item in set(result.errors) - set(dataset.findings)}
    pictures = tuple(
        result.output / each.products[0].placed.image
        for each in tasks
        if str(each.sample.path) not in failed
    )
    return Drawn(result.output, pictures, result.written, result.removed, result.findings)


def _digest(sample: Sample, ids: dict[str, int], *, names: bool) -> str:
    """Hash all that decides a picture besides its pixels, so that new labels or fonts redraw it."""
    labels = [
        (
            ascii(each.label),
            ids[each.label],
            names and font_for(each.label),
            each.box,
            [
                (s.kind, s.points, s.width, s.mask is not None and s.mask.tobytes())
                for s in each.shapes
            ],
        )
        for each in sample.defects
    ]
    return digest_of(msgspec.json.encode(labels, enc_hook=float))


def _warn_of_missing_font(dataset: Dataset) -> None:
    if unshown := [
        f"{name!r} as 'class {index}'"
        for index, name in enumerate(dataset.classes)
        if font_for(name) is None
    ]:
        log.warning(
            "warning: no installed font has the letters of some classes, so they are drawn by "
            "number: %s. Install one, such as Noto Sans CJK, and run this again.",
            ", ".join(unshown),
        )
