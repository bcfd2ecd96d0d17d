"""Work that another process does. It is handed all the items once, and then ranges of them."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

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
        items = {position: self.items[position] for position in chunk}
        outcome: object
        try:
            outcome = [self.function(item) for item in items.values()]
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            outcome = error
        # A result that holds its item refers to it by position, so the item is not copied back.
        positions = {id(item): position for position, item in items.items()}
        file = io.BytesIO()
        _Pickler(file, positions).dump(outcome)
        return file.getvalue()

    def results(self, data: bytes) -> list[R]:
        """Return the results that `run` packed, or raise the exception that it met."""
        outcome: list[R] | Exception = _Unpickler(io.BytesIO(data), self.items).load()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, positions: dict[int, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._positions = positions

    def persistent_id(self, value: object) -> int | None:
        return self._positions.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, items: Sequence[Any]) -> None:
        super().__init__(file)
        self._items = items

    def persistent_load(self, position: int) -> Any:
        return self._items[position]
