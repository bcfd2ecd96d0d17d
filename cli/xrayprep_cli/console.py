"""Printing: results to standard output, and everything else to standard error."""

from __future__ import annotations

import operator
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xrayprep.findings import Finding
    from xrayprep.parallel.runner import Progress

CHECK_FAILED = 1
BAD_INPUT = 2

_WARNINGS_SHOWN = 3
_REDRAW_SECONDS = 0.1


def say(text: str) -> None:
    """Print a message on standard error."""
    from xrayprep.text import printable

    print(printable(text), file=sys.stderr)


def show(text: str) -> None:
    """Print a line of the result on standard output."""
    from xrayprep.text import printable

    print(printable(text))


def print_error(text: str) -> None:
    """Print why a command failed."""
    say(f"error: {short(text)}")


def short(text: str) -> str:
    """Return a path or message with paths below the working folder made relative to it."""
    try:
        folder = os.path.join(os.getcwd(), "")
    except OSError:  # It was deleted.
        return text
    return re.sub(rf"(?<![^\s]){re.escape(folder)}", "", text) if len(folder) > 1 else text


def shortened(findings: Iterable[Finding]) -> list[Finding]:
    """Return findings with paths as the user would type them."""
    from msgspec.structs import replace

    return [
        replace(
            item,
            path=short(item.path),
            message=short(item.message),
            other=item.other and short(item.other),
        )
        for item in findings
    ]


def print_findings(findings: Iterable[Finding]) -> None:
    """Print every error, and the first few warnings of each kind, with what to do about them."""
    from xrayprep.findings import folded

    kinds: dict[tuple[bool, str], list[Finding]] = defaultdict(list)
    for item in shortened(findings):
        kinds[item.severity == "error", item.code].append(item)
    for (is_error, code), items in sorted(kinds.items()):
        shown = items if is_error or len(items) <= _WARNINGS_SHOWN + 1 else items[:_WARNINGS_SHOWN]
        for line in folded(shown):
            say(f"{items[0].severity}: {line} [{code}]")
        hidden = len(items) - len(shown)
        more = f"{hidden} more like this; --json lists all. " if hidden else ""
        say(f"  {more}{items[0].fix}")


def print_json(content: Any) -> None:
    """Print one line of JSON, in ASCII so that it survives any locale."""
    from xrayprep.text import ascii_json

    print(ascii_json(content).decode(), end="")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column is text and whose others are right-aligned."""
    from xrayprep.text import printable

    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    print("", *(_folded_table if sys.stdout.isatty() else _plain_table)(cells), sep="\n")


def _plain_table(cells: list[list[str]]) -> list[str]:
    """Return a table's lines at any width. Rich's tables would add a tenth to a short run."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        pads = [" " * (width - cell_len(cell)) for width, cell in zip(widths, row, strict=True)]
        lines.append("   ".join([row[0] + pads[0], *map(operator.add, pads[1:], row[1:])]))
    rule = "─" if (sys.stdout.encoding or "utf-8").lower().startswith("utf") else "-"
    return [lines[0], rule * cell_len(lines[0]), *lines[1:]]


def _folded_table(cells: list[list[str]]) -> list[str]:
    """Return a table's lines, with its cells folded to fit the terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(cells[0]):
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    # Rich would end the process itself on a closed pipe, with the status of a failed check.
    with (console := Console()).capture() as capture:
        console.print(table)
    return capture.get().splitlines()


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Yield a progress callback that draws a bar, or None if nobody is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    # Rich's own redrawing takes a thread, and a process with threads cannot fork its workers.
    with progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        auto_refresh=False,
    ) as bar:
        task, drawn = bar.add_task("scan", total=None), 0.0

        def update(step: str, done: int, total: int) -> None:
            nonlocal drawn
            if done == 1:
                bar.reset(task, total=total, description=step)
            if done in (1, total) or time.monotonic() - drawn > _REDRAW_SECONDS:
                bar.update(task, completed=done, refresh=True)
                drawn = time.monotonic()

        yield update
