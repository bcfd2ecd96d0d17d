"""The page that shows each suspect twice: with its labels, and as the model sees it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xrayprep.dataset import BoxXYWH, Dataset, Sample, annotate, make_shape
from xrayprep.findings import Finding
from xrayprep.formats import in_split
from xrayprep.images import Pixels
from xrayprep.loading import sample_pixels
from xrayprep.reporting import Preview, close_up, template
from xrayprep.store import RunOptions
from xrayprep_detector.reviewing.result import Review, Suspect

MOST_SHOWN = 300


class CloseUp(NamedTuple):
    """A picture, and SVG paths in it: the suspect label, the other labels, the model's box."""

    preview: Preview
    label: str
    others: str
    predicted: str


def close_ups_of(
    suspects: Sequence[Suspect], dataset: Dataset, run: RunOptions, findings: list[Finding]
) -> list[CloseUp | None]:
    """Return the pictures of the first suspects; None and a finding for an unreadable image."""
    samples, shown = {each.path: each for each in dataset}, suspects[:MOST_SHOWN]
    by_image: dict[Path, list[Suspect]] = defaultdict(list)
    for each in shown:
        by_image[each.path].append(each)

    def close_ups(sample: Sample) -> dict[Suspect, CloseUp]:
        pixels = sample_pixels(sample, dataset.encoding)
        return {each: _close_up(each, sample, pixels) for each in by_image[sample.path]}

    wanted = [samples[path] for path in by_image]
    made = run.runner_for(wanted).map("page", close_ups, wanted)
    pictures = {k: v for each in made if not isinstance(each, Finding) for k, v in each.items()}
    findings += [each for each in made if isinstance(each, Finding)]
    return [pictures.get(each) for each in shown]


def review_page(review: Review, dataset: Dataset, pictures: Sequence[CloseUp | None]) -> bytes:
    """Return one self-contained HTML file, given `close_ups_of` its suspects."""
    samples, shown = {each.path: each for each in dataset}, review.suspects[:MOST_SHOWN]
    names = [in_split(samples[each.path]) for each in shown]
    page = template("review.html", "xrayprep_detector").render(
        review=review,
        shown=list(zip(shown, names, pictures, strict=True)),
        kinds=Counter(each.kind for each in review.suspects),
        doubted=len({each.path for each in review.suspects}),
    )
    return page.encode(errors="replace")


def _close_up(suspect: Suspect, sample: Sample, pixels: Pixels) -> CloseUp:
    seen = [suspect.predicted.bbox] if suspect.predicted else []
    both = np.array([suspect.bbox, *seen])
    around = (*both[:, :2].min(0), *(both[:, :2] + both[:, 2:]).max(0) + 0.01)
    preview = close_up(pixels, annotate("", [make_shape("rectangle", around)]))
    x, y = preview.corner

    def path(boxes: list[BoxXYWH]) -> str:
        return "".join(
            f"M{left - x:.1f},{top - y:.1f}h{width:.1f}v{height:.1f}h{-width:.1f}Z"
            for left, top, width, height in boxes
            if -width < left - x < preview.width and -height < top - y < preview.height
        )

    own = [suspect.bbox] if suspect.label else []
    others = [each.xywh for each in sample.defects if each.xywh not in own]
    return CloseUp(preview, path(own), path(others), path(seen))
