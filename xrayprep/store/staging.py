"""Making an output folder's files in its scratch folder, from any thread, process or machine."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from xrayprep.dataset.manifest import Record, digest_of
from xrayprep.store.files import write_error


class Staged(NamedTuple):
    """A file's record, and the scratch file with its bytes unless those are in place already."""

    record: Record
    file: str | None = None


@dataclass(frozen=True)
class Staging:
    """What a worker knows of an output folder.

    Only the run that holds the folder moves files into place, so a worker that is killed, does
    its work twice or outlives the run cannot damage the output.

    Attributes:
        root: The folder.
        scratch: This run's own scratch folder.
        intact: The claimed files that are as we wrote them, by relative path.
        drafts: Files that were staged before their place was known, by key and input.
        flushed: The relative paths whose bytes must reach the disk before they are moved there.
    """

    root: Path
    scratch: Path
    intact: dict[str, Record]
    drafts: dict[tuple[str, str | None], Staged] = field(default_factory=dict)
    flushed: set[str] = field(default_factory=set)

    def kept(self, record: Record) -> Staged | None:
        """Return the file that is in place or drafted, if it was made with this record's key."""
        made, file = self.intact.get(record.path), None
        if made is None or made.key != record.key:
            made, file = self.drafts.get((record.key, record.input), (None, None))
        if made is None:
            return None
        return Staged(replace(record, digest=made.digest, measured=made.measured), file)

    def stage(self, record: Record, data: bytes) -> Staged:
        """Write a file's bytes to the scratch folder, unless it already holds them."""
        record = replace(record, digest=digest_of(data))
        if (made := self.intact.get(record.path)) and made.digest == record.digest:
            return Staged(record)
        return Staged(record, self.put(record.path, data))

    def put(self, path: str, data: bytes) -> str:
        """Write the bytes that are meant for a relative path, and return their scratch file."""
        file = f"{self.scratch}{os.sep}{os.urandom(8).hex()}"
        try:
            with open(file, "xb", buffering=0) as stream:
                rest = memoryview(data)
                while rest:
                    rest = rest[stream.write(rest) :]
                if path in self.flushed:
                    os.fsync(stream.fileno())
        except OSError as error:
            raise write_error(self.root / path, error) from error
        return file
