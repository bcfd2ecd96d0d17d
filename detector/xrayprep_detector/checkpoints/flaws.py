"""Measures that one kind of fault moves far, and that a part's own shape hardly moves.

Most rest on the noise. A detector's noise has the same grain in every good frame, so whatever
smears, shifts or pastes over the pixels shows in it, even where the part has no edge.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.images import Pixels

FAINTEST = 1e-4
"""The share of a frame's contrast below which differences count as none."""

_PATCH = 32
_PATCHES = 6
"""Along each side."""
_COLUMNS = 64
_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)
_WIDE = 3
_ROUNDING = 0.2
_EDGES, _SECTORS = 300, 6
_LEAST_EDGES = 0.07
"""The share of the edges that a direction needs. With fewer, it may have only soft ones."""


class Flaws(NamedTuple):
    """All but `stuck` are base-2 logarithms.

    Attributes:
        tilt: The noise along rows, over that along columns.
        slant: Likewise, along the noisier diagonal, over that along the other.
        white: The noise between neighbours, over that a few pixels apart, in the worst direction.
        patchy: The noise of the smoothest patch, over the usual, allowing for their levels.
        edge: The sharpness of the strongest edges, in the worst direction.
        comb: That along rows, over that along columns.
        floor: The level of the darkest areas, over that of the brightest.
        stuck: The share of rows that are the same as the last.
        crisp: The steepness of the sharpest strong edges, over their mean slope, in the worst
            direction that has any. A part that moves smears its edges, but not the noise.
    """

    tilt: float
    slant: float
    white: float
    patchy: float
    edge: float
    comb: float
    floor: float
    stuck: float
    crisp: float = 0


def measure_flaws(pixels: Pixels, reduced: NDArray[np.float32], span: float) -> Flaws:
    """Return a frame's measures.

    Args:
        pixels: A grey frame, 8 pixels or more each way.
        reduced: The same, a few hundred pixels across.
        span: The range of its levels.
    """
    patches = sample_patches(pixels)
    # Clipped areas have no noise.
    exposed = ((patches == patches.max()) | (patches == patches.min())).mean((1, 2)) < 0.2
    patches = patches[exposed] if exposed.any() else patches
    near, far = (_strength(patches, apart, span, edges=False) for apart in (1, _WIDE))
    # Noise under one level is rounded away, in some patches altogether.
    rounding = 0 if pixels.dtype.kind == "f" else _ROUNDING / span
    noise = np.log2(2 ** near.mean(0) + rounding)
    # Photon noise grows with the root of the level.
    own = noise - np.log2(np.maximum(patches.mean((1, 2)), span * FAINTEST)) / 2

    small = np.asarray(cv2.GaussianBlur(reduced, (5, 5), 0.7), np.float32)
    steep, broad = (_strength(small[None], apart, span, edges=True)[:, 0] for apart in (1, _WIDE))
    edges = steep - broad
    darkest, brightest = percentiles(small[::3, ::3], 1, 99)

    columns = pixels[:, :: max(1, pixels.shape[1] // _COLUMNS)]
    return Flaws(
        float(np.median(near[0] - near[1])),
        abs(float(np.median(near[2] - near[3]))),
        float(np.median(near - far, 1).min()),
        float(own.min() - np.median(own)),
        float(edges.min()),
        float(edges[0] - edges[1]),
        math.log2(max(darkest, 0) / (abs(brightest) or 1) + 0.01),
        float((columns[1:] == columns[:-1]).all(1).mean()),
        _crispness(pixels, reduced),
    )


def _crispness(pixels: Pixels, reduced: NDArray[np.float32]) -> float:
    """Find edges in a small copy, and measure them on lines across them at full resolution."""
    coarse = cv2.pyrDown(cv2.pyrDown(reduced))
    across, down = (cv2.Sobel(coarse, -1, *order)[2:-2, 2:-2] for order in ((1, 0), (0, 1)))
    slopes = (across + 1j * down).ravel()
    if not (count := slopes.size // 10):
        return 0
    strongest = np.sort(np.argpartition(abs(slopes), -count)[-count:])[:: count // _EDGES + 1]
    angles, scale = np.angle(slopes[strongest]), len(pixels) / len(coarse)
    along = np.arange(-2 * scale, 2 * scale + 0.1, max(1, scale / 8))[:, None]
    rows, columns = (np.array(np.divmod(strongest, across.shape[1])) + 2) * scale
    ys = np.rint(rows + along * np.sin(angles)).astype(int).clip(0, len(pixels) - 1)
    xs = np.rint(columns + along * np.cos(angles)).astype(int).clip(0, pixels.shape[1] - 1)
    lines = floats(pixels[ys, xs])
    shares = (lines[_WIDE:] - lines[:-_WIDE]).max(0) / np.maximum(np.ptp(lines, axis=0), 1e-30)
    sectors = (angles / math.pi * _SECTORS // 1) % _SECTORS
    groups = (shares[sectors == each] for each in range(_SECTORS))
    sharpest = [
        percentiles(each, 90)[0] for each in groups if len(each) > _LEAST_EDGES * len(angles)
    ]
    return math.log2(max(1, min(sharpest) * len(along) / _WIDE))


def sample_patches(pixels: Pixels) -> NDArray[np.float32]:
    """Return some small squares from all over a frame, (N, H, W)."""
    corners = itertools.product(*map(_starts, pixels.shape))
    return floats(np.array([pixels[y : y + _PATCH, x : x + _PATCH] for y, x in corners]))


def floats(pixels: Pixels) -> NDArray[np.float32]:
    """Return a copy in which the median stands for what is not finite."""
    values = np.array(pixels, np.float32, order="C")
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values[~finite] = np.median(values[finite]) if finite.any() else 0
    return values


def percentiles(values: NDArray[np.float32], *percents: float) -> list[float]:
    """Return the values at these ranks. NumPy's own function takes several times as long."""
    ranks = [round((values.size - 1) * each / 100) for each in percents]
    ordered = np.partition(values, ranks[0], None) if len(ranks) == 1 else np.sort(values, None)
    return [float(ordered[rank]) for rank in ranks]


def _starts(side: int) -> list[int]:
    count = min(_PATCHES, max(1, side // _PATCH))
    return [round(at * max(0, side - _PATCH) / max(1, count - 1)) for at in range(count)]


def _strength(
    patches: NDArray[np.float32], apart: int, span: float, *, edges: bool
) -> NDArray[np.float64]:
    """Return the second differences by direction and patch: the largest, or else the usual."""
    _, height, width = patches.shape
    # Every other row and column is enough to find the edges.
    stride = 2 if edges else 1

    def moved(down: int, right: int) -> NDArray[np.float32]:
        rows = slice(_WIDE + down, height - _WIDE + down, stride)
        return patches[:, rows, _WIDE + right : width - _WIDE + right : stride]

    twice = 2 * moved(0, 0)
    steps = ((down * apart, right * apart) for down, right in _DIRECTIONS)
    sizes = np.stack([abs(moved(y, x) + moved(-y, -x) - twice) for y, x in steps])
    sizes = sizes.reshape(len(_DIRECTIONS), len(patches), -1)
    count = int(sizes.shape[2] * (0.99 if edges else 0.75))
    sizes.partition(count)
    found = sizes[..., count] if edges else sizes[..., : count or 1].mean(2)
    return np.asarray(np.log2(found.astype(np.float64) / span + FAINTEST))
