"""The shape of a cast wheel, as the length of metal that each ray crosses.

All lengths are in millimetres. The wheel's axis is at the origin, and one spoke lies along +x.
The beam is oblique, as on an inspection line, so what lies deeper in the wheel is seen shifted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from xrayprep.simulation.fields import Field, Grid, blur, length, mottle, ramp

View: TypeAlias = Literal["hub", "spoke", "rim"]
VIEWS: tuple[View, ...] = ("hub", "spoke", "rim")

# Small images show less of the wheel, or a spoke would be no wider than a defect.
_MAX_PIXEL_SIZE = 0.9
_PROFILE_STEPS_PER_MM = 64
_PROFILE_REACH = 520


@dataclass(frozen=True)
class Design:
    """One model of wheel. Radii, widths and depths are in millimetres."""

    bore_radius: float
    hub_radius: float
    hub_depth: float
    bolts: int
    bolt_circle: float
    spokes: int
    spoke_width: float
    spoke_taper: float
    spoke_twist: float
    spoke_depth: float
    web_depth: float
    rib_width: float
    centre_rib: bool
    fillet: float
    rim_radius: float
    barrel_depth: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Design":
        """Draw a passenger car wheel of about 15 to 18 inches."""
        spokes = int(rng.choice([5, 5, 6, 7, 8, 10]))
        return cls(
            bore_radius=rng.uniform(26, 33),
            hub_radius=rng.uniform(74, 84),
            hub_depth=rng.uniform(36, 46),
            bolts=int(rng.choice([4, 5, 5, 6])),
            bolt_circle=rng.uniform(51, 57),
            spokes=spokes,
            spoke_width=rng.uniform(44, 58) * (5 / spokes) ** 0.6,
            spoke_taper=rng.uniform(-0.3, 0.15),
            spoke_twist=rng.uniform(-0.2, 0.2) if rng.random() < 0.35 else 0.0,
            spoke_depth=rng.uniform(24, 34),
            web_depth=rng.uniform(5, 11),
            rib_width=rng.uniform(8, 11),
            centre_rib=spokes <= 6 and rng.random() < 0.5,
            fillet=rng.uniform(10, 22),
            rim_radius=rng.uniform(190, 230),
            barrel_depth=rng.uniform(8, 13),
        )


@dataclass(frozen=True)
class Pose:
    """How the wheel stands in the beam.

    Attributes:
        centre: The point of the wheel at the image's centre, in millimetres.
        turn: The angle of the image's x axis on the wheel, in radians.
        span: The millimetres across the image's longer side.
        lean: The sideways shift, in x and y, per millimetre of depth.
    """

    centre: tuple[float, float]
    turn: float
    span: float
    lean: tuple[float, float]

    @classmethod
    def draw(cls, design: Design, view: View, rng: np.random.Generator) -> "Pose":
        """Draw a pose that keeps metal at the image's centre, so that any crop holds some."""
        radius = {
            "hub": design.bore_radius + rng.uniform(7, 12),
            "spoke": (design.hub_radius + design.rim_radius) / 2 + rng.uniform(-22, 0),
            "rim": design.rim_radius + rng.uniform(-8, 10),
        }[view]
        swing = {"hub": math.pi, "spoke": 0.05, "rim": math.pi / design.spokes}[view]
        angle = rng.uniform(-swing, swing)
        # Leaning along the radius opens the rim's barrel out; edge-on, no beam would cross it.
        heading = angle + rng.uniform(-0.3, 0.3)
        lean = rng.uniform(0.25, 0.4)
        return cls(
            centre=(radius * math.cos(angle), radius * math.sin(angle)),
            turn=rng.uniform(0, math.tau),
            span=rng.uniform(150, 210),
            lean=(lean * math.cos(heading), lean * math.sin(heading)),
        )

    def pixel_size(self, grid: Grid) -> float:
        """Return the millimetres of wheel that one pixel covers."""
        return min(self.span / max(grid.width, grid.height), _MAX_PIXEL_SIZE)


def thickness_map(design: Design, pose: Pose, grid: Grid, rng: np.random.Generator) -> Field:
    """Return the millimetres of metal in front of each cell of the grid.

    Args:
        design: The wheel.
        pose: Its place in the beam.
        grid: The cells to fill.
        rng: Draws the slight unevenness that sets one casting apart from the next.
    """
    pixel_size = pose.pixel_size(grid)
    across, down = grid.centres()
    cos, sin = pixel_size * math.cos(pose.turn), pixel_size * math.sin(pose.turn)
    x = (across * cos + pose.centre[0]) - down * sin
    y = (across * sin + pose.centre[1]) + down * cos
    radius, angle = length(x, y), np.arctan2(y, x)

    metal = _face(design, pose, radius, angle)
    if radius.min() < design.hub_radius + 20:
        metal = _with_hub(metal, design, pose, x, y, radius)
    if radius.max() > design.rim_radius - 30:
        metal = _with_rim(metal, design, pose, x, y, radius)

    cell = pixel_size * grid.step
    # Broad and shallow, so that it cannot be mistaken for a defect that lacks its label.
    metal *= 1 + 0.004 * mottle(metal.shape, 12 / cell, rng)
    return blur(metal, 0.7)


