"""What the commands print of a result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

from xrayprep.errors import counted
from xrayprep_cli.console import (
    BAD_INPUT,
    print_findings,
    print_json,
    print_table,
    say,
    short,
    shortened,
    show,
)

if TYPE_CHECKING:
    from xrayprep import Finding, Result, RunOptions
    from xrayprep.commands.validate import Validation
    from xrayprep.reporting.statistics import Spread, Stats
    from xrayprep.splitting.dividing import SplitReport

_ROWS_SHOWN = 10
_REASONS = {
    "source": "as copies of one source",
    "picture": "as the same picture",
    "original": "as copies of one upload",
    "part": "as views of one part",
    "series": "as successive views, by their look",
    "group": "by their recorded group",
}


def print_result(result: Result, *, as_json: bool, changes: bool = False, **more: Any) -> None:
    """Print a job's findings, and what it wrote as a line or as JSON with `more` keys.

    With `changes`, the line always counts the images that were added, changed and removed.
    """
    print_findings(result.findings)
    samples = result.dataset.samples
    labels = Counter(label for sample in samples for label in sample.labels)
    if as_json:
        summary = {
            "output": short(str(result.output)),
            "images": len(samples),
            "annotations": labels.total(),
            "classes": {name: labels[name] for name in result.dataset.classes},
            "written": result.written,
            "up_to_date": result.up_to_date,
            "added": result.added,
            "changed": result.changed,
            "removed": result.removed,
            "findings": shortened(result.findings),
        }
        print_json(summary | more)
        return
    line = f"{short(str(result.output))}: {counted(len(samples), 'image')}"
    if result.dataset.format:
        classes = counted(len(result.dataset.classes), "class")
        line += f", {counted(labels.total(), 'defect')} in {classes}"
    if changes or result.removed:
        line += f"; {result.added:,} added, {result.changed:,} changed, {result.removed:,} removed"
    if result.up_to_date:
        line += f"; {result.up_to_date:,} already up to date"
    show(line)


def exit_if_bad(findings: Sequence[Finding], run: RunOptions) -> None:
    """End with status 2 if input was left out that the user did not choose to skip."""
    if errors := sum(item.severity == "error" for item in findings):
        say(f"left out: {counted(errors, 'fault')} in the input")
        if not run.skip_bad:
            raise typer.Exit(BAD_INPUT)


def verdict(validation: Validation) -> str:
    """Return whether a dataset passed, with the counts."""
    errors = len(validation.errors)
    splits = "/".join(validation.dataset.splits) or "no split"
    counts = (
        f"{counted(len(validation.dataset.samples), 'image')} in {splits}",
        counted(errors, "error"),
        counted(len(validation.findings) - errors, "warning"),
    )
    return f"{'passed' if validation.passed else 'failed'}: {', '.join(counts)}"


def validation_json(validation: Validation) -> dict[str, Any]:
    """Return the keys of `validate --json`."""
    return {
        "passed": validation.passed,
        "images": len(validation.dataset.samples),
        "splits": validation.dataset.splits,
        "errors": len(validation.errors),
        "warnings": len(validation.findings) - len(validation.errors),
        "findings": shortened(validation.findings),
    }


def print_grouping(report: SplitReport, *, as_json: bool) -> None:
    """Print how images were grouped, and on standard error what could not be done."""
    for text in report.unmet:
        say(f"warning: {text}")
    for text in report.hints:
        say(f"note: {text}")
    if not as_json:
        reasons = ", ".join(
            f"{count:,} {_REASONS[reason]}" for reason, count in report.joined.items()
        )
        how = (
            f"the largest of {report.largest_group} images; joined {reasons}"
            if reasons
            else "one image each"
        )
        show(f"{counted(report.groups, 'group')}, {how}")
        for split, parts in report.parts.items():
            if parts:
                more = f" and {len(parts) - _ROWS_SHOWN:,} more" if len(parts) > _ROWS_SHOWN else ""
                show(f"parts in {split}: {', '.join(parts[:_ROWS_SHOWN])}{more}")
        if not (any(report.parts.values()) or {"series", "group"} & report.joined.keys()):
            show("each image counts as a part of its own; if several show one, pass --group-by")


def print_splits(stats: Stats) -> None:
    """Print what each split holds."""
    splits = stats.splits.values()
    rows: list[list[object]] = [
        ["images", *(each.images for each in splits)],
        ["sound images", *(each.sound for each in splits)],
        ["defects", *(each.annotations for each in splits)],
    ]
    rows += [[f"  {name}", *(each.classes[name] for each in splits)] for name in stats.classes]
    print_table(["split", *stats.splits], rows)


def print_stats(stats: Stats) -> None:
    """Print a dataset's figures as tables."""
    show(
        f"{counted(stats.images, 'image')} "
        f"({stats.sound:,} sound, {stats.unlabelled:,} unlabelled), "
        f"{counted(stats.annotations, 'defect')}"
    )
    show(f"sizes: {_tally(stats.image_sizes)}")
    show(f"bit depths: {_tally(stats.bit_depths)}")
    if stats.classes:
        rows = [
            [name, each.annotations, each.images, *each.sizes.values(), *_areas(each.area)]
            for name, each in stats.by_class.items()
        ]
        with_defects = stats.images - stats.sound - stats.unlabelled
        rows.append(
            ["all", stats.annotations, with_defects, *stats.sizes.values(), *_areas(stats.area)]
        )
        print_table(["class", "defects", "images", *stats.sizes, "min px²", "median", "max"], rows)
    if stats.splits:
        print_splits(stats)


def print_groups(stats: Stats) -> None:
    """Print the largest groups."""
    largest = sorted(stats.groups.items(), key=lambda group: -group[1].images)[:_ROWS_SHOWN]
    if largest:
        title = (
            "group"
            if len(largest) == len(stats.groups)
            else f"largest of {len(stats.groups):,} groups"
        )
        rows = [[name, each.images, each.sound, each.annotations] for name, each in largest]
        print_table([title, "images", "sound", "defects"], rows)


def _tally(counts: dict[str, int]) -> str:
    shown = [f"{name} ({count:,})" for name, count in list(counts.items())[:_ROWS_SHOWN]]
    return ", ".join(shown) + (
        f" and {len(counts) - len(shown):,} more" if len(counts) > len(shown) else ""
    )


def _areas(spread: Spread | None) -> list[str]:
    return (
        [f"{area:,.0f}" for area in (spread.min, spread.median, spread.max)]
        if spread
        else ["-"] * 3
    )
