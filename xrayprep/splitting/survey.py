"""The one pass over a dataset's pixels: decoding, hashing and fingerprinting every image."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xrayprep.copies import Fingerprint, Match, find_copies, fingerprint
from xrayprep.dataset.manifest import digest_of
from xrayprep.dataset.model import Dataset, Sample
from xrayprep.findings import Finding
from xrayprep.images.pixels import Pixels
from xrayprep.loading.pixels import decode_sample, non_finite, sample_bytes, sample_pixels
from xrayprep.loading.source import refuse_bad
from xrayprep.parallel.runner import Runner

_LEVEL_SAMPLES = 256


class Levels(NamedTuple):
    """An image's grey values in brief.

    Attributes:
        blank: All its pixels are equal.
        saturated: The share of pixels at its darkest or its brightest value, whichever is more.
    """

    blank: bool
    saturated: float


class Scan(NamedTuple):
    """What a survey keeps of one decoded image."""

    digest: str
    fingerprint: bytes
    levels: Levels
    findings: list[Finding]


@dataclass(frozen=True)
class Survey:
    """What decoding showed. The lists run parallel to `samples`.

    Attributes:
        samples: Those that could be decoded.
        digests: The hash of each one's file.
        origins: The hash of each one's original file, which its derived copies share.
        levels: Each one's grey values.
        copies: Pairs that show one picture, besides those of one origin.
        findings: Images that could not be decoded, and doubts about the others.
        fingerprints: What to store of each one for a later batch; empty for our own copies.
        earlier_copies: Pairs of an index in `samples` and one in `earlier` that show one picture.
        earlier_fingerprints: Those of `earlier`, brought up to date.
    """

    samples: list[Sample]
    digests: list[str]
    origins: list[str]
    levels: list[Levels]
    copies: list[Match]
    findings: list[Finding]
    fingerprints: list[bytes]
    earlier_copies: list[tuple[int, int]]
    earlier_fingerprints: list[bytes]


def scan_image(sample: Sample, pixels: Pixels, digest: str, *, compared: bool = True) -> Scan:
    """Return what a survey keeps of an image, with a fingerprint if it is to be `compared`."""
    stored = fingerprint(pixels).to_bytes() if compared else b""
    return Scan(digest, stored, _levels(pixels), non_finite(pixels, sample.path))


def survey(
    dataset: Dataset,
    runner: Runner,
    *,
    min_overlap: float = 0.8,
    earlier: Sequence[tuple[Sample, bytes]] = (),
    scans: Sequence[Scan] | None = None,
) -> Survey:
    """Decode every image once, and find the copies among them.

    Args:
        dataset: The images.
        runner: The workers.
        min_overlap: The share that a shifted image must have in common with another.
        earlier: Images of earlier batches, each with its entry of `Survey.fingerprints`. They are
            compared with the dataset's and not with each other. One is decoded only if it is a
            likely copy, or if its fingerprint is missing or outdated. The fingerprint of a raw
            image serves for its enhanced version too.
        scans: What `scan_image` gave for each sample, if the caller has decoded them already.
    """
    leaders = {(each.source, each.split): each for each in reversed(dataset.samples)}

    def scan(sample: Sample) -> Scan:
        data = sample_bytes(sample, dataset.encoding)
        digest = digest_of(data)
        # See `_distinct`: a later copy of a source is hardly ever compared.
        untouched = sample.source is not None and digest == sample.digest
        follows = untouched and leaders[sample.source, sample.split] is not sample
        return scan_image(sample, decode_sample(sample, data).pixels, digest, compared=not follows)

    outcomes = runner.map("read", scan, dataset.samples) if scans is None else scans
    scans = [each for each in outcomes if not isinstance(each, Finding)]
    findings = [each for each in outcomes if isinstance(each, Finding)]
    findings += [item for each in scans for item in each.findings]
    samples = [
        sample
        for sample, each in zip(dataset.samples, outcomes, strict=True)
        if not isinstance(each, Finding)
    ]
    digests = [each.digest for each in scans]
    origins = [
        (source.digest or source.name) if (source := sample.source) else digest
        for sample, digest in zip(samples, digests, strict=True)
    ]
    new = _distinct(samples, digests, origins)
    compared = [*earlier, *((samples[index], scans[index].fingerprint) for index in new)]
    known = len(earlier)

    def load(position: int) -> Pixels:
        return sample_pixels(compared[position][0], dataset.encoding)

    fingerprints = _restored(compared, dataset.encoding, runner)
    matches = find_copies(
        fingerprints,
        load,
        workers=runner.count,
        min_overlap=min_overlap,
        related=[None] * known + [origins[index] for index in new],
        known=known,
    )
    copies = [
        dataclasses.replace(match, first=new[match.first - known], second=new[match.second - known])
        for match in matches
        if match.first >= known
    ]
    return Survey(
        samples,
        digests,
        origins,
        [each.levels for each in scans],
        copies,
        findings,
        [each.fingerprint for each in scans],
        [(new[m.second - known], m.first) for m in matches if m.first < known <= m.second],
        [each.to_bytes() for each in fingerprints[:known]],
    )


def _restored(
    stored: Sequence[tuple[Sample, bytes]], encoding: str | None, runner: Runner
) -> list[Fingerprint]:
    """Return the fingerprints, decoding the images whose stored one is missing or outdated."""

    def compute(sample: Sample) -> Fingerprint:
        return fingerprint(sample_pixels(sample, encoding))

    found = [Fingerprint.from_bytes(data) for _, data in stored]
    missing = [sample for (sample, _), each in zip(stored, found, strict=True) if each is None]
    outcomes = runner.map("fingerprint", compute, missing) if missing else []
    refuse_bad([each for each in outcomes if isinstance(each, Finding)], skip_bad=False)
    computed = (each for each in outcomes if not isinstance(each, Finding))
    return [each or next(computed) for each in found]


def _distinct(samples: list[Sample], digests: list[str], origins: list[str]) -> list[int]:
    """Return the positions to compare: of our untouched copies of a source, only the first.

    A shifted copy shows nothing that its source does not, but its frame overlaps other pictures
    differently, so it could turn two that were rightly split into a leak.
    """
    firsts: dict[object, int] = {}
    for index, (sample, digest, origin) in enumerate(zip(samples, digests, origins, strict=True)):
        firsts.setdefault((origin, sample.split) if digest == sample.digest else index, index)
    return list(firsts.values())


def _levels(pixels: Pixels) -> Levels:
    rows, columns = (max(1, side // _LEVEL_SAMPLES) for side in pixels.shape)
    values = pixels[::rows, ::columns]
    values = np.nan_to_num(values) if values.dtype.kind == "f" else np.ascontiguousarray(values)
    low, high = values.min(), values.max()
    at_ends = max(np.count_nonzero(values == low), np.count_nonzero(values == high))
    blank = low == high and bool((np.nan_to_num(pixels) == low).all())
    return Levels(blank, float(at_ends / values.size))
