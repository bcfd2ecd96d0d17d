"""A LabelMe copy of a dataset, whose files sort in a given order.

LabelMe lists a folder by name, so the copy is flat and each name starts with its rank. Each label
file says which image it stands for, and holds a seal that shows whether anybody has saved it.
"""

from __future__ import annotations

import dataclasses
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import Dataset, Reviewed, Sample
from xrayprep.errors import OutputError, counted
from xrayprep.findings import Finding, finding
from xrayprep.formats import labelme
from xrayprep.formats.registry import Placed
from xrayprep.images.header import split_suffix
from xrayprep.loading.pixels import sample_bytes
from xrayprep.store.files import BLANK_SEAL, is_intact, sealed, writing_to
from xrayprep.store.folder import open_folder
from xrayprep.store.making import label_digest
from xrayprep.store.plan import Plan, Task, in_format, unchanged
from xrayprep.store.run_options import RunOptions
from xrayprep.store.writing import write_into

_LONGEST_STEM = 60


def is_saved(label: Path) -> bool:
    """Return whether a label file is anything but one of a copy's, as it was written."""
    with writing_to(label):
        return not is_intact(label.read_bytes())


def check_unsaved(root: Path) -> None:
    """Raise `OutputError` if a folder holds labels that a person saved; no option overrides it."""
    fix = "Choose another output, or delete the folder once `prepare` has taken its corrections."
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    saved = [
        replace(finding("would-overwrite", path, "it may hold somebody's corrections"), fix=fix)
        for path in sorted(files)
        if path.suffix == ".json" and is_saved(path)
    ]
    if saved:
        raise OutputError(f"refusing to replace {counted(len(saved), 'file')} in {root}", saved)


def write_review_copy(
    dataset: Dataset, hints: Mapping[Path, Sequence[str]], root: Path, run: RunOptions
) -> tuple[dict[Path, Path], list[Finding]]:
    """Replace the copy in a folder.

    Args:
        dataset: Labelled images, in the order in which LabelMe is to open them.
        hints: What to look at in some of the images, by their paths. LabelMe shows them as flags.
        root: The folder.
        run: Workers, progress, and what to do about bad input and existing files.

    Returns:
        Each image's label file in the copy by the image's path, and what the copy cannot hold.

    Raises:
        OutputError: A person has saved one of the folder's label files.
    """
    samples, digits = dataset.samples, max(4, len(str(len(dataset))))
    digests = run.runner_for(samples).map(
        "hash", lambda each: digest_of(sample_bytes(each, dataset.encoding)), samples
    )
    layout = dataclasses.replace(labelme.FORMAT, label_files=_label_files)
    plain = in_format(replace(dataset, findings=()), layout)
    tasks = []
    for rank, (sample, digest) in enumerate(zip(plain.samples, digests, strict=True), 1):
        # An image that cannot be read is reported when it is copied.
        copy = _marked(
            sample, digest if isinstance(digest, str) else "", hints.get(sample.path, ())
        )
        stem, suffix = split_suffix(posixpath.basename(sample.name))
        copy = replace(copy, name=f"{rank:0{digits}}_{stem[:_LONGEST_STEM]}{suffix}", split=None)
        tasks.append(Task(sample, [unchanged(copy, layout)]))
    with open_folder(root, force=run.force) as folder:
        check_unsaved(root)
        result = write_into(folder, Plan(plain, layout, tasks, kept=[]), run)
        folder.finish()
    files = {task.sample.path: root / (task.products[0].placed.label or "") for task in tasks}
    # The class table is not lost: the corrections go back to the dataset that has it.
    return files, [each for each in result.findings if each.path != str(dataset.root)]


def _marked(sample: Sample, digest: str, hints: Sequence[str]) -> Sample:
    reviewed = Reviewed(sample.name, sample.split, digest, label_digest(sample))
    extra = sample.extra or {}
    flags = {labelme.SUSPECT_FLAG + hint: False for hint in hints} | extra.get("flags", {})
    mark = msgspec.structs.asdict(reviewed) | {"seal": BLANK_SEAL}
    return replace(sample, extra=extra | {"flags": flags, labelme.REVIEW_KEY: mark})


def _label_files(placed: Sequence[Placed], dataset: Dataset) -> Iterator[bytes]:
    return map(sealed, labelme.label_files(placed, dataset))
