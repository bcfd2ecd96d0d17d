"""What `qualify` returns, and writes as JSON."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from xrayprep.errors import counted
from xrayprep.findings import Finding
from xrayprep_detector.qualification.pod import Pod
from xrayprep_detector.qualification.rates import Rate
from xrayprep_detector.qualification.trials import Trial
from xrayprep_detector.qualification.units import with_unit

Basis: TypeAlias = Literal["real", "planted", "simulated", "table"]


class Check(msgspec.Struct, frozen=True):
    """One requirement, and whether the evidence meets it.

    Attributes:
        name: `a90_95`, `found`, `sound_rejected` or `defective_passed`.
        required: The limit; a size is in the unit of the flaws.
        passed: Whether the bound is within it. It is not if there is no bound.
        reason: The same in words, with what more is needed.
    """

    name: str
    required: float
    passed: bool
    reason: str


class Subject(msgspec.Struct, frozen=True, kw_only=True):
    """What was qualified, and on which data.

    Attributes:
        source: The name of the dataset or the table.
        data_sha256: The hash of the table, or of `files` as `sha256sum` lists them.
        files: The hash of each image and label file, by its path in the dataset.
        model: The model's name.
        model_sha256: The hash of its file.
        settings: All else that the figures depend on, such as the threshold and the limits.
        xrayprep: The release that made the report.
    """

    source: str
    data_sha256: str
    files: dict[str, str] = {}
    model: str | None = None
    model_sha256: str | None = None
    settings: dict[str, str] = {}
    xrayprep: str = ""

    @property
    def listing(self) -> str:
        """The files, as `sha256sum --check` reads them."""
        return checksum_list(self.files)


def checksum_list(files: dict[str, str]) -> str:
    """Return paths with their hashes, as `sha256sum` prints them."""
    return "".join(f"{digest}  {path}\n" for path, digest in files.items())


class Qualification(Pod, frozen=True, kw_only=True):
    """The evidence on one detector or inspector.

    Attributes:
        unit: That of every size: `mm` if the pixel size is known, or else `px`. A table keeps its
            own, and has an empty one if it names none.
        basis: The defects are `real`, `planted` or `simulated`, or come from a `table`.
        found: Trials that were hits.
        sound_rejected: Sound parts that did not pass, the undecided ones too.
        defective_passed: Defective parts that passed, among those with no view in doubt.
        undecided: Sound parts that got no verdict, and defective ones with a view in doubt.
        false_calls: Indications where there is no flaw, or None if a table does not record them.
        opportunities: The images, or a table's places without a flaw, that those are among.
        checks: The requirements.
        passed: Whether all are met, or None if there is none.
        subject: The model, the data and their hashes.
        notes: What a reader must know about these figures.
        trials: Every chance to find a flaw.
        findings: Warnings, and the bad files that were left out.
    """

    unit: str
    basis: Basis
    found: Rate
    sound_rejected: Rate
    defective_passed: Rate
    undecided: int = 0
    false_calls: int | None = None
    opportunities: int = 0
    checks: tuple[Check, ...] = ()
    passed: bool | None = None
    subject: Subject
    notes: tuple[str, ...] = ()
    trials: tuple[Trial, ...] = ()
    findings: tuple[Finding, ...] = ()

    @property
    def caveat(self) -> str:
        """What goes with every figure that does not rest on real defects, or an empty string."""
        return f"{self.basis} defects" if self.basis in ("planted", "simulated") else ""

    @property
    def false_call_summary(self) -> str:
        """The false calls, in words."""
        if self.false_calls is None:
            return "not recorded; give the places without a flaw as rows of size 0"
        if self.basis == "table":
            return f"{self.false_calls:,} in {counted(self.opportunities, 'trial')} without a flaw"
        each = self.false_calls / self.opportunities
        return (
            f"{self.false_calls:,} in {counted(self.opportunities, 'image')}, {each:.2f} per image"
        )

    def size(self, value: float | None) -> str:
        """Return a size with its unit, or a dash."""
        return "–" if value is None else with_unit(value, self.unit)

    def __repr__(self) -> str:
        answer = f"a90/95 {self.size(self.a90_95)}" if self.curve else "too little evidence"
        caveat = f", on {self.caveat}" if self.caveat else ""
        return f"<Qualification of {counted(self.flaws, 'flaw')}: {answer}{caveat}>"
