"""A source's figures."""

from __future__ import annotations

from xrayprep.sources.loading import load
from xrayprep.sources.options import ReadOptions, Src
from xrayprep.statistics import Stats, count


def stats(source: Src, *, read: ReadOptions | None = None, skip_bad: bool = False) -> Stats:
    """Count a source's images, and its defects by class, split, group and size.

    Raises:
        InputError: Some input is bad, and `skip_bad` does not allow counting the rest.
    """
    return count(load(source, read, skip_bad=skip_bad))
