"""Finding which images must stay in one split."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.dataset.model import Sample
from xrayprep.errors import UsageError

_NAME_PATTERNS = (
    r"([^/]+?)(?:_[a-z]+)?\.rf\.[0-9a-f]+\.\w+$",
    r"(?i)([^/]+?)[-_ .]*(?:view|pos|position|angle|frame|shot|tile|crop)[-_ ]?\d+[^/]*$",
    r"([^/]*\d[^/]*)[-_ .][^-_ ./]+\.\w+$",
    r"([^/\d]*\d[^/_ -]*)[-_ ][^/]+$",
    r"([^/]*\d)[A-Za-z]\.\w+$",
    r"([^/]+)[-_ ]\d+\.\w+$",
)
"""Ways in which people name several views of a part, the most telling first."""

_MIN_GROUPS = 3


@dataclass(frozen=True)
class Grouping:
    """Groups, and why they were formed.

    Attributes:
        members: Positions of each group's samples, by the group's name.
        joined: How many images each reason brought into another's group.
        unmatched: Images that the `--group-by` pattern does not match.
    """

    members: dict[str, list[int]]
    joined: dict[str, int]
    unmatched: int


def key_function(group_by: str) -> Callable[[Sample], str | None]:
    """Return what `--group-by` makes of a sample: its folder, or a pattern's captures.

    A pattern is searched for in the relative path, then in the file name alone.
    """
    if group_by == "folder":
        return lambda sample: posixpath.dirname(sample.name) or "."
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        flag = f"--group-by {shlex.quote(group_by)}"
        raise UsageError(f"{flag} is not `folder` or a pattern: {error}") from None

    def key(sample: Sample) -> str | None:
        match = pattern.search(sample.name) or pattern.search(posixpath.basename(sample.name))
        if match is None:
            return None
        return "/".join(filter(None, match.groups())) or match[0] or None

    return key


def check_group_by(samples: Sequence[Sample], group_by: str | None) -> None:
    """Raise `UsageError` for a pattern that matches no image, and so would hide every leak."""
    if group_by is not None and samples and not any(map(key_function(group_by), samples)):
        flag = f"--group-by {shlex.quote(group_by)}"
        raise UsageError(f"{flag} matches no image, such as {samples[0].name}")


def group_samples(
    samples: Sequence[Sample],
    origins: Sequence[Hashable],
    copies: Iterable[tuple[int, int]],
    group_by: str | None,
) -> Grouping:
    """Join samples that share a source, a recorded group, a picture or a `--group-by` key.

    Args:
        samples: The images.
        origins: Each one's original: equal for identical files and for copies of one source.
        copies: Pairs of positions that show one picture.
        group_by: `folder`, a regular expression or None.
    """
    keys: list[str | None] = [None] * len(samples)
    if group_by is not None:
        keys = list(map(key_function(group_by), samples))
    stated = [sample.group for sample in samples]
    sets = DisjointSets()
    joined = {}
    for reason, pairs in (
        ("source", pairs_sharing(origins)),
        ("picture", copies),
        ("recorded group", pairs_sharing(stated)),
        ("--group-by", pairs_sharing(keys)),
    ):
        if merged := sum(sets.join(*pair) for pair in pairs):
            joined[reason] = merged
    members = {}
    for indices in sets.members(len(samples)):
        given = [name for index in indices for name in (keys[index], stated[index]) if name]
        # The hash keeps groups of unrelated datasets apart when those are later merged.
        first = min(indices, key=lambda index: samples[index].name)
        name = min(given) if given else f"{samples[first].name}@{str(origins[first])[:8]}"
        while name in members:
            name += "+"
        members[name] = indices
    return Grouping(members, joined, keys.count(None) if group_by else 0)


def suggest_group_by(samples: Sequence[Sample]) -> tuple[str, int] | None:
    """Return a `--group-by` and its group count, if names look like several views per part.

    Args:
        samples: One image of each group found so far.
    """
    classes = {each.label.casefold() for sample in samples for each in sample.defects}
    for group_by in ("folder", *_NAME_PATTERNS):
        sizes = Counter(map(key_function(group_by), samples))
        unmatched = sizes.pop(None, 0)
        shared = sum(size for size in sizes.values() if size > 1)
        # Folders and prefixes that name classes are not parts.
        by_class = sum(posixpath.basename(key or "").casefold() in classes for key in sizes)
        if (
            len(sizes) >= _MIN_GROUPS
            and 2 * shared > len(samples) > 2 * unmatched
            and 2 * by_class < len(sizes)
        ):
            return group_by, len(sizes) + unmatched
    return None
