"""`xrayprep detect`."""

import dataclasses
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

import typer

import xrayprep
import xrayprep_detector
from xrayprep.errors import UsageError, counted
from xrayprep_cli import detector_options, inspection_options, options
from xrayprep_cli.console import (
    BAD_INPUT,
    CHECK_FAILED,
    print_findings,
    print_json,
    say,
    short,
)
from xrayprep_cli.piping import piped_paths

if TYPE_CHECKING:
    from xrayprep.formats import Src
    from xrayprep_detector.inspection.acceptance import Limits
    from xrayprep_detector.inspection.measuring import Scale
    from xrayprep_detector.inspection.outcome import Outcome, PartOutcome
    from xrayprep_detector.inspection.parts import Parts
    from xrayprep_detector.inspection.saving import To

_WARNINGS_SHOWN = 3


@options.grouped(
    detector=detector_options.loading,
    scale=inspection_options.measuring,
    limits=inspection_options.judging,
    parts=detector_options.gathering,
    read=options.reading,
)
def command(
    *,
    src: options.Src,
    watch: Annotated[
        bool,
        typer.Option("--watch", help="Keep taking the folder's files, each once it is complete."),
    ] = False,
    null: Annotated[
        bool,
        typer.Option("--null", "-0", help="Paths on standard input end with NUL."),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A folder for the record and what --to names; with --watch, by default "
            f"{detector_options.RECORD_FOLDER}.",
        ),
    ] = None,
    to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help="pictures (the default), labelme, coco, csv, or only the record. Repeatable.",
        ),
    ] = None,
    threshold: detector_options.Threshold = None,
    scale: "Scale",
    limits: "Limits | None",
    parts: "Parts | None",
    wait: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="How long a part waits for its next view, by default 300; and with --watch, a "
            "file for its writer, by default 15.",
        ),
    ] = None,
    detector: "xrayprep_detector.Detector",
    heatmap: Annotated[
        bool, typer.Option("--heatmap", help="Lay a Grad-CAM map over each picture; needs -o.")
    ] = False,
    heatmap_kind: Annotated[
        Literal["plain", "sharp"],
        typer.Option(help="plain is Grad-CAM as published; sharp keeps each cell's own gradient."),
    ] = "sharp",
    read: "xrayprep.ReadOptions",
    workers: options.Workers = None,
    force: options.Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="The output is always JSON.")] = False,
) -> None:
    """Find defects in raw or enhanced images; one JSON line each.

    With - for SRC, each path on standard input is answered as it arrives. With verdicts or a
    stream, OUT gets a record of every answer.
    """
    from xrayprep_detector.inspection.detect import detect
    from xrayprep_detector.inspection.watching import HotFolder

    if null and src != "-":
        raise UsageError("-0 is for paths on standard input; give - for SRC")
    if wait is not None and not (watch or (parts and parts.views)):
        raise UsageError("--wait is for a file or a view to come, so it needs --watch or --views")
    source: Src | HotFolder = _announced(null) if src == "-" else src
    if watch:
        if output is None:  # Only a record tells a restart which files are done.
            output, to = detector_options.RECORD_FOLDER, to or ["record"]
        ready = f"ready, watching {src} and recording in {output}"
        source = HotFolder(src, ready=lambda: say(ready))
        source = source if wait is None else dataclasses.replace(source, wait=wait)
    if parts and wait is not None:
        parts = dataclasses.replace(parts, wait=wait)
    detector_options.warn_if_untrained(detector)
    streamed = watch or src == "-"
    run, tally = options.running(workers, force), _Tally(at_once=streamed)
    with ExitStack() as stack:
        # A stream has no end to show, and on a terminal the lines themselves show the progress.
        if not streamed and not sys.stdout.isatty():
            run = stack.enter_context(options.watched(run))
        outcomes = detect(
            source,
            detector,
            output,
            to=cast("list[To]", to or []),
            threshold=threshold,
            scale=scale,
            limits=limits,
            parts=parts,
            heatmap=heatmap_kind if heatmap else None,
            read=read,
            run=run,
        )
        for outcome in stack.enter_context(closing(outcomes)):
            print_json(outcome.as_json(short))
            sys.stdout.flush()
            tally.add(outcome)
    tally.finish()


def _announced(null: bool) -> Iterator[str]:
    say("ready for paths")
    yield from piped_paths(null)


class _Tally:
    """Counts for the last words and the exit status. A stream's findings are not kept."""

    def __init__(self, *, at_once: bool) -> None:
        self._at_once = at_once
        self._counts: Counter[str] = Counter()
        self._warned: Counter[str] = Counter()
        self._findings: list[xrayprep.Finding] = []
        self._drift: list[str] = []

    def add(self, outcome: "Outcome | PartOutcome") -> None:
        if not isinstance(outcome, xrayprep_detector.Outcome):
            self._counts.update(("parts", outcome.verdict.result))
            return
        self._follow(outcome.drift)
        errors = [each for each in outcome.findings if each.severity == "error"]
        self._counts.update({"images": 1, "with defects": int(bool(outcome.detections))})
        if errors:
            self._counts["not written" if outcome.error is None else "not read"] += 1
        if outcome.verdict and not outcome.gathered:
            self._counts[outcome.verdict.result] += 1
        if not self._at_once:
            self._findings += outcome.findings
            return
        warnings = [each for each in outcome.findings if each not in errors]
        self._warned.update(each.code for each in warnings)
        print_findings(errors + [w for w in warnings if self._warned[w.code] <= _WARNINGS_SHOWN])

    def _follow(self, drift: tuple[str, ...]) -> None:
        """Say when a drift begins and ends, and not each time that its figure changes."""
        kinds = [re.sub(r"\d", "", each) for each in drift]
        for kind, text in zip(kinds, drift, strict=True):
            if kind not in self._drift:
                say(f"warning: {text}; check the tube and the detector")
        if self._drift and not drift:
            say("the latest frames are like the training frames again")
        self._drift = kinds

    def finish(self) -> None:
        print_findings(self._findings)
        counts = self._counts
        faults = [f"{counts[key]} {key}" for key in ("not read", "not written") if counts[key]]
        words = {"pass": "passed", "reject": "rejected", "undecided": "undecided"}
        verdicts = [f"{counts[key]} {word}" for key, word in words.items() if counts[key]]
        images = f"{counted(counts['images'], 'image')}: {counts['with defects']} with defects"
        if counts["parts"]:
            parts = f"{counted(counts['parts'], 'part')}: {', '.join(verdicts)}"
            say(f"{', '.join([images, *faults])}; {parts}")
        else:
            say(", ".join([images, *faults, *verdicts]))
        if counts["not read"] or counts["not written"] or counts["undecided"]:
            raise typer.Exit(BAD_INPUT)
        if counts["reject"]:
            raise typer.Exit(CHECK_FAILED)
