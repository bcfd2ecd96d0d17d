import cv2
import numpy as np
import pytest

from xrayprep.enhancement import Window, enhance_image, find_window, normalise
from xrayprep.simulation import simulate_wheel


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
    assert [*find_window(faulty)] == pytest.approx([*find_window(plate)], abs=5)


def test_pores_at_the_bright_end_leave_the_window_alone(plate):
    porous = plate.copy()
    porous[100:112, 480:492] += 40
    assert [*find_window(porous)] == pytest.approx([*find_window(plate)], abs=2)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("level", [200, 4000])
def test_a_small_region_beyond_the_bulk_is_not_clipped(plate, level, dtype):
    plate[200:212, 200:212] = np.random.default_rng(0).normal(level, 3, (12, 12))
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


Y, X = np.mgrid[:400, :500]
LETTERS = cv2.putText(np.zeros(X.shape, np.uint8), "LOT 7 160 kV", (10, 40), 0, 1, 1, 3) > 0
DISC = np.hypot(X - 100, Y - 300)
# Where each lies, its level and noise beside a plate of 21,500 to 22,500, and the blur of its edge.
INTRUDERS = {
    "white caption": (LETTERS, 65535, 0, 0),
    "black caption": (LETTERS, 0, 0, 0),
    "smooth caption": (LETTERS, 65535, 0, 0.7),
    "lead letters": (LETTERS, 500, 5, 1),
    "faint lead letters": (LETTERS, 20_600, 3, 1),
    "padding": (np.abs(Y - 200) > 120, 0, 0, 0),
    "collimator": (np.abs(Y - 200) > 90, 300, 3, 5),
    "saturated beam": (Y < 120, 65535, 0, 2),
}


def covered(plate, where, level, noise, blur):
    share = cv2.GaussianBlur(where * 1.0, (0, 0), blur) if blur else where * 1.0
    cover = np.random.default_rng(1).normal(level, noise, plate.shape)
    return np.rint(plate * (1 - share) + cover * share).clip(0, 65535)


def share_of_range(image):
    shown = normalise(image)
    return shown[190:210, -10:].mean() - shown[190:210, :10].mean()


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
@pytest.mark.parametrize("name", INTRUDERS)
def test_nothing_beside_the_part_takes_its_range(plate, name, dtype):
    plate = plate + 20_000
    image = covered(plate, *INTRUDERS[name]).astype(dtype)
    assert share_of_range(image) > 0.8 * share_of_range(plate)
    assert np.all(np.diff(normalise(np.arange(65536)[None], find_window(image))) >= 0)


def test_a_caption_changes_the_window_by_no_more_than_the_noise(plate):
    window = find_window(np.where(LETTERS, 65535, plate))
    assert not window.bends
    assert [*window] == pytest.approx([*find_window(plate)], abs=6)


@pytest.mark.parametrize(
    ("where", "level"), [(DISC < 25, 200), (np.abs(Y - 300) < 14, 9000)], ids=["boss", "fin"]
)
@pytest.mark.parametrize("pore", [15, -15])
def test_a_pore_shows_in_a_thick_boss_and_a_thin_fin(plate, where, level, pore):
    sound = covered(plate, where, level, 3, 1.5)
    change = enhance_image(sound + pore * (DISC < 4)).astype(float) - enhance_image(sound)
    assert change[DISC < 3].mean() * np.sign(pore) > 5 * abs(pore) * 255 / np.ptp(sound)


@pytest.mark.parametrize("size", [96, 192, 512])
def test_a_part_that_fills_its_range_has_a_linear_window(size):
    for seed in range(10):
        wheel = simulate_wheel(size, rng=seed).pixels
        assert find_window(wheel) == find_window(wheel, close_gaps=False)


def test_without_closing_gaps_only_overlays_are_left_out(plate):
    marked = covered(plate, DISC < 12, 20_000, 3, 1)
    assert find_window(marked).bends
    window = find_window(marked, close_gaps=False)
    assert not window.bends and window.high > 20_000
    assert find_window(np.where(LETTERS, 65535, plate), close_gaps=False).high < 3000


