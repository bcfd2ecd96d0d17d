"""Adding flipped and shifted copies to a dataset."""

from __future__ import annotations

import itertools

from msgspec.structs import replace

from xrayprep.commands.convert import copying_plan
from xrayprep.errors import counted
from xrayprep.findings import finding
from xrayprep.formats.paths import fold
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.images.header import split_suffix
from xrayprep.simulation.augmentation import Augmentation, draw_transforms
from xrayprep.store.plan import Plan, moved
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
    add_copies(plan, augmentation or Augmentation(), seed)
    return write_plan(plan, output, run)


def add_copies(plan: Plan, augmentation: Augmentation, seed: int, *, again: bool = True) -> None:
    """Add copies of each image that is new to train, or of all if there are no splits.

    Without `again`, an image that comes with its copies gets no more, and nor do they.
    """
    samples = [task.products[0].placed.sample for task in plan.tasks]
    names = (each.name for each in (*samples, *(placed.sample for placed in plan.kept or ())))
    taken = {fold(split_suffix(name)[0]) for name in names}
    divided = any(sample.split for sample in samples)
    passed = [task.sample for task, s in zip(plan.tasks, samples, strict=True) if not s.split]
    if not (plan.kept or any(sample.split == "train" for sample in samples)):
        passed = [task.sample for task in plan.tasks]
    findings = list(plan.dataset.findings)
    copied = {s.source for s in plan.dataset.samples if "augmented" in s.provenance and s.source}
    if augmentation.copies and divided and passed:
        message = f"only train grows, so there are no copies of {counted(len(passed), 'image')}"
        findings.append(finding("few-copies", passed[0].path, message))
    for task, sample in zip(plan.tasks, samples, strict=True):
        if (divided and sample.split != "train") or (task.record and task.sample.split == "train"):
            continue
        if not again and ("augmented" in sample.provenance or sample.source in copied):
            continue
        stem, suffix = split_suffix(sample.name)
        # Numbers that an earlier augmentation used are passed over.
        numbered = (f"{stem}_aug{number}" for number in itertools.count(1))
        free = (name + suffix for name in numbered if fold(name) not in taken)
        transforms = draw_transforms(task.sample, augmentation, seed)
        original = task.products[0]
        task.products.extend(moved(original, next(free), each, plan.format) for each in transforms)
        if len(transforms) < augmentation.copies:
            message = f"these settings allow only {len(transforms)} distinct copies"
            findings.append(finding("few-copies", task.sample.path, message))
    plan.dataset = replace(plan.dataset, findings=tuple(findings))
