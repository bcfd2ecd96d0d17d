"""What the pixels in and around a box look like, as a few numbers.

A model misses some plain defects, and then says the same of their labels as of one on bare metal.
These numbers tell the two apart. They are not judged here, only compared with the other labels'.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset import Sample
from xrayprep.findings import Finding
from xrayprep.geometry import Boxes, scale_image
from xrayprep.images import Pixels
from xrayprep.loading import sample_pixels
from xrayprep.parallel import Runner
from xrayprep_detector.reviewing.logistic import Floats
from xrayprep_detector.reviewing.mistakes import Labels

TRAITS = 9

_SIDE = 20
"""A patch shows a box in the middle half of its side."""
_BOX, _CORE, _BEFORE, _AFTER = slice(5, 15), slice(7, 13), slice(2, 5), slice(15, 18)
_Y, _X = np.mgrid[-1 : 1 : _SIDE * 1j, -1 : 1 : _SIDE * 1j]
_INSIDE = np.maximum(abs(_X), abs(_Y)) < 0.5
_SMOOTH = np.stack([np.ones_like(_X), _X, _Y, _X * _Y], -1)
_FIT = np.linalg.pinv(_SMOOTH[~_INSIDE]).T
"""From the pixels around the box to the terms of the smooth surface that fits them."""
_SAMPLED_SIDE = 256


def patch_traits(
    labels: Labels,
    samples: Sequence[Sample],
    encoding: str | None,
    runner: Runner,
    findings: list[Finding],
) -> Floats:
    """Return a row for each label, decoding each image once; zeros and a finding if that fails."""
    order = np.argsort(labels.images, kind="stable")
    images, starts = np.unique(labels.images[order], return_index=True)
    rows = dict(zip((samples[at].path for at in images), np.split(order, starts[1:]), strict=True))

    def measure(sample: Sample) -> Floats:
        return traits_of(sample_pixels(sample, encoding), labels.boxes[rows[sample.path]])

    traits = np.zeros((len(order), TRAITS))
    measured = runner.each("look", measure, [samples[at] for at in images])
    for own, each in zip(rows.values(), measured, strict=True):
        if isinstance(each, Finding):
            findings.append(each)
        else:
            traits[own] = each
    return traits


def traits_of(pixels: Pixels, boxes: Boxes) -> Floats:
    """Return the traits of some boxes. None depends on the image's range of values."""
    step = max(1, min(pixels.shape) // _SAMPLED_SIDE)
    whole = _finite(pixels[::step, ::step]).astype(np.float64)
    patches = np.array([_patch(pixels, box) for box in boxes.tolist()])
    patches = (patches - whole.mean()) / (whole.std() or 1)
    left = patches - np.inner(patches[:, ~_INSIDE] @ _FIT, _SMOOTH)
    around, within = (np.sqrt((left[:, at] ** 2).mean(1)) + 1e-3 for at in (~_INSIDE, _INSIDE))
    core = left[:, _CORE, _CORE].mean((1, 2))
    strips = (_CORE, _BEFORE), (_CORE, _AFTER), (_BEFORE, _CORE), (_AFTER, _CORE)
    steps = core - np.array([left[:, ys, xs].mean((1, 2)) for ys, xs in strips])
    # An edge of the part differs from one side, and a defect from all four.
    spot = steps.min(0).clip(min=0) + steps.max(0).clip(max=0)
    grain = abs(np.diff(left, 2, axis=1))[:, :, 1:-1] + abs(np.diff(left, 2, axis=2))[:, 1:-1]
    fine, coarse = (grain[:, at[1:-1, 1:-1]].mean(1) + 1e-3 for at in (_INSIDE, ~_INSIDE))
    weights = left**2 + 1e-12
    weights /= weights.sum((1, 2), keepdims=True)
    off_centre = np.hypot((weights * _X).sum((1, 2)), (weights * _Y).sum((1, 2)))
    return np.column_stack(
        [
            np.arcsinh(core / around),
            np.arcsinh(spot / coarse),
            np.log(within / around),
            np.log(within),
            np.log(fine / coarse),
            np.log(fine),
            off_centre,
            weights[:, _CORE, _CORE].sum((1, 2)) / weights[:, _BOX, _BOX].sum((1, 2)),
            patches[:, _INSIDE].mean(1),
        ]
    )


def _patch(pixels: Pixels, box: Sequence[float]) -> Pixels:
    """Return a box with half its size around it; beyond the image, its edge is repeated."""
    left, top, right, bottom = box
    for axis, (near, far) in enumerate(((top, bottom), (left, right))):
        margin = max(far - near, 1) / 2
        start, end, step = (
            round(near - margin),
            math.ceil(far + margin),
            max(1, int(margin / _SIDE)),
        )
        pixels = pixels.take(np.arange(start, end, step), axis, mode="clip")
    return scale_image(_finite(pixels), (_SIDE, _SIDE))


def _finite(pixels: Pixels) -> NDArray[np.float32]:
    values = pixels.astype(np.float32)
    return np.nan_to_num(values, posinf=0, neginf=0) if pixels.dtype.kind == "f" else values
