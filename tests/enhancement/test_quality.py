"""The recipes must show pores and never erase one, by the measure of the quality benchmark."""

from functools import partial

import cv2
import numpy as np
import pytest

import enhance_quality as quality
import enhance_real
from xrayprep.enhancement import RECIPES, enhance_image


def method_of(name):
    return quality.through_jpeg(partial(enhance_image, recipe=RECIPES[name]))


def score(name, scenes, *, jpeg=True):
    method = partial(enhance_image, recipe=RECIPES[name])
    return quality.measure(quality.through_jpeg(method) if jpeg else method, scenes)


@pytest.fixture(scope="module", params=["wheels", "wedges"])
def scenes(request):
    return list(getattr(quality, request.param)(size=1024, count=3, seed=31))


@pytest.mark.parametrize("jpeg", [False, True])
def test_default_recipe(scenes, jpeg):
    gain, cnr = score("default", scenes, jpeg=jpeg)
    assert np.median(gain) >= 2.5
    assert gain.min() >= 1.2
    assert np.median(cnr) >= 0.9


@pytest.mark.parametrize("jpeg", [False, True])
def test_strong_recipe(scenes, jpeg):
    gain, _ = score("strong", scenes, jpeg=jpeg)
    assert np.median(gain) >= 5
    assert gain.min() >= 1


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("sign", [1, -1], ids=["pores", "inclusions"])
def test_defects_beside_a_wall_at_either_end_of_the_range_are_not_weakened(name, sign):
    mean = cv2.GaussianBlur(np.tile(np.repeat([3000.0, 30_000.0], 200), (400, 1)), (0, 0), 1)
    noise = np.sqrt(mean)
    sound = quality.to_uint16(np.random.default_rng(0).normal(mean, noise))
    places = zip([186, 213, 180, 220, 170, 230, 60, 340], range(25, 400, 50), strict=True)
    spots = [(x, y, 4, sign * 0.04 * mean[y, x]) for x, y in places]
    assert score(name, [quality.plant(sound, noise, spots)]).gain.min() >= 1


def test_the_measure_gives_a_plain_stretch_no_gain(scenes):
    scale = 255 / float(np.ptp(scenes[0].pixels))
    gain, cnr = quality.measure(lambda image: image * scale, scenes[:1])
    np.testing.assert_allclose([gain, cnr], 1, atol=0.01)


def grainy_plate(grain, deviation=200):
    """A sloping plate whose noise is `grain` pixels wide."""
    noise = np.random.default_rng(0).standard_normal((480, 480))
    noise = cv2.GaussianBlur(noise, (0, 0), grain) if grain else noise
    return np.linspace(10_000, 40_000, 480) + deviation * noise / noise.std()


@pytest.mark.parametrize("grain", [0, 0.7, 1.5])
def test_hairline_cracks_keep_what_fixed_gains_give_them(grain):
    image, mask = enhance_real.with_cracks(grainy_plate(grain))
    adaptive, fixed = (enhance_real.cnr(method_of(n)(image), mask) for n in ("default", "fixed"))
    assert adaptive >= fixed


@pytest.mark.parametrize("share", [0.05, 0.2, 0.5])
def test_the_halo_of_a_step_is_no_worse_than_with_fixed_gains(share):
    adaptive, fixed = (enhance_real.halo(method_of(n), share) for n in ("default", "fixed"))
    assert np.all(np.array(adaptive) <= fixed)


def grain_of(picture):
    picture = picture.astype(np.float32)
    return (picture - cv2.GaussianBlur(picture, (0, 0), 6))[20:-20, 20:-20].std()


@pytest.mark.parametrize("grain", [0, 1.5])
def test_four_times_the_noise_comes_out_much_less_than_four_times_as_strong(grain):
    quiet, noisy = (grain_of(enhance_image(grainy_plate(grain, each))) for each in (150, 600))
    assert noisy < 2.5 * quiet


def test_a_quiet_grey_level_gains_more_than_a_noisy_one():
    y, x = np.mgrid[:480, :480]
    pores = sum(300 * (np.hypot(x - at, y - 240) < 4) for at in (120, 360))

    def gains(deviation):
        plate = np.random.default_rng(0).normal(10_000 + 60 * x, deviation)
        change = enhance_image(plate + pores).astype(float) - enhance_image(plate)
        return np.array([change[238:243, at - 2 : at + 3].mean() for at in (120, 360)])

    left, right = gains(np.where(x < 240, 100, 600)) / gains(np.where(x < 240, 600, 100))
    assert left > 1.5 and right < 1 / 1.5


def plate_with_pore():
    radius = np.hypot(*(np.mgrid[:512, :512] - 256))
    plate = np.random.default_rng(0).normal(np.linspace(1000, 2000, 512), 5, radius.shape)
    return plate + 30 * (radius < 5), radius


@pytest.mark.parametrize("value", [0, 65535])
def test_a_dead_or_hot_pixel_stays_one_pixel(value):
    plate, _ = plate_with_pore()
    faulty = plate.copy()
    faulty[100, 300] = value
    assert np.sum(cv2.absdiff(enhance_image(faulty), enhance_image(plate)) > 5) == 1


@pytest.mark.parametrize("value", [0, 65535])
def test_padding_nearby_takes_no_contrast_from_a_pore(value):
    plate, radius = plate_with_pore()
    clean, padded = (
        picture[radius < 4].mean() - picture[(radius > 9) & (radius < 13)].mean()
        for picture in map(enhance_image, (plate, np.where(radius > 180, value, plate)))
    )
    assert padded > 0.8 * clean
