"""The data gate."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from xrayprep.dataset.model import Dataset
from xrayprep.errors import InputError
from xrayprep.findings import Finding, errors_in
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.loading.source import inspect
from xrayprep.splitting.grouping import check_group_by
from xrayprep.splitting.survey import survey
from xrayprep.store.plan import unlabelled_findings
from xrayprep.store.run_options import RunOptions
from xrayprep.validation.labels import check_labels
from xrayprep.validation.pictures import check_pictures
from xrayprep.validation.rules import Rules


@dataclass(frozen=True)
class Validation:
    """A dataset's findings, errors first, and the part of it that could be read."""

    dataset: Dataset
    findings: tuple[Finding, ...]

    @property
    def errors(self) -> list[Finding]:
        """The findings that fail the gate."""
        return errors_in(self.findings)

    @property
    def passed(self) -> bool:
        """Whether there are none."""
        return not self.errors


def reading_under(rules: Rules, read: ReadOptions | None = None) -> ReadOptions:
    """Return how to read a source that is to be checked: by the rules' classes, if it has none."""
    read = read or ReadOptions()
    return dataclasses.replace(read, labels=rules.classes) if read.labels is None else read


def validate(
    source: Src,
    *,
    rules: Rules | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Validation:
    """Decode every image, check every label, and return all findings.

    Args:
        source: What to check.
        rules: Thresholds, and codes to ignore. `find_rules` reads them as the command does.
        read: How to read the source.
        run: Workers or a cluster, and progress.

    Raises:
        InputError: The source holds nothing to check.
        UsageError: There are splits, and the rules' `group_by` matches no image.
    """
    rules, run = rules or Rules(), run or RunOptions()
    dataset = inspect(source, reading_under(rules, read))
    # Recorded groups still hold when enhancement has changed the suffix that a pattern asks for.
    if len(dataset.splits) > 1 and not all(sample.group for sample in dataset.samples):
        check_group_by(dataset.samples, rules.group_by)
    runner = run.runner_for(dataset.samples, portable=True)
    seen = survey(dataset, runner, min_overlap=rules.min_overlap)
    findings = rules.apply(
        [
            *dataset.findings,
            *seen.findings,
            *check_pictures(seen, rules),
            *check_labels(dataset, rules),
            *unlabelled_findings(dataset, "training leaves it out"),
        ]
    )
    ordered = sorted(
        dict.fromkeys(findings), key=lambda f: (f.severity, f.code, f.path, f.shape or 0)
    )
    if not (seen.samples or errors_in(ordered)):
        raise InputError(f"{dataset.root}: no image could be checked", ordered)
    return Validation(dataset, tuple(ordered))
