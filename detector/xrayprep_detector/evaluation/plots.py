"""Pictures of an evaluation, as PNG bytes. No display is needed."""

from __future__ import annotations

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from PIL import ImageFont

from xrayprep.drawing import font_for
from xrayprep.text import printable
from xrayprep_detector.evaluation.metrics import Curves, Scores
from xrayprep_detector.evaluation.result import Evaluation

_STYLES = ("-", "--", ":", "-.")
_COLOURS = 10


def precision_recall(scores: Scores, curves: Curves) -> bytes:
    """Plot each class's precision against its recall, and mark the threshold."""
    names, font = _legible(list(scores.classes))
    figure = Figure((8, 4.8), layout="constrained")
    axes = figure.subplots()
    for index, (name, precision) in enumerate(curves.items()):
        style = _STYLES[index // _COLOURS % len(_STYLES)]
        label = f" {names[name]}: {scores.classes[name].ap50:.3f}"
        axes.plot(np.linspace(0, 1, len(precision)), precision, style, label=label)
    label = f" all, at threshold {scores.threshold:.2f}"
    axes.plot(scores.recall, scores.precision, "ko", label=label)
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.set_title(f"AP50 {scores.ap50:.3f} on {scores.images} images")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", prop=font)
    return png(figure)


def operating_curves(result: Evaluation) -> bytes:
    """Plot what each threshold finds and what it costs, and mark the one in use."""
    figure = Figure((11, 8), layout="constrained")
    (found, parts), (calls, trade) = figure.subplots(2, 2)
    curves, thresholds = result.curves, result.curves.thresholds
    if curves.recall:
        for size, recall in zip(result.recall_by_size, curves.recall_by_size, strict=True):
            found.plot(thresholds, recall, label=f"{size.name} px ({size.defects})")
        found.plot(thresholds, curves.recall, "k", linewidth=2, label=f"all ({result.defects})")
        trade.plot(curves.false_calls_per_image, curves.recall, "k")
        trade.plot(result.false_calls_per_image, result.recall, "ko")
    for shares, label in (
        (curves.sound_rejected, f"sound images rejected ({result.sound_images})"),
        (curves.defective_passed, f"defective images passed ({result.defective_images})"),
    ):
        if shares:
            parts.plot(thresholds, shares, label=label)
    calls.plot(thresholds, curves.false_calls_per_image, "k")
    cost = "false calls per image"
    found.set(title="Recall by a defect's longer side", ylabel="recall", ylim=(0, 1.02))
    parts.set(title="Wrong verdicts, if any detection rejects", ylabel="share", ylim=(0, 1.02))
    calls.set_yscale("symlog", linthresh=0.1)
    calls.set(title="False calls", ylabel=cost, ylim=(0, None))
    trade.set_xscale("symlog", linthresh=0.1)
    trade.set(title="Recall and its cost", xlabel=cost, ylabel="recall")
    trade.set(xlim=(0, None), ylim=(0, 1.02))
    for axis in (calls.yaxis, trade.xaxis):
        axis.set_major_formatter("{x:g}")
    for axes in (found, parts, calls):
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
        axes.axvline(result.threshold, color="grey", linestyle=":")
        axes.set(xlabel="threshold", xlim=(0, 1))
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.suptitle(f"{result.split}: {result.images} images, threshold {result.threshold:.3g}")
    return png(figure)


def confusion_matrix(scores: Scores) -> bytes:
    """Plot the counts by true and detected class, shaded by their share of the row."""
    legible, font = _legible(list(scores.classes))
    counts, names = np.array(scores.confusion), legible.values()
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = min(3.5 + 0.45 * len(counts), 30)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
    axes.set_xticks(range(len(counts)), [*names, "(missed)"], rotation=45, ha="right", font=font)
    axes.set_yticks(range(len(counts)), [*names, "(no defect)"], font=font)
    axes.set(xlabel="detected", ylabel="true", title=f"At threshold {scores.threshold:.2f}")
    return png(figure)


def _legible(classes: Sequence[str]) -> tuple[dict[str, str], FontProperties]:
    """Return what to call each class, and a font that shows it; without one, a class's number."""
    file = font_for("".join(classes))
    shown = {
        name: printable(name).replace("$", r"\$")
        if file or font_for(name) == ""
        else f"class {index}"
        for index, name in enumerate(classes)
    }
    # After the usual font, since one for other scripts may lack Latin letters.
    extra = [str(ImageFont.truetype(file).getname()[0])] if file else []
    return shown, FontProperties(family=["sans-serif", *extra])


def png(figure: Figure) -> bytes:
    """Return a figure as a PNG file."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
