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
from xrayprep.validation.leaks import check_leaks
from xrayprep.validation.rules import Rules


def check_pictures(
    seen: Survey, placed: Sequence[Sample | None], rules: Rules
) -> Iterator[Finding]:
    """Yield leaks, duplicates, and images that are blank, saturated or unlike the rest.

    Args:
        seen: What decoding showed.
        placed: Its samples and then its earlier ones, as the dataset has them, if it does.
        rules: The thresholds.
    """
    count = len(seen.samples)
    pictures = dict.fromkeys(pairs_sharing(seen.digests), "identical")
    pictures |= {(match.first, match.second): match.describe() for match in seen.copies}
    pictures |= {(count + old, new): "in an earlier batch" for new, old in seen.earlier_copies}
    present = {index: sample for index, sample in enumerate(placed) if sample}
    samples, at = list(present.values()), {old: new for new, old in enumerate(present)}
    yield from check_leaks(
        samples,
        [seen.origins[i] if i < count else origin_of(each) for i, each in present.items()],
        {(at[a], at[b]): how for (a, b), how in pictures.items() if a in at and b in at},
        rules.group_by,
        [seen.fingerprints[index] for index in present if index < count],
    )
    for sample, levels in zip(placed, seen.levels, strict=False):
        if sample is None:
            continue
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
