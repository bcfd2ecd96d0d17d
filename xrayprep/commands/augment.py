"""Adding flipped and shifted copies to a dataset."""

from __future__ import annotations

import itertools
import posixpath

from msgspec.structs import replace

from xrayprep.commands.convert import copying_plan
from xrayprep.errors import counted
from xrayprep.findings import Finding, finding
from xrayprep.formats.listing import fold
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import Format
from xrayprep.simulation.augmentation import Augmentation, draw_transforms
from xrayprep.store.plan import Task, moved
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import write_plan
from xrayprep.text import StrPath


def augment(
    source: Src,
    output: StrPath,
    *,
    augmentation: Augmentation | None = None,
    seed: int = 0,
    to: str | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Result:
    """Write the originals and their flipped and shifted copies. Of splits, only `train` grows.

    Args:
        source: What to read.
        output: The folder to write.
        augmentation: How many copies, and how they differ; by default two.
        seed: With an image's name, this decides its copies.
        to: The label format to write; by default the source's.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
    """
    run = run or RunOptions()
    plan = copying_plan(source, output, to, read, run)
    findings = add_copies(plan.tasks, augmentation or Augmentation(), seed, plan.format)
    plan.dataset = replace(plan.dataset, findings=(*plan.dataset.findings, *findings))
    return write_plan(plan, output, run)


def add_copies(
    tasks: list[Task], augmentation: Augmentation, seed: int, layout: Format | None
) -> list[Finding]:
    """Add copies of each task's image unless it is held out, and warn where too few exist."""
    taken = {fold(posixpath.splitext(task.sample.name)[0]) for task in tasks}
    divided = any(task.sample.split for task in tasks)
    held_out = [task.sample for task in tasks if divided and task.sample.split != "train"]
    loose = [sample for sample in held_out if sample.split is None]
    findings = []
    if augmentation.copies and (passed := held_out if len(held_out) == len(tasks) else loose):
        message = f"only train grows, so there are no copies of {counted(len(passed), 'image')}"
        findings.append(finding("few-copies", passed[0].path, message))
    for task in tasks:
        original = task.products[0]
        sample = original.placed.sample
        if divided and sample.split != "train":
            continue
        stem, suffix = posixpath.splitext(sample.name)
        # Numbers that an earlier augmentation used are passed over.
        names = (f"{stem}_aug{number}" for number in itertools.count(1))
        free = (name + suffix for name in names if fold(name) not in taken)
        transforms = draw_transforms(task.sample, augmentation, seed)
        task.products.extend(moved(original, next(free), each, layout) for each in transforms)
        if len(transforms) < augmentation.copies:
            message = f"these settings allow only {len(transforms)} distinct copies"
            findings.append(finding("few-copies", task.sample.path, message))
    return findings
