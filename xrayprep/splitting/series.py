"""Finding the parts among images that are merely numbered through, by how they look in order.

A station that repeats one programme shows the same poses again every few images. A part that is
turned under the beam gives images that resemble their neighbours. Unrelated images do neither.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from xrayprep.copies import Fingerprint
from xrayprep.dataset.model import Sample
from xrayprep.images.header import split_suffix

_Vectors = NDArray[np.float32]

_LAST_NUMBER = re.compile(r"(?s)(.*?)(?<!\d)(\d{1,18})([^\d/]*)")
_MIN_IMAGES = 8
_SAMPLED = 500
_MAX_PERIOD = 48
_SURPRISE = 7  # chance gives such a pattern less than once in e**7 sets
_ALIKE = 0.5  # of the usual distance between two images
_WINDOW = 8  # a part may return to an earlier pose
_MIN_RUNS = 8  # or the ratios could not be met


def unassigned(sample: Sample, part: str | None) -> bool:
    """Return whether an image is a real exposure of which only the look can tell the part."""
    return part is None and {"model-labelled"}.issuperset(sample.provenance)


def find_runs(
    samples: Sequence[Sample], fingerprints: Mapping[int, bytes], count: int
) -> list[list[int]]:
    """Return the sets of positions that look like successive views of one part.

    Args:
        samples: New images, then those of earlier batches.
        fingerprints: The stored fingerprints of those that are `unassigned`, by position.
        count: How many are new. Each set has new images, and at most one earlier one.
    """
    series, thumbnails = defaultdict(list), {}
    for at, stored in fingerprints.items():
        match = _LAST_NUMBER.fullmatch(split_suffix(samples[at].name)[0])
        if match and (found := Fingerprint.from_bytes(stored)):
            thumbnails[at] = found.thumbnail
            series[match[1], match[3]].append((int(match[2]), at))
    runs = []
    for members in series.values():
        new = [(number, at) for number, at in members if at < count]
        repeated = len(dict(members)) < len(members)  # Each batch starts to count anew.
        chosen = sorted(new if repeated else members)
        if not new or len(dict(chosen)) < max(_MIN_IMAGES, len(chosen)):
            continue
        numbers, positions = np.array(chosen).T
        earlier = Counter(samples[at].group for _, at in chosen if at >= count)
        longest = max(_WINDOW, len(new) // _MIN_RUNS, *earlier.values())
        starts = _starts(numbers, [thumbnails[at] for at in positions], longest)
        for run in np.split(positions, starts) if starts is not None else ():
            own = run[run < count].tolist()
            if own and len(run) > 1:
                runs.append(own + run[run >= count][-1:].tolist())
    return runs


def _starts(numbers: NDArray[np.int64], stored: Sequence[bytes], longest: int) -> list[int] | None:
    """Return where each part but the first starts, or None if the order shows nothing."""
    recent = _thumbnails(stored[-_SAMPLED:])
    distances = _distances(recent, recent)
    if period := _period(numbers[-_SAMPLED:], distances):
        return list(_cycle_starts(numbers, _thumbnails(stored), period))
    pairs = distances[np.triu_indices(len(distances), 1)]
    alike = _ALIKE * float(np.median(pairs))
    neighbours = np.diagonal(distances, 1) < alike
    if neighbours.mean() > 1 / 3 and _beyond_chance(neighbours, float(np.mean(pairs < alike))):
        return _jumps(_thumbnails(stored), alike, longest)
    return None


def _thumbnails(stored: Sequence[bytes]) -> _Vectors:
    return np.frombuffer(b"".join(stored), np.float16).reshape(len(stored), -1).astype(np.float32)


def _distances(some: _Vectors, others: _Vectors) -> _Vectors:
    """Return the root mean square difference of each pair."""
    own, other = (np.einsum("ij,ij->i", each, each) for each in (some, others))
    squares = own[:, None] + other - 2 * some @ others.T
    # The floor is above float32's error, which would otherwise order equal thumbnails.
    return np.asarray(np.sqrt(np.maximum(squares / some.shape[1], 1e-5)))


def _beyond_chance(hits: NDArray[np.bool_], chance: float) -> bool:
    """Return whether so many hits are unlikely, by Chernoff's bound."""
    share = float(hits.mean())
    if share <= chance:
        return False
    terms = ((share, chance), (1 - share, 1 - chance))
    return len(hits) * sum(own * math.log(own / usual) for own, usual in terms if own) > _SURPRISE


def _period(numbers: NDArray[np.int64], distances: _Vectors) -> int | None:
    """Return after how many numbers the poses repeat, if they do."""

    def at_lag(lag: int) -> _Vectors:
        later = np.searchsorted(numbers, numbers + lag).clip(max=len(numbers) - 1)
        found = distances[np.arange(len(numbers)), later]
        return np.where(numbers[later] == numbers + lag, found, np.nan)

    step, typical = at_lag(1), {}
    for lag in range(2, min(_MAX_PERIOD, len(numbers) // 2) + 1):
        later = at_lag(lag)
        both = ~np.isnan(step + later)
        closer = later[both] < 0.8 * step[both]
        if both.any() and closer.mean() > 2 / 3 and _beyond_chance(closer, 1 / 3):
            typical[lag] = float(np.median(later[both]))
    # The period's multiples fit as well as it does.
    return next((lag for lag in typical if typical[lag] <= 1.5 * min(typical.values())), None)


def _cycle_starts(numbers: NDArray[np.int64], thumbnails: _Vectors, period: int) -> Iterator[int]:
    """Count through the programme, and go by the pose where a view was skipped or taken twice."""
    poses = np.full((period, thumbnails.shape[1]), np.nan, np.float32)
    pose = int(numbers[0] - 1) if 0 < numbers[0] <= period else 0
    poses[pose] = thumbnails[0]
    for at in range(1, len(numbers)):
        step = int(numbers[at] - numbers[at - 1])
        expected = (pose + step) % period
        distances = np.linalg.norm(poses - thumbnails[at], axis=1)
        nearest = int(np.nanargmin(distances))
        now = nearest if distances[nearest] < _ALIKE * distances[expected] else expected
        if now < pose or step >= period:
            yield at
        pose, poses[now] = now, thumbnails[at]


def _jumps(thumbnails: _Vectors, alike: float, longest: int) -> list[int]:
    """Cut where nothing resembles what came just before, then long runs at their widest step."""
    steps, starts = np.zeros(len(thumbnails)), [0]
    for at in range(1, len(thumbnails)):
        across = _distances(thumbnails[max(0, at - _WINDOW) : at], thumbnails[at : at + _WINDOW])
        steps[at] = across[-1, 0]
        if across.min() >= alike:
            starts.append(at)
    runs = list(zip(starts, [*starts[1:], len(steps)], strict=True))
    while runs:
        start, stop = runs.pop()
        if stop - start > longest:
            starts.append(cut := start + 1 + int(steps[start + 1 : stop].argmax()))
            runs += [(start, cut), (cut, stop)]
    return sorted(starts)[1:]
