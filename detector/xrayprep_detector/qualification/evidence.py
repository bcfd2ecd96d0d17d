"""What was observed, on images or in a table, before any statistics."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from xrayprep.findings import Finding
from xrayprep.formats import ReadOptions
from xrayprep_detector.qualification.hit_miss_table import read_table
from xrayprep_detector.qualification.rates import Rate, error_rate
from xrayprep_detector.qualification.result import Basis, Subject
from xrayprep_detector.qualification.trials import Trial


class Evidence(NamedTuple):
    """The fields are those of `Qualification`."""

    trials: list[Trial]
    unit: str
    basis: Basis
    sound_rejected: Rate
    defective_passed: Rate
    undecided: int
    false_calls: int | None
    opportunities: int
    subject: Subject
    notes: list[str]
    findings: list[Finding]


def from_table(path: Path, read: ReadOptions) -> Evidence:
    """Return what a hit-or-miss table shows. Any hit in a part, true or false, rejects it."""
    rows, unit = read_table(path, read.columns, read.encoding)
    blanks, parts = [each for each in rows if not each.size], defaultdict(list)
    for each in rows:
        parts[each.part].append(each)
    rejected: dict[bool, list[bool]] = {True: [], False: []}
    for own in parts.values():
        rejected[any(each.size for each in own)].append(any(each.hit for each in own))
    sound, defective = rejected[False], rejected[True]
    return Evidence(
        trials=[each for each in rows if each.size],
        unit=unit,
        basis="table",
        sound_rejected=error_rate(sum(sound), len(sound)),
        defective_passed=error_rate(defective.count(False), len(defective)),
        undecided=0,
        false_calls=sum(each.hit for each in blanks) if blanks else None,
        opportunities=len(blanks),
        subject=Subject(
            source=path.name, data_sha256=hashlib.sha256(path.read_bytes()).hexdigest()
        ),
        notes=[],
        findings=[],
    )
