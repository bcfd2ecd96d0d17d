"""Work that another process does. It is handed all the items once, and then ranges of them."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Work(Generic[T, R]):
    """A function, and the items to call it on."""

    function: Callable[[T], R]
    items: Sequence[T]

    def chunks(self, size: int, start: int = 0) -> list[range]:
        """Return the items' positions from `start` on, in runs of at most `size`."""
        positions = range(start, len(self.items))
        return [positions[at : at + size] for at in range(0, len(positions), size)]

    def run(self, chunk: range) -> bytes:
        """Work on some items, and return their results, or the exception, for `results`."""
        try:
            return pickle.dumps([self.function(self.items[position]) for position in chunk])
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            return pickle.dumps(error)

    def results(self, data: bytes) -> list[R]:
        """Return the results that `run` packed, or raise the exception that it met."""
        outcome: list[R] | Exception = pickle.loads(data)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
