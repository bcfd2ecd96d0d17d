"""Reading a hit-or-miss table, as a spreadsheet saves it or an inspector types it."""

from __future__ import annotations

import contextlib
import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xrayprep.errors import FileError, InputError, UsageError, near_match
from xrayprep.findings import Finding, finding
from xrayprep.text import read_text
from xrayprep_detector.qualification.trials import Trial
from xrayprep_detector.qualification.units import split_unit, unit_in

SUFFIXES = (".csv", ".tsv", ".txt")

_DELIMITERS = "\t;,| "
_TITLE_ROWS = 20
_HEADERS = {
    "hit": "hit hits found detected detection result outcome gefunden erkannt treffer",
    "size": "size length diameter depth height width größe grösse länge durchmesser tiefe",
    "part": "part specimen serial sn component casting wheel panel coupon sample piece weld plate "
    "teil bauteil probe seriennummer",
    "flaw": "flaw defect crack pore discontinuity indication fehler fehlernummer",
}
"""A word that gives a column's meaning. The first meaning that fits counts."""
_ID_WORDS = {"", "id", "no", "nr", "number", "name", "serial", "nummer"}
_NO_HIT = re.compile(r"\W*(no|never|false|expected|nicht|falsch)", re.IGNORECASE)
"""Before a hit's word, it names something else: `Not found`, `False hit`, `Expected result`."""
_COUNT_WORDS = {"n", "trials", "count", "tries", "opportunities"}
_HIT = "1|hit|h|found|detected|yes|y|true|wahr|ja|vrai|oui"
_MISS = "0|miss|m|missed|not found|not detected|undetected|no|n|false|falsch|nein|faux|non"
_ANSWERS = dict.fromkeys(_HIT.split("|"), True) | dict.fromkeys(_MISS.split("|"), False)
_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

_Row = tuple[int, list[str]]
"""A line's number, and its cells."""


class HitMissTable(NamedTuple):
    """A table's rows, and the unit of its sizes if it names one.

    A row of size 0 is a place without a flaw, where a hit is a false call. `columns` and `notes`
    tell a reader how the table was understood.
    """

    rows: list[Trial]
    unit: str
    columns: str
    notes: list[str]


class _Columns(NamedTuple):
    size: int
    hits: list[int]
    part: int | None = None
    flaw: int | None = None


def read_table(path: Path, columns: str | None = None, encoding: str | None = None) -> HitMissTable:
    """Read a table with a size and a hit or miss in each row.

    Args:
        path: Cells are divided by commas, semicolons, tabs, bars or spaces.
        columns: Their meanings in order, such as `part,size,hit,_`; by default the header's.
        encoding: The code page, if the file is not Unicode.

    Raises:
        InputError: The columns cannot be told, or cells cannot be read; each is named.
        UsageError: `columns` cannot be used.
    """
    given = _given_columns(columns) if columns else None
    try:
        header, where, rows = _layout(read_text(path, encoding), given, path)
    except FileError as error:
        raise InputError(
            f"{path}: cannot read it as a hit-or-miss table", [error.finding]
        ) from None
    faults: list[Finding] = []

    def fault(line: int, message: str) -> None:
        faults.append(_fault(path, f"line {line}: {message}"))

    units = {unit_in(_cell(header, where.size))}
    if rows and _is_units(rows[0][1], where):
        units.add(unit_in(rows.pop(0)[1][where.size]))
    trials, numbers = [], []
    for line, cells in rows:
        if cells == header:
            continue
        number, unit = split_unit(_cell(cells, where.size))
        answers = {at: _answer(_cell(cells, at)) for at in where.hits if _cell(cells, at)}
        if header and any(cells[len(header) :]):
            fault(line, "it has more cells than the header")
        elif (size := _size(number)) is None:
            fault(line, f"the size {_cell(cells, where.size)[:40]!r} is no number of 0 or more")
        elif not answers or None in answers.values():
            odd = next((_cell(cells, at) for at in answers if answers[at] is None), "")
            fault(line, f"{odd[:40]!r} is neither a hit nor a miss, such as 1 or 0")
        elif any(at is not None and not _cell(cells, at) for at in (where.part, where.flaw)):
            fault(line, "its part or flaw is not named; name it in every row")
        else:
            units.add(unit)
            numbers.append((line, number))
            part, flaw = _identity(line, cells, where, size)
            trials += [Trial(part, flaw, size, bool(h), f"line {line}") for h in answers.values()]
    unnamed = where.flaw is None and where.part is None
    if (
        unnamed
        and not given
        and trials
        and (by := _repeats_a_study(rows, header, where)) is not None
    ):
        message = f"each {by!r} has the same sizes, so the rows may be readings of the same flaws"
        faults.append(
            _fault(path, f"{message}; name each flaw, or say what they are with --columns")
        )
    if doubtful := _may_be_thousands(numbers):
        fault(doubtful[0], f"{doubtful[1]!r} may be a decimal or a thousand; write it unmistakably")
    if len(named := sorted(units - {""})) > 1:
        faults.append(_fault(path, f"its sizes are in {' and '.join(named)}; use one unit"))
    if len(trials) < len(numbers) * len(where.hits) and all(each.hit for each in trials):
        faults.append(_fault(path, "it has empty cells and no miss; write each miss as 0"))
    if faults or not trials:
        raise InputError(
            f"{path}: {'it has rows that cannot be read' if faults else 'no row'}", faults
        )
    notes = []
    if unnamed:
        notes.append(
            "No flaw or part is named, so each row counts as another flaw. If several rows are "
            "readings of one, the bounds are too narrow."
        )
    return HitMissTable(trials, "".join(named), _described(header, where), notes)


