"""Adding copies with planted defects to a dataset of real radiographs."""

from __future__ import annotations

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from xrayprep.commands.convert import copying_plan
from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import Annotation, Dataset, Provenance, Sample
from xrayprep.dataset.shapes import annotate, make_shape
from xrayprep.errors import InputError, UsageError
from xrayprep.findings import Finding, finding
from xrayprep.formats.paths import fold
from xrayprep.formats.read_options import ReadOptions, Src
from xrayprep.formats.registry import format_named
from xrayprep.images.header import split_suffix
from xrayprep.images.pixels import Pixels
from xrayprep.images.writer import suffix_to_write
from xrayprep.loading.pixels import sample_pixels
from xrayprep.loading.source import refuse_bad
from xrayprep.parallel.runner import guarded, map_ordered
from xrayprep.simulation.habits import Example, Habits, kind_named, learn_habits
from xrayprep.simulation.planting import Planted, plant
from xrayprep.simulation.shapes import DEFECT_KINDS
from xrayprep.store.plan import Product, Step, Task, for_format, place, rewritten
from xrayprep.store.run_options import Result, RunOptions
from xrayprep.store.writing import write_plan
from xrayprep.text import StrPath

_MAX_COUNT = 1_000_000
_MAX_DEFECTS = 1000
# A copy that got no defect is tried again, since a few draws may all be too large for the part.
_ROUNDS = 8
_PLANTED: Provenance = "planted"


def simulate_onto(
    source: Src,
    output: StrPath,
    *,
    count: int | None = None,
    defects: tuple[int, int] = (1, 4),
    moved_share: float | None = None,
    negative: bool = False,
    seed: int = 0,
    to: str | None = None,
    read: ReadOptions | None = None,
    run: RunOptions | None = None,
) -> Result:
    """Write the originals, and copies with new labelled defects. Of splits, only `train` grows.

    Args:
        source: Raw radiographs with labels, or declared sound.
        output: The folder to write.
        count: The number of copies, spread evenly over the images; by default one of each.
        defects: The fewest and the most defects to try to add to a copy.
        moved_share: The share that are real defects, moved from any image that grows. By default
            half for a split dataset, and otherwise none, as they would leak across a later split.
        negative: Thick metal is bright, as on film. A DICOM file's intensity sign says so itself.
        seed: With the dataset and an image's name, this decides its copies.
        to: The label format to write; by default the source's.
        read: How to read the source.
        run: Workers, progress, and what to do about bad input and existing files.
    """
    if count is not None and not 1 <= count <= _MAX_COUNT:
        raise UsageError(f"--count must be from 1 to {_MAX_COUNT:,}, not {count}")
    if not 1 <= defects[0] <= defects[1] <= _MAX_DEFECTS:
        raise UsageError(f"--defects takes MIN MAX, in that order and from 1 to {_MAX_DEFECTS}")
    if moved_share is not None and not 0 <= moved_share <= 1:
        raise UsageError(f"--moved-share must be from 0 to 1, not {moved_share}")
    run = run or RunOptions()
    plan = copying_plan(source, output, to, read, run)
    dataset = plan.dataset
    if plan.format is None:
        # Nothing is labelled, which no format can hold; this says so.
        for_format(dataset, format_named("labelme"))
    assert plan.format is not None
    hosts = _hosts(dataset)
    classes = dataset.classes
    if len(classes) != 1 and not any(map(kind_named, classes)):
        classes += DEFECT_KINDS

    failures: dict[Path, Finding] = {}
    # Grey levels that mean metal in a positive mean air in a negative, so each is learnt apart.
    polarities = {each.path: negative or bool(each.header.negative) for each in hosts}
    learnt = {}
    for polarity in sorted(set(polarities.values())):
        alike = [each for each in hosts if polarities[each.path] == polarity]
        examples = _examples(alike, dataset, failures, run)
        learnt[polarity] = learn_habits(examples, classes, negative=polarity)
    # Skipped files are reported when their originals fail to be written.
    refuse_bad(list(failures.values()), skip_bad=run.skip_bad)
    hosts = [sample for sample in hosts if sample.path not in failures]
    if moved_share is None:
        moved_share = 0.5 if dataset.splits else 0.0
    outlined = [not each.box_only for sample in hosts for each in sample.defects]
    habits = {path: learnt[polarity] for path, polarity in polarities.items()}
    planter = _Planter(
        habits,
        classes,
        defects,
        moved_share,
        seed,
        2 * sum(outlined) >= len(outlined),
        plan.format.name,
    )

    copies = list(_copies(hosts, dataset, count or len(hosts), seed))
    outcomes = run.runner_for(hosts).map(
        "plant", lambda copy: planter.plan(copy, dataset.encoding), copies
    )
    findings = [each for each in outcomes if isinstance(each, Finding)]
    refuse_bad(findings, skip_bad=run.skip_bad)
    for copy, outcome in zip(copies, outcomes, strict=True):
        if outcome is None:
            message = "a copy is left out, as no defect would show in its metal"
            findings.append(finding("few-copies", copy.host.path, message))
        elif not isinstance(outcome, Finding):
            sample, step = outcome
            # A task holds all its results in memory, so each copy is a task of its own.
            plan.tasks.append(Task(copy.host, [Product(place(sample, plan.format), step)]))
    findings = [*dataset.findings, *dict.fromkeys(findings)]
    if len(plan.tasks) == len(dataset.samples):
        raise InputError(f"{dataset.root}: no image has metal in which a defect shows", findings)
    plan.dataset = replace(dataset, classes=classes, findings=tuple(findings))
    return write_plan(plan, output, run)


