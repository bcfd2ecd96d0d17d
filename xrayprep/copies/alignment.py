"""Where one image lies on another, to a fraction of a pixel."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xrayprep.copies.keypoints import Points
from xrayprep.copies.symmetry import MATRICES, orient
from xrayprep.images.pixels import Pixels

_SAMPLED_SIDE = 100
_MAX_TILES = 640
_BORDER = 4
_MAX_STEPS = 8
_OVERSHOOT = 1.3  # noise that the images do not share steepens the slopes, and shortens each step
_SETTLED = 0.05  # pixels


@dataclass(frozen=True, slots=True)
class Alignment:
    """An affine map between the frames of two images.

    Attributes:
        first: Height and width of one image.
        second: Height and width of the other.
        matrix: 3x3; takes (x, y, 1) of a pixel in the first image to its place in the second.
        inverted: Whether dark in one is bright in the other.
    """

    first: tuple[int, int]
    second: tuple[int, int]
    matrix: Pixels
    inverted: bool = False

    @property
    def scale(self) -> float:
        """How many times larger things are in the second image."""
        (a, b), (c, d) = self.matrix[:2, :2].tolist()
        return math.sqrt(abs(a * d - b * c))

    @property
    def symmetry(self) -> int:
        """The flip or quarter turn that brings the second image nearest to the first."""
        return int((MATRICES * self.matrix[:2, :2].T).sum(axis=(1, 2)).argmax())

    @property
    def degrees(self) -> float:
        """The rotation that is left after that, 0 to 45."""
        (a, b), (c, d) = MATRICES[self.symmetry] @ self.matrix[:2, :2]
        return abs(math.degrees(math.atan2(c - b, a + d)))

    @property
    def overlap(self) -> float:
        """The share of the smaller frame that lies within the other, 0 to 1."""
        frames = _corners(self.first) @ self.matrix[:2].T, _corners(self.second)[:, :2]
        one, other = (frame.astype(np.float32) for frame in frames)
        shared, _ = cv2.intersectConvexConvex(one, other)
        return min(1.0, shared / (min(cv2.contourArea(one), cv2.contourArea(other)) or math.inf))

    @property
    def on_grid(self) -> bool:
        """Whether pixels land on pixels, as after a crop, flip or quarter turn."""
        return bool(self.scale == 1 and (self.matrix % 1 == 0).all())

    @property
    def _interpolation(self) -> int:
        return cv2.INTER_NEAREST if self.on_grid else cv2.INTER_LINEAR

    def reversed(self) -> Alignment:
        """Return the map from the second image to the first."""
        return Alignment(self.second, self.first, np.linalg.inv(self.matrix), self.inverted)

    def warp(self, second: Pixels) -> Pixels:
        """Return the second image, of float32, in the first one's frame; NaN outside its own."""
        flags = self._interpolation | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            second, self.matrix[:2], self.first[::-1], flags=flags, borderValue=(math.nan,)
        )

    def tiles(self, first: Pixels, second: Pixels, side: int) -> tuple[Pixels, Pixels]:
        """Return square tiles spread over the first image, and what `warp` would give for them.

        Both have shape (tiles, side, side). Their number is bounded, and so the cost.
        """
        step = max(side / 2, math.sqrt(first.size / _MAX_TILES))
        rows, columns = (
            np.linspace(0, each - side, int((each - side) / step + 1.5)).astype(int)
            for each in first.shape
        )
        own = sliding_window_view(first, (side, side))[rows[:, None], columns]
        across, down, origin = self.matrix[0] + 1j * self.matrix[1]
        corners = (origin + across * columns + down * rows[:, None]).astype(np.complex64)
        within = (across * np.arange(side) + down * np.arange(side)[:, None]).astype(np.complex64)
        xy = (corners.reshape(-1, 1) + within.ravel()).view(np.float32).reshape(corners.size, -1, 2)
        warped = cv2.remap(second, xy, None, self._interpolation, borderValue=(math.nan,))
        return own.reshape(-1, side, side), warped.reshape(-1, side, side)

    def shared_parts(self, first: Pixels, second: Pixels) -> tuple[Pixels, Pixels]:
        """Return views of what two images on one grid share, both turned as the first is."""
        turned = orient(second, self.symmetry)
        frame = _corners(self.second) @ np.linalg.inv(self.matrix).T
        left, top = np.rint(frame.min(axis=0)[:2] + 0.5).astype(int).tolist()
        one, other = first[max(0, top) :, max(0, left) :], turned[max(0, -top) :, max(0, -left) :]
        height, width = np.minimum(one.shape, other.shape)
        return one[:height, :width], other[:height, :width]

    def resized(self, first: tuple[int, int], second: tuple[int, int]) -> Alignment:
        """Return the alignment of the two images after resizing them to these shapes."""
        matrix = stretch(self.second, second) @ self.matrix @ stretch(first, self.first)
        return Alignment(first, second, matrix, self.inverted)

    def refined(self, first: Pixels, second: Pixels, *rivals: Alignment) -> Alignment:
        """Return the nearby alignment under which these versions of the two images agree best.

        They may be of any size, and must have one polarity. The steps are Lucas and Kanade's, on
        detail of even contrast, so that neither enhancement nor a few strong edges decide. They
        start from one of the `rivals` if that fits better.
        """
        target, moving = _local_contrast(first), _local_contrast(second)
        # At the second image's border, the first may have an edge to its fill.
        moving[:_BORDER] = moving[-_BORDER:] = moving[:, :_BORDER] = moving[:, -_BORDER:] = math.nan
        step = max(1, round(math.sqrt(first.size) / _SAMPLED_SIDE))
        grid = np.s_[: first.shape[0] : step, : first.shape[1] : step]
        y, x = np.mgrid[grid].reshape(2, -1)
        dx, dy = (
            cv2.Sobel(target, -1, *order, ksize=1)[grid].ravel() / 2 for order in ((1, 0), (0, 1))
        )
        slopes = np.stack([dx * x, dx * y, dx, dy * x, dy * y, dy])

        def residual(each: Alignment) -> Pixels:
            sampled = replace(each, first=target[grid].shape, matrix=each.matrix * (step, step, 1))
            return np.asarray(sampled.warp(moving) - target[grid]).ravel()

        starts = [each.resized(first.shape, second.shape) for each in (self, *rivals)]
        small = min(starts, key=lambda each: np.fmin(abs(residual(each)), 2).mean())
        change = np.zeros((3, 3))
        for _ in range(_MAX_STEPS):
            error = residual(small)
            outside = np.isnan(error)
            error[outside] = 0
            weighted = slopes * (~outside / (1 + error**2))
            change[:2] = np.linalg.lstsq(weighted @ slopes.T, weighted @ error)[0].reshape(2, 3)
            moved = abs(_corners(small.first) @ change.T).max()
            if moved > min(first.shape) / 4:
                break
            small = replace(small, matrix=small.matrix @ (np.eye(3) - _OVERSHOOT * change))
            if moved < _SETTLED:
                break
        return small.resized(self.first, self.second)

    def snapped(self, tolerance: float) -> Alignment:
        """Return the alignment on the pixel grid within `tolerance` pixels, or else this one."""
        corners = _corners(self.first)
        exact = np.eye(3)
        exact[:2, :2] = MATRICES[self.symmetry].T
        exact[:, 2] += np.rint((self.matrix - exact) @ corners.mean(axis=0))
        near = abs(corners @ (self.matrix - exact).T).max() < tolerance
        return replace(self, matrix=exact) if near else self


