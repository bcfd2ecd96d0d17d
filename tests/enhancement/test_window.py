import numpy as np
import pytest

from xrayprep.enhancement import Window, find_window, normalise


@pytest.fixture
def plate():
    """A 12-bit plate that thins from left to right."""
    noise = np.random.default_rng(0).normal(0, 3, (400, 500))
    return np.rint(np.linspace(1500, 2500, 500) + noise).astype(np.uint16)


def test_the_bulk_lies_inside_the_headroom(plate):
    low, high = np.percentile(normalise(plate, find_window(plate, 0.2)), (1, 99))
    assert (low, high) == pytest.approx((0.2, 0.8), abs=0.015)


@pytest.mark.parametrize("where", [np.s_[::97, ::83], np.s_[0], np.s_[:, 250], np.s_[8:11, 8:11]])
@pytest.mark.parametrize("value", [0, 65535])
def test_stray_pixels_and_lines_leave_the_window_alone(plate, where, value):
    faulty = plate.copy()
    faulty[where] = value
    assert find_window(faulty) == pytest.approx(find_window(plate), abs=5)


def test_pores_at_the_bright_end_leave_the_window_alone(plate):
    porous = plate.copy()
    porous[100:112, 480:492] += 40
    assert find_window(porous) == pytest.approx(find_window(plate), abs=2)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("level", [200, 4000])
def test_a_small_region_beyond_the_bulk_is_not_clipped(plate, level, dtype):
    plate[200:212, 200:212] = level
    assert 0.02 < normalise(plate.astype(dtype))[205, 205] < 0.98


def test_a_plate_of_one_thickness_keeps_its_noise_unclipped():
    shown = normalise(np.random.default_rng(0).normal(1000, 5, (200, 200)))
    assert 0 < shown.min() < shown.max() < 1


def test_a_hairline_on_a_flat_image_shows():
    image = np.full((300, 300), 900, np.uint16)
    image[150, 20:200] = 890
    shown = normalise(image)
    assert (shown[0, 0], shown[150, 100]) == (0.5, 0)


def test_normalise_maps_the_window_and_what_is_not_a_number():
    values = np.array([[-np.inf, np.nan, -30, -10, 0, 30, 1e308, np.inf]])
    assert normalise(values, Window(-10, 30)).tolist() == [[0, 0, 0, 0, 0.25, 1, 1, 1]]
    with pytest.raises(ValueError, match="low end"):
        normalise(values, Window(3, 3))
