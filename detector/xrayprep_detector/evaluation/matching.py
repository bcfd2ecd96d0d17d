"""The one matching of detections to labels: by IoU as in COCO, and as an inspector counts hits.

All images are matched at once, as a list of the pairs of boxes that overlap. Detections are taken
best first, so one matching holds at every threshold.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset import Annotation, Sample
from xrayprep.geometry import Boxes
from xrayprep_detector.boxes import Detections, area, box_iou, intersection, sides

MATCH_IOU = 0.5
"""The overlap from which a detection has found a defect, unless another is asked for."""

NEVER = -1.0
"""The score of what no detection found, which no threshold reaches."""

MAX_OVERSIZE = 4
"""An indication with more than this many times a defect's area does not point it out."""

SLACK = 8
"""Pixels added to a defect's width and height first, since the boxes of specks are loose."""

MAX_IMAGE_SHARE = 0.25
"""An indication that takes up more of the image than this must lie mostly in the defect's box."""

_PAIRS_AT_ONCE = 1 << 18

Indices = NDArray[np.intp]
Marks = NDArray[np.bool_]


class GroundTruth(NamedTuple):
    """One image's defects as parallel arrays.

    Attributes:
        boxes: Left, top, right and bottom in pixels, (N, 4).
        labels: Class indices.
        ignored: Regions that need not be found, and in which a detection is no false call.
        annotations: What each row was made from, if that is known.
        image_area: The image's pixels, if that is known.
    """

    boxes: Boxes
    labels: NDArray[np.int64]
    ignored: Marks
    annotations: tuple[Annotation, ...] = ()
    image_area: float = np.inf


class Hits(NamedTuple):
    """Which detection found which defect.

    Attributes:
        found_at: For each row of the truth, the best score that finds it, or `NEVER`.
        defect: For each detection, the row of the truth that it found, or -1.
        false: For each detection, whether it is a false call. One in an ignored region is neither.
    """

    found_at: NDArray[np.float64]
    defect: Indices
    false: Marks


class Pairs(NamedTuple):
    """Boxes that overlap: a detection, a row of the truth, and their IoU.

    For an ignored region, `iou` is the share of the detection that lies inside it.
    """

    found: Indices
    truth: Indices
    iou: NDArray[np.float64]

    def where(self, kept: Marks | Indices) -> Pairs:
        """Return those that `kept` marks or lists."""
        return Pairs(self.found[kept], self.truth[kept], self.iou[kept])


def ground_truth(sample: Sample, classes: Sequence[str]) -> GroundTruth:
    """Return a sample's defects in their order, then each `__ignore__` shape for every class."""
    rows = [
        (each, classes.index(each.label), each.crowd or each.difficult) for each in sample.defects
    ]
    regions = sample.ignored_regions
    rows += [(each, label, True) for each in regions for label in range(len(classes))]
    annotations, labels, ignored = zip(*rows, strict=True) if rows else ((), (), ())
    return GroundTruth(
        np.array([each.box for each in annotations], np.float64).reshape(-1, 4),
        np.array(labels, np.int64),
        np.array(ignored, bool),
        annotations,
        sample.width * sample.height,
    )