def similarity(source: Points, target: Points, *, mirrored: bool) -> Pixels:
    """Return the matrix of the resizing, rotation and shift that best takes source to target."""
    source = source.conj() if mirrored else source
    centred = source - source.mean()
    factor = complex(np.vdot(centred, target - target.mean()) / np.vdot(centred, centred))
    down = -1j * factor if mirrored else 1j * factor
    columns = np.array([factor, down, target.mean() - factor * source.mean()])
    return np.array([columns.real, columns.imag, (0, 0, 1)])


def stretch(shape: tuple[int, int], to: tuple[int, int]) -> Pixels:
    """Return the matrix of `cv2.resize`, which keeps the frame's outer edges."""
    y, x = to[0] / shape[0], to[1] / shape[1]
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def _local_contrast(pixels: Pixels) -> Pixels:
    """Return the fine detail of a float32 image, divided by its own strength around."""
    smooth = cv2.GaussianBlur(pixels, (5, 5), 0)
    band = smooth - cv2.blur(smooth, (7, 7))
    activity = cv2.blur(np.abs(band), (9, 9))
    return np.asarray(band / (activity + 0.05 * cv2.mean(activity)[0] + 1e-20))


def _corners(shape: tuple[int, int]) -> Pixels:
    bottom, right = shape[0] - 0.5, shape[1] - 0.5
    return np.array([[-0.5, -0.5, 1], [right, -0.5, 1], [right, bottom, 1], [-0.5, bottom, 1]])
