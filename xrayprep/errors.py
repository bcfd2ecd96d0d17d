"""The exceptions that xrayprep raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xrayprep.findings import Finding


class XrayprepError(Exception):
    """Base of every error whose message is meant for the user."""


class UsageError(XrayprepError, ValueError):
    """A setting or a combination of paths that cannot work."""


class FindingsError(XrayprepError):
    """Work was refused because of the files in `findings`, each named with its cause."""

    def __init__(self, summary: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(summary, findings)
        self.summary = summary
        self.findings = list(findings)

    def __str__(self) -> str:
        errors = (str(finding) for finding in self.findings if finding.severity == "error")
        return "\n".join([self.summary, *errors])


class InputError(FindingsError):
    """Input that could not be processed."""


class OutputError(FindingsError):
    """Output that could not be written without loss."""


class WorkerError(XrayprepError):
    """A worker process or a cluster could not do its work; the input is not to blame."""


class FileError(XrayprepError):
    """One file is unusable; work on the others can go on."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


def near_match(word: str, choices: Iterable[str]) -> str:
    """Return ` (did you mean 'x'?)` for the closest choice, or an empty string."""
    folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold().strip(), folded, n=1)
    return f" (did you mean {folded[close[0]]!r}?)" if close else ""


def install_advice(extra: str) -> str:
    """Return how to add an extra, from the Git commit, wheel or folder that was installed."""
    import json
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("xrayprep").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    # The bare name would make pip search an index, where it could be someone else's.
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif "archive_info" in origin:
        url = origin["url"]
    else:
        return f'run pip install ".[{extra}]" in the source folder'
    return f'run pip install "xrayprep[{extra}] @ {url}"'


def counted(number: int, noun: str) -> str:
    """Return a number with its noun."""
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
