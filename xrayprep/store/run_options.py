"""Settings and results that every writing job shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.findings import Finding, errors_in
from xrayprep.parallel.resources import default_workers
from xrayprep.parallel.runner import Progress, Runner

_BYTES_PER_PIXEL = 20
"""The most that any job takes for an image of up to 32 bits."""


@dataclass(frozen=True)
class RunOptions:
    """How a job runs. None of these changes the bytes that it writes.

    Attributes:
        workers: On this machine; by default one per core, up to 16, as far as memory allows.
        progress: Called with a step's name, the items done and the items in all.
        force: Replace output files that xrayprep did not write, or that were edited since.
        skip_bad: Write a dataset without its bad files and shapes, rather than refuse.
        scheduler: The address of a Dask scheduler, whose workers then read and make the images.
    """

    workers: int | None = None
    progress: Progress | None = None
    force: bool = False
    skip_bad: bool = False
    scheduler: str | None = None

    @property
    def runner(self) -> Runner:
        """Threads in this process."""
        return Runner(self.workers, self.progress)

    def runner_for(
        self, samples: Sequence[Sample], *, portable: bool = False, writes: Path | None = None
    ) -> Runner:
        """Return the workers for some images: on this machine, no more than memory holds.

        Args:
            samples: The images.
            portable: The work may go to other processes; see `Runner`.
            writes: The folder in which it makes files.
        """
        workers = self.workers
        if workers is None:
            workers = default_workers(map(_working_bytes, samples))
        cluster = None
        if portable and self.scheduler is not None:
            from xrayprep.parallel.cluster import Cluster

            cluster = Cluster(self.scheduler, [each.path for each in samples], writes)
        pixels = sum(each.width * each.height for each in samples) // max(1, len(samples))
        return Runner(workers, self.progress, portable, pixels, cluster)


def _working_bytes(sample: Sample) -> int:
    header = sample.header
    # A stack's file is read whole, and its pages may be decoded together.
    others = (header.pages - 1) * header.bits // 4
    return header.width * header.height * (_BYTES_PER_PIXEL * max(1, header.bits // 32) + others)


@dataclass(frozen=True)
class Result:
    """What a job wrote.

    Attributes:
        output: The folder or file.
        dataset: This run's images and labels, as they lie in the output. From `prepare` and
            `split`, those of earlier batches too.
        written: Images that were made.
        up_to_date: Images that an earlier run had already made.
        removed: Image files of earlier runs that no longer belong.
        findings: Warnings, and the bad files that were left out.
        added: Image files that were not there before.
        changed: Image files that were, and now have other pixels or labels.
    """

    output: Path
    dataset: Dataset
    written: int = 0
    up_to_date: int = 0
    removed: int = 0
    findings: tuple[Finding, ...] = field(default=(), repr=False)
    added: int = 0
    changed: int = 0

    @property
    def errors(self) -> list[Finding]:
        """The bad files and shapes that were left out."""
        return errors_in(self.findings)