def _described(header: list[str], where: _Columns) -> str:
    """Say which column was taken for what."""
    used = [("size", where.size), *(("hit", at) for at in where.hits)]
    used += [(key, at) for key in ("part", "flaw") if (at := getattr(where, key)) is not None]
    return "; ".join(f"{key}: {_cell(header, at)[:60] or f'column {at + 1}'}" for key, at in used)


def _repeats_a_study(rows: Sequence[_Row], header: list[str], where: _Columns) -> str | None:
    """Return a column that parts the rows into readings of the very same sizes."""
    for at, name in enumerate(header):
        sizes = defaultdict(list)
        for _, cells in rows:
            sizes[_cell(cells, at)].append(_cell(cells, where.size))
        first, *others = map(sorted, sizes.values())
        if (
            at not in where.hits
            and others
            and len(set(first)) > 1
            and others == [first] * len(others)
        ):
            return name
    return None


def _fault(path: Path, message: str) -> Finding:
    return finding("table-malformed", path, message)


def _identity(line: int, cells: list[str], where: _Columns, size: float) -> tuple[str, str]:
    """Return a row's part and flaw. Unnamed flaws of one size in one part may well be one."""
    flaw = repr(size) if where.flaw is None else _cell(cells, where.flaw)
    if where.part is not None:
        return _cell(cells, where.part), flaw
    return f"line {line}" if where.flaw is None else flaw, flaw


def _layout(
    text: str, given: _Columns | None, path: Path
) -> tuple[list[str], _Columns, list[_Row]]:
    """Return the header, the columns, and the rows from the first trial on."""
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error):
            rows = _rows(text, delimiter)
            for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
                if given and _is_trial(cells, given):
                    header = rows[at - 1][1] if at else []
                    return header if len(header) >= len(cells) else [], given, rows[at:]
                if not given and (named := _named_columns(cells, rows[at + 1 : at + 3], path)):
                    return cells, named, rows[at + 1 :]
    advice = "no header names a size and a hit; give their order, such as --columns size,hit"
    message = "no row has a size and a hit where --columns says" if given else advice
    raise FileError(_fault(path, message if text.strip() else "it is empty"))


def _rows(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("# ")]


def _is_trial(cells: list[str], where: _Columns) -> bool:
    """Return whether a row is no title or header, so that a faulty first trial is not lost."""
    return len(cells) > max(where.size, *where.hits) and (
        _size(split_unit(cells[where.size])[0]) is not None
        or any(cells[at].isdecimal() for at in where.hits)
    )


