"""The picture of a run's course."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.figure import Figure

from xrayprep_detector.evaluation.plots import png
from xrayprep_detector.training.state import Epoch


def training_curves(history: Sequence[Epoch]) -> bytes:
    """Plot the loss, the validation scores and the learning rate by epoch."""
    figure = Figure((12, 3.6))
    figure.subplots_adjust(0.05, 0.14, 0.99, 0.9, wspace=0.25)
    loss, scores, rate = figure.subplots(1, 3, sharex=True)
    epochs = [each.epoch for each in history]
    loss.plot(epochs, [each.loss for each in history], ".-")
    rate.plot(epochs, [each.learning_rate for each in history], ".-")
    checked = [each for each in history if each.ap50 is not None]
    for key, name in (("ap50", "AP50"), ("ap", "AP"), ("recall", "recall")):
        values = [getattr(each, key) for each in checked]
        scores.plot([each.epoch for each in checked], values, ".-", label=name)
    scores.set_ylim(0, 1.02)
    scores.legend(loc="upper left")
    for axes, title in ((loss, "Training loss"), (scores, "Validation"), (rate, "Learning rate")):
        axes.set(title=title, xlabel="epoch")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    return png(figure)
