"""Measuring an image's own noise, by octave and by grey level."""

import functools

import cv2
import numpy as np

from xrayprep.enhancement.pyramid import Plane, lattice

_GREY_BANDS = 12
_SAMPLES = 2048
_LEAST_BAND_SAMPLES = 128
_LEAST_NOISE = 1e-7
# A normal variable's mean magnitude, over the mean of the smaller half of its magnitudes.
_MEAN_OVER_LOWER_HALF = 2.46
_FINE_REACH = 2
# A speck stands out by both this many times the noise and this share of the range.
_SPECK_NOISE = 12
_SPECK_SHARE = 0.05


def without_specks(plane: Plane, noise: float, white: float) -> Plane:
    """Return a plane whose dead and hot pixels are replaced by the median around them.

    The coarser octaves would spread one into a disc that looks like a pore.
    """
    limit = max(_SPECK_NOISE * noise, _SPECK_SHARE * white)
    # A speck differs that much from a neighbour too, which is quicker to rule out.
    neighbours = (plane[1:], plane[:-1]), (plane[:, 1:], plane[:, :-1])
    if all(cv2.norm(*pair, cv2.NORM_INF) <= limit for pair in neighbours):
        return plane
    median = cv2.medianBlur(plane, 3)
    return cv2.copyTo(plane, (cv2.absdiff(plane, median) <= limit).view(np.uint8), median)


def octave_noise(octave: Plane, grey: Plane) -> Plane:
    """Return the mean magnitude of an octave's noise at each of 256 grey levels.

    Args:
        octave: One level of a Laplacian pyramid.
        grey: The image as uint8, at that size or reduced.
    """
    rows, columns = lattice(octave.shape, _SAMPLES)
    step = -(-octave.shape[0] // grey.shape[0]), -(-octave.shape[1] // grey.shape[1])
    return _noise(grey[rows // step[0], columns // step[1]], octave[rows, columns], np.arange(256))


def fine_samples(image: Plane) -> Plane:
    """Return five rows: pixels from all over an image, and their neighbours on four sides."""
    samples: Plane = image[_crosses(image.shape)]
    return samples


def fine_noise(samples: Plane, levels: Plane) -> Plane:
    """Return the mean magnitude of the pixels' noise at some grey levels, from `fine_samples`."""
    around = samples[1:].mean(0)
    return _noise(around, samples[0] - around, levels)


@functools.lru_cache(maxsize=8)
def _crosses(shape: tuple[int, ...]) -> tuple[Plane, Plane]:
    rows, columns = lattice(shape, _SAMPLES)
    down, across = _FINE_REACH * np.array([[0, 0, 0, -1, 1], [0, -1, 1, 0, 0]])[..., None]
    return (rows + down).clip(0, shape[0] - 1), (columns + across).clip(0, shape[1] - 1)


def _noise(grey: Plane, detail: Plane, levels: Plane) -> Plane:
    """Sort samples of detail into bands of grey with equal counts, and interpolate their noise.

    The larger half of each band is left out, since it holds the edges and the defects. So is
    flat padding or saturation, which would pass for very quiet metal.
    """
    live = np.abs(detail) > _LEAST_NOISE
    grey, detail = (grey[live], detail[live]) if live.any() else (grey, detail)
    bands = min(max(1, grey.size // _LEAST_BAND_SAMPLES), _GREY_BANDS)
    count, spare = divmod(grey.size, bands)
    order = np.argsort(grey, kind="stable")[spare // 2 :][: bands * count].reshape(bands, count)
    lower_half = np.sort(np.abs(detail[order]))[:, : (count + 1) // 2]
    magnitude = _MEAN_OVER_LOWER_HALF * lower_half.mean(1) + _LEAST_NOISE
    noise: Plane = np.interp(levels, grey[order].mean(1), magnitude)
    return noise
