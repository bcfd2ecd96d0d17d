"""A run's folder: its checkpoints, its metrics and the state that resumes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace
from torch import Tensor

from xrayprep.dataset import Record
from xrayprep.errors import OutputError
from xrayprep.store import OutputFolder, RunOptions, open_folder
from xrayprep_detector.checkpoints.weights import pack, unpack
from xrayprep_detector.training.curves import training_curves
from xrayprep_detector.training.state import RunState
from xrayprep_detector.training.trainer import under

BEST = "best.safetensors"
LAST = "last.safetensors"
RESUME = "resume.safetensors"
METRICS = "metrics.jsonl"
CURVES = "curves.png"
SUMMARY = "summary.json"
SPLITS = "splits.json"

_FILES = (BEST, LAST, RESUME, METRICS, CURVES, SUMMARY, SPLITS)


class RunFolder:
    """The folder of one run. An earlier run's best model stays until this one has its own."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder
        self._begun = False
        self.stale = tuple(name for name in _FILES if name != BEST)

    def saved_state(self) -> bytes:
        """Return the bytes of the state to resume from, which are none if there is no state."""
        path = self._folder.root / RESUME
        return path.read_bytes() if path.exists() else b""

    def write(self, name: str, data: bytes) -> None:
        """Write one of the run's files atomically."""
        if not self._begun:
            self._begun = True
            self._folder.begin(
                self._folder.head, [n for n in self.stale if n in self._folder.records]
            )
        self._folder.write(Record(name, "result"), data)

    def save(self, state: RunState, tensors: Mapping[str, Tensor]) -> None:
        """Write the state and all that follows from it, which a resumed run can thus restore."""
        self.write(RESUME, pack(state, tensors))
        self.write(METRICS, msgspec.json.Encoder().encode_lines(state.history))
        card, latest, best = state.card, state.latest, state.best
        if latest:
            card = replace(card, threshold=latest.scores.threshold)
        ap50 = latest.scores.ap50 if latest and latest.steps == state.steps else None
        card = replace(card, training=replace(card.training, steps=state.steps, ap50=ap50))
        self.write(LAST, pack(card, under("average", tensors)))
        if best:
            training = replace(card.training, steps=best.steps, ap50=best.scores.ap50)
            card = replace(card, threshold=best.scores.threshold, training=training)
            self.write(BEST, pack(card, under("best", tensors)))

    def draw(self, state: RunState) -> None:
        """Write the curves."""
        self.write(CURVES, training_curves(state.history))


@contextmanager
def open_run(root: Path, *, resume: bool, run: RunOptions) -> Iterator[RunFolder]:
    """Hold a run's folder.

    Raises:
        OutputError: Without `force`, it holds files that are not ours, or a run that is not being
            resumed.
    """
    with open_folder(root, force=run.force) as output:
        output.claim(_FILES, (), run.runner)
        folder = RunFolder(output)
        if resume and (root / RESUME).exists():
            folder.stale = ()
        elif not run.force:
            _refuse_earlier_run(folder, root, resume=resume)
        yield folder
        output.finish()


def _refuse_earlier_run(folder: RunFolder, root: Path, *, resume: bool) -> None:
    if data := folder.saved_state():
        state, _ = unpack(data, RunState, root / RESUME)
        if state.progress < 1:
            raise OutputError(
                f"{root} holds a run that stopped at {state.progress:.0%}; "
                "continue it with --resume, or start again with --force"
            )
    if data or (root / BEST).exists() or (root / LAST).exists():
        lack = f" but no {RESUME}" if resume else ""
        raise OutputError(
            f"{root} holds a trained model{lack}; train into another folder, "
            "or replace it with --force"
        )
