"""Where a planted defect may go in a real radiograph, and how strong it must be to show there."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.images.pixels import Pixels, cast_like
from xrayprep.simulation.backdrop import Levels, full_scale, levels_of, overview, roughness, to_unit
from xrayprep.simulation.fields import Field, blur
from xrayprep.simulation.habits import Habits
from xrayprep.simulation.outlines import OUTLINE_LEVEL, Points

_PLACE_TRIES = 8
# The background of a defect is judged on cells of which this many make its radius.
_CELLS_PER_RADIUS = 4.0
# The faintest defect is this many deviations of that background's band-passed noise, which is
# about Rose's limit; this share of the rise across its radius; and this many grey steps.
_OVER_NOISE = 4.5
_OVER_SLOPE = 0.22
_LEAST_STEPS = 1.5
# Most are up to this many times the faintest, and a share are anything beyond that.
_PLAIN = 4.0
_GLARING_SHARE = 0.12
# Grey levels are taken to be proportional to the intensity, from this share of the range below
# black. A defect changes that intensity by at most the second share.
_PEDESTAL = 0.25
_MOST_CHANGE = 0.7
# Without a surround, black lies this share of the range below the thickest metal.
_BELOW_THICKEST = 0.08
# A place with less than this share of the image's roughness was not exposed: it is padding.
_GRAINLESS = 0.05
_ROW = np.ones((1, 6), np.uint8)


class Canvas:
    """A copy of an image, with the places in it that are metal and those that are taken.

    Attributes:
        pixels: The copy, with the defects so far.
        metal_area: The pixels that show metal.
    """

    def __init__(
        self,
        pixels: Pixels,
        boxes: NDArray[np.floating],
        habits: Habits,
        rng: np.random.Generator,
        contrast_to_noise: tuple[float, float] | None,
    ) -> None:
        self._full_scale = full_scale(pixels)
        self.pixels = pixels.copy()
        self._taken = np.zeros(pixels.shape, bool)
        for left, top, right, bottom in np.reshape(boxes, (-1, 4)).clip(0).tolist():
            self._taken[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] = True
        self._habits, self._rng, self._contrast_to_noise = habits, rng, contrast_to_noise
        cells, self._stride = overview(pixels)
        # Whatever is clearly darker than something else is behind metal. A window that shows
        # nothing brighter is judged by the dataset's images; likewise at the dark end.
        own = levels_of(cells)
        usual = habits.levels or own
        top_end = own if own.bright > usual.bright else usual
        black = min(own.dark, usual.dark)
        if not habits.surround:
            black -= _BELOW_THICKEST * (top_end.bright - black)
        self._levels = Levels(black, top_end.bright, top_end.clipped)
        low, high = self._metal = self._levels.metal(negative=habits.negative)
        sites = np.flatnonzero((cells > low) & (cells < high))
        self._sites = sites[cells.flat[sites].argsort(kind="stable")]
        self._greys = cells.flat[self._sites]
        self._columns = cells.shape[1]
        self.metal_area = pixels.size * len(sites) / cells.size
        self._least_noise = _GRAINLESS * roughness(pixels, self._stride)
        if pixels.itemsize > 1 and pixels.dtype.kind != "f":
            # Most of the image may be padding, whose only grain is that of rounding.
            self._least_noise = max(self._least_noise, 0.5 / self._full_scale)

    def place(
        self, depth: Field, box: Points, *, dark: bool, beside: Points | None = None
    ) -> tuple[int, int] | None:
        """Cast a shadow at the first of a few places that suits it, and return its corner there.

        Args:
            depth: The shadow, with a peak of 1.
            box: Its label's box, in its own pixels.
            dark: Whether it darkens the image.
            beside: A box next to which it is to go.
        """
        height, width = depth.shape
        rows, columns = self.pixels.shape
        if height > rows or width > columns:
            return None
        x0, y0, x1, y1 = box.tolist()
        x0, y0 = math.floor(min(x0, 0)), math.floor(min(y0, 0))
        x1, y1 = math.ceil(max(x1, width)), math.ceil(max(y1, height))
        for x, y in self._centres(beside, max(x1 - x0, y1 - y0)):
            left, top = math.floor(x - width / 2), math.floor(y - height / 2)
            # Pushing it inside would heap defects up along the border.
            if not (0 <= left <= columns - width and 0 <= top <= rows - height):
                continue
            claim = self._taken[max(top + y0, 0) : top + y1, max(left + x0, 0) : left + x1]
            if not claim.any() and self._cast(depth, left, top, dark=dark):
                # Only the shadow is taken, so the loose boxes of a cluster may overlap.
                self._taken[top : top + height, left : left + width] = True
                return left, top
        return None

    def _centres(self, beside: Points | None, side: int) -> Iterator[tuple[float, float]]:
        for way, share, across, down in self._rng.random((_PLACE_TRIES, 4)).tolist():
            if beside is not None:
                reach = (max(beside[2:] - beside[:2]) + side) * (0.4 + 0.4 * share)
                x, y = (beside[:2] + beside[2:]) / 2
                yield x + reach * math.cos(way * math.tau), y + reach * math.sin(way * math.tau)
                continue
            at = int(share * len(self._sites))
            if way < 0.4:
                # Evenly by grey level, which favours edges and the thinnest and thickest metal.
                grey = self._greys[0] + share * (self._greys[-1] - self._greys[0])
                at = min(int(self._greys.searchsorted(grey)), len(self._sites) - 1)
                alike = int(self._greys.searchsorted(self._greys[at], side="right")) - at
                at += int(way / 0.4 * alike)
            row, column = divmod(int(self._sites[at]), self._columns)
            yield (column + across) * self._stride, (row + down) * self._stride

    def _cast(self, depth: Field, left: int, top: int, *, dark: bool) -> bool:
        """Add a shadow to the image, if it lies on metal and there is room for it to show."""
        height, width = depth.shape
        pad = 5 + min(height, width) // 4
        x, y = min(pad, left), min(pad, top)
        around = to_unit(self.pixels[top - y : top + height + pad, left - x : left + width + pad])
        here = slice(y, y + height), slice(x, x + width)
        smooth = blur(around, 1.2)
        covered = (depth >= OUTLINE_LEVEL).view(np.uint8)
        level = cv2.mean(smooth[here], covered)[0]
        darkest, brightest, _, _ = cv2.minMaxLoc(smooth[here], covered)
        (low, high), black, white = self._metal, self._levels.dark, self._levels.bright
        # Its rim may come closer to the air than its middle, and far closer to the surround.
        rim = 1 / 3 if self._habits.negative else 3
        if not low < level < high or darkest <= (low + rim * black) / (1 + rim):
            return False
        if brightest >= (rim * high + white) / (1 + rim):
            return False
        grain = np.abs(around - smooth)
        noise = 1.25 * cv2.mean(grain[here], covered)[0]
        if min(noise, 1.25 * cv2.mean(grain)[0]) <= self._least_noise or _has_lettering(around):
            return False

        # No cavity lets more through than no metal at all.
        zero = black - _PEDESTAL * (white - black)
        lowest = black if self._habits.surround else max(black, 0)
        room = min(_MOST_CHANGE * (level - zero), level - lowest if dark else white - level)
        contrast = self._contrast(around, depth, room)
        if not 0 < contrast <= room:
            return False
        # Each pixel changes in proportion to its intensity, as the attenuation law has it.
        old = around[here]
        new = old + (smooth[here] - zero) * depth * (contrast / (level - zero) * (1 - 2 * dark))
        change = (np.minimum(np.maximum(new, np.minimum(old, black)), np.maximum(old, white))) - old
        change *= self._full_scale
        target = self.pixels[top : top + height, left : left + width]
        if target.dtype.kind != "f":
            # Rounding at random leaves no contour lines in a smooth image.
            change = np.floor(change + self._rng.random(change.shape, np.float32) * 0.999)
        target[:] = cast_like(target + change, target.dtype)
        return True

    def _contrast(self, around: Field, depth: Field, room: float) -> float:
        """Draw a defect's peak. It is above ``room`` if this place will not do."""
        sort, share = self._rng.random(2).tolist()
        if self._contrast_to_noise:
            faint, plain = self._contrast_to_noise
            noise = max(_pixel_noise(around), 0.3 * self._habits.step)
            return float(noise * faint * (plain / faint) ** share)
        noise, slope = _masking(around, depth)
        noise = max(noise, _LEAST_STEPS * self._habits.step)
        faintest = math.hypot(noise, slope)
        if not 0 < faintest < room:
            return math.inf
        # Where the part itself calls for a strong defect, a multiple of that would be glaring.
        plain = min(math.hypot(_PLAIN * noise, math.sqrt(_PLAIN) * slope), room)
        low, high = (plain, room) if sort < _GLARING_SHARE else (faintest, plain)
        return min(float(low * (high / low) ** share), room)


