import itertools
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from xrayprep.enhancement import (
    RECIPES,
    Recipe,
    adaptive,
    enhance_image,
    enhance_stages,
    normalise,
    recipe_window,
    strips,
)

pytestmark = pytest.mark.filterwarnings("error")


def up(plane, like):
    return cv2.pyrUp(plane, dstsize=like.shape[::-1])


def reference_fusion(exposures, weights, levels):
    if levels == 0:
        return sum(e * w for e, w in zip(exposures, weights, strict=True))
    smaller = [cv2.pyrDown(e) for e in exposures]
    coarse = reference_fusion(smaller, [cv2.pyrDown(w) for w in weights], levels - 1)
    octave = sum(w * (e - up(s, e)) for e, s, w in zip(exposures, smaller, weights, strict=True))
    return octave + up(coarse, octave)


def reference_detail(plane, recipe, level=0):
    if level == recipe.emphasis_levels:
        return np.zeros_like(plane)
    smaller = cv2.pyrDown(plane)
    octave = plane - up(smaller, plane)
    limited = recipe.emphasis_gain / (1 + cv2.pyrDown(np.abs(octave)) / recipe.emphasis_limit)
    gain = up(limited, plane) if level else recipe.emphasis_fine_gain
    return gain * octave + up(reference_detail(smaller, recipe, level + 1), plane)


def reference(image, recipe):
    """Fixed gains in float64 at full resolution, sharing only the window with the package."""
    result = original = normalise(image, recipe_window(image, recipe)).astype(np.float64)
    if recipe.fusion:
        level = np.log(1 + original / recipe.fusion_toe) / np.log(1 + 1 / recipe.fusion_toe)
        centres = np.linspace(0, 1, recipe.fusion_exposures)[:, None, None]
        exposures = 1 / (1 + np.exp(recipe.fusion_contrast * (centres - level)))
        weights = np.exp(-((exposures - 0.5) ** 2) / 0.08)
        result = reference_fusion(
            exposures, weights / weights.sum(0), int(np.log2(min(image.shape)))
        )
    if recipe.emphasis:
        result = result + reference_detail(result, recipe)
    if recipe.unsharp:
        blurred = cv2.GaussianBlur(result, (0, 0), recipe.unsharp_sigma)
        result = result + recipe.unsharp_amount * (result - blurred)
    return np.clip((original + recipe.alpha * result) / (1 + recipe.alpha), 0, 1)


def psnr(image, recipe, dtype=np.uint8):
    enhanced = enhance_image(image, recipe, dtype=dtype)
    assert enhanced.dtype == dtype
    return cv2.PSNR(enhanced / np.iinfo(dtype).max, reference(image, recipe), 1)


def distance(first, second):
    return np.abs(first.astype(int) - second)


@pytest.fixture(scope="module")
def pictures(wheel):
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:201, :263]
    squares = 30 + 180 * ((y // 24 + x // 24) % 2)
    return {
        "wheel": wheel,
        "noise": rng.integers(0, 256, x.shape, np.uint8),
        "tiles": np.kron(rng.integers(0, 256, (15, 20)), np.ones((13, 13))).astype(np.uint8),
        "noisy squares": np.clip(rng.normal(squares, 10), 0, 255).astype(np.uint8),
    }


@pytest.mark.parametrize("name", ["fixed", "fixed-strong"])
@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=3)))
def test_every_choice_of_stages_agrees_with_the_reference(pictures, name, switches):
    fusion, emphasis, unsharp = switches
    recipe = replace(RECIPES[name], fusion=fusion, emphasis=emphasis, unsharp=unsharp)
    for picture, image in pictures.items():
        assert psnr(image, recipe) > 45, picture


@pytest.mark.parametrize(
    "settings",
    [
        {"unsharp_sigma": 0.3},
        {"unsharp_sigma": 1.9, "unsharp_amount": 3},
        {"unsharp_sigma": 16, "unsharp_amount": 2},
        {"emphasis_levels": 2},
        {"emphasis_levels": 10},
        {"fusion_exposures": 2, "fusion_toe": 10},
        {"fusion_exposures": 9, "fusion_contrast": 4, "fusion_toe": 0.01},
        {"headroom": 0, "alpha": 100},
    ],
    ids=str,
)
def test_other_settings_agree_with_the_reference(wheel, settings):
    assert psnr(wheel, replace(RECIPES["fixed"], **settings), np.uint16) > 45


@pytest.mark.parametrize("switches", list(itertools.product([True, False], repeat=3)))
@pytest.mark.parametrize("sigma", [1, 3.2, 8])
def test_adaptive_gains_agree_with_their_stages_at_full_resolution(wheel, switches, sigma):
    fusion, emphasis, unsharp = switches
    recipe = Recipe(fusion=fusion, emphasis=emphasis, unsharp=unsharp, unsharp_sigma=sigma)
    expected = enhance_stages(wheel, recipe)["blend"].clip(0, 1).astype(float)
    assert cv2.PSNR(enhance_image(wheel, recipe) / 255, expected, 1) > 40


@pytest.mark.parametrize("shape", [(1, 50), (50, 1), (2, 3), (31, 200), (32, 32), (33, 401)])
def test_any_shape_agrees_with_the_reference(wheel, shape):
    assert psnr(cv2.resize(wheel, shape[::-1]), RECIPES["fixed"]) > 45


