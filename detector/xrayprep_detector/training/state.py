"""What a run has done so far, as plain data: its history, and the state that resumes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from xrayprep_detector.backends.engine import Precision
from xrayprep_detector.checkpoints.card import ModelCard
from xrayprep_detector.evaluation.metrics import Scores
from xrayprep_detector.training.settings import TrainingPlan


class Epoch(msgspec.Struct, frozen=True, kw_only=True):
    """One line of `metrics.jsonl`.

    Attributes:
        epoch: Counted from 1. The last one of a timed run may be incomplete.
        steps: Batches since the run began.
        seconds: Time since the run began.
        learning_rate: The rate of its last step.
        loss: The mean of its steps' losses.
        terms: The same for each part of the loss.
        skipped: Steps since the run began that were dropped for a loss that was not finite.
        ap50: The score on the validation images, or None if this epoch was not validated.
        ap: Likewise.
        recall: Likewise, at the threshold that they choose.
        precision: Likewise.
    """

    epoch: int
    steps: int
    seconds: float
    learning_rate: float
    loss: float
    terms: dict[str, float]
    skipped: int
    ap50: float | None = None
    ap: float | None = None
    recall: float | None = None
    precision: float | None = None


class Validated(msgspec.Struct, frozen=True):
    """The validation scores of the weights after some steps."""

    steps: int
    scores: Scores


class RunState(msgspec.Struct, kw_only=True):
    """Everything besides tensors that a resumed run starts from.

    Attributes:
        plan: The run's settings.
        card: The model's settings.
        data: A hash of the training and validation images and labels.
        test: The same of the test split; None if the state does not say.
        val: The names of the validation images; likewise.
        precision: What the run computes in.
        steps: Batches done.
        progress: The share of the schedule that is done.
        seconds: Time used.
        skipped: Steps that were dropped.
        sums: Each loss term, summed over this epoch so far.
        summed: The steps in those sums.
        history: The finished epochs.
        latest: The latest validation.
        best: The best one.
    """

    plan: TrainingPlan
    card: ModelCard
    data: str
    test: str | None = None
    val: list[str] | None = None
    precision: Precision = "auto"
    steps: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    skipped: int = 0
    sums: dict[str, float] = {}
    summed: int = 0
    history: list[Epoch] = []
    latest: Validated | None = None
    best: Validated | None = None


def _ignore(*_: object) -> None:
    pass


@dataclass(frozen=True)
class Callbacks:
    """Callbacks that follow a run. Under `torchrun`, only the first process calls them.

    Attributes:
        note: Takes a line about what was chosen or found.
        step: Takes the share of the run that is done and the seconds left, after each step.
        epoch: Takes each finished epoch and the seconds left.
    """

    note: Callable[[str], None] = _ignore
    step: Callable[[float, float], None] = _ignore
    epoch: Callable[[Epoch, float], None] = _ignore
