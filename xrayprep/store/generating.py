"""Writing a dataset whose images and labels are made up together, from no input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from xrayprep.dataset.manifest import FORMAT_VERSION, Head, Record
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import OutputError
from xrayprep.findings import Finding
from xrayprep.formats.registry import Format, Placed
from xrayprep.store.folder import open_folder
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import write_labels


def write_generated(
    dataset: Dataset,
    draw: Callable[[int], tuple[Sample, bytes]],
    steps: dict[str, Any],
    layout: Format,
    run: RunOptions,
) -> Result:
    """Write a dataset into its root, replacing what was generated there before.

    Args:
        dataset: Its samples give the names and sizes.
        draw: Returns the sample at a position with its labels, and its image file.
        steps: The settings, for the manifest.
        layout: The label format.
        run: Workers, progress, and what to do about existing files.
    """
    expected = [layout.place(sample) for sample in dataset.samples]
    planned = {path for each in expected for path in (each.image, each.label) if path}
    planned |= layout.index_paths(expected)
    with open_folder(dataset.root, force=run.force) as folder:
        if not run.force and any(record.input for record in folder.records.values()):
            advice = "choose another folder, or pass --force to replace it"
            raise OutputError(f"{folder.root} holds a dataset made from other images; {advice}")
        stale = set(folder.records) - planned
        removed = sum(folder.records[path].role == "image" for path in stale)
        folder.claim(planned | stale, (), run.runner)
        folder.begin(
            Head(FORMAT_VERSION, format=layout.name, classes=dataset.classes), sorted(stale)
        )

        def make(index: int) -> Placed:
            sample, data = draw(index)
            placed = expected[index]
            folder.write(
                Record(placed.image, "image", provenance=sample.provenance, steps=steps), data
            )
            label = folder.root / placed.label if placed.label else None
            return placed._replace(
                sample=replace(sample, path=folder.root / placed.image, label_path=label)
            )

        outcomes = run.runner_for(dataset.samples).map("write", make, range(len(expected)))
        made = [each for each in outcomes if not isinstance(each, Finding)]
        write_labels(layout, made, [], dataset, folder)
        folder.finish()
    result = replace(
        dataset,
        samples=tuple(each.sample for each in made),
        format=layout.name,
        scanned=folder.root,
    )
    return Result(folder.root, result, len(made), removed=removed)
