"""Sharing groups out among splits so that every class gets its ratio."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from xrayprep.dataset.model import SPLITS
from xrayprep.errors import UsageError, counted

Ratios = str | Sequence[float]
"""Such as `"7:2:1"`, or `(8, 2)` for no test split."""

Counts = tuple[int, Mapping[Hashable, int]]
"""A number of images, and how many show each stratum: a class, or `""` for sound images."""

_IMAGES = ("images",)
# With these, a split gives up about a tenth of the images sooner than go without a class.
_IMAGE_WEIGHT = 60.0
_GAP_COST = 2.0
_EMPTY_COST = 1e4
_FULL_WEIGHT_STRATA = 10
_LEAST_GAIN = 1e-7
_SWAP_KINDS = 24
_ROUNDS = 200
_TOLERATED_MISS = 0.05
"""By how much a split's share of the images may miss its ratio without remark."""


def parse_ratios(ratios: Ratios) -> tuple[float, ...]:
    """Return the shares of train, val and test, which add up to 1."""
    try:
        numbers = [
            float(part) for part in (ratios.split(":") if isinstance(ratios, str) else ratios)
        ]
    except ValueError:
        numbers = []
    if len(numbers) not in (2, 3) or not all(0 <= n < 1e300 for n in numbers) or not sum(numbers):
        raise UsageError(f"--ratios must be two or three numbers such as 7:2:1, not {ratios!r}")
    return tuple(number / sum(numbers) for number in [*numbers, 0.0][:3])


def assign(
    groups: Mapping[str, Counts], shares: Sequence[float], seed: int, held: Sequence[Counts] = ()
) -> dict[str, int]:
    """Return each group's split, as a position in `shares`.

    Groups with rare strata are placed first, each where it brings the counts closest to their
    targets; moves and swaps then mend what that order spoiled.

    Args:
        groups: What each holds, by name.
        shares: The wanted share of each split.
        seed: Decides among equally good choices. The order of `groups` does not.
        held: What each split holds already.
    """
    contents = {name: _content(counts) for name, counts in sorted(groups.items())}
    fixed = {split: _content(counts) for split, counts in enumerate(held) if shares[split]}
    tally = _Tally([*contents.values(), *fixed.values()], shares)
    for split, content in fixed.items():
        tally.add(content, split, 1)
    order = list(contents)
    random.Random(seed).shuffle(order)
    order.sort(key=lambda name: (tally.rarity(contents[name]), -groups[name][0]))
    # Groups of equal content are interchangeable, so mending looks at each content once.
    members: dict[tuple[int, _Content], list[str]] = defaultdict(list)
    for name in order:
        content = contents[name]
        split = max(tally.open, key=lambda split: tally.need(content, split))
        tally.add(content, split, 1)
        members[split, content].append(name)
    for _ in range(_ROUNDS):
        if not (_move(members, tally) or _swap(members, tally)):
            break
    return {name: split for (split, _), names in members.items() for name in names}


def unmet_requests(groups: Sequence[tuple[int, Counts]], shares: Sequence[float]) -> list[str]:
    """Return where the splits miss their shares or lack a class, given each group's split."""
    sizes: Counter[int] = Counter()
    held: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for split, (size, strata) in groups:
        if shares[split]:
            sizes[split] += size
            for stratum in strata:
                held[stratum][split] += 1
    total, largest = sizes.total(), max(size for _, (size, _) in groups)
    unmet = [
        f"the ratios cannot be met: {SPLITS[split]} has {sizes[split]} of {total} images, not "
        f"{share:.0%}; they form {counted(len(groups), 'group')}, the largest of {largest}"
        for split, share in enumerate(shares)
        if (share and not sizes[split])
        or abs(sizes[split] - share * total) > max(1, _TOLERATED_MISS * total)
    ]
    for stratum, counts in sorted(held.items(), key=repr):
        if missing := [SPLITS[split] for split in sorted(sizes) if not counts[split]]:
            what = f"class {stratum!r} is" if stratum else "sound images are"
            where = f"{counted(counts.total(), 'group')}, and missing from {' and '.join(missing)}"
            unmet.append(f"{what} in only {where}")
    return unmet


_Content = tuple[tuple[Hashable, int], ...]


def _content(counts: Counts) -> _Content:
    size, strata = counts
    return tuple(sorted({**strata, _IMAGES: size}.items(), key=repr))


class _Tally:
    """What each split holds of each stratum, and how far that is from its target."""

    def __init__(self, contents: list[_Content], shares: Sequence[float]) -> None:
        self.shares = shares
        self.open = [split for split, share in enumerate(shares) if share > 0]
        self.totals: Counter[Hashable] = Counter()
        for content in contents:
            self.totals.update(dict(content))
        self.counts: list[Counter[Hashable]] = [Counter() for _ in shares]

    def rarity(self, content: _Content) -> int:
        return min(self.totals[stratum] for stratum, _ in content)

    def add(self, content: _Content, split: int, sign: int) -> None:
        for stratum, count in content:
            self.counts[split][stratum] += sign * count

    def need(self, content: _Content, split: int) -> float:
        """Return how empty a split would be, halfway through taking a group, of its strata."""
        return -sum(
            (self.counts[split][stratum] + count / 2)
            / (self.shares[split] * self.totals[stratum] ** 2)
            * count
            for stratum, count in content
        )

    def gain(self, changes: Mapping[Hashable, int], origin: int, target: int) -> float:
        """Return the fall in cost if these counts went from one split to another."""
        gain = 0.0
        for stratum, count in changes.items():
            for split, change in ((origin, -count), (target, count)):
                held = self.counts[split][stratum]
                gain += self._cost(stratum, split, held) - self._cost(stratum, split, held + change)
        return gain

    def _cost(self, stratum: Hashable, split: int, held: int) -> float:
        total, share = self.totals[stratum], self.shares[split]
        miss = (held / total - share) ** 2 / math.sqrt(share)
        if stratum == _IMAGES:
            return _IMAGE_WEIGHT * miss + (0 if held else _EMPTY_COST * (1 + share))
        # However many classes there are, together they may bend the ratios only so far.
        weight = min(1, _FULL_WEIGHT_STRATA / len(self.totals))
        return weight * (miss + (0 if held else _GAP_COST * (1 + share)))


_Members = dict[tuple[int, _Content], list[str]]


def _shift(members: _Members, tally: _Tally, content: _Content, origin: int, target: int) -> None:
    members[target, content].append(members[origin, content].pop())
    tally.add(content, origin, -1)
    tally.add(content, target, 1)


def _move(members: _Members, tally: _Tally) -> bool:
    improved = False
    for origin, content in list(members):
        for target in tally.open:
            while (
                target != origin
                and members[origin, content]
                and tally.gain(dict(content), origin, target) > _LEAST_GAIN
            ):
                _shift(members, tally, content, origin, target)
                improved = True
    return improved


def _swap(members: _Members, tally: _Tally) -> bool:
    kinds = {
        split: [content for (at, content), names in members.items() if at == split and names][
            :_SWAP_KINDS
        ]
        for split in tally.open
    }
    for origin, target in itertools.combinations(tally.open, 2):
        for leaving, coming in itertools.product(kinds[origin], kinds[target]):
            changes = Counter(dict(leaving))
            changes.subtract(dict(coming))
            if tally.gain(changes, origin, target) > _LEAST_GAIN:
                _shift(members, tally, leaving, origin, target)
                _shift(members, tally, coming, target, origin)
                return True
    return False
