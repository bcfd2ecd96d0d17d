"""Following an enhanced image back to its raw frame, by the manifests that lie above it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from xrayprep.dataset import MANIFEST_NAME, Record, Sample, read_manifest
from xrayprep.errors import FileError, UsageError
from xrayprep.findings import finding
from xrayprep.formats import ReadOptions
from xrayprep.geometry import Transform
from xrayprep.loading import on_original

RecordFinder = Callable[[Sample], tuple[Record | None, Path]]

_MOST_STEPS = 16
_CALIBRATION_LEVELS = 3


class RawFrame(NamedTuple):
    """A frame as it was taken, and the moves that were made, in order, after it was enhanced."""

    sample: Sample
    moves: tuple[Transform, ...]


def record_finder() -> RecordFinder:
    """Return a function that gives an image's record, if any, and the folder of its manifest."""
    records = functools.cache(lambda path: read_manifest(path).records if path.is_file() else {})

    def find(sample: Sample) -> tuple[Record | None, Path]:
        for home in sample.path.parents:
            name = sample.path.relative_to(home).as_posix()
            if record := records(home / MANIFEST_NAME).get(name):
                return record, home
        return None, sample.path.parent

    return find


def raw_frame(sample: Sample, find: RecordFinder) -> RawFrame:
    """Return the frame that an image was made from, which is itself unless it is enhanced.

    Raises:
        FileError: That frame is unknown, gone or changed, or its calibration is.
    """
    moves: list[Transform] = []
    for _ in range(_MOST_STEPS):
        if not sample.header.recipe:
            return RawFrame(sample, tuple(moves))
        record, home = find(sample)
        steps = dict((record and record.steps) or {})
        if "transform" in steps:
            moves.insert(0, msgspec.convert(steps.pop("transform"), Transform))
        unmoved = record and replace(record, steps=steps)
        sample = on_original(sample, unmoved, home, ReadOptions())
        if "correction" in steps:
            sample = _corrected(sample, steps, home)
    raise FileError(finding("image-missing", sample.path, "its manifests lead in a circle"))


def _corrected(sample: Sample, steps: dict[str, Any], home: Path) -> Sample:
    """Return a frame with its detector correction, if the calibration lies near it or its dataset.

    A manifest holds the calibration's names and hash, but not the way there.
    """
    recorded = steps["correction"]
    names = {key: recorded[key] for key in ("dark", "flat") if recorded.get(key)}
    for folder in (*sample.path.parents[:_CALIBRATION_LEVELS], home.parent, Path()):
        paths: dict[str, Any] = {key: folder / name for key, name in names.items()}
        if all(path.exists() for path in paths.values()):
            with contextlib.suppress(FileError, UsageError):
                options = ReadOptions(page=sample.page, raw=steps.get("raw"), **paths)
                header = options.header(sample.path)
                if header.correction and header.correction.digest == recorded.get("digest"):
                    return replace(sample, header=header)
    wanted = " and ".join(map(str, names.values()))
    message = f"it was corrected with {wanted}: put that calibration beside its folder"
    raise FileError(finding("image-missing", sample.path, message))
