"""Checks on the images: their grey values, their kinds, and copies among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from xrayprep.copies.disjoint import pairs_sharing
from xrayprep.dataset.model import Sample
from xrayprep.errors import counted
from xrayprep.findings import Finding, finding
from xrayprep.splitting.parts import origin_of
from xrayprep.splitting.survey import Survey
from xrayprep.validation.leaks import check_leaks, check_tests
from xrayprep.validation.rules import Rules


def check_pictures(seen: Survey, rules: Rules, earlier: Sequence[Sample] = ()) -> Iterator[Finding]:
    """Yield leaks, duplicates, and images that are blank, saturated or unlike the rest.

    Args:
        seen: The images that were decoded.
        rules: The thresholds.
        earlier: The images that they were also compared with.
    """
    samples = [*seen.samples, *earlier]
    pictures = dict.fromkeys(pairs_sharing(seen.digests), "identical")
    pictures |= {(match.first, match.second): match.describe() for match in seen.copies}
    for new, old in seen.earlier_copies:
        pictures[len(seen.samples) + old, new] = "from an earlier batch"
    origins = [*seen.origins, *map(origin_of, earlier)]
    yield from check_leaks(samples, origins, pictures, rules.group_by)
    yield from check_tests(samples)
    for sample, levels in zip(seen.samples, seen.levels, strict=True):
        if levels.blank:
            yield finding("image-blank", sample.path, "all its pixels are equal")
        elif levels.saturated >= rules.max_saturated:
            message = f"{levels.saturated:.0%} of its pixels have its darkest or brightest value"
            yield finding("image-saturated", sample.path, message)
    yield from _odd_ones("mixed-depth", samples, lambda s: f"{s.header.bits} bits")
    yield from _odd_ones("mixed-polarity", samples, lambda s: s.header.polarity)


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