def _has_lettering(patch: Field) -> bool:
    """Whether a patch has steps as sharp as burnt-in text has. What the beam draws is blurred."""
    # Along rows only: the two fields of a video frame differ sharply where the part moved.
    jumps = np.abs(patch[:, 1:] - patch[:, :-1])
    some = jumps[:: 1 + jumps.size // 1024]
    noisy = some[some > 0]
    if not noisy.size:
        return False
    large = jumps > 10 * _median(noisy)
    if not large.any():
        return False
    swing = cv2.morphologyEx(patch, cv2.MORPH_GRADIENT, _ROW)[:, 1:]
    return bool((large & (jumps > 0.7 * swing)).any())


def _masking(around: Field, depth: Field) -> tuple[float, float]:
    """Return the peaks at which a shadow just shows above the noise, and on the slope."""
    # Volume over the length of the rim: the width of a line, or the radius of a spot, roughly.
    volume = cv2.sumElems(depth)[0]
    rim = cv2.norm(depth[1:], depth[:-1], cv2.NORM_L1) if len(depth) > 1 else 0.0
    rim += cv2.norm(depth[:, 1:], depth[:, :-1], cv2.NORM_L1) if depth.shape[1] > 1 else 0.0
    radius = 4.2 * volume / max(rim, 1.0)
    zoom = max(1.0, radius / _CELLS_PER_RADIUS)
    size = max(4, round(around.shape[1] / zoom)), max(4, round(around.shape[0] / zoom))
    small = np.asarray(cv2.resize(around, size, interpolation=cv2.INTER_AREA), np.float32)
    fine, coarse = blur(small, 0.8), blur(small, 1.6)
    rise = np.abs(cv2.Sobel(coarse, -1, 1, 0)) + np.abs(cv2.Sobel(coarse, -1, 0, 1))
    slope = cv2.mean(rise[size[1] // 4 : -(size[1] // 4), size[0] // 4 : -(size[0] // 4)])[0] / 10
    # A second band-pass takes out the part's curvature, which hides less than noise does.
    band = fine - coarse
    noise = 1.5 * _deviation(band - blur(band, 1.6))
    # The eye follows a line or a sponge over its whole length, so each piece may be fainter;
    # and it gains less from a broad shadow than averaging would.
    pieces = max(1.0, volume / (0.6 * math.pi * radius**2))
    gain = pieces**0.15 * min(1.0, radius / _CELLS_PER_RADIUS) ** 0.7 / zoom**0.3
    return _OVER_NOISE * noise / gain, _OVER_SLOPE * slope * radius / zoom**1.3


def _pixel_noise(patch: Field) -> float:
    """Return the deviation of a pixel's noise, from the flatter half of a patch."""
    smooth = blur(patch, 1.5)
    rise = blur(np.abs(cv2.Sobel(smooth, -1, 1, 0)) + np.abs(cv2.Sobel(smooth, -1, 0, 1)), 2)
    # The second pass takes out what edges left. Both take a little of the noise.
    grain = patch - smooth
    return _deviation((grain - blur(grain, 1.5))[rise <= _median(rise.ravel())]) / 0.9


def _deviation(residue: Field) -> float:
    """Return the deviation of noise about 0, which a few edges do not change."""
    return 1.48 * _median(np.abs(residue).ravel())


def _median(values: Field) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