@pytest.mark.parametrize("name", ["strong", "fixed-strong"])
@pytest.mark.parametrize("sigma", [1.5, 2, 9])
@pytest.mark.parametrize("height", [321, 322, 323, 333])
def test_strips_leave_no_seams(wheel, monkeypatch, name, sigma, height):
    recipe = replace(RECIPES[name], unsharp_sigma=sigma)
    whole = enhance_image(wheel[:height], recipe, dtype=np.uint16)
    monkeypatch.setattr(adaptive, "_MOST_KEPT_PIXELS", 0)
    for rows in (32, 34):
        monkeypatch.setattr(strips, "_STRIP_PIXELS", rows * wheel.shape[1])
        assert distance(enhance_image(wheel[:height], recipe, dtype=np.uint16), whole).max() <= 1


def test_a_ramp_stays_smooth():
    ramp = np.tile(np.arange(1000, 52_200, 100, dtype=np.uint16), (64, 1))
    row = enhance_image(ramp, dtype=np.uint16)[32, 64:-64].astype(float)
    assert np.diff(row).min() > 0
    assert np.abs(np.diff(row, 2)).max() < 257 / 4


def test_alpha_zero_gives_the_windowed_original(wheel):
    assert np.abs(enhance_image(wheel, Recipe(alpha=0)) - 255 * normalise(wheel)).max() < 0.51


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (np.uint16, 1, 0),
        (np.uint16, 16, 0),
        (np.uint16, 257, 0),
        (">u2", 257, 0),
        (np.int8, 1, -128),
        (np.int16, 100, -20_000),
        (np.int32, 1, 2e9),
        (np.uint32, 2**24, 0),
        (np.int64, 1, -1e12),
        (np.float16, 1, 0),
        (">f4", 1 / 255, -0.5),
        (np.float64, 1e-200, 0),
        (np.float64, 1e200, 0),
    ],
)
def test_type_scale_and_offset_change_only_the_rounding(wheel, dtype, scale, offset):
    scene = (wheel >> 8).astype(np.uint8)
    other = (scene.astype(np.float64) * scale + offset).astype(dtype)
    assert distance(enhance_image(other), enhance_image(scene)).max() <= 1


def test_sixteen_bit_output_holds_more_levels(wheel):
    deep = enhance_image(wheel, dtype=np.uint16)
    assert np.abs(deep / 257 - enhance_image(wheel)).max() < 0.51
    assert np.unique(deep).size > 10_000


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 90)])
@pytest.mark.parametrize(
    "level", [np.uint8(0), np.uint16(65535), -3.5, 1e308, np.nan, np.inf, True]
)
def test_a_flat_image_stays_flat(shape, level):
    enhanced = enhance_image(np.full(shape, level))
    assert enhanced.shape == shape
    assert np.ptp(enhanced) == 0


@pytest.mark.parametrize(
    ("dtype", "faults"),
    [(np.uint16, [0, 65535]), (np.float32, [np.nan, np.inf, -np.inf, 3e38]), (float, [-1.7e308])],
)
@pytest.mark.parametrize(("name", "most"), [("fixed", 1), ("default", 5)])
def test_a_few_bad_pixels_change_only_their_surroundings(wheel, dtype, faults, name, most):
    """Adaptive gains are set from the whole image, so they move a little everywhere."""
    image = (wheel >> 4).astype(dtype)
    faulty, spots = image.copy(), np.zeros(image.shape, np.uint8)
    faulty[::150, ::130] = np.resize(faults, (3, 4))
    spots[::150, ::130] = 1
    change = distance(*(enhance_image(each, RECIPES[name]) for each in (faulty, image)))
    assert change[cv2.dilate(spots, np.ones((49, 49))) == 0].max() <= most
    assert change.mean() < 0.3


def test_memory_layout_does_not_matter(wheel):
    for view in (wheel.T, wheel[::-1, ::-2], np.broadcast_to(wheel[100], (40, wheel.shape[1]))):
        np.testing.assert_array_equal(enhance_image(view), enhance_image(view.copy()))


def test_threads_and_order_do_not_matter(wheel):
    images = [cv2.resize(wheel, (1201, 903)), wheel, wheel.astype(np.float32), wheel[:20]]

    def run(image):
        return enhance_image(image, dtype=np.uint16).tobytes()

    threads = cv2.getNumThreads()
    try:
        cv2.setNumThreads(1)
        expected = [run(image) for image in images]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(run, images[::-1] * 3)) == expected[::-1] * 3
        cv2.setNumThreads(5)
        assert [run(image) for image in images] == expected
    finally:
        cv2.setNumThreads(threads)


def test_a_large_image_needs_few_bytes_a_pixel(wheel):
    image = cv2.resize(wheel, (5000, 5000))
    tracemalloc.start()
    try:
        enhance_image(image)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * image.size


@pytest.mark.parametrize(
    ("image", "dtype", "message"),
    [
        (np.zeros((40, 40, 3)), np.uint8, "2-D grey"),
        (np.zeros((0, 40)), np.uint8, "with pixels"),
        (np.zeros((40, 40), complex), np.uint8, "complex"),
        (np.zeros((40, 40)), np.float32, "uint8 or uint16"),
    ],
)
def test_wrong_arguments_are_refused(image, dtype, message):
    with pytest.raises(ValueError, match=message):
        enhance_image(image, dtype=dtype)
