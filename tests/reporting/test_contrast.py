import numpy as np
import pytest

from xrayprep.dataset.shapes import annotate, make_shape
from xrayprep.reporting.contrast import contrast_to_noise

NOISE = 20.0
Y, X = np.mgrid[:121, :163] + 0.5
BACKGROUNDS = {
    "flat": 20_000 + 0 * X,
    "sloping": 20_000 + 30 * X - 18 * Y,
    "curved": 20_000 + 30 * X + 0.4 * (Y - 20) ** 2 - 0.2 * X * Y,
}
DISC = np.hypot(X - 90, Y - 50) <= 8
CRACK = (np.abs((X - 90) - (Y - 50)) <= 2) & (np.abs(Y - 50) < 20)


def defect(kind, *points):
    return annotate("pore", [make_shape(kind, points)])


OUTLINE = defect("circle", 90, 50, 98, 50)
BOX = defect("rectangle", 82, 42, 98, 58)


def planted(mask, ratio, background="sloping", seed=0):
    noise = np.random.default_rng(seed).normal(0, NOISE, X.shape)
    return (BACKGROUNDS[background] + noise + ratio * NOISE * mask).round().astype(np.uint16)


def typical(mask, ratio, label, background="sloping"):
    images = (planted(mask, ratio, background, seed) for seed in range(7))
    return np.median([contrast_to_noise(image, label) for image in images])


@pytest.mark.parametrize("background", BACKGROUNDS)
@pytest.mark.parametrize("ratio", [1, -3, 10])
def test_an_outline_gives_the_planted_ratio(ratio, background):
    assert typical(DISC, ratio, OUTLINE, background) == pytest.approx(abs(ratio), rel=0.12)


@pytest.mark.parametrize("ratio", [2, -5])
@pytest.mark.parametrize(
    ("mask", "box"),
    [
        (DISC, BOX),
        (DISC, defect("rectangle", 74, 36, 108, 66)),
        (CRACK, defect("rectangle", 68, 30, 112, 70)),
        ((np.abs(X - 90) < 2) & (np.abs(Y - 50) < 2), defect("rectangle", 88, 48, 92, 52)),
    ],
    ids=["tight", "loose", "diagonal crack", "4 px"],
)
def test_a_box_gives_the_ratio_of_what_is_in_it(mask, box, ratio):
    assert typical(mask, ratio, box, "curved") == pytest.approx(abs(ratio), rel=0.2)


@pytest.mark.parametrize("label", [OUTLINE, BOX])
def test_noise_alone_is_no_defect(label):
    assert typical(DISC, 0, label) < 0.2


def test_gain_offset_and_polarity_do_not_matter():
    image = planted(DISC, 4)
    expected = contrast_to_noise(image, OUTLINE)
    for other in (65_535 - image, image * 1e-30, image * 1e200, image + 1e9):
        assert contrast_to_noise(other, OUTLINE) == pytest.approx(expected, rel=1e-4)


def test_neighbours_hot_pixels_and_nan_stay_out_of_the_background():
    image = planted(DISC * 4 + (np.hypot(X - 106, Y - 50) <= 6) * 30, 1).astype(np.float32)
    image[37, 90], image[63, 88], image[50, 90] = 65_535, np.inf, np.nan
    others = [OUTLINE, defect("circle", 106, 50, 112, 50)]
    assert contrast_to_noise(image, OUTLINE, others) == pytest.approx(4, rel=0.12)


def test_a_defect_in_a_corner_is_measured():
    corner = defect("polygon", 0, 0, 12, 0, 12, 12, 0, 12)
    assert typical((X < 12) & (Y < 12), 5, corner) == pytest.approx(5, rel=0.15)


def test_a_large_defect_keeps_the_noise_of_single_pixels():
    image = np.random.default_rng(0).normal(0, 1, (900, 1000))
    image[300:600, 300:700] += 2
    large = defect("polygon", 300, 300, 700, 300, 700, 600, 300, 600)
    assert contrast_to_noise(image, large) == pytest.approx(2, rel=0.05)


def test_without_background_or_noise_there_is_no_ratio():
    assert contrast_to_noise(planted(DISC, 3), defect("rectangle", 0, 0, 163, 121)) is None
    assert contrast_to_noise(DISC.astype(np.float32), OUTLINE) is None
    assert contrast_to_noise(np.full(X.shape, np.nan), OUTLINE) is None
    assert contrast_to_noise(np.zeros(X.shape, np.uint8), OUTLINE) == 0
