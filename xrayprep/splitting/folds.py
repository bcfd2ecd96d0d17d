"""Dividing a dataset into folds for cross-validation, with its parts whole."""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.findings import Finding
from xrayprep.splitting.assigning import Counts, assign
from xrayprep.splitting.ties import History, find_ties
from xrayprep.store.run_options import RunOptions


def make_folds(
    dataset: Dataset, count: int, group_by: str | None, seed: int, run: RunOptions
) -> tuple[list[list[Sample]], tuple[Finding, ...]]:
    """Return up to `count` folds of like size and classes, and the findings of reading them.

    The dataset's own splits play no role. A part's views and copies share a fold.

    Raises:
        InputError: An image does not decode, and `run.skip_bad` is not set.
        UsageError: The parts cannot be told.
    """
    originals = {each.path: each for each in dataset.samples}
    pooled = tuple(replace(each, split=None) for each in dataset.samples)
    ties = find_ties(replace(dataset, samples=pooled), History(), group_by, run)
    groups = {
        f"{ties.samples[members[0]].name} {number}": [
            originals[ties.samples[at].path] for at in members
        ]
        for number, members in enumerate(ties.groups()[0])
    }
    contents: dict[str, Counts] = {
        name: (len(own), Counter(c for s in own for c in {d.label for d in s.defects} or {""}))
        for name, own in groups.items()
    }
    folds: list[list[Sample]] = [[] for _ in range(count)]
    for name, fold in sorted(assign(contents, [1 / count] * count, seed).items()):
        folds[fold] += groups[name]
    return [each for each in folds if each], ties.findings