def _radial(profile: Callable[[Field], Field], radius: Field) -> Field:
    """Evaluate a function of the radius through a table, far smaller than the grid."""
    steps = np.arange(_PROFILE_REACH * _PROFILE_STEPS_PER_MM, dtype=np.float32)
    table = profile(steps / np.float32(_PROFILE_STEPS_PER_MM))
    return table.take((radius * _PROFILE_STEPS_PER_MM).astype(np.intp), mode="clip")


def _bead(distance: Field, half_width: float) -> Field:
    """Return a rounded ridge of height 1 about ``distance`` 0."""
    return ramp(np.float32(half_width) - np.abs(distance), half_width * 0.8)


def _from_nearest(angle: Field, count: int) -> Field:
    """Return the angle from the nearest of ``count`` evenly spaced directions."""
    pitch = math.tau / count
    return np.asarray(angle - np.rint(angle / pitch) * pitch, np.float32)


def _face(design: Design, pose: Pose, radius: Field, angle: Field) -> Field:
    """Return the disc with its windows cut out, which leaves spokes: a thin web between ribs."""
    inner, outer = design.hub_radius, design.rim_radius - 16
    along = np.clip((radius - inner) / (outer - inner), 0, 1)
    local = _from_nearest(angle - design.spoke_twist * (along - 0.4) ** 2 * 2, design.spokes)
    side = radius * np.sin(local)
    half_width = (design.spoke_width / 2) * (1 + design.spoke_taper * along)

    # The distance into the metal from the edge of a window with rounded corners.
    into_spoke = half_width - np.abs(side) + design.fillet
    into_ring = np.maximum(inner - radius, radius - outer) + design.fillet
    inside = length(np.maximum(into_spoke, 0), np.maximum(into_ring, 0)) - design.fillet

    # The pocket behind a spoke lies deeper than its face, so one rib looks wider than the other.
    shift = 6 * (pose.lean[1] * np.cos(angle) - pose.lean[0] * np.sin(angle))
    from_axis = np.abs(side - shift)
    corner = 7.0
    out_of_side = np.maximum(from_axis - half_width + (design.rib_width + corner - 2), 0)
    out_of_end = np.maximum(np.maximum(inner + 4 - radius, radius - outer + 4) + corner, 0)
    pocket = ramp(corner - length(out_of_side, out_of_end), 4.5)
    if design.centre_rib:
        pocket *= 1 - 0.6 * _bead(from_axis, 4.5)

    depth = design.spoke_depth * (1 - 0.3 * along)
    depth -= (depth - design.web_depth) * pocket
    # A round shoulder and, behind it, the mould's draft.
    edge = 0.55 * ramp(inside, 2.2) + 0.45 * ramp(inside, 6.5)
    return np.asarray(depth * edge * ramp(design.rim_radius + 2 - radius, 12), np.float32)


def _with_hub(face: Field, design: Design, pose: Pose, x: Field, y: Field, radius: Field) -> Field:
    """Add the mounting pad, then bore the centre and drill the bolt holes."""
    back_x, back_y = x - 11 * pose.lean[0], y - 11 * pose.lean[1]
    back = length(back_x, back_y)
    pad = design.hub_depth - design.spoke_depth
    metal = face + _radial(
        lambda r: (
            pad * ramp(design.hub_radius - 2 - r, 6)
            + 4 * _bead(r - design.hub_radius + 9, 4)
            - 7 * ramp(design.bore_radius + 7 - r, 1.5)
        ),
        back,
    )

    # Each opening is the mean of its two mouths, which the lean sets apart.
    solid = ramp(radius - design.bore_radius, 3) + ramp(back - design.bore_radius, 3)
    metal = np.maximum(metal, 0) * solid * 0.5
    for bolt in range(design.bolts):
        direction = math.tau * bolt / design.bolts
        dx = design.bolt_circle * math.cos(direction)
        dy = design.bolt_circle * math.sin(direction)
        near = (np.abs(x - dx) < 15) & (np.abs(y - dy) < 15)
        seat = ramp(length(x[near] - dx, y[near] - dy) - 10.5, 3.5)
        hole = ramp(length(back_x[near] - dx, back_y[near] - dy) - 6, 2.5)
        metal[near] *= (0.45 + 0.55 * seat) * hole
    return np.asarray(metal, np.float32)


def _with_rim(face: Field, design: Design, pose: Pose, x: Field, y: Field, radius: Field) -> Field:
    """Add the barrel, seen as a band from the front flange to the shifted rear one."""
    rim, wall = design.rim_radius, design.barrel_depth

    def at_depth(depth: float) -> Field:
        return length(x - depth * pose.lean[0], y - depth * pose.lean[1]) - rim

    front, well, rear = radius - rim, at_depth(70), at_depth(170)
    # The barrel thins past the drop centre, where the tyre is fitted.
    barrel = ramp(front + 9, 5) * ramp(3 - rear, 3) * (wall - 0.45 * wall * ramp(well - 4, 7))
    front_flange = _radial(lambda r: 13 * _bead(r - rim - 3, 7) + 4 * _bead(r - rim + 9, 3), radius)
    rings = 0.7 * wall * _bead(well, 6) + 2.5 * _bead(rear + 17, 3.5) + 15 * _bead(rear, 6.5)
    return np.asarray(face + barrel + front_flange + rings, np.float32)
