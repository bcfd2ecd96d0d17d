"""Settings and results that every writing job shares."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from xrayprep.batch.runner import Progress, Runner
from xrayprep.dataset.model import Dataset
from xrayprep.findings import Finding, errors_in


@dataclass(frozen=True)
class RunOptions:
    """How a job runs. None of these changes the bytes that it writes.

    Attributes:
        workers: Threads; by default one per core, up to 16.
        progress: Called with a step's name, the items done and the items in all.
        force: Replace output files that xrayprep did not write, or that were edited since.
        skip_bad: Write a dataset without its bad files and shapes, rather than refuse.
    """

    workers: int | None = None
    progress: Progress | None = None
    force: bool = False
    skip_bad: bool = False

    @property
    def runner(self) -> Runner:
        """The worker pool for these settings."""
        return Runner(self.workers, self.progress)


@dataclass(frozen=True)
class Result:
    """What a job wrote.

    Attributes:
        output: The folder or file.
        dataset: This run's images and labels, as they lie in the output.
        written: Images that were made.
        up_to_date: Images that an earlier run had already made.
        removed: Files of earlier runs that no longer belong.
        findings: Warnings, and the bad files that were left out.
    """

    output: Path
    dataset: Dataset
    written: int = 0
    up_to_date: int = 0
    removed: int = 0
    findings: tuple[Finding, ...] = ()

    @property
    def errors(self) -> list[Finding]:
        """The bad files and shapes that were left out."""
        return errors_in(self.findings)
