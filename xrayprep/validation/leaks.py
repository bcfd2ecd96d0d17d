"""Checks that val and test are real, and have nothing in common with train or each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from xrayprep.copies.disjoint import DisjointSets, pairs_sharing
from xrayprep.dataset.model import Sample
from xrayprep.errors import UsageError
from xrayprep.findings import Finding, finding
from xrayprep.splitting.guessing import UnclearPartsError
from xrayprep.splitting.parts import find_parts, is_part, part_key, shared_keys, testable
from xrayprep.splitting.series import find_runs, unassigned


def check_tests(samples: Sequence[Sample]) -> Iterator[Finding]:
    """Yield the images in val and test that are no real, checked exposures."""
    for sample, allowed in zip(samples, testable(samples), strict=True):
        if sample.split in ("val", "test") and not allowed:
            message = f"it is in {sample.split}, but is {' and '.join(sample.provenance)}"
            yield finding("test-not-real", sample.path, message)


def check_leaks(
    samples: Sequence[Sample],
    origins: Sequence[str],
    pictures: dict[tuple[int, int], str],
    group_by: str | None,
    fingerprints: Sequence[bytes],
) -> Iterator[Finding]:
    """Yield each source, part or picture that is in two splits, and the duplicates within one.

    Args:
        samples: The images.
        origins: Each one's original.
        pictures: How the pairs of positions that show one picture differ.
        group_by: What names a part.
        fingerprints: The stored fingerprints of the first images, or empty bytes.

    Raises:
        UsageError: There are splits, and `group_by` matches no image.
    """
    parts: Sequence[str | None] = [None] * len(samples)
    part_key(group_by or "none")
    try:
        if len({sample.split for sample in samples} - {None}) > 1:
            parts = find_parts(samples, group_by)
            if group_by in (None, "auto"):
                yield from _parted_runs(samples, parts, fingerprints)
    except UnclearPartsError as error:
        message = f"leaks of parts were not looked for, since {error.doubt}"
        yield finding("parts-unclear", samples[0].path, message)
    except UsageError:
        # Recorded groups still hold when enhancement has changed the suffix that a pattern needs.
        if not all(sample.group for sample in samples):
            raise
    links = {pair: f"the same picture ({how})" for pair, how in pictures.items()}
    for kind, keys in shared_keys(samples, origins, parts, group_by).items():
        for pair in pairs_sharing(keys):
            key = str(keys[pair[0]])
            group = f"the part {key!r}" if is_part(key) else "a group of copies"
            links.setdefault(pair, group if kind in ("part", "group") else "one source")
    # One finding stands for all the images of a part that are in a wrong split.
    reported = set()
    for (first, second), reason in links.items():
        one, other = samples[first], samples[second]
        if one.split and other.split and one.split != other.split:
            if (first, other.split, reason) not in reported or (first, second) in pictures:
                yield _leak(one, other, reason)
            reported.add((first, other.split, reason))
        elif (first, second) in pictures and one.path != other.path:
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


def _parted_runs(
    samples: Sequence[Sample], parts: Sequence[str | None], fingerprints: Sequence[bytes]
) -> Iterator[Finding]:
    loose = {
        at: stored
        for at, stored in enumerate(fingerprints)
        if not samples[at].group and unassigned(samples[at], parts[at])
    }
    for run in find_runs(samples, loose, len(samples)):
        by_split = {samples[at].split: samples[at] for at in reversed(run) if samples[at].split}
        if len(by_split) > 1:
            one, other, *_ = by_split.values()
            message = f"it and {one.path} in {one.split} look like views of one part"
            fix = "Divide them anew with `xrayprep split --resplit`, or pass --group-by none."
            yield replace(finding("parts-unclear", other.path, message, other=one.path), fix=fix)


def _leak(one: Sample, other: Sample, reason: str) -> Finding:
    message = f"{other.path} in {other.split} and {one.path} in {one.split} share {reason}"
    return finding("leak", other.path, message, other=one.path)
