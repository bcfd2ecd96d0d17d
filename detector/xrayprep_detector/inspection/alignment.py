"""Finding how a part is shifted and turned against a reference picture.

Both images are reduced and band-passed, which leaves the part's edges and drops the dose, the
noise and the defects. Every turn and shift is tried on a coarse grid, since a wheel fits nearly as
well one spoke further on. The best places are refined by ECC (Evangelidis and Psarakis, 2008).
All that fit are returned: a bare rim can slide along itself, and then no single answer is true.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from xrayprep.images import Pixels

Plane: TypeAlias = NDArray[np.float32]
Matrix: TypeAlias = NDArray[np.float64]
"""3×3, on continuous x, y coordinates."""

_FINE, _COARSE = 160, 48
"""The side of a square with as many pixels as each level has."""
_KEPT = 512
_DARK = 0.25
"""Of the range of levels: what lies beyond a round field is darker."""
_MAX_SHIFT = 0.2
"""Of each side of the image."""
_TURN_STEP = 3.0
_MAX_STARTS = 48
_START_MARGIN = 0.15
_LEAST_START = 0.5
_SLIDES = 1, *range(2, 360, 2)
"""Fine pixels along a rim, up to half a turn."""
_SLACK = 0.2, 25
"""Fine pixels by which a fit may be off: at least, and for each unit of misfit."""
_APART = 0.08
"""Of the image's side: two starts that move no corner further than this are one."""
_MAX_MISFIT = 0.1
_MAX_LOCAL_MISFIT = 0.6
"""In any square of `_LOCAL_SIDE` fine pixels. An edge that only one image has gives about 1."""
_LOCAL_SIDE = 20
_ODD = 0.45, 4
"""The local misfit from which two parts differ: at least, and for each unit of its median.

Real castings that have moved in the beam differ by nearly as much."""
_STOP = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 2e-5)


class Fit(NamedTuple):
    """One position of the part.

    Attributes:
        matrix: From the reference picture's pixels to the image's.
        misfit: 1 less the correlation of their edges.
        slack: The image's pixels by which it may be off.
        odd: Squares of the image, as corners, in which one of the two has an edge of its own.
    """

    matrix: Matrix
    misfit: float
    slack: float = 0
    odd: NDArray[np.float64] = np.empty((0, 4))

    def apply(self, region: BaseGeometry) -> BaseGeometry:
        """Return where a region of the reference picture lies in the image."""
        return shapely.transform(region, lambda xy: xy @ self.matrix[:2, :2].T + self.matrix[:2, 2])


def as_good(fit: Fit, best: Fit) -> bool:
    """Return whether noise could be all that makes one fit worse than the best."""
    return fit.misfit <= 2 * best.misfit + 0.006


class _Level(NamedTuple):
    """An image's edges at one scale, and the pixels at which they can be trusted."""

    edges: Plane
    valid: NDArray[np.uint8]


class Template:
    """A reference picture, ready to be looked for.

    Args:
        pixels: The grey picture.
        fixed: What belongs to the machine and does not move with the part; it is left out.
    """

    def __init__(self, pixels: Pixels, fixed: BaseGeometry) -> None:
        self.size = pixels.shape[1], pixels.shape[0]
        self._pixels = _reduced(pixels, _shape(pixels, 1, _KEPT))
        self._fixed = fixed.union(_beyond_field(self._pixels, self.size))
        self._prepared: dict[tuple[tuple[int, int], float], _Search] = {}

    @property
    def blank(self) -> bool:
        """Whether it has no edge to go by."""
        shape = _shape(self._pixels, 1, _FINE)
        fine, _ = _levels(_reduced(self._pixels, shape), self._moving(shape))
        return not fine.edges.any()

    def _moving(self, shape: tuple[int, int]) -> NDArray[np.uint8]:
        xs, ys = ((np.arange(n) + 0.5) * side / n for n, side in zip(shape, self.size, strict=True))
        shapely.prepare(self._fixed)
        return np.asarray(~shapely.contains_xy(self._fixed, xs[None], ys[:, None]), np.uint8)

    def search(self, shape: tuple[int, int], max_turn: float) -> _Search:
        """Return the search for it among images that are reduced to this width and height."""
        if (key := (shape, max_turn)) not in self._prepared:
            picture = _reduced(self._pixels, shape)
            self._prepared[key] = _Search(picture, self._moving(shape), max_turn)
        return self._prepared[key]


