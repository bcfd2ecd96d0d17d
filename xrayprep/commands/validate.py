"""The data gate."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from xrayprep.dataset.manifest import MANIFEST_NAME
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.errors import InputError
from xrayprep.findings import Finding, errors_in, finding
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.loading.source import inspect
from xrayprep.splitting.batch import Batch
from xrayprep.splitting.dividing import Division
from xrayprep.splitting.survey import Scan, Survey, survey
from xrayprep.store.plan import unlabelled_findings
from xrayprep.store.run_options import RunOptions
from xrayprep.validation.labels import check_classes, check_shapes
from xrayprep.validation.leaks import check_tests
from xrayprep.validation.pictures import check_pictures
from xrayprep.validation.rules import Rules


@dataclass(frozen=True)
class Validation:
    """A dataset's findings, errors first, and the part of it that could be read."""

    dataset: Dataset
    findings: tuple[Finding, ...] = field(repr=False)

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
    scans: Sequence[Scan] | None = None,
) -> Validation:
    """Decode every image, check every label, and return all findings.

    Args:
        source: What to check.
        rules: Thresholds, and codes to ignore. `find_rules` reads them as the command does.
        read: How to read the source.
        run: Workers or a cluster, and progress.
        scans: One for each sample, if the source is a dataset that the caller has decoded.

    Raises:
        InputError: The source holds nothing to check.
        UsageError: There are splits, and the rules' `group_by` matches no image.
    """
    rules, run = rules or Rules(), run or RunOptions()
    dataset = inspect(source, reading_under(rules, read), workers=run.workers)
    runner = run.runner_for(dataset.samples, portable=True)
    seen = survey(dataset, runner, min_overlap=rules.min_overlap, scans=scans)
    validation = _judged(
        dataset,
        rules,
        seen.findings,
        check_pictures(seen, seen.samples, rules),
        check_tests(dataset.samples),
        check_shapes(dataset.samples, rules),
        check_classes(dataset),
        unlabelled_findings(dataset, "training leaves it out"),
    )
    if not (seen.samples or validation.errors):
        raise InputError(f"{dataset.root}: no image could be checked", validation.findings)
    return validation


def validate_batch(
    batch: Batch, division: Division, source: Dataset, seen: Survey, rules: Rules
) -> Validation:
    """Validate a batch in a folder that is still held, naming the files that it came from.

    Args:
        batch: The earlier images, and the output, whose labels are read back.
        division: The split and group of each image.
        source: The batch's images.
        seen: Their pixels as they were written.
        rules: Thresholds, and codes to ignore.
    """
    folder, earlier = batch.folder, batch.earlier
    rules = replace(rules, group_by=batch.options.group_by)
    written = inspect(folder.root, reading_under(rules))
    own = ("unfinished", str(folder.root / MANIFEST_NAME))
    findings = tuple(item for item in written.findings if (item.code, item.path) != own)
    places = {each.path: each for each in division.samples}
    samples: list[Sample | None] = []
    for each in (*seen.samples, *earlier):
        now = places.get(each.path)
        samples.append(replace(each, split=now.split, group=now.group) if now else None)
    before = (places[each.path] for each in earlier if each.path in places)
    message = "xrayprep did not write it, so it was not checked for leaks"
    strangers = (finding("file-ignored", s.path, message) for s in written.samples if not s.digest)
    return _judged(
        replace(written, findings=findings),
        rules,
        seen.findings,
        check_pictures(seen, samples, rules),
        (replace(item, fix="Run `xrayprep validate` on the dataset.") for item in strangers),
        check_tests(written.samples),
        check_shapes(source.samples, rules),
        check_classes(replace(written, samples=(*source.samples, *before))),
    )


def _judged(dataset: Dataset, rules: Rules, *checks: Iterable[Finding]) -> Validation:
    findings = dict.fromkeys(rules.apply(itertools.chain(dataset.findings, *checks)))
    ordered = sorted(findings, key=lambda f: (f.severity, f.code, f.path, f.shape or 0))
    return Validation(dataset, tuple(ordered))