class Matching:
    """The defects and the detections of some images, each joined into one set of arrays.

    Example:
        `Matching([truth], [found]).by_iou().found_at >= threshold` marks one image's found defects.

    Attributes:
        images: How many there are.
        truth: All their defects.
        found: All their detections, without outlines. Each image's must be best first.
        truth_image: The image of each row of `truth`.
        found_image: The image of each detection.
        pairs: The boxes that overlap, by detection and then from the greatest IoU down.
    """

    def __init__(self, truths: Sequence[GroundTruth], detections: Sequence[Detections]) -> None:
        self.images = len(truths)
        self.truth = GroundTruth(
            np.concatenate([each.boxes for each in truths]),
            np.concatenate([each.labels for each in truths]),
            np.concatenate([each.ignored for each in truths]),
            tuple(annotation for each in truths for annotation in each.annotations),
        )
        self.found = Detections.concatenate(detections)
        images = np.arange(self.images)
        self.truth_image = images.repeat([len(each.labels) for each in truths])
        self.found_image = images.repeat([len(each.labels) for each in detections])
        self.pairs = self._overlapping()
        self._image_areas = np.array([each.image_area for each in truths])

    def by_iou(self, iou: float = MATCH_IOU, *, any_class: bool = False) -> Hits:
        """Match one to one: each detection takes the free defect of its class that it fits best."""
        taken = self.assign(self.candidates(iou, any_class=any_class))
        hits = taken.where(~self.truth.ignored[taken.truth])
        return self._hits(hits, excused=taken.found)

    def on_defect(self) -> Hits:
        """Match as an inspector does, for whom an indication of any class on a defect is a hit.

        Half of the smaller box must lie in the other, and the indication may not be far larger
        than the defect. Inside the box of an outlined defect, it must touch the outline. Several
        may lie on one defect, and one on several.
        """
        pairs = self.pairs
        found, truth = self.found.boxes[pairs.found], self.truth.boxes[pairs.truth]
        ignored = self.truth.ignored[pairs.truth]
        shared = area(intersection(found, truth))
        covers, lies_in = 2 * shared >= area(truth), 2 * shared >= area(found)
        doubtful = lies_in & ~covers & ~ignored
        lies_in[doubtful] = self._touching(pairs.where(doubtful))
        covers &= area(found) <= MAX_IMAGE_SHARE * self._image_areas[self.found_image[pairs.found]]
        points_out = area(found) <= MAX_OVERSIZE * (sides(truth) + SLACK).prod(1)
        hits = pairs.where((covers | lies_in) & points_out & ~ignored)
        return self._hits(hits, excused=pairs.found[ignored & (pairs.iou >= MATCH_IOU)])

    def candidates(self, iou: float, *, any_class: bool = False) -> Pairs:
        """Return the pairs that reach an IoU, and are of one class unless `any_class`."""
        pairs = self.pairs.where(self.pairs.iou >= iou)
        if any_class:
            return pairs
        return pairs.where(self.found.labels[pairs.found] == self.truth.labels[pairs.truth])

    def assign(self, pairs: Pairs, unwanted: Marks | None = None) -> Pairs:
        """Return the pairs that COCO's greedy matching keeps.

        Args:
            pairs: Some of `self.pairs`, in their order.
            unwanted: The rows of the truth that are taken only if no other is free; by default
                the ignored ones. An ignored region can be taken any number of times.
        """
        unwanted = self.truth.ignored if unwanted is None else unwanted
        pairs = pairs.where(np.argsort(2 * pairs.found + unwanted[pairs.truth], kind="stable"))
        live, kept = np.arange(len(pairs.iou)), np.zeros(len(pairs.iou), bool)
        # In each round, a detection gets its first choice unless a better one may still want it.
        while live.size:
            found, truth = pairs.found[live], pairs.truth[live]
            is_first = np.append(True, found[1:] != found[:-1])
            best = np.full(len(unwanted), len(self.found_image))
            np.minimum.at(best, truth, found)
            shared = self.truth.ignored[truth]
            wins = is_first & (shared | (best[truth] == found))
            kept[live[wins]] = True
            gone = np.zeros(len(unwanted), bool)
            gone[truth[wins & ~shared]] = True
            served = wins[is_first][is_first.cumsum() - 1]
            live = live[~(served | gone[truth])]
        return pairs.where(kept)

    def _touching(self, pairs: Pairs) -> Marks:
        """Return whether each box touches its defect: a slanting crack's box is mostly metal."""
        annotations, touching = self.truth.annotations, np.ones(len(pairs.iou), bool)
        rows = set(pairs.truth.tolist()) if annotations else ()
        if drawn := [row for row in rows if not annotations[row].box_only]:
            import shapely

            from xrayprep_detector.measures import label_region

            regions = np.full(len(annotations), None)
            regions[drawn] = [label_region(annotations[row]) for row in drawn]
            boxes, own = shapely.box(*self.found.boxes[pairs.found].T), regions[pairs.truth]
            touching = shapely.is_missing(own) | shapely.intersects(own, boxes)
        return touching

    def _hits(self, hits: Pairs, excused: Indices) -> Hits:
        found_at = np.full(len(self.truth_image), NEVER)
        np.maximum.at(found_at, hits.truth, self.found.scores[hits.found])
        defect = np.full(len(self.found_image), -1)
        is_first = np.diff(hits.found, prepend=-1) > 0
        defect[hits.found[is_first]] = hits.truth[is_first]
        false = defect < 0
        false[excused] = False
        return Hits(found_at, defect, false)

    def _overlapping(self) -> Pairs:
        defects = np.bincount(self.truth_image, minlength=self.images)
        counts, firsts = defects[self.found_image], (defects.cumsum() - defects)[self.found_image]
        cuts = np.searchsorted(counts.cumsum(), np.arange(0, counts.sum(), _PAIRS_AT_ONCE)[1:])
        ours, theirs = self.found.boxes.T.copy(), self.truth.boxes.T.copy()
        pieces = []
        for start, end in itertools.pairwise([0, *cuts, len(counts)]):
            own = counts[start:end]
            found = np.arange(start, end).repeat(own)
            truth = np.arange(len(found)) + (firsts[start:end] - own.cumsum() + own).repeat(own)
            for near, far in ((0, 2), (1, 3)):
                meet = (ours[near, found] < theirs[far, truth]) & (
                    ours[far, found] > theirs[near, truth]
                )
                found, truth = found[meet], truth[meet]
            pieces.append((found, truth))
        found, truth = (np.concatenate(each) for each in zip(*pieces, strict=True))
        iou = box_iou(self.found.boxes[found], self.truth.boxes[truth], self.truth.ignored[truth])
        # Of defects that fit equally well, COCO takes the last.
        return Pairs(found, truth, iou).where(np.lexsort((-truth, -iou, found)))
