"""Gathering positions into sets, by the links between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator


class DisjointSets:
    """Sets of indices, each at first on its own."""

    def __init__(self, links: Iterable[tuple[int, int]] = ()) -> None:
        self._parent: dict[int, int] = {}
        for link in links:
            self.join(*link)

    def find(self, index: int) -> int:
        """Return the index that stands for this one's set."""
        while (parent := self._parent.get(index, index)) != index:
            self._parent[index] = self._parent.get(parent, parent)
            index = self._parent[index]
        return index

    def join(self, one: int, other: int) -> bool:
        """Merge two sets, and return whether they were apart."""
        one, other = self.find(one), self.find(other)
        if one != other:
            self._parent[other] = one
        return one != other

    def members(self, count: int) -> list[list[int]]:
        """Return the sets of the indices below `count`, in order."""
        sets = defaultdict(list)
        for index in range(count):
            sets[self.find(index)].append(index)
        return list(sets.values())


def pairs_sharing(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Yield enough pairs of positions to connect all that share a key other than None."""
    first: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if key is not None and first.setdefault(key, index) != index:
            yield first[key], index
