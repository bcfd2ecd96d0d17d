"""The shadows of casting defects, as small patches that know nothing of the part they go in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xrayprep.simulation.fields import Field, blur, length, mottle, ramp
from xrayprep.simulation.outlines import TAIL, trace

DEFECT_KINDS = ("crack", "inclusion", "pore", "shrinkage")

# Small shapes are drawn finer than the pixels, which would otherwise make them square.
_FINE_SIDE = 96


@dataclass(frozen=True, eq=False)
class Shadow:
    """A defect's shadow.

    Attributes:
        depth: Its extent along the beam, H x W, from 0 to a peak of 1.
        outline: A simple polygon round it, N x 2 as x, y in the patch's continuous pixels.
        dense: Whether it stops more photons than the metal that it replaces.
    """

    depth: Field
    outline: NDArray[np.float64]
    dense: bool


def draw_shape(kind: str, extent: float, sigma: float, rng: np.random.Generator) -> Shadow:
    """Draw one defect at a random angle.

    Args:
        kind: One of `DEFECT_KINDS`.
        extent: Its length in pixels before the blur.
        sigma: The detector's blur in pixels.
        rng: The source of randomness.
    """
    radius = extent / 2
    side = 2 * math.ceil(1.1 * radius + 3 * sigma + 2)
    fine = min(4, max(1, _FINE_SIDE // side))
    angle = rng.uniform(0, math.tau)
    cos, sin = math.cos(angle), math.sin(angle)
    steps = (np.arange(side * fine, dtype=np.float32) + 0.5) / fine - side / 2
    x = (steps + rng.uniform(-0.5, 0.5))[None, :] / radius
    y = (steps + rng.uniform(-0.5, 0.5))[:, None] / radius
    u, v = np.asarray(x * cos + y * sin, np.float32), np.asarray(y * cos - x * sin, np.float32)

    shadow = blur(_PAINTERS[kind](u, v, radius, rng).astype(np.float32), sigma * fine)
    shadow = np.maximum(shadow - TAIL * shadow.max(), 0)
    depth = shadow.reshape(side, fine, side, fine).mean(axis=(1, 3))
    peak = depth.max()
    outline = trace(depth)

    rows, columns = np.nonzero(depth)
    left, top = np.maximum(np.minimum([columns.min(), rows.min()], outline.min(axis=0)), 0)
    right, bottom = np.maximum([columns.max() + 1, rows.max() + 1], outline.max(axis=0))
    depth = depth[int(top) : math.ceil(bottom), int(left) : math.ceil(right)] / peak
    outline = np.clip(outline - (int(left), int(top)), 0, depth.shape[::-1])
    return Shadow(depth, outline, dense=kind == "inclusion")


# A painter takes coordinates along (u) and across (v) the defect, which reaches from u = -1 to 1,
# and the pixels in one such unit. It returns the depth at any scale.


def _pore(u: Field, v: Field, radius: float, rng: np.random.Generator) -> Field:
    """A gas bubble: the chord through an ellipsoid."""
    v = v / rng.uniform(0.75, 1)
    return np.asarray(np.sqrt(np.maximum(1 - u * u - v * v, 0)), np.float32)


def _inclusion(u: Field, v: Field, radius: float, rng: np.random.Generator) -> Field:
    """A chip of something denser: flat facets and an uneven top."""
    v = v / rng.uniform(0.6, 0.95)
    facets = int(rng.integers(4, 7))
    inside = 1 - length(u, v)
    for facet in range(facets):
        normal = math.tau * (facet + 0.5 + rng.uniform(-0.25, 0.25)) / facets
        reach = rng.uniform(0.65, 0.9)
        inside = np.minimum(inside, reach - u * math.cos(normal) - v * math.sin(normal))
    return ramp(inside + 0.05, 0.25) * (1 + rng.uniform(-0.3, 0.3) * u)


def _shrinkage(u: Field, v: Field, radius: float, rng: np.random.Generator) -> Field:
    """A spongy patch: ragged cavities, strung along the last metal to freeze."""
    depth = np.zeros_like(u)
    spread, bend = rng.uniform(0.25, 0.5), rng.uniform(-0.4, 0.4)
    for along in np.linspace(-0.75, 0.75, int(rng.integers(7, 13))).tolist():
        across = bend * (along**2 - 0.3) + rng.uniform(-spread, spread) * (1 - along**2)
        reach = max(rng.uniform(0.2, 0.36), 1 / radius)
        cavity = ramp(reach - length(u - along, v - across), reach * 0.8)
        depth += rng.uniform(0.6, 1) * cavity * (1 - depth)
    sponge = mottle(u.shape, max(2.0, u.shape[0] / 22), rng)
    depth *= np.clip(0.75 + 0.25 * sponge, 0.3, 1.1)
    return depth


def _crack(u: Field, v: Field, radius: float, rng: np.random.Generator) -> Field:
    """A hot tear: a jagged line that narrows and fades towards both tips."""
    knots = np.linspace(-1, 1, int(np.clip(radius / 3, 4, 20)))
    path = np.cumsum(rng.normal(0, 0.8 / len(knots), len(knots)))
    path += rng.uniform(-0.25, 0.25) * knots**2
    path = np.clip(path - np.linspace(path[0], path[-1], len(knots)), -0.4, 0.4)
    offset = (v - np.interp(u, knots, path)) * radius
    opening = np.interp(u, knots, rng.uniform(0.7, 1, len(knots))) * ramp(
        np.float32(1.05) - np.abs(u), 0.25
    )
    half_width = (0.5 + radius * rng.uniform(0.004, 0.012)) * (0.6 + 0.4 * opening)
    # Far from the line the exponential would underflow, which is slow.
    profile = np.exp(-0.5 * np.minimum((offset / half_width) ** 2, 50))
    return np.asarray(opening * profile, np.float32)


_PAINTERS: dict[str, Callable[[Field, Field, float, np.random.Generator], Field]] = {
    "crack": _crack,
    "inclusion": _inclusion,
    "pore": _pore,
    "shrinkage": _shrinkage,
}
