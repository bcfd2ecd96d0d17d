"""Telling an operator why a frame is not one that the model can judge."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xrayprep.images import Pixels
from xrayprep_detector.checkpoints.appearance import Appearance, Reference, measure
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.flaws import floats
from xrayprep_detector.inference.images import LoadedImage

_EMPTY = "it is empty, nothing but noise: the tube was off, or no part was in the beam"
_TUBE_OFF = "it is dark, nothing but noise: the tube was off"
UNWRITTEN = "it is partly written: lines are missing, repeated or from another frame"
GHOST = "it has a ghost of an earlier frame: the detector lags"
_SHEARED = "it is sheared: its rows were read with a wrong length"
_BURNT = "it is overexposed: too much of it is burnt out"
_DARK = "it is dark or underexposed"
_SCALE = "it is of another scale than the training frames"
_BLURRED = "it is blurred, or more enlarged than the training frames"
_STREAKS = "it is streaked: the part moved, or lines are shifted"
_CAUSES = (
    ({"long_side low", "long_side high", "short_side low", "short_side high"}, _SCALE),
    ({"level low"}, _DARK),
    ({"burnt high"}, _BURNT),
    ({"repeated high", "seam high", "stuck high"}, UNWRITTEN),
    ({"black high"}, _DARK),
    ({"level high"}, "it is overexposed: brighter than the training frames"),
    ({"contrast low"}, "it is empty or fogged: it has too little contrast"),
    ({"noise high"}, "it is noisier than the training frames, as if underexposed"),
    ({"noise low", "sharpness low", "fine low"}, _BLURRED),
    ({"fine high", "sharpness high"}, f"{_SCALE}, or sharpened"),
    ({"floor low"}, "something dense is in the beam, such as a fixture or a shutter"),
    ({"white low", "edge low", "crisp low"}, "it is blurred or smeared: the part may have moved"),
    ({"patchy low"}, "some of it is blurred, covered or filled in"),
    (
        {f"{name} {side}" for name in ("tilt", "slant", "comb") for side in ("low", "high")},
        _STREAKS,
    ),
)
"""Measures out of range, and what they mean. A fault moves many, so the most telling come first."""

_MOST_NOISE = -3
_LEAST_STRUCTURE = -5
_MOST_BURNT = 0.6
_MOST_UNWRITTEN = 0.02
_COLUMNS = 96
_LEAST_STUCK = 5
"""Rows. Enlarging a frame repeats each a few times."""
_NOISY = 0.15
"""The share of a row's pixels at which its slope must turn. Much of it may be burnt out."""
_REACHES = 24
_SMOOTH = 0.45


class Comparison(NamedTuple):
    """A frame's appearance, and the training frames that it is to be like."""

    frame: Appearance
    reference: Reference


def compare(image: LoadedImage, training: TrainingInfo) -> Comparison | None:
    """Return a frame beside the best evidence that the model has, if it has any."""
    if training.raw_frames and not (image.enhanced and training.enhanced_frames):
        return Comparison(image.prepared.raw or measure(image.pixels), training.raw_frames)
    if training.enhanced_frames:
        return Comparison(image.prepared.appearance(), training.enhanced_frames)
    return None


def why_spoilt(
    image: LoadedImage, training: TrainingInfo, comparison: Comparison | None
) -> str | None:
    """Return what is wrong with a frame, given what `compare` made of it."""
    fault = None if image.enhanced or training.raw_frames else _plainly_spoilt(image.pixels)
    return fault or misread(image.pixels) or (_unlike(*comparison) if comparison else None)


def misread(pixels: Pixels) -> str | None:
    """Return a fault in how a frame's rows were read out. It takes no training frame to see one."""
    if _has_stuck_rows(pixels):
        return UNWRITTEN
    return _SHEARED if _is_sheared(pixels) else None


def _has_stuck_rows(pixels: Pixels) -> bool:
    """Return whether a row is repeated, noise and all. At either end, that may be padding."""
    columns = pixels[:, :: max(1, pixels.shape[1] // _COLUMNS)]
    changes = np.flatnonzero((columns[1:] != columns[:-1]).any(1))
    long = np.diff(changes) >= max(_LEAST_STUCK, len(pixels) // 100)
    steps = np.sign(np.diff(floats(pixels[changes[1:][long]])))
    return bool(((steps[:, 1:] != steps[:, :-1]).sum(1) > _NOISY * pixels.shape[1]).any())


def _is_sheared(pixels: Pixels) -> bool:
    """Return whether the picture runs out at the end of each row, and on in the next.

    Only the rows in which the picture changes at the frame's edge can tell. A weld that runs right
    across, or a symmetric part, is the same at both edges too, but does not go on changing there.
    """
    reach = max(3, pixels.shape[1] // _REACHES)
    if min(pixels.shape) < 8 * reach:
        return False
    before, end = floats(pixels[:-1, [-1 - reach, -1]].T)
    start, after = floats(pixels[1:, [0, reach]].T)
    down = end - np.roll(end, reach)
    rows = np.argpartition(-abs(down), count := len(end) // 4)[:count]
    jump, *changes = (
        abs(each[rows]).mean()
        for each in (start - end, end - before, after - start, after - before, down)
    )
    return bool(jump < _SMOOTH * min(changes))


def _unlike(frame: Appearance, reference: Reference) -> str | None:
    if reference.fits(frame):
        return None
    outside = reference.outside(frame)
    if _only_noise(frame):
        return _TUBE_OFF if "level low" in outside else _EMPTY
    if reference.is_inverted(frame):
        return "it looks inverted: dark where the training frames are bright"
    other = "it looks like none of the training frames: another part, view or exposure"
    return next((cause for signs, cause in _CAUSES if signs & outside), other)


def _plainly_spoilt(pixels: Pixels) -> str | None:
    """Return a fault that shows without any training frame to compare with."""
    frame = measure(pixels)
    if _only_noise(frame):
        return _EMPTY
    # A frame that was padded or collimated is blank at both ends.
    lines = max(1, round(_MOST_UNWRITTEN * len(pixels)))
    if pixels[:lines].any() != pixels[-lines:].any():
        return UNWRITTEN
    full = pixels.dtype.kind != "f" and pixels.max() == np.iinfo(pixels.dtype).max
    return _BURNT if full and frame.burnt > _MOST_BURNT else None


def _only_noise(frame: Appearance) -> bool:
    return frame.noise > _MOST_NOISE and frame.coarse < _LEAST_STRUCTURE
