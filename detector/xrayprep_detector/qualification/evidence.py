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
    """Return what a hit-or-miss table shows.

    Several trials of a flaw may be by several inspectors, of whom a part meets only one. So any
    hit rejects a sound part, but a defective one passes unless a flaw was found in every trial.
    """
    rows, unit, columns, notes = read_table(path, read.columns, read.encoding)
    blanks = [each for each in rows if not each.size]
    parts: dict[str, dict[str, bool]] = defaultdict(dict)
    for each in (each for each in rows if each.size):
        flaws = parts[each.part]
        flaws[each.flaw] = each.hit and flaws.get(each.flaw, True)
    sound = {each.part for each in blanks} - parts.keys()
    rejected = sound & {each.part for each in blanks if each.hit}
    return Evidence(
        trials=[each for each in rows if each.size],
        unit=unit,
        basis="table",
        sound_rejected=error_rate(len(rejected), len(sound)),
        defective_passed=error_rate(sum(not any(f.values()) for f in parts.values()), len(parts)),
        undecided=0,
        false_calls=sum(each.hit for each in blanks) if blanks else None,
        opportunities=len(blanks),
        subject=Subject(
            source=path.name,
            data_sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
            settings={"columns": columns},
        ),
        notes=notes,
        findings=[],
    )
