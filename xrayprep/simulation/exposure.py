"""From millimetres of metal to grey levels: attenuation, scatter, fall-off and noise."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from xrayprep.simulation.fields import Field, Grid, wide_blur

# Few enough that the noise's working arrays stay in the processor's cache.
_STRIP_PIXELS = 1 << 15
_LEVELS = 1 << 16


@dataclass(frozen=True)
class Exposure:
    """The settings of tube and detector for one image.

    Attributes:
        open_beam: The grey level of the bare beam at its brightest, scatter included.
        attenuation: Aluminium's linear attenuation coefficient, per millimetre.
        scatter: The share of the signal that is spread widely, 0 to 1.
        falloff: The share of the beam lost at half the image's longer side from its axis.
        axis: Where the beam is brightest, as x and y from the centre in halves of the longer side.
        blur: The detector's blur, as a Gaussian's sigma in pixels.
        gain: Grey levels per photon.
        read_noise: The deviation of the electronics' noise in grey levels.
    """

    open_beam: float
    attenuation: float
    scatter: float
    falloff: float
    axis: tuple[float, float]
    blur: float
    gain: float
    read_noise: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Exposure":
        """Draw settings that neither saturate the windows nor starve the hub of photons."""
        return cls(
            open_beam=rng.uniform(36_000, 60_000),
            attenuation=rng.uniform(0.042, 0.058),
            scatter=rng.uniform(0.05, 0.12),
            falloff=rng.uniform(0.04, 0.12),
            axis=(rng.uniform(-0.4, 0.4), rng.uniform(-0.4, 0.4)),
            blur=rng.uniform(0.6, 0.9),
            gain=rng.uniform(0.7, 1.8),
            read_noise=rng.uniform(8, 20),
        )

    def noise(self, level: float) -> float:
        """Return the deviation, in grey levels, of a pixel whose mean is ``level``."""
        return math.sqrt(self.gain * level + self.read_noise**2)


def transmit(thickness: Field, grid: Grid, exposure: Exposure) -> tuple[Field, Field]:
    """Send the beam through the metal, by the Beer-Lambert law.

    Args:
        thickness: Millimetres of metal per cell.
        grid: The cells.
        exposure: The settings.

    Returns:
        The mean grey level per cell from unscattered photons, which alone carry a defect's
        shadow, and that from all photons.
    """
    x, y = grid.centres()
    half = max(grid.width, grid.height) / 2
    off_axis = (x / half - exposure.axis[0]) ** 2 + (y / half - exposure.axis[1]) ** 2
    beam = exposure.open_beam / (1 + off_axis * (exposure.falloff / (1 - exposure.falloff)))
    passed = np.asarray(beam * np.exp(thickness * -exposure.attenuation), np.float32)
    primary = passed * np.float32(1 - exposure.scatter)
    haze = wide_blur(passed, max(grid.shape) / 12)
    return primary, primary + haze * np.float32(exposure.scatter)


def record(mean: Field, exposure: Exposure, seed: int) -> NDArray[np.uint16]:
    """Add photon and read noise to mean grey levels, and round to 16 bits.

    Even the hub passes some thousand photons a pixel, where Poisson's law is a Gaussian whose
    variance is its mean. A pixel's draw depends on the seed and its place alone, so two images
    of one seed differ only where their means do.

    Args:
        mean: Grey levels, H x W, not negative.
        exposure: The settings.
        seed: Chooses the noise.
    """
    height, width = mean.shape
    pixels = np.empty((height, width), np.uint16)
    bits = np.random.SFC64(seed)
    quantiles = _normal_quantiles()
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = mean[top : top + rows]
        # Looking 16 random bits up is several times faster than drawing a normal variate.
        words = bits.random_raw(-(-strip.size // 4)).astype("<u8", copy=False)
        draws = words.view("<u2")[: strip.size].astype(np.intp)
        level = strip * np.float32(exposure.gain)
        level += np.float32(exposure.read_noise**2)
        np.sqrt(level, out=level)
        level *= quantiles.take(draws, mode="wrap").reshape(strip.shape)
        level += strip
        np.rint(level, out=level)
        pixels[top : top + rows] = np.clip(level, 0, _LEVELS - 1, out=level)
    return pixels


@functools.cache
def _normal_quantiles() -> Field:
    """Return 65,536 equally likely values of a standard normal variable, out to 4.3 sigma."""
    inverse = NormalDist().inv_cdf
    lower = np.array([inverse((i + 0.5) / _LEVELS) for i in range(_LEVELS // 2)], np.float32)
    return np.concatenate([lower, -lower[::-1]])