def test_a_step_wedge_keeps_a_linear_scale_beside_a_caption():
    wedge = np.random.default_rng(0).normal(20_000 * 0.55 ** (X // 100), 30)
    window = find_window(np.where(LETTERS, 65535, wedge))
    assert not window.bends and window.high < 25_000


def part_in_the_beam(side, noise, falloff=0.0):
    """Return a tapering square part in an unsaturated beam, without and with a pore."""
    y, x = np.mgrid[-256:256, -256:256]
    inside = cv2.GaussianBlur((np.maximum(abs(x), abs(y)) < side / 2) * 1.0, (0, 0), 1.5)
    part = 2000 + 500 * np.clip(2 * x / side, -1, 1)
    beam = 40_000 * (1 - falloff * (y / 512 + 0.5))
    grain = noise * np.random.default_rng(0).standard_normal(x.shape)
    pore = np.hypot(x, y) < 4
    means = [(part + depth * pore) * inside + beam * (1 - inside) for depth in (0, 100)]
    return *(mean + np.sqrt(mean) * grain for mean in means), pore


@pytest.mark.parametrize("falloff", [0, 0.3])
@pytest.mark.parametrize("noise", [0.05, 0.3, 1])
@pytest.mark.parametrize("side", [50, 100, 300])
def test_a_pore_shows_in_a_part_of_any_size_in_the_open_beam(side, noise, falloff):
    sound, porous, pore = part_in_the_beam(side, noise, falloff)
    change = enhance_image(porous).astype(float) - enhance_image(sound)
    assert change[pore].mean() > 15 * 100 * 255 / np.ptp(sound)


@pytest.mark.parametrize("sign", [1, -1], ids=["panel", "film"])
def test_the_beam_is_shown_no_noisier_than_the_part(sign):
    shown = normalise(sign * part_in_the_beam(100, 1)[0])
    beam, part = (np.diff(shown[at : at + 60, 226:286], axis=0).std() for at in (20, 226))
    assert beam == pytest.approx(part, rel=0.2)


@pytest.mark.parametrize(("radius", "density"), [(40, 2.5), (62, 1.0), (120, 1.5)])
def test_a_pore_shows_on_the_flank_of_a_round_bar(radius, density):
    y, x = np.mgrid[-256:256, -256:256]
    thickness = np.sqrt(np.clip(1 - (x / radius) ** 2, 0, 1))
    pore = np.hypot(x - 0.55 * radius, y) < 4
    grain = 0.2 * np.random.default_rng(0).standard_normal(x.shape)
    means = [40_000 * np.exp(depth * pore - density * thickness) for depth in (0, 0.05)]
    sound, porous = (mean + np.sqrt(mean) * grain for mean in means)
    change = enhance_image(porous).astype(float) - enhance_image(sound)
    assert change[pore].mean() > 2 * (porous - sound)[pore].mean() * 255 / np.ptp(sound)


@pytest.mark.parametrize("sign", [1, -1], ids=["panel", "film"])
@pytest.mark.parametrize("ball", [False, True], ids=["bar", "ball"])
@pytest.mark.parametrize(("radius", "density"), [(50, 2.0), (90, 0.7), (160, 3.5)])
def test_a_pore_shows_just_under_the_outline_of_a_round_part(radius, density, ball, sign):
    y, x = np.mgrid[-256:256, -256:256]
    thickness = np.sqrt(np.clip(1 - (np.hypot(x, y * ball) / radius) ** 2, 0, 1))
    pores = [np.hypot(x - at, y) < 3 for at in (radius - 5, 12 - radius)]
    grain = np.random.default_rng(0).standard_normal(x.shape)
    means = [40_000 * np.exp(depth * sum(pores) - density * thickness) for depth in (0, 0.06)]
    sound, porous = (sign * (mean + np.sqrt(mean) * grain) for mean in means)
    change = enhance_image(porous).astype(float) - enhance_image(sound)
    for pore in pores:
        linear = (porous - sound)[pore].mean() * 255 / np.ptp(sound)
        assert change[pore].mean() / linear > 0.4
