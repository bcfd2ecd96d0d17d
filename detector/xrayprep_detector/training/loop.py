"""The training loop: it paces the schedule, and decides when to validate and to save."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic

from msgspec.structs import replace
from torch import Tensor

from xrayprep.errors import XrayprepError
from xrayprep.parallel import map_ordered
from xrayprep_detector.backends.torch_engine import TorchEngine
from xrayprep_detector.evaluation.metrics import Scores
from xrayprep_detector.inference.detector import Detector
from xrayprep_detector.inference.tiling import canvases_in
from xrayprep_detector.models import Network, build_model
from xrayprep_detector.training.batches import Batches, Example
from xrayprep_detector.training.distributed import Distributed
from xrayprep_detector.training.run_folder import RunFolder
from xrayprep_detector.training.run_setup import Setup
from xrayprep_detector.training.state import Callbacks, Epoch, RunState, Validated
from xrayprep_detector.training.trainer import Trainer, prefixed, under

MAX_SKIPPED_IN_A_ROW = 10

_TRAINED_PER_VALIDATED = 6
"""Inputs trained on for each one validated. A prediction costs under a third of a training
pass, so validation stays near 5% of a run, by a rule that does not depend on the clock."""
_SAVING_SHARE = 0.02
_DRAWING_SECONDS = 60
_LONGEST_UNSAVED_SECONDS = 600
_MAX_GUESSED = 0.25
_CLOSING_SECONDS = 2.5
"""Time for the last plot and for the process to end."""


@dataclass
class Loop:
    """A run from its present state to its end.

    Attributes:
        state: What is done; it is updated in place.
        trainer: The network and its optimisers.
        setup: The images to train on and to score.
        distributed: The processes.
        folder: Where to save; None in all but the first process.
        callbacks: Whom to tell.
        workers: Threads that make batches ahead of time.
        began: The `monotonic` time at which the run would have begun had it never stopped.
    """

    state: RunState
    trainer: Trainer
    setup: Setup
    distributed: Distributed
    folder: RunFolder | None
    callbacks: Callbacks
    workers: int
    began: float
    _best: dict[str, Tensor] = field(default_factory=dict)
    _step_seconds: float = float("inf")
    _validating_seconds: float | None = None
    _saving_seconds: float = 0.0
    _saved_at: float = field(default_factory=monotonic)
    _drawn_at: float = field(default_factory=monotonic)

    @cached_property
    def _views(self) -> dict[str, float]:
        """The training inputs that cover the images of each scoring."""
        preprocessing, val = self.state.card.preprocessing, self.setup.val
        scored = {"val": val.images, "closing": [*val.sound, *self.setup.test.images]}
        return {
            name: sum(canvases_in(image.original, preprocessing) for image in images)
            for name, images in scored.items()
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take up the tensors that were saved with the state."""
        self.trainer.restore(tensors)
        self._best = under("best", tensors)

    def run(self) -> Scores | None:
        """Train to the end, and return the best weights' scores on the test images, if any."""
        state = self.state
        card, plan = state.card, state.plan
        batches = Batches(self.setup.train, card.classes, plan, self.setup.planter)
        total = plan.options.epochs and plan.options.epochs * plan.per_epoch
        start, start_progress = monotonic(), state.progress
        paced_at, failures = 0.0, 0
        with closing(self._ahead(batches, total)) as ahead:
            while state.progress < 1:
                before = monotonic()
                terms = self.trainer.step(next(ahead), state.steps + 1, state.progress)
                failures = 0 if terms else failures + 1
                self._count(terms, failures)
                now = monotonic()
                self._step_seconds = min(1.05 * self._step_seconds, now - before)
                # The first step may compile kernels. Counted, it would use up the warm-up.
                state.progress = self.distributed.broadcast(
                    self._paced(total, paced_at or now, now)
                )
                paced_at = now
                left = self._left(now - start, state.progress - start_progress)
                self.callbacks.step(state.progress, left)
                if state.steps % plan.per_epoch == 0 or state.progress >= 1:
                    self._end_epoch(-(-state.steps // plan.per_epoch), left)
                elif now - self._saved_at > _LONGEST_UNSAVED_SECONDS:
                    self._save()
        if not self.folder:
            return None
        test = self._score_as_deployed()
        self._save()
        self.folder.draw(state)
        return test

    def _score_as_deployed(self) -> Scores | None:
        """Settle the best weights' threshold and `val` scores, and return their `test` scores.

        `detect` folds the network and takes one image at a time. In bfloat16 that rounds
        otherwise than validation does, enough to move a defect across the threshold.
        """
        state, runtime = self.state, self.distributed.runtime
        if not state.best:
            return None
        network = build_model(state.card.config, len(state.card.classes))
        network.load_state_dict(self._best)
        detector = self._detector(runtime.place(network.eval().fold()))
        val, test = self.setup.val.settle(detector), self.setup.test
        state.best = Validated(state.best.steps, val)
        return test.score(detector, threshold=val.threshold) if test.images else None

    def _ahead(self, batches: Batches, total: int | None) -> Generator[list[Example], None, None]:
        def places() -> Iterator[tuple[int, float]]:
            for step in itertools.count(self.state.steps):
                # With a time limit, the clock is read when a batch is ordered, a few steps early.
                timed = self.state.progress if self.state.plan.options.time else 0.0
                yield step, max(timed, step / total if total else 0.0)

        def make(place: tuple[int, float]) -> list[Example]:
            return batches.make(*place, self.distributed.rank, self.distributed.world_size)

        yield from map_ordered(make, places(), workers=self.workers)

    def _count(self, terms: dict[str, float] | None, failures: int) -> None:
        state = self.state
        state.steps += 1
        state.skipped += terms is None
        state.summed += terms is not None
        for name, value in (terms or {}).items():
            state.sums[name] = state.sums.get(name, 0.0) + value
        if failures >= MAX_SKIPPED_IN_A_ROW:
            raise XrayprepError(
                f"the loss was not finite in {failures} steps in a row, up to step {state.steps}; "
                "start again with a lower --learning-rate or with --precision float32"
            )

    def _paced(self, total: int | None, before: float, now: float) -> float:
        """Return the progress after a step: by the count or by the clock, whichever is further."""
        state, limit = self.state, self.state.plan.options.time
        progress = state.steps / total if total else 0.0
        if limit:
            # What is left of the schedule is spread over what is left of the time, so that
            # progress never goes back when the estimate of the closing work changes.
            remaining = self.began + limit - self._closing_seconds(limit) - before
            used = (now - before) / remaining if remaining > now - before else 1.0
            progress = max(progress, 1 - (1 - state.progress) * (1 - used))
        return min(progress, 1.0)

    def _closing_seconds(self, limit: float) -> float:
        """Estimate the time from the last step to the end, with a margin."""
        validated, tested = self._views["val"], self._views["closing"]
        if self._validating_seconds is None:
            batches = (2 * validated + tested) * self.distributed.world_size / self.state.plan.batch
            # A guess from a few slow steps must not end the run.
            work = min((batches / 2 + 1) * self._step_seconds, limit * _MAX_GUESSED)
        else:
            work = 1.5 * self._validating_seconds * (2 + tested / validated) + self._step_seconds
        return work + 2 * self._saving_seconds + _CLOSING_SECONDS

    def _left(self, seconds: float, gained: float) -> float:
        """Estimate the seconds to go, given the progress that was gained in some seconds."""
        options = self.state.plan.options
        by_pace = seconds * (1 - self.state.progress) / max(gained, 1e-9)
        if not options.time:
            return by_pace
        return max(0, min(by_pace, self.began + options.time - monotonic()))

    def _end_epoch(self, number: int, left: float) -> None:
        state, last = self.state, self.state.progress >= 1
        terms = {name: total / state.summed for name, total in state.sums.items()}
        state.sums, state.summed = {}, 0
        if not self.folder:
            return
        epoch = Epoch(
            epoch=number,
            steps=state.steps,
            seconds=round(monotonic() - self.began, 1),
            learning_rate=self.trainer.rate(state.steps, state.progress),
            loss=sum(terms.values()),
            terms=terms,
            skipped=state.skipped,
        )
        trained = (state.steps - (state.latest.steps if state.latest else 0)) * state.plan.batch
        if last or trained >= _TRAINED_PER_VALIDATED * self._views["val"]:
            s = self._validate()
            epoch = replace(epoch, ap50=s.ap50, ap=s.ap, recall=s.recall, precision=s.precision)
        state.history.append(epoch)
        # Only epochs so short that saving would slow the run go unsaved.
        if not last and self._saving_seconds <= _SAVING_SHARE * (monotonic() - self._saved_at):
            self._save()
            if monotonic() - self._drawn_at > _DRAWING_SECONDS:
                self.folder.draw(state)
                self._drawn_at = monotonic()
        self.callbacks.epoch(epoch, left)

    def _validate(self) -> Scores:
        state, start = self.state, monotonic()
        batch = state.plan.batch // self.distributed.world_size
        scores = self.setup.val.score(self._detector(self.trainer.average), batch)
        state.latest = Validated(state.steps, scores)
        if state.best is None or _fitness(scores) >= _fitness(state.best.scores):
            state.best = state.latest
            weights = self.trainer.average.state_dict()
            self._best = {name: each.to("cpu", copy=True) for name, each in weights.items()}
        self._validating_seconds = monotonic() - start
        return scores

    def _detector(self, network: Network) -> Detector:
        return Detector(self.state.card, TorchEngine(network, self.distributed.runtime))

    def _save(self) -> None:
        start = monotonic()
        if self.folder:
            self.state.seconds = start - self.began
            self.folder.save(self.state, self.trainer.state() | prefixed("best", self._best))
        self._saved_at = monotonic()
        self._saving_seconds = self._saved_at - start


def _fitness(scores: Scores) -> float:
    """Rank checkpoints by both APs: AP50 alone saturates, and AP alone is noisy on loose boxes."""
    return scores.ap50 + scores.ap
