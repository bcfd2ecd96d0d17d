"""A flat panel's offset, gain and bad pixels, found from dark and flat fields.

With the mean dark field D and the mean flat field F, a frame I becomes
(I - D) / (F - D) * median(F - D). The classes of bad pixels follow ASTM E2597.
"""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.images.pixels import Pixels, cast_like, fill_smoothly

Mask = NDArray[np.bool_]

_NEIGHBOURHOOD = 21
_LEAST_RESPONSE, _MOST_RESPONSE = 0.6, 1.3
"""Of the neighbourhood's median."""
_DEAD = 0.1
"""Of the panel's median. It finds dead areas, in which the neighbourhood is dead too."""
_NOISY = 6
_MOST_BAD = 0.2
"""The share of bad pixels past which the frames cannot be a panel's calibration."""
_MOST_BELOW_DARK = 0.98
"""Noise alone puts half of an unexposed frame there."""
_AROUND = np.array([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx])


@dataclass(frozen=True)
class PanelMaps:
    """What corrects one panel's frames.

    Attributes:
        offset: Subtracted first.
        gain: Multiplies the rest.
        pedestal: Added last. It keeps values in range where the dose lowers them.
        bad: The pixels that are replaced.
        bad_rows: The rows among them.
        bad_columns: The columns among them.
    """

    offset: Pixels
    gain: Pixels
    pedestal: float
    bad: Mask
    bad_rows: tuple[int, ...]
    bad_columns: tuple[int, ...]

    def apply(self, frame: Pixels) -> Pixels:
        """Return a corrected grey frame of the same type, or raise `ValueError` if none is left."""
        values = frame - self.offset
        values *= self.gain
        values += self.pedestal
        if np.mean(values[::7, ::7] < 0) > _MOST_BELOW_DARK:
            raise ValueError("it is darker than the dark field; is --dark right, and still needed?")
        return cast_like(_repair(values, self.bad), frame.dtype)


def panel_maps(
    dark: Pixels | None, flat: Pixels | None, noise: Pixels | None, *, may_fall: bool
) -> PanelMaps:
    """Return a panel's maps, from at least one of its mean fields.

    Args:
        dark: The mean dark field.
        flat: The mean flat field.
        noise: Each pixel's deviation over the dark frames, if there are enough to tell.
        may_fall: The files say that a higher dose may give a lower value.

    Raises:
        ValueError: The fields cannot be a panel's.
    """
    if dark is None:
        assert flat is not None
        if may_fall:
            raise ValueError("these frames are stored as negatives, so --flat needs --dark too")
        dark = np.zeros_like(flat)
    bad, lit = ~np.isfinite(dark), np.ones(dark.shape, np.bool_)
    gain, falls = np.ones_like(dark), may_fall
    if noise is not None and np.nanmedian(noise) > 0:
        bad |= noise > _NOISY * np.nanmedian(noise)
    if flat is not None:
        response = np.nan_to_num(flat - dark, posinf=0, neginf=0)
        typical = float(np.median(response))
        falls = typical < 0
        if typical == 0 or (falls and not may_fall):
            raise ValueError("the flat field is no brighter than the dark field; are they swapped?")
        response /= typical
        local = _local_median(response)
        lit = local > _DEAD
        bad |= (response < np.maximum(_LEAST_RESPONSE * local, _DEAD)) | (
            response > _MOST_RESPONSE * local
        )
        np.divide(1, response, out=gain, where=~bad)
    failing = bad & lit
    if (share := failing.sum() / max(lit.sum(), 1)) > _MOST_BAD:
        raise ValueError(f"{share:.0%} of the pixels would be bad; is the flat field an open beam?")
    # A line that mostly fails is not trusted in the rest of it.
    rows, columns = (np.flatnonzero(2 * failing.sum(axis) > lit.sum(axis)) for axis in (1, 0))
    bad[rows] = bad[:, columns] = True
    pedestal = float(np.nanmedian(dark)) if falls else 0.0
    return PanelMaps(dark, gain, pedestal, bad, tuple(rows.tolist()), tuple(columns.tolist()))


def _local_median(response: Pixels) -> Pixels:
    """OpenCV's wide median takes only bytes, so this one is exact to 1% of the typical response."""
    reach = _NEIGHBOURHOOD // 2
    # Repeating the edge would let a dead first row outvote its neighbours.
    percent = np.pad(cast_like(100 * response, np.dtype(np.uint8)), reach, mode="reflect")
    median = cv2.medianBlur(percent, _NEIGHBOURHOOD)[reach:-reach, reach:-reach]
    return np.asarray(median / np.float32(100))


def _repair(values: Pixels, bad: Mask) -> Pixels:
    """Give each bad pixel the median of its good neighbours, or with none, a smooth fill."""
    places = np.flatnonzero(bad)
    if not places.size:
        return values
    values.flat[places] = np.nan
    enclosed = cv2.erode(bad.view(np.uint8), np.ones((3, 3), np.uint8)).take(places) > 0
    rows, columns = np.divmod(places[~enclosed], bad.shape[1])
    framed = np.pad(values, 1, constant_values=np.nan)
    around = framed[rows[:, None] + 1 + _AROUND[:, 0], columns[:, None] + 1 + _AROUND[:, 1]]
    values[rows, columns] = np.nanmedian(around, axis=1)
    return fill_smoothly(values, ~np.isfinite(values)) if enclosed.any() else values
