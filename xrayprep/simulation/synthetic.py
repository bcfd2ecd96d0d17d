"""The shadows of defects to plant, as varied as real ones and cheap enough for every batch.

They are drawn apart from the simulated wheels' own, so that those remain a test of them.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from xrayprep.simulation.fields import Field, blur, mottle, ramp
from xrayprep.simulation.outlines import TAIL, Points, length_of, trace

# A larger defect is painted on this many cells a side, and enlarged.
_CELLS = 56
_SUBPIXEL_BITS = 4
_LEAST_EXTENT = 1.5
_RESIZES = 5
_TOLERANCE = 0.02


def draw_defect(
    kind: str, length: float, sigma: float, rng: np.random.Generator
) -> tuple[Field, Points]:
    """Return a shadow from 0 to a peak of 1, and its outline, which is about ``length`` long.

    Args:
        kind: One of `DEFECT_KINDS`.
        length: In pixels.
        sigma: The image's blur in pixels.
        rng: The source of randomness.
    """
    # The blur widens the outline by about a sigma.
    depth = finish(_PAINTERS[kind](max(length - sigma, _LEAST_EXTENT), rng), sigma)
    return depth, trace(depth)


def draw_exactly(
    kind: str, length: float, sigma: float, rng: np.random.Generator
) -> tuple[Field, Points]:
    """Like `draw_defect`, but resize the shape until its length is right, if the blur allows."""
    extent, tried = max(length, 8), []
    for attempt in range(_RESIZES * 2):
        # A faint tip may come and go with the size, so a shape that does not settle is replaced.
        if attempt % _RESIZES == 0:
            shape, factor = _PAINTERS[kind](extent, rng), length / extent
        size = [math.ceil(side * factor) + 2 for side in shape.shape[::-1]]
        smooth = blur(shape, 0.4 / factor) if factor < 0.8 else shape
        resized = cv2.warpAffine(smooth, np.array([[factor, 0, 1], [0, factor, 1]]), size)
        depth = finish(np.asarray(resized, np.float32), sigma)
        outline = trace(depth)
        ratio = length / length_of(outline)
        tried.append((abs(ratio - 1), depth, outline))
        if abs(ratio - 1) < _TOLERANCE:
            break
        factor = max(factor * ratio, _LEAST_EXTENT / extent)
    return min(tried, key=lambda each: each[0])[1:]


def finish(shape: Field, sigma: float) -> Field:
    """Return a shape as the detector sees it: blurred, with a peak of 1, and cut to its extent."""
    pad = math.ceil(2.5 * sigma) + 1
    padded = cv2.copyMakeBorder(shape, pad, pad, pad, pad, cv2.BORDER_CONSTANT, value=0)
    depth = np.asarray(cv2.GaussianBlur(padded, (2 * pad + 1,) * 2, sigma), np.float32)
    peak = float(depth.max())
    depth -= TAIL * peak
    x, y, width, height = cv2.boundingRect((depth > 0).view(np.uint8))
    cut = np.maximum(depth[y : y + height, x : x + width], 0)
    return np.asarray(cut / ((1 - TAIL) * peak), np.float32)


def _blob(extent: float, aspect: float, rough: float, rng: np.random.Generator) -> Field:
    """Return one less the squared radius in an ellipse with a wavy rim; 0 outside it."""
    radius = min(extent, _CELLS) / 2
    side = 2 * math.ceil(radius * (1 + rough) + 1)
    angle, shift, waves = rng.random(3).tolist()
    cos, sin = math.cos(angle * math.tau), math.sin(angle * math.tau)
    steps = (np.arange(side, dtype=np.float32) - (side / 2 - shift)) / np.float32(radius)
    u = steps * cos + steps[:, None] * sin
    v = steps[:, None] * (cos / aspect) - steps * (sin / aspect)
    square = u * u + v * v
    if rough > 0.02:
        square *= np.exp(mottle(u.shape, side / (2 + 5 * waves), rng).clip(-2, 2) * rough)
    return np.asarray(np.maximum(1 - square, 0), np.float32)


def _enlarged(shape: Field, extent: float) -> Field:
    if extent <= _CELLS:
        return shape
    zoom = extent / _CELLS
    return np.asarray(cv2.resize(shape, None, fx=zoom, fy=zoom), np.float32)


def _aspect(extent: float, least: float, rng: np.random.Generator) -> float:
    """Return a width over a length: mostly near 1, and never so small that the shape vanishes."""
    return min(1.0, max(float(least ** (rng.random() ** 2)), 2.5 / extent))


def _pore(extent: float, rng: np.random.Generator) -> Field:
    """A gas hole: round or drawn out, smooth or ragged, from flat-bottomed to fading away."""
    rough, profile, grain = rng.random(3).tolist()
    power = 0.25 + 1.35 * profile**1.5
    # A soft profile reaches the outline's level further in.
    extent /= math.sqrt(1 - 0.23 ** (1 / power))
    rough = 0.45 * rough**2 * min(1, extent / 16)
    depth = _blob(extent, _aspect(extent, 0.3, rng), rough, rng) ** np.float32(power)
    if rough > 0.1:
        depth *= np.exp(mottle(depth.shape, len(depth) / (3 + 6 * grain), rng) * (0.6 * rough))
    return _enlarged(depth, extent)


def _inclusion(extent: float, rng: np.random.Generator) -> Field:
    """A chip, a grain of sand or a lump of slag: a steep, uneven rim and an uneven top."""
    inside = _blob(extent, _aspect(extent, 0.3, rng), rng.uniform(0.1, 0.5), rng)
    top = np.exp(mottle(inside.shape, len(inside) / 3, rng) * 0.15)
    return _enlarged(ramp(inside, rng.uniform(0.2, 0.9)) * top, extent)


def _shrinkage(extent: float, rng: np.random.Generator) -> Field:
    """A sponge, a cloud of fine pores, or the branches that are left between dendrites."""
    sort, grain, solid = rng.random(3).tolist()
    if sort < 0.25 and extent > 20:
        return _strokes(extent, int(rng.integers(3, 8)), 1 + grain * extent / 25, 0.5, rng)
    extent *= 1.05
    inside = _blob(extent, _aspect(extent, 0.35, rng) * 0.85, 0.45, rng)
    texture = mottle(inside.shape, max(2.0, len(inside) / (6 + 12 * grain)), rng)
    base = 0.22 + 0.4 * solid
    holes = ramp(texture + np.float32(0.9 * sort), 2.0)
    return _enlarged(ramp(inside, 0.6) * (base + (1 - base) * holes), extent)


def _crack(extent: float, rng: np.random.Generator) -> Field:
    """A hot tear or a cold shut: a jagged or curved line, which may fork."""
    fork, width, jagged = rng.random(3).tolist()
    lines = 2 if fork < 0.2 and extent > 20 else 1
    return _strokes(extent, lines, 1 + width**3 * min(5, extent / 12), 0.4 * jagged, rng)


def _strokes(
    extent: float, count: int, width: float, jagged: float, rng: np.random.Generator
) -> Field:
    """Draw a wandering line that fades towards its tips, and shorter ones that branch off it."""
    knots = int(min(max(extent / 5, 4), 14))
    along = np.linspace(-1, 1, knots)
    heading = rng.uniform(0, math.tau)
    paths: list[NDArray[np.complex128]] = []
    for line in range(count):
        turns = heading + rng.normal(0, 0.35) * along + rng.normal(0, jagged, knots)
        if line:
            turns += rng.choice((-1, 1)) * rng.uniform(0.3, 1.1)
        path = np.concatenate([[0], np.cumsum(np.exp(1j * turns))])
        path *= extent / abs(path[-1]) * (rng.uniform(0.15, 0.4) if line else 1)
        paths.append(path + paths[0][rng.integers(1, knots - 1)] if line else path)
    points = np.stack([np.real(paths), np.imag(paths)], axis=-1)
    points += width + 1 - points.min(axis=(0, 1))
    columns, rows = (points.max(axis=(0, 1)) + width + 2).astype(int).tolist()
    canvas = np.zeros((rows, columns), np.uint8)
    shades = 255 * rng.uniform(0.65, 1, (count, knots)) * (1 - 0.4 * along**4)
    fixed = np.rint(points * 2**_SUBPIXEL_BITS).astype(int).tolist()
    for corners, own in zip(fixed, shades.tolist(), strict=True):
        for start, end, shade in zip(corners, corners[1:], own, strict=False):
            cv2.line(canvas, start, end, shade, round(width), cv2.LINE_AA, _SUBPIXEL_BITS)
    depth = canvas.astype(np.float32)
    return blur(depth, width / 3) if width > 1.5 else depth


_PAINTERS: dict[str, Callable[[float, np.random.Generator], Field]] = {
    "crack": _crack,
    "inclusion": _inclusion,
    "pore": _pore,
    "shrinkage": _shrinkage,
}