def best_fits(
    templates: Sequence[Template], pixels: Pixels, aspect: float, max_turn: float
) -> list[list[Fit]]:
    """Return, for each template, the positions in which an image fits it.

    Args:
        templates: One for each view. It may be the image's size or a scaled copy's.
        pixels: The grey image.
        aspect: A pixel's height over its width, since a turn is rigid only on square ones.
        max_turn: The most degrees either way.
    """
    height, width = pixels.shape
    shape = _shape(pixels, aspect, _FINE)
    image, fits = _reduced(pixels, shape), []
    for template in templates:
        own_width, own_height = template.size
        alike = math.isclose(own_width / own_height, width / height, rel_tol=0.01)
        found = template.search(shape, max_turn).fits(image) if alike else []
        before = np.diag([shape[0] / own_width, shape[1] / own_height, 1])
        after = np.diag([width / shape[0], height / shape[1], 1])
        scale = np.tile(after.diagonal()[:2], 2)
        fits.append(
            [
                Fit(
                    after @ fit.matrix @ before,
                    fit.misfit,
                    fit.slack * scale.max(),
                    fit.odd * scale,
                )
                for fit in found
            ]
        )
    return fits


class _Search:
    """One template at one size, with the spectra of its turned copies."""

    def __init__(self, picture: Plane, moving: NDArray[np.uint8], max_turn: float) -> None:
        self._moving, self._max_turn = moving, max_turn
        self._fine, self._coarse = _levels(picture, moving)
        self._scale = np.diag([*np.divide(picture.shape, self._coarse.edges.shape)[::-1], 1])
        # Noise resists any motion, and the coarse level has less of it.
        self._slide = self._enlarged(_freest_motion(self._coarse, _COARSE / _FINE))
        height, width = self._coarse.edges.shape
        self._reach = math.ceil(_MAX_SHIFT * height), math.ceil(_MAX_SHIFT * width)
        self._padded = tuple(
            cv2.getOptimalDFTSize(side + reach)
            for side, reach in zip((height, width), self._reach, strict=True)
        )
        # The ends of a long film move far in a small turn.
        steps = math.ceil(180 / _TURN_STEP * max(height, width) / _COARSE)
        angles = np.arange(-steps, steps) * 180 / steps
        self._near = abs(angles) <= max_turn + 90 / steps
        self._turns = np.array([_turn(angle, width / 2, height / 2) for angle in angles])
        edges, valid = self._coarse
        turned = [
            [_moved(plane, turn) for plane in (edges, edges**2, valid.astype(np.float32))]
            for turn in self._turns
        ]
        self._spectra = np.conj(np.fft.rfft2(np.array(turned), self._padded))

    def fits(self, image: Plane) -> list[Fit]:
        """Return the positions in which a reduced image fits, in its pixels, the best first."""
        levels = _levels(image, self._moving)
        fits = [each for each in self._among(self._near, *levels) if self._allowed(each)]
        if not fits:
            return []
        # Only a valve hole may tell that a wheel is a spoke further on, and it costs little fit.
        if not (self._near.all() or as_good(fits[0], Fit(np.eye(3), 0))):
            far = self._among(~self._near, *levels)
            if far and not as_good(fits[0], far[0]):
                return []
        fits = sorted([*fits, *self._slid(fits[0], levels[0])], key=lambda each: each.misfit)
        return [each for each in fits if as_good(each, fits[0])]

    def _slid(self, best: Fit, image: _Level) -> Iterator[Fit]:
        """Yield the positions to which the part slides, either way, and fits as well."""
        # Noise chose the best of them, so it may lie at one end of all that are allowed.
        furthest = max(_MAX_SHIFT, self._shift(best))
        for motion in (self._slide, np.linalg.inv(self._slide)):
            for steps in _SLIDES:
                fit = self._rated(best.matrix @ np.linalg.matrix_power(motion, steps), image)
                if not (fit and self._allowed(fit) and as_good(fit, best)):
                    break
                yield fit._replace(slack=max(fit.slack, 1))  # It reaches halfway to the next.
                if self._shift(fit) > furthest:
                    break

    def _shift(self, fit: Fit) -> float:
        """Return how far a fit moves the picture's centre, as a share of that side."""
        size = np.array(self._fine.edges.shape[::-1])
        return float(abs((fit.matrix[:2] @ (*size / 2, 1)) / size - 0.5).max())

    def _enlarged(self, coarse: Matrix) -> Matrix:
        return np.asarray(self._scale @ coarse @ np.linalg.inv(self._scale))

    def _allowed(self, fit: Fit) -> bool:
        angle = math.degrees(math.atan2(fit.matrix[1, 0], fit.matrix[0, 0]))
        return abs(angle) <= self._max_turn + 1

    def _among(self, turns: NDArray[np.bool_], fine: _Level, coarse: _Level) -> list[Fit]:
        """Return the fits that start from some of the turns, the best first."""
        refined = (_refined(self._coarse, coarse, start) for start in self._starts(turns, coarse))
        rough = sorted((each for each in refined if each), key=lambda each: each.misfit)
        starts: list[Matrix] = []
        for matrix, misfit, *_ in rough:
            start = self._enlarged(matrix)
            known = any(_distance(start, each, fine.edges.shape) < 2 for each in starts)
            if not known and misfit <= min(2 * _MAX_MISFIT, 3 * rough[0].misfit + 0.02):
                starts.append(start)
        refined = (_refined(self._fine, fine, start) for start in starts)
        fits = (self._rated(each.matrix, fine) for each in refined if each)
        return sorted((each for each in fits if each), key=lambda each: each.misfit)

    def _starts(self, turns: NDArray[np.bool_], image: _Level) -> Iterator[Matrix]:
        """Yield the best turns and whole-pixel shifts, by their correlation where both overlap."""
        planes = np.array([image.edges, image.valid, image.edges**2], np.float32)
        sums = np.fft.irfft2(
            self._spectra[turns] * np.fft.rfft2(planes, self._padded), self._padded
        )
        downs, rights = (np.arange(-reach, reach + 1) for reach in self._reach)
        shared, theirs, ours = sums[:, :, downs[:, None], rights].swapaxes(0, 1)
        scores = shared / np.sqrt((theirs * ours).clip(min=1))
        (good,) = np.nonzero(scores.ravel() >= max(scores.max() - _START_MARGIN, _LEAST_START))
        turn, down, right = np.unravel_index(good[np.argsort(-scores.flat[good])], scores.shape)
        starts = self._turns[turns][turn]
        starts[:, :2, 2] += np.column_stack([rights[right], downs[down]])
        for _ in range(_MAX_STARTS):
            if len(starts):
                yield starts[0]
                starts = starts[_distance(starts, starts[0], image.edges.shape) > _APART * _COARSE]

    def _rated(self, matrix: Matrix, image: _Level) -> Fit | None:
        """Return a position's fit if it is good all over: one hole hardly lowers the mean."""
        edges, valid = _moved_back(image, matrix)
        both = self._fine.valid * valid
        if both.sum() < self._fine.valid.sum() / 2:
            return None
        ours, theirs = edges * both, self._fine.edges * both
        misfit = 1 - np.sum(ours * theirs) / math.sqrt(np.sum(ours**2) * np.sum(theirs**2) or 1)
        mean = functools.partial(cv2.blur, ksize=(_LOCAL_SIDE, _LOCAL_SIDE))
        energy = mean(ours**2 + theirs**2)
        local = mean((ours - theirs) ** 2) / (energy + energy.mean() / 2 + 1e-12)
        if misfit > _MAX_MISFIT or local.max() > _MAX_LOCAL_MISFIT:
            return None
        usual = np.median(local[::4, ::4][energy[::4, ::4] >= energy.mean() / 2])
        peaks = (local > _ODD[0] + _ODD[1] * usual) & (local == cv2.dilate(local, np.ones((9, 9))))
        centres = np.argwhere(peaks)[:, ::-1] @ matrix[:2, :2].T + matrix[:2, 2]
        odd = np.hstack([centres - _LOCAL_SIDE / 2, centres + _LOCAL_SIDE / 2])
        return Fit(matrix, float(misfit), _SLACK[0] + _SLACK[1] * float(misfit), odd)


