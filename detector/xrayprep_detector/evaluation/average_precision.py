"""COCO's average precision: over all parts, and at once without each group of them."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep_detector.boxes import area
from xrayprep_detector.evaluation.intervals import Figure, Jackknife, ratio, with_left_out
from xrayprep_detector.evaluation.matching import Matching

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREAS = {
    "all": (0, np.inf),
    "small": (0, 32**2),
    "medium": (32**2, 64**2),
    "large": (64**2, np.inf),
}


class Precisions(NamedTuple):
    """The average precisions for the defects in one range of areas.

    Attributes:
        values: By IoU, class and then as in `Jackknife.totals`; NaN where there is no defect.
        curves: Each class's precision at `RECALLS`, at an IoU of 0.5.
        images: The image of each defect.
        labels: Its class.
    """

    values: NDArray[np.float64]
    curves: NDArray[np.float64]
    images: NDArray[np.intp]
    labels: NDArray[np.int64]

    def figure(self, parts: Jackknife, *, at_50: bool, label: int | None = None) -> Figure:
        """Return the AP of one class, or else the mean over the classes that occur."""
        values = self.values[0] if at_50 else self.values.mean(0)
        if label is not None:
            return parts.as_share(values[label], self.images[self.labels == label])
        return parts.as_share(ratio(np.nansum(values, 0), (values >= 0).sum(0)), self.images)


def average_precisions(matching: Matching, classes: int, parts: Jackknife) -> dict[str, Precisions]:
    """Return the precisions for each of `AREAS`. Every detection counts, however many."""
    truth, found = matching.truth, matching.found
    ranking = np.lexsort((-found.scores, found.labels))
    rank = ranking.argsort()
    starts = np.searchsorted(found.labels[ranking], np.arange(classes + 1))
    groups = parts.group[matching.found_image[ranking]]
    truth_areas, found_areas = area(truth.boxes), area(found.boxes)[ranking]
    candidates = [matching.candidates(iou) for iou in IOUS]
    result = {}
    for name, (least, most) in AREAS.items():
        wanted = ~truth.ignored & (least <= truth_areas) & (truth_areas <= most)
        in_range = (least <= found_areas) & (found_areas <= most)
        hit = np.zeros((len(IOUS), len(ranking)), bool)
        false = np.tile(in_range, (len(IOUS), 1))
        for at, pairs in enumerate(candidates if wanted.any() else ()):
            taken = matching.assign(pairs, ~wanted)
            hit[at, rank[taken.found]] = wanted[taken.truth]
            false[at, rank[taken.found]] = False

        images, labels = matching.truth_image[wanted], truth.labels[wanted]
        values = np.full((len(IOUS), classes, parts.groups + 1), np.nan)
        curves = np.zeros((classes, len(RECALLS)))
        for label, own in enumerate(itertools.starmap(slice, itertools.pairwise(starts))):
            if not (defects := parts.totals(images[labels == label]))[0]:
                continue
            needed = _hits_needed(defects)
            for at in reversed(range(len(IOUS))):
                precisions = _precisions(hit[at, own], false[at, own], groups[own], needed)
                values[at, label] = np.where(defects > 0, precisions.mean(1), np.nan)
            curves[label] = precisions[0]
        result[name] = Precisions(values, curves, images, labels)
    return result


def _hits_needed(defects: NDArray[Any]) -> NDArray[np.int64]:
    """Return the fewest hits that reach each of `RECALLS`, with COCO's own rounding."""
    whole = defects.clip(min=1)[:, None]
    needed = np.rint(RECALLS * whole).astype(np.int64)
    return np.asarray(needed + (needed / whole < RECALLS))


def _precisions(
    hit: NDArray[np.bool_],
    false: NDArray[np.bool_],
    groups: NDArray[np.intp],
    needed: NDArray[np.int64],
) -> NDArray[np.float64]:
    """Return the best precision from each needed count of hits on, for one class's ranked calls.

    Precision peaks only at hits, so the false calls between two of them are counted together.
    """
    (places,) = hit.nonzero()
    count, rows = len(places), len(needed)
    if not count:
        return np.zeros(needed.shape)
    calls = (hit | false)[: places[-1] + 1]
    cells = groups[: len(calls)] * count + np.arange(count).repeat(np.diff(places, prepend=-1))

    def running(chosen: NDArray[np.intp]) -> NDArray[Any]:
        by_group = np.bincount(chosen, minlength=(rows - 1) * count).reshape(-1, count)
        return with_left_out(by_group.cumsum(1))

    hits, called = running(cells[places]), running(cells[calls])
    best = np.zeros((rows, count + 1))
    np.maximum.accumulate((hits / np.maximum(called, 1))[:, ::-1], 1, out=best[:, -2::-1])
    # One search serves all rows, once each is lifted above the one before it.
    row = np.arange(rows)[:, None]
    lift = row * (max(count, needed.max()) + 1)
    return np.asarray(best.ravel()[np.searchsorted((hits + lift).ravel(), needed + lift) + row])
