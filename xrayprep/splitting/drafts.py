"""Searching a batch for copies as it will be written, before the splits are final."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from xrayprep.dataset.model import Sample
from xrayprep.findings import Finding
from xrayprep.images.header import split_suffix
from xrayprep.loading.source import refuse_bad
from xrayprep.splitting.batch import Batch
from xrayprep.splitting.survey import Survey, survey
from xrayprep.store.making import Context, as_written, make
from xrayprep.store.plan import Plan, Product, Task
from xrayprep.store.run_options import RunOptions


def survey_drafts(
    batch: Batch,
    product: Callable[[Sample], Product],
    likely: Plan,
    min_overlap: float,
    run: RunOptions,
) -> Survey:
    """Make each image's file in the scratch folder, and survey those as `validate` will.

    Writing then only moves these drafts into place. An image that fails here fails there too.
    The survey's samples have the paths of their inputs, and are compared with `batch.earlier`.

    The augmented copies that a new image has in the `likely` plan are drafted with it, which
    saves enhancing it again. Those that the final plan lacks go with the scratch folder.
    """
    folder, tasks = batch.folder, []
    copies = {
        t.sample.path: t.products[1:] for t in likely.tasks if t.sample.path not in batch.known
    }
    for sample in batch.source.samples:
        draft = sample
        if old := batch.known.get(sample.path):  # Its file may be up to date where it lies.
            was = old.samples[0]
            name = split_suffix(was.name)[0] + split_suffix(sample.name)[1]
            draft = replace(sample, name=name, split=was.split)
        tasks.append(Task(sample, [product(draft), *copies.get(sample.path, ())]))
    runner = run.runner_for(batch.source.samples, portable=True, writes=folder.staging.scratch)
    folder.claim([each.record.path for each in batch.known.values()], batch.source.files, runner)
    context = Context(folder.staging, batch.source.encoding, labelled=True, decoded=True)
    outcomes = runner.map("enhance", functools.partial(make, context), tasks)

    drafts, inputs = [], {}
    for task, made in zip(tasks, outcomes, strict=True):
        if not isinstance(made, Finding):
            staged = made.files[0]
            sample = as_written(task.products[0].placed, staged.record, folder.root).sample
            for each in made.files:
                if each.file:
                    folder.staging.drafts[each.record.key, each.record.input] = each
            if staged.file:
                sample = replace(sample, path=Path(staged.file))
            drafts.append(replace(sample, split=None))
            inputs[sample.path] = task.sample.path
    seen = survey(
        replace(batch.source, samples=tuple(drafts)),
        run.runner_for(drafts, portable=True),
        min_overlap=min_overlap,
        earlier=[(s, batch.history.fingerprints.get(s.digest or "", b"")) for s in batch.earlier],
    )
    samples = [replace(each, path=inputs[each.path]) for each in seen.samples]
    named = [replace(f, path=str(inputs.get(Path(f.path), f.path))) for f in seen.findings]
    refuse_bad(named, skip_bad=run.skip_bad)
    return dataclasses.replace(seen, samples=samples, findings=named)