def _hosts(dataset: Dataset) -> list[Sample]:
    """Return the images that may be learnt from and planted in."""
    hosts = [each for each in dataset.samples if each.split == "train" or not dataset.splits]
    if not hosts:
        raise InputError(f"{dataset.root}: only train gets defects, and it has no labelled image")
    if enhanced := [each for each in hosts if each.header.recipe]:
        message = "it is enhanced, so its grey levels no longer follow the attenuation law"
        fix = "Simulate on the raw images, or pass --originals, and enhance the result."
        findings = [
            replace(finding("already-enhanced", each.path, message), fix=fix) for each in enhanced
        ]
        raise InputError(f"{dataset.root}: defects can only be planted in raw images", findings)
    return hosts


def _boxes(annotations: Sequence[Annotation]) -> NDArray[np.float64]:
    return np.array([each.box for each in annotations], np.float64).reshape(-1, 4)


def _examples(
    hosts: Sequence[Sample], dataset: Dataset, failures: dict[Path, Finding], run: RunOptions
) -> Iterator[Example]:
    """Yield each image with its single defects, and note those that do not decode."""
    decode = guarded(functools.partial(sample_pixels, encoding=dataset.encoding))
    for index, pixels in enumerate(map_ordered(decode, hosts, workers=run.runner_for(hosts).count)):
        if isinstance(pixels, Finding):
            failures[hosts[index].path] = pixels
        else:
            single = [each for each in hosts[index].defects if not each.crowd]
            labels = np.array([dataset.classes.index(each.label) for each in single], np.int64)
            yield pixels, _boxes(single), labels
        if run.progress:
            run.progress("learn", index + 1, len(hosts))


@dataclass(frozen=True)
class _Copy:
    host: Sample
    name: str


def _copies(hosts: Sequence[Sample], dataset: Dataset, count: int, seed: int) -> Iterator[_Copy]:
    """Deal out the copies evenly, under names that are free."""
    taken = {fold(split_suffix(sample.name)[0]) for sample in dataset.samples}
    order = random.Random(seed).sample(range(len(hosts)), len(hosts))
    shares = Counter(itertools.islice(itertools.cycle(order), count))
    for index, host in enumerate(hosts):
        stem, suffix = split_suffix(host.name)
        names = (f"{stem}_sim{number}" for number in itertools.count(1))
        free = (name + suffix for name in names if fold(name) not in taken)
        yield from (_Copy(host, name) for name in itertools.islice(free, shares[index]))


@dataclass(frozen=True)
class _Planter:
    """Makes copies. Labels are needed before any file is written, so each is planted twice."""

    habits: dict[Path, Habits]
    classes: tuple[str, ...]
    defects: tuple[int, int]
    moved_share: float
    seed: int
    outlines: bool
    labels: str

    def planted(self, copy: _Copy, pixels: Pixels) -> Planted:
        """Return a copy's pixels and new defects, which are the same at every call."""
        rng = np.random.default_rng(random.Random(f"{self.seed}:{copy.name}").getrandbits(128))
        count = int(rng.integers(*self.defects, endpoint=True))
        boxes = _boxes([*copy.host.defects, *copy.host.reserved])
        habits = self.habits[copy.host.path].for_whole(pixels)
        for _ in range(_ROUNDS):
            result = plant(pixels, boxes, habits, rng, count=count, moved_share=self.moved_share)
            if len(result.boxes):
                break
        return result

    def plan(self, copy: _Copy, encoding: str | None) -> tuple[Sample, Step] | None:
        """Return a copy's sample and the step that makes its pixels, or None if nothing shows."""
        host = copy.host
        result = self.planted(copy, sample_pixels(host, encoding))
        if not len(result.boxes):
            return None
        old = (*host.defects, *host.reserved)
        first = max((each.index + len(each.shapes) for each in old), default=0)
        new = [self._annotation(result, at, first + at) for at in range(len(result.boxes))]
        # A second round of JPEG would mark the whole copy, and wipe out faint defects.
        lossy = host.header.format == "jpeg"
        suffix = ".png" if lossy else suffix_to_write(host.header, copy.name, self.labels)
        provenance = tuple(sorted({*host.provenance, _PLANTED}))
        sample = replace(
            host, name=copy.name, annotations=(*host.defects, *new), provenance=provenance
        )
        digest = digest_of(result.pixels.tobytes())
        record = {
            "seed": self.seed,
            "planted": [
                {"label": each.label, "box": each.box, "moved": moved}
                for each, moved in zip(new, result.moved, strict=True)
            ],
        }

        def apply(pixels: Pixels, **_: Any) -> Pixels:
            again = self.planted(copy, pixels).pixels
            if digest_of(again.tobytes()) != digest:
                raise ValueError("it changed during the run")
            return again

        return rewritten(sample, suffix), Step(
            {"simulate": record, "pixels": digest}, apply, lambda _: record
        )

    def _annotation(self, result: Planted, at: int, index: int) -> Annotation:
        """Return a new defect as the dataset draws them: as a box, or an outline as loose."""
        box = result.boxes[at].astype(np.float64)
        points = box
        if self.outlines:
            outline = result.outlines[at]
            share = (outline - outline.min(axis=0)) / np.ptp(outline, axis=0)
            points = box[:2] + share * (box[2:] - box[:2])
        shape = make_shape(
            "polygon" if self.outlines else "rectangle", np.round(points, 2).ravel().tolist()
        )
        return annotate(self.classes[result.labels[at]], [shape], index=index)
