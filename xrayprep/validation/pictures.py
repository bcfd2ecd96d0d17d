"""Checks on the images: their grey values, their kinds, and copies among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.dataset.model import Sample
from xrayprep.errors import counted
from xrayprep.findings import Finding, finding
from xrayprep.splitting.grouping import key_function
from xrayprep.splitting.survey import Survey
from xrayprep.validation.rules import Rules


def check_pictures(seen: Survey, rules: Rules) -> Iterator[Finding]:
    """Yield leaks, duplicates, and images that are blank, saturated or unlike the rest."""
    yield from _copies(seen, rules)
    for sample, levels in zip(seen.samples, seen.levels, strict=True):
        if levels.blank:
            yield finding("image-blank", sample.path, "all its pixels are equal")
        elif levels.saturated >= rules.max_saturated:
            message = f"{levels.saturated:.0%} of its pixels have its darkest or brightest value"
            yield finding("image-saturated", sample.path, message)
    yield from _odd_ones("mixed-depth", seen.samples, lambda s: f"{s.header.bits} bits")
    yield from _odd_ones("mixed-polarity", seen.samples, lambda s: s.header.polarity)


def _odd_ones(
    code: str, samples: Sequence[Sample], kind: Callable[[Sample], str]
) -> Iterator[Finding]:
    kinds = defaultdict(list)
    for sample in samples:
        kinds[kind(sample)].append(sample)
    usual, *others = sorted(kinds, key=lambda name: -len(kinds[name])) or [""]
    for name in others:
        message = f"{name} in {counted(len(kinds[name]), 'image')} like this, "
        message += f"but {usual} in {len(kinds[usual]):,}"
        yield finding(code, kinds[name][0].path, message, other=kinds[usual][0].path)


def _copies(seen: Survey, rules: Rules) -> Iterator[Finding]:
    samples = seen.samples
    pictures = dict.fromkeys(pairs_sharing(seen.digests), "the same picture (identical)")
    pictures |= {(m.first, m.second): f"the same picture ({m.describe()})" for m in seen.copies}
    related = [
        dict.fromkeys(pairs_sharing(seen.origins), "one source"),
        _sharing([sample.group for sample in samples]),
        _sharing(list(map(key_function(rules.group_by), samples))) if rules.group_by else {},
    ]
    links = {
        pair: reason for each in (*reversed(related), pictures) for pair, reason in each.items()
    }
    for (first, second), reason in links.items():
        one, other = samples[first], samples[second]
        if one.split and other.split and one.split != other.split:
            yield _leak(one, other, reason)
        elif (first, second) in pictures:
            message = f"it and {one.path} share {reason}"
            yield finding("duplicate", other.path, message, other=one.path)
    # Two splits may also be linked only by way of an image that is in neither.
    if all(sample.split for sample in samples):
        return
    for members in DisjointSets(links).members(len(samples)):
        by_split = {samples[index].split: samples[index] for index in reversed(members)}
        if (between := by_split.pop(None, None)) and len(by_split) > 1:
            one, other, *_ = by_split.values()
            yield _leak(one, other, f"a picture or group with {between.path}")


def _sharing(groups: Sequence[str | None]) -> dict[tuple[int, int], str]:
    return {pair: f"the group {groups[pair[0]]!r}" for pair in pairs_sharing(groups)}


def _leak(one: Sample, other: Sample, reason: str) -> Finding:
    message = f"{other.path} in {other.split} and {one.path} in {one.split} share {reason}"
    return finding("leak", other.path, message, other=one.path)
