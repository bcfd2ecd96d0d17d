"""A result's figures as tables of text, which the terminal and the gallery both show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xrayprep.errors import counted
from xrayprep_detector.evaluation.intervals import MIN_PARTS_TO_DIFFER, Interval
from xrayprep_detector.evaluation.result import Comparison, Difference, Evaluation


class Table(NamedTuple):
    """Cells of text; the first column names the rows."""

    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def images_line(result: Evaluation) -> str:
    """Say what was scored."""
    parts = "" if result.parts is None else f" of {counted(result.parts, 'part')}"
    images, defects = counted(result.images, "image"), counted(result.defects, "defect")
    return f"{result.split}: {images}{parts}, {defects}"


def model_line(result: Evaluation) -> str:
    """Say what the model is, and what it costs."""
    facts = [] if result.name.endswith(result.model) else [result.model]
    if result.parameters is not None:
        facts += [f"{result.parameters / 1e6:.2f} M parameters", f"{result.gflops:.2f} GFLOPs"]
    if result.fps is not None:
        engine = f" ({result.engine})" if result.engine else ""
        facts.append(f"{result.fps:.1f} frames per second{engine}")
    if result.max_detections is not None:
        facts.append(f"at most {result.max_detections} detections per image")
    threshold = f"threshold {result.threshold:.3g}" if result.threshold else "no threshold"
    return f"{result.name}: {', '.join([*facts, threshold])}"


def verdict_lines(result: Evaluation) -> Iterator[str]:
    """Count the wrong verdicts, if any detection rejects an image."""
    for name, share, count in (
        ("sound images rejected", result.sound_rejected, result.sound_images),
        ("defective images passed", result.defective_passed, result.defective_images),
    ):
        if share is None:
            yield f"{name}: not known, since there is none here"
        else:
            yield f"{name}: {round(share * count)} of {count} ({share:.1%})"


def cautions(result: Evaluation, *, on_purpose: bool = False) -> Iterator[str]:
    """Say why the figures may mislead; with `on_purpose`, not that they are of training images."""
    if result.seen_in_training and not on_purpose:
        yield f"{result.name} was trained on {result.seen_in_training} of these very images"
    if result.allow_leaks:
        yield f"{result.name} was trained with --allow-leaks, so these scores may flatter"
    if result.model_labelled:
        images = counted(result.model_labelled, "image")
        yield f"the labels of {images} are a model's, and unchecked"
    if result.left_out:
        yield f"the scores leave out {counted(result.left_out, 'image')}, as no fair test"
    if not result.defects:
        yield "these images have no defect, so only the false calls mean anything"
    if result.parts is None:
        yield "the parts cannot be told, so there are no intervals; set --group-by"
    elif result.parts < MIN_PARTS_TO_DIFFER:
        yield f"figures from {counted(result.parts, 'part')} say little about other parts"


def tables(result: Evaluation | Comparison) -> list[Table]:
    """Return the figures, each with its interval in brackets."""
    if isinstance(result, Comparison):
        return [_compared(result)]

    def cell(key: str, value: float | None) -> str:
        return with_interval(value, result.intervals[key])

    figures = [
        (title, cell(key, value))
        for key, (title, value) in _figures(result).items()
        if value is not None
    ]
    classes = [
        (
            name,
            str(own.defects),
            *(cell(f"classes.{name}.{key}", getattr(own, key)) for key in ("ap50", "ap", "recall")),
            str(own.false_calls),
        )
        for name, own in result.classes.items()
    ]
    sizes = [
        (each.name, str(each.defects), cell(f"recall_by_size.{at}.recall", each.recall))
        for at, each in enumerate(result.recall_by_size)
    ]
    every = (
        Table(("figure", "value (95% interval)"), figures),
        Table(("class", "defects", "AP50", "AP", "recall", "false calls"), classes),
        Table(("longer side (px)", "defects", "recall"), sizes),
    )
    return [each for each in every if each.rows]


def with_interval(value: float | None, interval: Interval | None, sign: str = "") -> str:
    """Return such a text as `0.812 (0.701 to 0.893)`."""
    if value is None:
        return "-"
    bounds = f" ({interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})" if interval else ""
    return f"{value:{sign}.3f}{bounds or ' (no interval)'}"


def _compared(result: Comparison) -> Table:
    first, second = (
        _figures(each)
        | {f"classes.{name}.ap50": (f"AP50 of {name}", c.ap50) for name, c in each.classes.items()}
        for each in (result.first, result.second)
    )
    rows: list[tuple[str, ...]] = []
    for key, (title, _) in (first | second).items():
        values = [each[key][1] if key in each else None for each in (first, second)]
        if values != [None, None]:
            gap = result.differences.get(key, Difference(None, None))
            rows.append(
                (
                    title,
                    with_interval(values[0], result.first.intervals.get(key)),
                    with_interval(values[1], result.second.intervals.get(key)),
                    with_interval(gap.value, gap.interval, "+"),
                    "yes" if gap.is_clear else "",
                )
            )
    return Table(("figure (95% interval)", "first", "second", "second - first", "clear"), rows)


def _figures(result: Evaluation) -> dict[str, tuple[str, float | None]]:
    """Return the title and the value of each figure that is of all classes, by its key."""
    at_iou, on_defect = f"at IoU {result.iou:g}", result.on_defect
    figures = {
        "ap50": ("AP50", result.ap50 if result.defects else None),
        "ap50_small": ("AP50, small", result.ap50_small),
        "ap": ("AP", result.ap if result.defects else None),
        "ap_small": ("AP, small", result.ap_small),
        "ap_medium": ("AP, medium", result.ap_medium),
        "ap_large": ("AP, large", result.ap_large),
        "recall": (f"recall {at_iou}", result.recall if result.defects else None),
        "precision": (f"precision {at_iou}", result.precision),
        "false_calls_per_image": (f"false calls per image {at_iou}", result.false_calls_per_image),
        "on_defect.recall": ("recall, on the defect", on_defect.recall),
        "on_defect.precision": ("precision, on the defect", on_defect.precision),
        "on_defect.false_calls_per_image": (
            "false calls per image, on no defect",
            on_defect.false_calls_per_image,
        ),
        "sound_rejected": ("sound images rejected", result.sound_rejected),
        "defective_passed": ("defective images passed", result.defective_passed),
    }
    if outlines := result.outlines:
        figures["outlines.dice"] = "Dice of the outlines", outlines.dice
        for key, which in (("errors", ""), ("errors_from_8px", ", from 8 px")):
            for measure in ("diameter", "length", "area"):
                value = getattr(getattr(outlines, key), measure)
                figures[f"outlines.{key}.{measure}"] = f"median error in {measure}{which}", value
    return figures