def _freest_motion(level: _Level, step: float) -> Matrix:
    """Return the motion of about `step` pixels that changes an image least, as along a rim."""
    height, width = level.edges.shape
    radius, (down, across) = math.hypot(width, height) / 2, np.gradient(level.edges)
    x, y = (np.arange(width) + 0.5 - width / 2), (np.c_[:height] + 0.5 - height / 2)
    inner = cv2.erode(level.valid, np.ones((3, 3))) > 0
    changes = np.array([across, down, (y * across - x * down) / radius])[:, inner]
    *shift, turn = step * np.linalg.eigh(changes @ changes.T).eigenvectors[:, 0]
    motion = _turn(math.degrees(turn / radius), width / 2, height / 2)
    motion[:2, 2] += shift
    return motion


def _beyond_field(picture: Plane, size: tuple[int, int]) -> BaseGeometry:
    """Return the dark surround of an image intensifier's round field, whose edge stays put."""
    height, width = picture.shape
    radii = np.hypot(np.arange(width) + 0.5 - width / 2, np.c_[:height] + 0.5 - height / 2)
    low, high = np.percentile(picture, (1, 99))
    lit = radii[picture > low + _DARK * (high - low)]
    radius = max(float(np.percentile(lit, 99.7)) if lit.size else 0, min(height, width) / 2)
    if radius > 0.96 * radii.max():
        return shapely.Polygon()
    # The field is seldom quite in the middle.
    field = shapely.Point(np.divide(size, 2)).buffer(0.94 * radius * size[0] / width)
    return shapely.box(0, 0, *size).difference(field)


def _shape(pixels: Pixels, aspect: float, side: int) -> tuple[int, int]:
    """Return a width and height with square pixels, and about as many as a square of `side`."""
    stretch = math.sqrt(pixels.shape[1] / (pixels.shape[0] * aspect))
    return max(round(side * stretch), 32), max(round(side / stretch), 32)


