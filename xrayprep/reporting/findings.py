"""Findings as the page lists them: by code, the first few of each, with what they are about."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.findings import Finding
from xrayprep.reporting.names import Paths
from xrayprep.reporting.sampling import Roi

_LISTED_PER_CODE = 12
_MAX_PICTURES = 72
_ABOUT_TWO_IMAGES = ("leak", "duplicate", "mixed-depth", "mixed-polarity")


@dataclass
class ListedFinding:
    """One finding, and the images or the defect that illustrate it, each with its path."""

    place: str
    message: str
    rois: list[tuple[str, Roi]] = field(default_factory=list)


@dataclass
class FindingGroup:
    """The findings of one code and severity: how many there are, and the first of them."""

    code: str
    severity: str
    fix: str
    count: int
    entries: list[ListedFinding]


def group_findings(findings: Iterable[Finding], datasets: Sequence[Dataset]) -> list[FindingGroup]:
    """Return findings by code, errors first. They may name the files of any of the datasets."""
    kinds: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for item in dict.fromkeys(findings):
        kinds[item.severity, item.code].append(item)
    if not kinds:
        return []
    paths, roots = Paths(*datasets), [str(dataset.root) for dataset in datasets]
    owners: dict[str, list[Sample]] = defaultdict(list)
    for sample in (each for dataset in datasets for each in dataset):
        for path in {sample.path, sample.label_path or sample.path}:
            owners[str(path)].append(sample)

    def entry(item: Finding) -> ListedFinding:
        place = "" if item.path in roots else paths.name(item.path)
        if item.shape is not None:
            place += f", shape {item.shape}"
        rois = [(paths.name(each.sample.path), each) for each in _rois(item, owners)]
        return ListedFinding(place, paths.within(item.message), rois)

    return [
        FindingGroup(
            code, severity, items[0].fix, len(items), list(map(entry, items[:_LISTED_PER_CODE]))
        )
        for (severity, code), items in sorted(kinds.items())
    ]


def limit_pictures(groups: Sequence[FindingGroup]) -> list[Roi]:
    """Drop the illustrations that the page has no room for, and return the rest.

    The codes take turns, so that each keeps its first.
    """
    kept: list[Roi] = []
    for rank in range(_LISTED_PER_CODE):
        for entry in (group.entries[rank] for group in groups if rank < len(group.entries)):
            if len(kept) + len(entry.rois) > _MAX_PICTURES:
                entry.rois = []
            kept += [roi for _, roi in entry.rois]
    return kept


def _rois(item: Finding, owners: dict[str, list[Sample]]) -> list[Roi]:
    first, second = owners.get(item.path, []), owners.get(item.other or "", [])
    if item.code in _ABOUT_TWO_IMAGES:
        return [Roi(samples[0]) for samples in (first, second) if samples]
    # A label file that lists many images does not say which is meant.
    samples = first if len(first) == 1 else second
    if len(samples) != 1:
        return []
    positions = (at for at, each in enumerate(samples[0].defects) if each.index == item.shape)
    return [Roi(samples[0], next(positions, None))]
