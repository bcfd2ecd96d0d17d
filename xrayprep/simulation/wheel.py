"""One simulated radiograph of a wheel, with its labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from xrayprep.errors import UsageError
from xrayprep.limits import MAX_PIXELS
from xrayprep.simulation.casting import VIEWS, Design, Pose, View, thickness_map
from xrayprep.simulation.exposure import Exposure, record, transmit
from xrayprep.simulation.fields import Field, Grid
from xrayprep.simulation.placement import Defect, Part, add_defects
from xrayprep.simulation.shapes import DEFECT_KINDS

MIN_SIZE = 32
_MIN_DEFECT_SIZE = 2


@dataclass(frozen=True, eq=False)
class Wheel:
    """A radiograph and the truth behind it.

    Attributes:
        pixels: The image, H x W, uint16. Brighter means that more was transmitted.
        view: The part of the wheel at the image's centre.
        defects: Every defect in the image; empty for a sound part.
        pixel_size: The millimetres of wheel that one pixel covers.
        exposure: The settings of tube and detector, which give the noise at any grey level.
    """

    pixels: NDArray[np.uint16] = field(repr=False)
    view: View
    defects: list[Defect]
    pixel_size: float
    exposure: Exposure
    _grid: Grid = field(repr=False)
    _thickness: Field = field(repr=False)
    _mean: Field = field(repr=False)
    _noise_seed: int = field(repr=False)

    @cached_property
    def sound_pixels(self) -> NDArray[np.uint16]:
        """The same image, with the same noise, without the defects. Made on first use."""
        return record(self._grid.enlarge(self._mean), self.exposure, self._noise_seed)

    @cached_property
    def thickness(self) -> Field:
        """The millimetres of sound metal before each pixel, H x W, float32. Made on first use."""
        return np.ascontiguousarray(self._grid.enlarge(self._thickness))


def simulate_wheel(
    size: int | tuple[int, int] = 2048,
    *,
    rng: np.random.Generator | int,
    view: View | None = None,
    defects: int | None = None,
    kinds: Sequence[str] = DEFECT_KINDS,
    defect_size: tuple[float, float] | None = None,
    contrast_to_noise: tuple[float, float] = (4.0, 10.0),
    design: int | None = None,
) -> Wheel:
    """Simulate a 16-bit radiograph of a cast aluminium wheel.

    The same arguments give the same bytes at any thread count. Calls may run in parallel threads
    if they share no generator.

    Args:
        size: The side in pixels, or (width, height); each at least 32.
        rng: A generator, or a seed of 0 or more.
        view: The part of the wheel to centre on; None draws one.
        defects: How many defects. 0 gives a sound part; None draws 1 to 6, fewer in tiny images.
        kinds: The kinds to draw from, with equal chances.
        defect_size: The least and greatest length of a defect in pixels, before the detector's
            blur; at least 2. None suits each kind and the image: pores are 4 to 16 at 2048.
        contrast_to_noise: The least and greatest contrast at a defect's peak, in deviations of
            one pixel's noise at that place. Where the part's own edges would hide that at every
            place tried, as happens in small images, the defect is made stronger.
        design: A number of 0 or more that fixes the wheel's design, view, pose and exposure, so
            that ``rng`` changes only noise, casting texture and defects. None draws them all.

    Returns:
        The image with its labels.

    Raises:
        UsageError: An argument is out of range, or the defects do not fit in the metal. It is a
            ``ValueError``.
    """
    grid = _checked_grid(size)
    _check_choices(view, defects, kinds, design)
    if isinstance(rng, int) and rng < 0:
        raise UsageError(f"the seed must be 0 or more, not {rng}")
    _check_range("contrast_to_noise", contrast_to_noise, 0.1)
    if defect_size is not None:
        _check_range("defect_size", defect_size, _MIN_DEFECT_SIZE, max(grid.width, grid.height))

    # Separate streams, so that asking for other defects leaves the part and its noise alone.
    seeds = np.random.default_rng(rng).integers(2**63, size=4).tolist()
    design_seed, texture_seed, defect_seed, noise_seed = seeds
    setup = np.random.default_rng(design_seed if design is None else design)
    drawn_view = VIEWS[setup.integers(len(VIEWS))]
    view = view or drawn_view
    model = Design.draw(setup)
    pose = Pose.draw(model, view, setup)
    exposure = Exposure.draw(setup)

    thickness = thickness_map(model, pose, grid, np.random.default_rng(texture_seed))
    primary, sound_mean = transmit(thickness, grid, exposure)
    mean = grid.enlarge(sound_mean)

    chance = np.random.default_rng(defect_seed)
    most = int(np.clip(math.sqrt(grid.width * grid.height) // 24, 1, 6))
    count = int(chance.integers(1, most + 1)) if defects is None else defects
    placed = add_defects(
        mean,
        Part(grid, thickness, primary, exposure),
        [kinds[index] for index in chance.integers(len(kinds), size=count)] if count else [],
        extents=defect_size,
        contrast_to_noise=contrast_to_noise,
        rng=chance,
    )
    if len(placed) < (1 if defects is None else defects):
        raise UsageError(
            f"only {len(placed)} of {count} defects fit in the metal of this "
            f"{grid.width}x{grid.height} image; ask for fewer or smaller ones, or a larger image"
        )
    return Wheel(
        pixels=record(mean, exposure, noise_seed),
        view=view,
        defects=placed,
        pixel_size=pose.pixel_size(grid),
        exposure=exposure,
        _grid=grid,
        _thickness=thickness,
        _mean=sound_mean,
        _noise_seed=noise_seed,
    )


def _checked_grid(size: int | tuple[int, int]) -> Grid:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) for side in sides):
        raise UsageError(f"size must be a whole number or (width, height), not {size!r}")
    width, height = map(int, sides)
    if min(width, height) < MIN_SIZE:
        raise UsageError(f"size must be at least {MIN_SIZE} pixels a side, not {width}x{height}")
    if width * height > MAX_PIXELS:
        raise UsageError(f"size must be at most {MAX_PIXELS:,} pixels in all, not {width}x{height}")
    return Grid(width, height)


def _check_choices(
    view: str | None, defects: int | None, kinds: Sequence[str], design: int | None
) -> None:
    if view is not None and view not in VIEWS:
        raise UsageError(f"view must be one of {', '.join(VIEWS)}, not {view!r}")
    for name, value in (("defects", defects), ("design", design)):
        if value is not None and value < 0:
            raise UsageError(f"{name} must be 0 or more, not {value}")
    if not set(kinds) <= set(DEFECT_KINDS) or (len(kinds) == 0 and defects != 0):
        raise UsageError(f"kinds must list some of {', '.join(DEFECT_KINDS)}, not {kinds!r}")


def _check_range(
    name: str, bounds: tuple[float, float], least: float, most: float = 1000.0
) -> None:
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        raise UsageError(
            f"{name} must be (low, high) with {least:g} <= low <= high <= {most:g}, not {bounds!r}"
        )