def _reduced(pixels: Pixels, shape: tuple[int, int]) -> Plane:
    # Halving is much quicker than OpenCV's general average.
    plane = pixels if pixels.dtype in (np.uint8, np.uint16) else _finite(pixels)
    while plane.shape[1] >= 4 * shape[0] and plane.shape[0] >= 4 * shape[1]:
        plane = cv2.resize(
            plane, (plane.shape[1] // 2, plane.shape[0] // 2), interpolation=cv2.INTER_LINEAR
        )
    return np.asarray(cv2.resize(plane.astype(np.float32), shape, interpolation=cv2.INTER_AREA))


def _finite(pixels: Pixels) -> Plane:
    return np.nan_to_num(pixels.astype(np.float32), nan=0, posinf=0, neginf=0)


def _levels(image: Plane, moving: NDArray[np.uint8]) -> tuple[_Level, _Level]:
    """Return a reduced image's fine and coarse edges."""
    low, high = np.percentile(image[moving > 0] if moving.any() else image, (1, 99))
    # The root lifts the thick, dark metal, whose edges are as telling as those against the air.
    span = high - low if high - low > 1e-5 * abs(high) else math.inf
    levels = np.sqrt(((image - low) / span).clip(0, 1) + 0.05).astype(np.float32)
    shape = tuple(round(side * _COARSE / _FINE) for side in image.shape[::-1])
    mask = moving.astype(np.float32)
    small, small_mask = (
        np.asarray(cv2.resize(each, shape, interpolation=cv2.INTER_AREA), np.float32)
        for each in (levels, mask)
    )
    return _edges(levels, mask, 1.0, 3.0), _edges(small, small_mask, 0.7, 2.0)


def _edges(levels: Plane, moving: Plane, narrow: float, wide: float) -> _Level:
    """Band-pass an image, and even out strong and faint edges so that none rules alone."""
    mask = (moving > 0.99).astype(np.float32)

    def smooth(plane: Plane, sigma: float) -> Plane:
        total, weight = (
            cv2.GaussianBlur(each, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT)
            for each in (plane * mask, mask)
        )
        return np.asarray(total / weight.clip(min=1e-3))

    band = smooth(levels, narrow) - smooth(levels, wide)
    band[abs(band) < 1e-5] = 0
    # Near a border the wide blur is one-sided, and makes an edge of any slope.
    reach = 2 * round(wide) + 1
    valid = cv2.erode(mask, np.ones((reach, reach)), borderType=cv2.BORDER_CONSTANT, borderValue=0)
    energy = smooth(band**2, wide)
    edges = band * valid / np.sqrt(energy + np.mean(band**2 * valid) + 1e-12)
    return _Level(edges.astype(np.float32), valid.astype(np.uint8))


def _refined(template: _Level, image: _Level, start: Matrix) -> Fit | None:
    # OpenCV reads the angle off its sine, and so cannot start from a turn of over 90 degrees.
    edges, valid = _moved_back(image, start)
    try:
        correlation, warp = cv2.findTransformECCWithMask(
            template.edges, edges, template.valid, valid,
            np.eye(2, 3, dtype=np.float32), cv2.MOTION_EUCLIDEAN, _STOP, 1,
        )  # fmt: skip
    except cv2.error:  # It did not converge.
        return None
    matrix = np.vstack([warp, (0, 0, 1)]).astype(np.float64)
    matrix[:2, 2] += 0.5 - matrix[:2, :2].sum(1) / 2
    return Fit(start @ matrix, 1 - correlation)


def _moved_back(image: _Level, matrix: Matrix) -> _Level:
    """Return an image in the reference picture's pixels."""
    back = np.asarray(np.linalg.inv(matrix), np.float64)
    valid = _moved(image.valid.astype(np.float32), back) > 0.99
    return _Level(_moved(image.edges, back), valid.astype(np.uint8))


def _moved(plane: Plane, matrix: Matrix) -> Plane:
    # Pixel centres are whole numbers to OpenCV.
    warp = matrix[:2].copy()
    warp[:, 2] += warp[:, :2].sum(1) / 2 - 0.5
    return np.asarray(cv2.warpAffine(plane, warp, plane.shape[::-1]), np.float32)


def _turn(degrees: float, x: float, y: float) -> Matrix:
    return np.vstack([cv2.getRotationMatrix2D((x, y), degrees, 1), (0, 0, 1)])


def _distance(first: Matrix, second: Matrix, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return how far apart two transforms put a corner of an image, at most."""
    height, width = shape
    corners = np.array([[0, width, width, 0], [0, 0, height, height], [1, 1, 1, 1]])
    return np.asarray(np.linalg.norm((first - second) @ corners, axis=-2).max(-1))
