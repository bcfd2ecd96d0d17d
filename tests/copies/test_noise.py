"""What different exposures from one detector share makes no copies."""

import cv2
import numpy as np
import pytest

from copies.pictures import casting, jpeg, matches, to_8_bits, warp
from xrayprep.enhancement import enhance_image

pytestmark = pytest.mark.filterwarnings("error")

SHAPE = (300, 340)
NOISE = 100


def weld(seed):
    """A wavy dark seam on a mottled plate, both different for each seed."""
    rng = np.random.default_rng([seed, 1])
    y, x = np.mgrid[: SHAPE[0], : SHAPE[1]]
    seam = np.exp(-(((x - 170 - 12 * np.sin(y / 25 + rng.uniform(0, 6))) / 15) ** 2))
    mottle = cv2.GaussianBlur(rng.normal(0, 8_000, SHAPE), (0, 0), 5)
    return 20_000 - 5_000 * seam + mottle + rng.normal(0, NOISE, SHAPE)


def from_one_detector(scene, strength):
    """Add a fixed pattern `strength` times the noise, dead lines and a caption."""
    pixels = scene + np.random.default_rng(99).normal(0, strength * NOISE, SHAPE)
    pixels[93], pixels[:, 193] = 0, 0
    ink = cv2.putText(np.zeros(SHAPE, np.uint8), "STATION 2 160 kV", (8, 24), 0, 0.7, 1, 2)
    return np.where(ink, 65_535, pixels).astype(np.uint16)


AFTERWARDS = {
    "raw": lambda p: p,
    "8 bits": to_8_bits,
    "prepared": lambda p: jpeg(enhance_image(p), 95),
    "flipped": lambda p: p[::-1],
    "cropped": lambda p: p[7:, 12:],
    "resized and rotated": lambda p: warp(p, 0.8, 4),
}


@pytest.mark.parametrize("edit", AFTERWARDS)
@pytest.mark.parametrize("strength", [0, 1, 3, 10])
def test_two_welds_from_one_detector_are_different(strength, edit):
    one, other = (from_one_detector(weld(seed), strength) for seed in (0, 1))
    change = AFTERWARDS[edit]
    assert matches([one, change(other)]) == []
    assert matches([change(one), change(other)]) == []


@pytest.mark.parametrize("edit", ["raw", "8 bits", "prepared", "flipped", "cropped"])
@pytest.mark.parametrize("strength", [0, 1, 2, 3])
def test_two_castings_of_one_design_from_one_detector_are_different(strength, edit):
    one, other = (from_one_detector(casting(seed, SHAPE, NOISE), strength) for seed in (0, 1))
    change = AFTERWARDS[edit]
    assert matches([one, change(other)]) == []
    assert matches([change(one), change(other)]) == []


@pytest.mark.parametrize("edit", AFTERWARDS)
@pytest.mark.parametrize("strength", [1, 10])
def test_a_copy_is_found_among_welds_from_one_detector(strength, edit):
    welds = [from_one_detector(weld(seed), strength) for seed in range(4)]
    found = matches([*welds, AFTERWARDS[edit](welds[2])])
    assert [(match.first, match.second) for match in found] == [(2, 4)]


def test_one_caption_on_two_empty_frames_makes_no_copies():
    frames = [from_one_detector(np.full(SHAPE, grey), 0) for grey in (9_000, 30_000)]
    assert matches(frames) == []


@pytest.mark.parametrize("added", [0.3, 0.5, 0.8])
def test_a_copy_with_added_noise_is_found(added):
    one = casting(0, SHAPE, NOISE)
    noisier = one + np.random.default_rng(1).normal(0, added * NOISE, SHAPE)
    assert len(matches([one, noisier.astype(np.uint16)])) == 1


@pytest.mark.parametrize("edit", ["raw", "prepared"])
@pytest.mark.parametrize("strength", [4, 5])
def test_frames_treated_alike_are_told_apart_under_a_stronger_pattern(strength, edit):
    frames = [from_one_detector(casting(seed, SHAPE, NOISE), strength) for seed in (0, 1)]
    assert matches([AFTERWARDS[edit](each) for each in frames]) == []


@pytest.mark.parametrize("qualities", [(100, 98), (97, 95), (95, 90), (90, 80), (75, 60)])
def test_two_jpegs_of_one_noisy_image_are_not_taken_for_two_exposures(qualities):
    source = to_8_bits(casting(0, SHAPE, 1_000))
    assert len(matches([jpeg(source, each) for each in qualities])) == 1
    assert len(matches([source, jpeg(source, qualities[0])])) == 1


def test_an_open_beam_that_shows_only_the_fixed_pattern_makes_no_copies():
    def frame(seed):
        pixels = 190 + np.random.default_rng(99).normal(0, 1.5, (572, 768))
        pixels[:, :130] += np.random.default_rng(seed).normal(-50, 4, (572, 130))
        return pixels.astype(np.uint8)

    assert matches([frame(0), frame(1)]) == []
    assert len(matches([frame(0), jpeg(frame(0), 90)])) == 1


def test_a_film_longer_than_opencv_can_warp_matches_its_copy():
    film = to_8_bits(casting(0, (40, 33_000)))
    assert len(matches([film, jpeg(film, 95)])) == 1
