"""Seeded pictures and edits for the tests of `xrayprep.copies`."""

import cv2
import numpy as np

from xrayprep.copies import find_copies, fingerprint


def casting(seed, shape=(211, 243), noise=300.0):
    """A 16-bit picture. Every seed gives the same discs on the same ramp, with other noise."""
    height, width = shape
    mean = np.add.outer(np.linspace(12_000, 20_000, height), np.linspace(0, 4_000, width))
    for x, y, radius, grey in [(0.3, 0.4, 0.2, 30_000), (0.7, 0.6, 0.12, 6_000)]:
        cv2.circle(mean, (int(x * width), int(y * height)), int(radius * height), grey, -1)
    return (mean + np.random.default_rng(seed).normal(0, noise, shape)).astype(np.uint16)


def to_8_bits(pixels, low=4_000, high=32_000, gamma=1.0):
    unit = np.clip((pixels.astype(float) - low) / (high - low), 0, 1)
    return np.rint(255 * unit**gamma).astype(np.uint8)


def jpeg(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


def shift(pixels, down, right, mode="constant"):
    height, width = pixels.shape
    return np.pad(pixels, ((down, 0), (right, 0)), mode)[:height, :width]


def matches(pictures, workers=1, **options):
    fingerprints = [fingerprint(pixels) for pixels in pictures]
    return find_copies(fingerprints, pictures.__getitem__, workers=workers, **options)


def groups(found, names):
    """Return the connected groups of more than one picture, as sets of names."""
    sets = [{index} for index in range(len(names))]
    for match in found:
        joined = sets[match.first] | sets[match.second]
        for index in joined:
            sets[index] = joined
    return {frozenset(names[index] for index in each) for each in sets if len(each) > 1}


def warp(pixels, zoom, degrees, interpolation=cv2.INTER_LINEAR):
    """Resize an image with its frame, and rotate it within the frame."""
    size = np.array(pixels.shape[::-1])
    frame = np.rint(zoom * size).astype(int)
    matrix = cv2.getRotationMatrix2D((size / 2).tolist(), degrees, zoom)
    matrix[:, 2] += (frame - size) / 2
    return cv2.warpAffine(pixels, matrix, frame.tolist(), flags=interpolation)
