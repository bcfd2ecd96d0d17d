"""What only a run of frames shows: drift, what is left of the last frame, a frozen camera."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.dataset import digest_of
from xrayprep.images import Pixels
from xrayprep_detector.checkpoints.appearance import DRIFT_FRAMES, DRIFTING
from xrayprep_detector.checkpoints.flaws import percentiles, sample_patches
from xrayprep_detector.inspection.record import ImageEntry

_WORDS = {
    "level": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "noise": ("smoother", "noisier"),
    "sharpness": ("less sharp", "sharper"),
}
_RECOVERED = 0.7
"""The share of its limit under which a drift has ended, so that the report does not flicker."""

_FRAMES_KEPT = 4
"""Several detectors may take turns."""
_COLUMNS = 96
_LEAST_LIVE = 0.25
_LEAST_ROWS = 0.01

_FINEST = np.array([1, -2, 1], np.float32)
_LEAST_PATCHES = 12
_GHOST = 0.15
"""The share of one frame in the next, beyond that of any other, from which it is a ghost."""
_COPY = 0.9

_STAMPED = 0.1
"""The share of the rows, at the top and at the bottom, in which a camera may write."""
_PARTS_KEPT = 8
"""Several lines may take turns. A stored picture that is replayed much later is no fault."""
_FROZEN = "the camera may be frozen"


class Drift:
    """How the latest good frames differ from the training frames. Any thread may add one.

    Attributes:
        report: A sentence for each measure that has drifted.
    """

    def __init__(self) -> None:
        self.report: tuple[str, ...] = ()
        self._latest: deque[NDArray[np.float64]] = deque(maxlen=DRIFT_FRAMES)
        self._drifted = np.zeros(len(DRIFTING), bool)
        self._lock = threading.Lock()

    def add(self, offsets: NDArray[np.float64], limits: NDArray[np.float64]) -> None:
        """Take a frame's `Reference.offsets`, with that reference's `drift_limits`."""
        with self._lock:
            self._latest.append(np.array([offsets, limits]))
            if len(self._latest) < DRIFT_FRAMES:
                return
            means, limits = np.mean(self._latest, 0)
            self._drifted = abs(means) > limits * np.where(self._drifted, _RECOVERED, 1)
            self.report = tuple(
                f"the latest frames are {abs(2 ** means[at] - 1):.0%} "
                f"{_WORDS[DRIFTING[at]][int(means[at] > 0)]} than the training frames"
                for at in np.flatnonzero(self._drifted)
            )


class RecentFrames:
    """A few columns of the latest good frames.

    A buffer that was filled only in part may show no seam, if the last part lay in the same
    fixture. But noise never repeats, so its old rows are known by being exactly the same.
    """

    def __init__(self) -> None:
        self._frames: deque[Pixels] = deque(maxlen=_FRAMES_KEPT)

    def add(self, pixels: Pixels) -> None:
        """Remember a frame."""
        self._frames.append(_columns(pixels).copy())

    def is_partly_old(self, pixels: Pixels) -> bool:
        """Return whether some of a frame's rows are those of a recent one, and others are new."""
        own = np.ascontiguousarray(_columns(pixels))
        # Borders, captions and burnt-out areas are the same in every frame.
        live = (own[1:, 1:] != own[1:, :-1]) & (own[1:, 1:] != own[:-1, 1:])
        counts = live.sum(1)
        noisy, least = counts > _LEAST_LIVE * own.shape[1], max(2, _LEAST_ROWS * len(own))
        for other in tuple(self._frames):
            if other.shape == own.shape:
                changed = ((own != other)[1:, 1:] & live).sum(1)
                # A copy with a defect drawn into it has old rows, but none that is mostly new.
                old, new = noisy & (changed == 0), noisy & (2 * changed > counts)
                if min(old.sum(), new.sum()) >= least:
                    return True
        return False


