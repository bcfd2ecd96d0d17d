from dataclasses import replace

import cv2
import numpy as np
import pytest

from xrayprep.simulation import VIEWS, Exposure, simulate_wheel
from xrayprep.simulation.exposure import record, transmit
from xrayprep.simulation.fields import Grid

EXPOSURE = Exposure(
    open_beam=50_000,
    attenuation=0.05,
    scatter=0,
    falloff=0,
    axis=(0, 0),
    blur=0.7,
    gain=1.5,
    read_noise=20,
)


def step_wedge(exposure):
    thickness = np.tile(np.repeat(np.float32([0, 10, 25, 50]), 32), (40, 1))
    return thickness, transmit(thickness, Grid(128, 40), exposure)[1]


def test_a_step_wedge_follows_beer_lambert():
    thickness, mean = step_wedge(EXPOSURE)
    np.testing.assert_allclose(-np.log(mean / 50_000), 0.05 * thickness, atol=1e-5)


def test_scatter_moves_signal_from_the_open_beam_into_shadows():
    _, clean = step_wedge(EXPOSURE)
    _, hazy = step_wedge(replace(EXPOSURE, scatter=0.1))
    assert hazy[20, 31] < clean[20, 31]
    assert hazy[20, 96] > clean[20, 96]
    assert hazy.sum() == pytest.approx(clean.sum(), rel=0.01)


def test_the_beam_falls_off_from_its_axis():
    _, mean = transmit(np.zeros((101, 101), "f4"), Grid(101, 101), replace(EXPOSURE, falloff=0.1))
    assert mean[50, 50] == pytest.approx(50_000, rel=1e-3)
    assert mean[50, 0] == pytest.approx(45_000, rel=5e-3)


@pytest.mark.parametrize("level", [500, 5_000, 50_000])
def test_noise_is_unbiased_white_and_of_photon_variance(level):
    noise = record(np.full((401, 333), level, "f4"), EXPOSURE, seed=level) - float(level)
    variance = 1.5 * level + 20**2
    assert abs(noise.mean()) < 0.012 * variance**0.5
    assert noise.var() == pytest.approx(variance, rel=0.02)
    assert (noise**4).mean() / variance**2 == pytest.approx(3, abs=0.15)
    assert abs((noise[1:] * noise[:-1]).mean()) < 0.012 * variance
    assert abs((noise[:, 1:] * noise[:, :-1]).mean()) < 0.012 * variance


def test_grey_levels_saturate_without_wrapping():
    pixels = record(np.tile(np.float32([0, 65_535]), (500, 1)), EXPOSURE, seed=0)
    assert pixels[:, 0].max() < 100
    assert pixels[:, 1].min() > 60_000


def test_variance_in_a_wheel_grows_with_the_mean():
    wheel = simulate_wheel(1024, rng=1, view="hub", defects=0)
    pixels = wheel.pixels.astype(float)
    # A mixed second difference cancels the part and keeps the noise.
    noise = np.diff(np.diff(pixels, 2, axis=0), 2, axis=1) / 6
    level = cv2.blur(pixels, (5, 5))[1:-1, 1:-1]
    for low, high in ((0, 10_000), (10_000, 30_000), (30_000, 65_535)):
        band = (level > low) & (level < high)
        expected = wheel.exposure.noise(level[band].mean()) ** 2
        assert noise[band].var() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("view", VIEWS)
def test_log_intensity_is_linear_in_thickness(view):
    wheel = simulate_wheel((701, 600), rng=2, view=view, defects=0)
    thickness, logs = wheel.thickness.ravel(), np.log(wheel.pixels.ravel())
    assert np.corrcoef(thickness, logs)[0, 1] < -0.98
    # Scatter flattens the slope a little.
    assert 0.8 < -np.polyfit(thickness, logs, 1)[0] / wheel.exposure.attenuation < 1.08


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("seed", range(4))
def test_every_view_has_open_beam_and_thin_and_thick_metal(view, seed):
    wheel = simulate_wheel(192, rng=seed, view=view)
    assert wheel.view == view
    assert wheel.thickness.min() == 0
    assert 20 < wheel.thickness.max() < 60
    assert ((wheel.thickness > 3) & (wheel.thickness < 15)).mean() > 0.02
    assert 1_000 < wheel.pixels.min() < wheel.pixels.max() < 65_535


@pytest.mark.parametrize("width", [1000, 1500, 2048])
def test_enlarging_keeps_a_slope_straight_and_in_place(width):
    grid = Grid(width, 40)
    x, y = grid.centres()
    expected = np.arange(width) + 0.5 - width / 2 + (np.arange(40)[:, None] - 19.5)
    np.testing.assert_allclose(grid.enlarge(x + y)[8:-8, 8:-8], expected[8:-8, 8:-8], atol=0.01)
