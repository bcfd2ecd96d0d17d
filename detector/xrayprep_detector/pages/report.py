"""`report`: a shift's summary, or a page for each part, as one self-contained HTML file."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from xrayprep.dataset import MANIFEST_NAME
from xrayprep.errors import InputError
from xrayprep.geometry import scale_image
from xrayprep.images import decode_image
from xrayprep.reporting import Preview, close_up, template
from xrayprep.store import BLANK_SEAL, write_sealed
from xrayprep.text import StrPath
from xrayprep_detector.inference.results import Detection
from xrayprep_detector.inspection.record import RECORD_NAME, ImageEntry, RecordedPart, read_parts
from xrayprep_detector.pages.shifts import Shift, parse_shift
from xrayprep_detector.pages.summary import CELLS, Summary

_FRAME = re.compile(r"frames/[0-9a-f]{2}/([0-9a-f]+)\.jpg")


def report(
    record: StrPath,
    output: StrPath,
    *,
    part: str | None = None,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    force: bool = False,
) -> Counter[str]:
    """Write a shift's summary, or parts' own pages, and return the number of parts by verdict.

    Args:
        record: The output folder of `detect` or `serve`, or the record in it. A station may be
            appending to it.
        output: The HTML file to write.
        part: Write a printable page for each part of this name, which may hold `*` and `?`.
        since: When the shift began: `06:00`, or a date with or without a time, as in ISO 8601.
        until: When it ended, likewise.
        force: Replace a file that xrayprep did not write, or that was edited.

    Raises:
        InputError: The record is missing or damaged, or has no such part.
        OutputError: The file cannot be written, or is not ours.
        UsageError: A time is malformed.
    """
    file = Path(record, RECORD_NAME) if os.path.isdir(record) else Path(record)
    shift = parse_shift(since, until)
    parts = select_parts(file, shift, part)
    if part is None:
        summary = summarise(parts)
        verdicts, page = summary.verdicts, shift_page(summary, shift, file.parent)
    else:
        chosen = list(parts)
        verdicts, page = summarise(chosen).verdicts, parts_page(chosen, file.parent)
    if not verdicts:
        raise InputError(f"{file}: {no_parts(shift, part)}")
    # The stored pictures belong to the record, and are too many to list.
    stored = Path(output).resolve().is_relative_to(file.parent.resolve() / "frames")
    inputs = [file, file.with_name(MANIFEST_NAME), *([Path(output)] if stored else [])]
    write_sealed(Path(output), page.encode(), inputs=inputs, force=force)
    return verdicts


def select_parts(record: Path, shift: Shift, name: str | None) -> Iterator[RecordedPart]:
    """Yield the parts that got their verdict in a shift, or those of them that have this name."""
    pattern = "*" if name is None else name.replace("[", "[[]")
    for part in read_parts(record):
        if shift.holds(part.time) and fnmatchcase(part.name, pattern):
            yield part


def no_parts(shift: Shift, name: str | None) -> str:
    """Return what to say if `select_parts` yields nothing."""
    ends = [f" {word} {at:%Y-%m-%d %H:%M}" for word, at in shift._asdict().items() if at]
    return f"no part{'' if name is None else f' named {name!r}'} was recorded{''.join(ends)}"


def summarise(parts: Iterable[RecordedPart]) -> Summary:
    """Return the counts of these parts."""
    summary = Summary()
    for part in parts:
        summary.add(part)
    return summary


def shift_page(summary: Summary, shift: Shift, folder: Path, *, served: bool = False) -> str:
    """Return the page of a summary. If it is `served`, it links to its parts' pages."""
    return _render("shift.html", folder, summary=summary, shift=shift, served=served, cells=CELLS)


def parts_page(parts: Sequence[RecordedPart], folder: Path) -> str:
    """Return these parts' pages. Each starts a new sheet when it is printed."""
    return _render("part.html", folder, parts=parts)


def _render(name: str, folder: Path, **values: Any) -> str:
    return template(name, "xrayprep_detector").render(
        seal=BLANK_SEAL,
        stored_frame=lambda image: _stored_frame(folder, image),
        close_ups=_close_ups,
        svg_path=_svg_path,
        limit_rows=_limit_rows,
        **values,
    )


def _stored_frame(folder: Path, image: ImageEntry) -> Preview | None:
    """Return an image's stored picture, unless it is gone or is no longer the one recorded."""
    if (name := _FRAME.fullmatch(image.frame or "")) and image.width and image.height:
        with suppress(OSError):
            jpeg = (folder / name[0]).read_bytes()
            if hashlib.sha256(jpeg).hexdigest().startswith(name[1]):
                return Preview(jpeg, image.width, image.height)
    return None


def _close_ups(frame: Preview, defects: Sequence[Detection]) -> list[Preview]:
    """Return each defect in its own contrast, since the whole frame's would hide a faint one."""
    small = decode_image(frame.jpeg, "frame", grey=True).pixels
    pixels = scale_image(small, (frame.width, frame.height))
    return [close_up(pixels, each.as_annotation()) for each in defects]


def _svg_path(rings: Iterable[Iterable[Sequence[float]]]) -> str:
    return "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in ring) + "Z" for ring in rings)


def _limit_rows(
    limits: Mapping[str, Any], where: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each table of the limits, under its name in a limits file."""
    if own := {key: value for key, value in limits.items() if not isinstance(value, Mapping)}:
        yield ".".join(where), own
    for key, value in limits.items():
        if isinstance(value, Mapping):
            yield from _limit_rows(value, (*where, key))
