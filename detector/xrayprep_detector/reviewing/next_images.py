"""Choosing what to label next: images that the model is unsure of, unlike any that has labels.

Each choice is the image whose uncertainty, times its distance from all that are labelled or
already chosen, is greatest. So a second view like the first falls behind, however unsure it is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xrayprep import enhancement
from xrayprep.dataset import Sample
from xrayprep.findings import Finding
from xrayprep.geometry import scale_image
from xrayprep.loading import sample_pixels
from xrayprep.store import RunOptions
from xrayprep_detector.boxes import Detections

_SIDE = 16
_MOST_LABELLED = 4000
"""Labelled images to compare with; more would take long and change little."""
_BLOCK = 1024
_SURE = 0.2
"""What a new kind of image is worth if the model has no doubt about it, beside 1 for doubt."""
_SAME = 0.01
"""The distance of an image from itself, saved again."""


def uncertainty(found: Detections | None, threshold: float) -> float:
    """Return 0 if no detection is near the threshold, and more for each that is, up to 1."""
    if found is None:
        return 0.0
    scores, threshold = found.scores.clip(1e-6, 1 - 1e-6), min(max(threshold, 0.01), 0.99)
    margins = np.log(scores / (1 - scores)) - np.log(threshold / (1 - threshold))
    return float(1 - np.prod(1 - np.exp(-2 * margins**2) / 2))


def choose_next(
    unlabelled: Sequence[Sample],
    uncertainties: Sequence[float],
    labelled: Sequence[Sample],
    count: int,
    encoding: str | None,
    run: RunOptions,
    findings: list[Finding],
) -> list[Sample]:
    """Return up to `count` of the unlabelled images, the most useful first."""
    if not (unlabelled and count):
        return []
    known = labelled[:: -(-len(labelled) // _MOST_LABELLED) or 1]
    recipe = next((each.header.recipe for each in known), None)
    describe = functools.partial(_appearance, recipe=recipe, encoding=encoding)
    every = [*unlabelled, *known]
    looks = run.runner_for(every).map("compare", describe, every)
    findings += [each for each in looks[: len(unlabelled)] if isinstance(each, Finding)]
    read = [at for at, each in enumerate(looks) if not isinstance(each, Finding)]
    pool = [at for at in read if at < len(unlabelled)]
    vectors = np.array([looks[at] for at in read]).reshape(-1, _SIDE**2)
    worth = _SURE + np.array(uncertainties)[pool]
    chosen = farthest_first(vectors[: len(pool)], worth, vectors[len(pool) :], count)
    return [unlabelled[pool[at]] for at in chosen]


def farthest_first(
    pool: NDArray[Any], worth: NDArray[Any], known: NDArray[Any], count: int
) -> list[int]:
    """Return rows of `pool`, each with the most worth times distance from those before it."""
    distances = np.full(len(pool), 2.0)
    for start in range(0, len(pool) if len(known) else 0, _BLOCK):
        distances[start : start + _BLOCK] = _distances(pool[start : start + _BLOCK], known).min(1)
    chosen: list[int] = []
    while len(chosen) < count and (distances > _SAME).any():
        chosen.append(int(np.argmax(worth * distances * (distances > _SAME))))
        distances = np.minimum(distances, _distances(pool, pool[chosen[-1:]])[:, 0])
    return chosen


def _distances(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Return the root mean square difference between each pair of rows."""
    squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    return np.asarray(np.sqrt(squares.clip(min=0) / first.shape[1]))


def _appearance(
    sample: Sample, recipe: dict[str, Any] | None, encoding: str | None
) -> NDArray[np.float64]:
    """Return an image as a few standardised grey values, enhanced as the labelled ones are."""
    pixels = sample_pixels(sample, encoding)
    if recipe and not sample.header.recipe:
        pixels = enhancement.enhance_image(pixels, enhancement.stored_recipe(recipe))
    finite = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    small = scale_image(finite, (_SIDE, _SIDE)).ravel().astype(np.float64)
    return np.asarray((small - small.mean()) / (small.std() or 1))
