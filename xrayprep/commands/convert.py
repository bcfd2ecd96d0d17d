"""Converting labels between formats."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import OutputError, counted
from xrayprep.findings import finding
from xrayprep.formats.coco import write_coco
from xrayprep.formats.paths import absolute
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import in_split
from xrayprep.loading.pixels import sample_bytes
from xrayprep.loading.source import load
from xrayprep.store.files import (
    BLANK_SEAL,
    check_sealed,
    write_atomically,
    write_sealed,
    writing_to,
)
from xrayprep.store.making import input_name
from xrayprep.store.plan import (
    Plan,
    Product,
    Task,
    check_names,
    for_format,
    format_to_write,
    place,
    unchanged,
)
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import check_apart, write_plan
from xrayprep.text import StrPath


def convert(
    source: Src,
    output: StrPath,
    *,
    to: str | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Result:
    """Write a dataset in a label format's usual layout, with its images copied.

    Args:
        source: What to read.
        output: The folder to write.
        to: `coco`, `labelme`, `yolo`, `voc` or `masks`; by default the source's format, or
            COCO if that is only read.
        read: How to read the source, and which classes to rename or drop.
        run: Workers, progress, and what to do about bad input and existing files.
    """
    run = run or RunOptions()
    return write_plan(copying_plan(source, output, to, read, run), output, run)


def copying_plan(
    source: Src, output: StrPath, to: str | None, read: ReadOptions | None, run: RunOptions
) -> Plan:
    """Load a source, and return the plan that writes each of its images unchanged."""
    check_apart(source, output)
    dataset = load(source, read, skip_bad=run.skip_bad, workers=run.workers)
    layout = format_to_write(dataset, to)
    dataset = for_format(dataset, layout)
    tasks = [Task(sample, [unchanged(sample, layout)]) for sample in dataset.samples]
    return Plan(dataset, layout, tasks)


def convert_labelme_to_coco(
    source: Src, output: StrPath, *, read: ReadOptions | None = None, run: RunOptions | None = None
) -> Result:
    """Write one COCO file that refers to the images where they are.

    Each `file_name` is relative to the source folder, which `info.xrayprep.image_root` locates.
    Images that exist only inside a label file are extracted, unchanged, to `<output>_images`.
    """
    run, read = run or RunOptions(), read or ReadOptions()
    file = absolute(output)
    extracted = file.with_name(f"{file.stem}_images")
    # An earlier run's output may lie inside the source, and is no input.
    read = dataclasses.replace(read, exclude=(*read.exclude, extracted, *_if_ours(file)))
    dataset = for_format(
        load(source, read, skip_bad=run.skip_bad, workers=run.workers), write_coco.FORMAT
    )
    if os.path.lexists(file):
        listed = [Path(read.labels)] if isinstance(read.labels, str | os.PathLike) else []
        check_sealed(file, inputs=[*dataset.files, *listed], force=run.force)
    samples, written = _extract(dataset, extracted, run)
    named = [(input_name(sample.path, dataset.root), sample) for sample in samples]
    root = input_name(Path(os.path.realpath(dataset.root)), Path(os.path.realpath(file.parent)))
    data = write_coco.encode(named, dataset, image_root=root, seal=BLANK_SEAL)
    write_sealed(file, data, force=run.force)
    result = replace(dataset, samples=tuple(samples), format="coco", findings=())
    return Result(file, result, written, findings=dataset.findings)


def _if_ours(file: Path) -> list[Path]:
    """Return the output file if it exists and we wrote it; any other may be a label file."""
    with writing_to(file):
        return [file] if file.is_file() and b"xrayprep-seal:" in file.read_bytes() else []


def _extract(dataset: Dataset, folder: Path, run: RunOptions) -> tuple[list[Sample], int]:
    """Write the embedded images, and return the samples with their new paths and the number new."""
    targets = {folder / in_split(sample): sample for sample in dataset.samples if sample.embedded}
    check_names(
        [Task(each, [Product(place(each, None), copied=True)]) for each in targets.values()]
    )
    missing, refused = [], []
    for path, sample in targets.items():
        with writing_to(path):
            if not os.path.lexists(path):
                missing.append(path)
            elif path.read_bytes() != sample_bytes(sample, dataset.encoding):
                missing.append(path)
                refused.append(
                    finding("would-overwrite", path, f"it differs from the image in {sample.path}")
                )
    if refused and not run.force:
        summary = f"refusing to replace {counted(len(refused), 'file')} in {folder}"
        raise OutputError(summary, refused)
    for path in missing:
        write_atomically(path, sample_bytes(targets[path], dataset.encoding))
    samples = [
        replace(each, path=folder / in_split(each), embedded=False) if each.embedded else each
        for each in dataset.samples
    ]
    return samples, len(missing)
