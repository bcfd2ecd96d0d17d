"""What YOLO and VOC have no place for, and so carry as JSON: origins and ignored regions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from xrayprep.dataset.model import Dataset, Sample
from xrayprep.findings import Finding
from xrayprep.formats.coco.read_coco import decode_reserved
from xrayprep.formats.coco.write_coco import encode_reserved
from xrayprep.formats.entries import Entry, LoadContext
from xrayprep.formats.origin import Origin, origin_matters, origin_of
from xrayprep.formats.registry import not_kept


class Carried(Origin, frozen=True, omit_defaults=True, gc=False):
    """An image's origin, and its `__ignore__` and `_background_` shapes as in our COCO files."""

    reserved: list[dict[str, Any]] = msgspec.field(default_factory=list)


def carries(sample: Sample) -> bool:
    """Return whether a sample has anything to carry."""
    return origin_matters(sample) or bool(sample.reserved)


def carried_of(sample: Sample) -> Carried:
    """Return what is to be written for a sample."""
    origin = origin_of(sample)
    return Carried(origin.source, origin.group, origin.provenance, encode_reserved(sample))


def restore(carried: Carried, entry: Entry, context: LoadContext) -> None:
    """Add what was carried to an entry that has its other shapes already."""
    entry.origin = Origin(carried.source, carried.group, carried.provenance)
    first = max((each.index + 1 for each in entry.annotations), default=0)
    for index, raw in enumerate(carried.reserved, first):
        with context.shape_errors(entry, index, "an ignored region"):
            entry.annotations.append(decode_reserved(raw, index))


def unseen_regions(dataset: Dataset) -> Iterator[Finding]:
    """Yield a warning if there are ignored regions, which the format's own tools cannot know."""
    what = "`__ignore__` shapes are kept for xrayprep, but other trainers cannot ignore a region"
    return not_kept(dataset, lambda sample: len(sample.ignored_regions), what)
