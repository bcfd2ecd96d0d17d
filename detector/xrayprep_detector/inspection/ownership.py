"""Whose a file is, in a folder that people work in while a run holds it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from pathlib import Path

from xrayprep.dataset import digest_of
from xrayprep.parallel import Runner
from xrayprep.store import OutputFolder


def unedited(folder: OutputFolder, path: str) -> bytes | None:
    """Return a file's bytes if we wrote them, and otherwise None."""
    with contextlib.suppress(OSError, KeyError):
        digest, data = folder.records[path].digest, (folder.root / path).read_bytes()
        return data if digest_of(data) == digest else None
    return None


def claim_afresh(folder: OutputFolder, paths: Collection[str], inputs: Collection[Path]) -> None:
    """Claim files, which may have been edited or taken away since this run last claimed them."""
    for path in paths:
        folder.staging.intact.pop(path, None)
    folder.claim(paths, inputs, Runner(1))