def _is_units(cells: list[str], where: _Columns) -> bool:
    """Return whether a row is a header's second, with the unit under the size."""
    return re.fullmatch(r"\W*[^\W\d]+\W*", cell := _cell(cells, where.size)) is not None and bool(
        unit_in(cell)
    )


def _named_columns(header: list[str], below: list[_Row], path: Path) -> _Columns | None:
    """Return the columns if this row is a header with a size and a hit."""
    found: dict[str, list[int]] = {meaning: [] for meaning in _HEADERS}
    counts, ids = [], []
    for at, name in enumerate(header):
        words = _words(name)
        is_a = {word for word in words if not unit_in(word)} == {"a"}  # The handbook's name
        meaning = next((key for key, own in _HEADERS.items() if words & set(own.split())), None)
        if meaning in ("part", "flaw") and words - _ID_WORDS - set(_HEADERS[meaning].split()):
            # `Crack (mm)` is a size, but `Defect type` and `Plate thickness (mm)` are not.
            meaning = "size" if meaning == "flaw" and unit_in(name) else None
        if meaning or is_a:
            found[meaning or "size"].append(at)
        elif words and words <= _COUNT_WORDS:
            counts.append(name)
        elif words == {"id"}:
            ids.append(at)
    found["flaw"] = found["flaw"] or ids[:1]
    if not (found["size"] and found["hit"]):
        return None
    where = _Columns(
        found["size"][0], found["hit"], *(next(iter(found[key]), None) for key in ("part", "flaw"))
    )
    if below and (
        not any(_is_trial(cells, where) for _, cells in below)
        or _named_columns(below[0][1], below[1:], path)
    ):
        return None  # It is a title.
    for meaning in ("size", "part", "flaw"):
        if len(names := [repr(header[at]) for at in found[meaning]]) > 1:
            message = f"{' and '.join(names)} could each be the {meaning}; choose with --columns"
            raise FileError(_fault(path, message))
    hits = [header[at] for at in where.hits]
    # `Hit 1` and `Hit B` are views, but `Result` and `Reference result` are not.
    kinds = {frozenset(word for word in _words(name) if word[1:]) for name in hits}
    if len(kinds) > 1 or any(map(_NO_HIT.match, hits)):
        message = f"a 1 under {' or '.join(map(repr, hits))} may be no hit; choose with --columns"
        raise FileError(_fault(path, message))
    if counts:
        message = f"{counts[0]!r} may count trials; give each a row, or skip it with --columns"
        raise FileError(_fault(path, message))
    return where


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return set(re.findall(r"[^\W\d_]+", spaced))


def _given_columns(text: str) -> _Columns:
    names = [name.strip().lower() for name in text.split(",")]
    for name in sorted(set(names) - {*_HEADERS, "_", ""}):
        choices = f"{near_match(name, _HEADERS)}; choose from {', '.join(_HEADERS)} and _"
        raise UsageError(f"--columns: {name!r} is unknown{choices}")
    if (
        "hit" not in names
        or names.count("size") != 1
        or max(map(names.count, ("part", "flaw"))) > 1
    ):
        raise UsageError("--columns needs one size and at least one hit, such as part,size,hit")
    hits = [at for at, name in enumerate(names) if name == "hit"]
    ids = (names.index(name) if name in names else None for name in ("part", "flaw"))
    return _Columns(names.index("size"), hits, *ids)


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _size(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        if "_" not in text and 0 <= (size := float(text.replace(",", "."))) < math.inf:
            return size
    return None


def _answer(text: str) -> bool | None:
    number = _size(text)
    return _ANSWERS.get(text.lower() if number is None else f"{number:g}")


def _may_be_thousands(numbers: Sequence[tuple[int, str]]) -> tuple[int, str] | None:
    """Return a size like `1,250`, unless other sizes show that its mark is the decimal one."""
    for mark in ",.":
        marked = [each for each in numbers if mark in each[1]]
        if marked and all(_GROUPED.fullmatch(text) for _, text in marked):
            others = (text for _, text in numbers if mark not in text)
            if mark == "," or any((_size(text) or 0) >= 100 for text in others):
                return marked[0]
    return None
