"""Checks that need only the labels."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from xrayprep.dataset.model import Annotation, Dataset, Sample
from xrayprep.dataset.regions import self_crossing
from xrayprep.errors import counted
from xrayprep.findings import Finding, finding
from xrayprep.validation.rules import Rules

_SAME_PIXELS = 0.5
_REPEAT_PIXELS = 2.5
"""Two pixels, and the rounding of a format that stores whole ones."""


def check_shapes(samples: Sequence[Sample], rules: Rules) -> Iterator[Finding]:
    """Yield what is doubtful about single shapes."""
    for sample in samples:
        yield from _repeated_boxes(sample)
        yield from _too_small(sample, rules)
    yield from _crossing_outlines(samples)


def check_classes(dataset: Dataset) -> Iterator[Finding]:
    """Yield what is doubtful about the classes, and about how the splits share them."""
    yield from _alike_names(dataset)
    yield from _missing_classes(dataset)
    if dataset.splits and (loose := [sample for sample in dataset.samples if not sample.split]):
        message = f"the splits leave out {counted(len(loose), 'image')} like this"
        yield finding("split-missing", loose[0].path, message)


def _at(code: str, sample: Sample, annotation: Annotation, message: str) -> Finding:
    path = sample.label_path or sample.path
    return finding(code, path, message, shape=annotation.index, other=sample.path)


def _repeated_boxes(sample: Sample) -> Iterator[Finding]:
    ordered = sorted(sample.defects, key=lambda each: each.box[0])
    repeats, start = [], 0
    for at, each in enumerate(ordered):
        while ordered[start].box[0] < each.box[0] - _REPEAT_PIXELS:
            start += 1
        near = (ordered[other] for other in range(start, at))
        if twin := next((other for other in near if _repeats(each, other)), None):
            repeats.append(sorted((twin, each), key=lambda own: own.index))
    for first, second in sorted(repeats, key=lambda pair: pair[1].index):
        gap = _gap(first, second)
        named = "" if first.label == second.label else f" ({first.label!r})"
        within = "" if gap < _SAME_PIXELS else f", to within {gap:.2g} px"
        message = f"{second.label!r} has the same box as shape {first.index}{named}{within}"
        yield _at("box-repeated", sample, second, message)


def _gap(one: Annotation, other: Annotation) -> float:
    """Return how far apart the two boxes' edges are, at most."""
    return max(abs(ours - theirs) for ours, theirs in zip(one.box, other.box, strict=True))


def _repeats(one: Annotation, other: Annotation) -> bool:
    if (gap := _gap(one, other)) < _SAME_PIXELS or gap > _REPEAT_PIXELS:
        return gap < _SAME_PIXELS
    # Two specks, or two hairline cracks, may be this close and yet lie side by side.
    for low, high in ((0, 2), (1, 3)):
        shared = min(one.box[high], other.box[high]) - max(one.box[low], other.box[low])
        if 2 * shared < max(each.box[high] - each.box[low] for each in (one, other)):
            return False
    return True


def _too_small(sample: Sample, rules: Rules) -> Iterator[Finding]:
    # `train` takes tiles at native scale when its defects need that.
    scale = min(1.0, (rules.image_size or math.inf) / max(sample.width, sample.height))
    for each in sample.defects:
        left, top, right, bottom = each.box
        if (side := min(right - left, bottom - top)) * scale < rules.min_defect_size:
            message = f"{each.label!r} is {side:.3g} px across"
            if scale < 1:
                message += f", and {side * scale:.2g} px at a training size of {rules.image_size}"
            yield _at("defect-too-small", sample, each, message)


def _crossing_outlines(samples: Sequence[Sample]) -> Iterator[Finding]:
    polygons = [
        (sample, each, shape)
        for sample in samples
        for each in sample.defects
        for shape in each.shapes
        if shape.kind == "polygon"
    ]
    crossing = self_crossing([shape for _, _, shape in polygons])
    for (sample, each, _), crosses in zip(polygons, crossing, strict=True):
        if crosses:
            message = f"the outline of {each.label!r} crosses itself; all its lobes are kept"
            yield _at("shape-self-crossing", sample, each, message)


def _alike_names(dataset: Dataset) -> Iterator[Finding]:
    spellings = defaultdict(list)
    for name in dataset.classes:
        spellings[
            re.sub(r"[\s_\u200b\ufeff-]", "", unicodedata.normalize("NFKC", name).casefold())
        ].append(name)
    alike = [names for names in spellings.values() if len(names) > 1]
    if not alike:
        return
    uses = Counter(each.label for sample in dataset.samples for each in sample.defects)
    first = {
        each.label: (s, each) for s in reversed(dataset.samples) for each in reversed(s.defects)
    }
    for names in alike:
        usual, *others = sorted(names, key=lambda name: -uses[name])
        for name in others:
            message = (
                f"class {name!r} ({uses[name]} shapes) looks like {usual!r} ({uses[usual]} shapes)"
            )
            if name in first:
                yield _at("class-names-alike", *first[name], message)
            else:
                yield finding("class-names-alike", dataset.root, message)


def _missing_classes(dataset: Dataset) -> Iterator[Finding]:
    present: dict[str | None, set[str]] = defaultdict(set)
    for sample in dataset.samples:
        if sample.labelled:
            present[sample.split].update(each.label for each in sample.defects)
    used = set().union(*present.values())
    for split in filter(None, list(present)):
        for name in dataset.classes:
            if name in used and name not in present[split]:
                yield finding("class-missing", dataset.root, f"{split} has no {name!r}")
