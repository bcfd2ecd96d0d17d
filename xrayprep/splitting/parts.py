"""Telling which images show one part, and so must share a split."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Callable, Hashable, Sequence

from xrayprep.dataset.model import Sample
from xrayprep.errors import UsageError
from xrayprep.splitting.guessing import guess_parts, roboflow_original

_ALONE = re.compile(r"@[0-9a-f]{8}\+*$")


def is_part(group: str | None) -> bool:
    """Return whether a sample's `group` names a part, and not an image that stands alone."""
    return group is not None and not _ALONE.search(group)


def part_key(group_by: str) -> Callable[[str], str | None]:
    """Return what `--group-by` makes of a relative path: its folder, or a pattern's captures.

    A pattern is searched for in the path, then in the file name alone.
    """
    if group_by == "none":
        return lambda _: None
    if group_by == "folder":
        return lambda name: posixpath.dirname(name) or "."
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        flag = f"--group-by {shlex.quote(group_by)}"
        raise UsageError(f"{flag} is not `folder`, `none` or a pattern: {error}") from None

    def key(name: str) -> str | None:
        match = pattern.search(name) or pattern.search(posixpath.basename(name))
        if match is None:
            return None
        return "/".join(filter(None, match.groups())) or match[0] or None

    return key


def find_parts(
    samples: Sequence[Sample],
    group_by: str | None = None,
    *,
    earlier: Sequence[Sample] = (),
    home: str = "",
) -> list[str | None]:
    """Return the part that each image shows, or None if it stands alone.

    Args:
        samples: The images.
        group_by: `folder`, `none` or a regular expression. With None or `auto`, an image's part is
            its recorded group or DICONDE component, or else is told from its folders and name.
        earlier: Images of earlier batches, whose parts follow those of `samples` in the result.
        home: The name of the folder that holds `samples`, which may itself be a part's.

    Raises:
        UsageError: A pattern matches no image, or the names can be read in more than one way.
    """
    both = [*samples, *earlier]
    recorded = [each.group if is_part(each.group) else None for each in both]
    homes = [home] * len(samples) + [""] * len(earlier)
    if group_by is None or group_by == "auto":
        return guess_parts(both, recorded, homes)
    parts = list(map(part_key(group_by), (each.name for each in both)))
    if group_by == "folder":  # The top of one batch is not the top of another.
        tops = (own or group or "." for own, group in zip(homes, recorded, strict=True))
        parts = [top if part == "." else part for part, top in zip(parts, tops, strict=True)]
    if both and group_by != "none" and not any(parts[: len(samples)] or parts):
        flag = f"--group-by {shlex.quote(group_by)}"
        raise UsageError(f"{flag} matches no image, such as {both[0].name}")
    return parts


def origin_of(sample: Sample) -> str:
    """Return what stands for the original of an image that xrayprep wrote."""
    source = sample.source
    return (source.digest or source.name) if source else sample.digest or str(sample.path)


def shared_keys(
    samples: Sequence[Sample],
    origins: Sequence[str],
    parts: Sequence[str | None],
    group_by: str | None,
) -> dict[str, Sequence[Hashable]]:
    """Return each image's key by kind. Images with equal keys of one kind belong together."""
    if group_by == "none":
        return {"source": origins}
    return {
        "source": origins,
        "original": [roboflow_original(each.name) for each in samples],
        "part": parts,
        "group": [each.group for each in samples],
    }


def testable(samples: Sequence[Sample]) -> list[bool]:
    """Return whether each image may be in val or test.

    Planted, augmented and model-labelled images may not; simulated ones may if none is real.
    """
    allowed = {"simulated"} if all("simulated" in each.provenance for each in samples) else set()
    return [allowed.issuperset(each.provenance) for each in samples]
