"""Knowing a training image again, in another form or as another view of its part."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from xrayprep import splitting
from xrayprep.dataset import Sample, digest_of
from xrayprep.images import split_suffix

_SERIAL = re.compile(r"\d.*\D|\D.*\d|\d{4}")
_MARK_LENGTH = 12
_MAX_SKETCHES = 50_000  # half of the 100 MB that safetensors allows a header
MAX_VAL_SKETCHES = 10_000


def marks(sample: Sample, digest: str) -> set[str]:
    """Return the start of the hash of an image's file, and of that of its original."""
    digests = digest, sample.source.digest if sample.source else ""
    return {each[:_MARK_LENGTH] for each in digests if each}


def all_marks(sample: Sample, digest: str) -> set[str]:
    """Return the marks of an image's file and original, of its labels, and of its part.

    Another program's export has other bytes, other folders and no manifest, but the same name and
    boxes.
    """
    signs = []
    if sample.defects:
        boxes = sorted([round(edge) for edge in each.box] for each in sample.defects)
        stem = split_suffix(PurePosixPath(sample.name).name)[0]
        signs.append(ascii((splitting.roboflow_original(sample.name) or stem, boxes)))
    # Unrelated datasets may well each have a part called `3` or `left`.
    if splitting.is_part(sample.group) and _SERIAL.search(sample.group or ""):
        signs.append(ascii(sample.group))
    hashes = (digest, *(digest_of(sign.encode()) for sign in signs))
    return set().union(*(marks(sample, each) for each in hashes))


def remembered(own: Iterable[bytes | None], inherited: Iterable[bytes] = ()) -> tuple[bytes, ...]:
    """Return the sketches that a model keeps: its own images', then its ancestors'."""
    return tuple(dict.fromkeys((*sorted(filter(None, own)), *inherited)))[:_MAX_SKETCHES]
