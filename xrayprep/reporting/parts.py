"""Which parts each split holds."""

from __future__ import annotations

import contextlib
from collections import Counter

from xrayprep.dataset.model import Dataset
from xrayprep.errors import UsageError
from xrayprep.splitting.parts import find_parts, is_part


def parts_by_split(dataset: Dataset, group_by: str | None) -> dict[str, Counter[str]]:
    """Return each split's images by part, as recorded or else as `validate` finds them.

    Images that stand alone are left out, and so is every split if there is no part at all.
    """
    parts = [sample.group if is_part(sample.group) else None for sample in dataset]
    if dataset.splits and (group_by or not all(sample.group for sample in dataset)):
        with contextlib.suppress(UsageError):  # The findings say that they cannot be told.
            parts = find_parts(dataset.samples, group_by)
    counts: dict[str, Counter[str]] = {split: Counter() for split in dataset.splits}
    for sample, part in zip(dataset, parts, strict=True):
        if part and sample.split:
            counts[sample.split][part] += 1
    return counts if any(counts.values()) else {}