class RecentGrain:
    """The noise in some patches of the latest frames, good or not. Any thread may add one.

    A detector that lags leaves a share of one frame in the next, noise and all. So it shows even if
    the last part lay in the same fixture. A detector's fixed pattern is in all its frames alike.
    """

    def __init__(self) -> None:
        self._frames: deque[_Grain] = deque(maxlen=2 * _FRAMES_KEPT)

    def add(self, pixels: Pixels) -> bool:
        """Remember a frame, and return whether it has the ghost of a recent one."""
        own = _grain(pixels)
        shares = [_share(each, own) for each in tuple(self._frames) if each.shape == own.shape]
        others = [each for each in shares if each < _COPY]
        if len(others) == len(shares):
            self._frames.appendleft(own)
        if len(others) < 2:
            return False
        # Of detectors that take turns, this one must have been seen twice.
        latest, (*_, second, most) = others[: len(others) // 2], sorted(others)
        return most in latest and most - max(second, 0) > _GHOST


class _Grain(NamedTuple):
    shape: tuple[int, ...]
    patches: NDArray[np.float32]
    energy: NDArray[np.float32]


def _grain(pixels: Pixels) -> _Grain:
    """Return the finest detail of some patches, in which a part's own shape has least share."""
    patches = sample_patches(pixels)
    fine = cv2.sepFilter2D(patches.reshape(-1, patches.shape[2]), -1, _FINEST, _FINEST)
    inner = np.asarray(fine, np.float32).reshape(patches.shape)[:, 1:-1, 1:-1]
    flat = inner.reshape(len(patches), -1)
    return _Grain(pixels.shape, flat, np.einsum("ij,ij->i", flat, flat))


def _share(earlier: _Grain, later: _Grain) -> float:
    """Return how much of one frame is in another: the lower quartile of the patches' slopes."""
    live = np.flatnonzero((earlier.energy > 0) & (later.energy > 0))
    if len(live) < _LEAST_PATCHES:
        return 0
    shares = np.einsum("ij,ij->i", earlier.patches, later.patches)[live] / earlier.energy[live]
    # A darker copy of a picture has no noise of its own.
    if percentiles(shares**2 * earlier.energy[live] / later.energy[live], 25)[0] > _COPY:
        return 1
    # Where the beam saturates the detector, its fixed pattern is all the noise there is.
    return percentiles(shares, 25)[0]


def picture_hash(pixels: Pixels) -> str:
    """Return a hash of a frame's middle rows and, after a hyphen, one of the others."""
    lines = pixels[:: max(1, len(pixels) // 16)]
    noisy = np.count_nonzero(lines[:, 1:] != lines[:, :-1]) > _LEAST_LIVE * lines.size
    # Without noise, two exposures may well be the same in the middle.
    edge = int(_STAMPED * len(pixels)) if noisy else 0
    rest = np.concatenate([pixels[:edge], pixels[len(pixels) - edge :]])
    middle = pixels[edge : len(pixels) - edge]
    return "-".join(digest_of(each.tobytes())[:16] for each in (middle, rest))


def exposure_of(picture: str) -> str:
    """Return what a `picture_hash` keeps when a camera stamps another time into the frame."""
    return picture.partition("-")[0]


class _FirstUse(NamedTuple):
    part: str
    path: str
    name_reused: bool


class RecentPictures:
    """Whose the latest pictures were. Noise never repeats, so two parts never give the same one.

    A picture may come again for the same part, unless its file has held other pictures before:
    that name then tells nothing about the part.

    Args:
        views: The number of a part's views.
        earlier: The last images that were answered before a restart.
    """

    def __init__(self, views: int, earlier: Iterable[ImageEntry] = ()) -> None:
        self._most = _PARTS_KEPT * views
        self._pictures: dict[str, _FirstUse] = {}
        for each in earlier:
            if each.pixels:
                self.add(each.pixels, each.part, each.path)
                first = self._pictures[exposure := exposure_of(each.pixels)]
                # The freeze may have begun before the first of these.
                if first.part == each.part and any(_FROZEN in text for text in each.reasons):
                    self._pictures[exposure] = first._replace(name_reused=True)

    def add(self, pixels: str, part: str, path: str) -> str | None:
        """Remember a picture by its hash, and return a doubt if it may be another part's."""
        first = self._pictures.pop(exposure := exposure_of(pixels), None)
        reused = any((each.part, each.path) == (part, path) for each in self._pictures.values())
        self._pictures[exposure] = first or _FirstUse(part, path, reused)
        if len(self._pictures) > self._most:
            del self._pictures[next(iter(self._pictures))]
        if first and (first.part != part or first.name_reused):
            return f"{_FROZEN}: the same picture already came for {first.part}"
        return None


def _columns(pixels: Pixels) -> Pixels:
    return pixels[:, :: max(1, pixels.shape[1] // _COLUMNS)]
