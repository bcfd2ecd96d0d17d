import cv2
import numpy as np
import pytest

from copies.pictures import casting, groups, jpeg, matches, shift, to_8_bits, warp
from xrayprep.copies import Match, find_copies, fingerprint
from xrayprep.copies.symmetry import SYMMETRIES, orient
from xrayprep.enhancement import RECIPES, enhance_image
from xrayprep.simulation import simulate_wheel

pytestmark = pytest.mark.filterwarnings("error")

EDITS = {
    "jpeg 60": lambda p: jpeg(to_8_bits(p), 60),
    "narrow window": lambda p: to_8_bits(p, 14_000, 22_000),
    "gamma": lambda p: to_8_bits(p, gamma=0.4),
    "inverted": lambda p: 65535 - p,
    "constant fill": lambda p: shift(p, 21, 25),
    "reflected fill": lambda p: shift(p, 0, 47, "reflect"),
    "replicated fill": lambda p: shift(p, 41, 0, "edge"),
    "cropped": lambda p: p[9:, :-14],
    "clahe": lambda p: cv2.createCLAHE(3.0).apply(to_8_bits(p)),
    "default recipe": lambda p: enhance_image(p, RECIPES["default"]),
    "all at once": lambda p: jpeg(
        shift(np.rot90(255 - enhance_image(p, RECIPES["strong"])), 13, 18, "reflect"), 70
    ),
}


@pytest.mark.parametrize("shape", [(211, 243), (801, 1030)])
@pytest.mark.parametrize("edit", EDITS)
def test_a_copy_is_found_and_another_casting_is_not(edit, shape):
    one, other = casting(0, shape), casting(1, shape)
    found = matches([one, EDITS[edit](one), EDITS[edit](casting(2, shape)), other])
    assert [(match.first, match.second) for match in found] == [(0, 1)]


@pytest.mark.parametrize("shape", [(9, 7), (211, 243), (600, 515)])
@pytest.mark.parametrize("symmetry", SYMMETRIES)
def test_the_reported_symmetry_turns_the_second_picture_onto_the_first(symmetry, shape):
    pictures = [casting(0, shape), orient(casting(0, shape), symmetry)]
    (match,) = matches(pictures)
    assert np.array_equal(orient(pictures[1], match.symmetry), pictures[0])
    assert match.identical == (symmetry == 0)
    assert (match.overlap, match.shifted, match.retouched) == (1, False, False)


@pytest.mark.parametrize(
    "step, min_overlap, expected", [(40, 0.8, [0.8]), (60, 0.8, []), (60, 0.5, [0.7])]
)
def test_two_crops_count_when_they_share_enough(step, min_overlap, expected):
    whole = casting(0, (200, 300))
    found = matches([whole[:, :200], whole[:, step : step + 200]], min_overlap=min_overlap)
    assert [match.overlap for match in found] == pytest.approx(expected)


def test_crops_on_either_side_of_a_size_threshold_match():
    whole = casting(0, (410, 410))
    assert len(matches([whole, whole[15:, 15:]])) == 1


def test_two_augmented_copies_match_without_their_source():
    source = enhance_image(casting(0))
    one = jpeg(shift(source, 12, 20), 80)
    other = jpeg(shift(source, 19, 8, "reflect")[:, ::-1], 80)
    assert len(matches([one, other])) == 1


def with_fixed_pattern(pixels):
    return pixels + np.random.default_rng(99).normal(0, 300, pixels.shape)


def with_text_and_frame(pixels):
    pixels = to_8_bits(pixels)
    cv2.putText(pixels, "LINE 4 160 kV", (20, 60), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 255)
    return jpeg(cv2.rectangle(pixels, (0, 0), pixels.shape[::-1], 0, 30), 85)


@pytest.mark.parametrize(
    "shared", [with_fixed_pattern, with_text_and_frame, EDITS["jpeg 60"], enhance_image]
)
def test_what_a_line_adds_to_every_picture_makes_no_copies(shared):
    assert matches([shared(casting(seed)) for seed in range(6)]) == []


@pytest.mark.parametrize("size", [64, 128, 400])
def test_sound_wheels_of_one_design_and_pose_are_different(size):
    wheels = [simulate_wheel(size, rng=seed, design=3, defects=0).pixels for seed in range(6)]
    assert groups(matches([*wheels, wheels[2][::-1]]), range(7)) == {frozenset({2, 6})}


@pytest.mark.parametrize("size", [100, 400])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_blank_and_smooth_pictures_are_different(dtype, size):
    y, x = np.mgrid[:size, :size] / size
    smooth = [np.full_like(x, 0), np.full_like(x, 9), 200 * x, 200 * x + 5, 100 * x + 73 * y]
    smooth += [100 * x + 73 * y + 20, 99 * (x**2 + y**2), 99 * (x**2 + y**2) + 7]
    for at in (0.4, 0.45):
        smooth.append(np.where(np.hypot(x - at, y - 0.5) < 0.2, 200, 50))
        smooth.append(100 * x + 73 * y + 40 * (np.hypot(x - at, y - 0.2) < 0.1))
    assert matches([pixels.astype(dtype) for pixels in smooth]) == []


def test_a_second_frame_of_a_still_surface_under_other_light_is_different():
    rng = np.random.default_rng(0)
    surface = 128 + cv2.GaussianBlur(rng.normal(0, 20, (240, 240)), (0, 0), 0.7)
    surface += np.linspace(-100, 100, 240)
    one, other = surface + rng.normal(0, 4, (2, 240, 240))
    other[190:] += 15
    assert matches([one, other]) == []


@pytest.mark.parametrize("inverted", [False, True])
def test_a_jpeg_that_erased_the_noise_matches_its_source_only(inverted):
    one, other = (simulate_wheel(1200, rng=seed, design=2, defects=0).pixels for seed in (0, 1))
    compressed = jpeg(to_8_bits(one, 0, 65_535, gamma=0.9), 60)[3:, 5:]
    found = matches([one, other, 255 - compressed if inverted else compressed])
    assert [(match.first, match.second) for match in found] == [(0, 2)]


def test_identical_pictures_get_a_linear_number_of_matches_and_no_decoding():
    found = find_copies([fingerprint(casting(0))] * 500, pytest.fail, workers=2)
    assert len(found) == 499
    assert all(match.identical for match in found)


def test_a_large_family_of_copies_is_connected_by_a_tree():
    source = to_8_bits(casting(0, (120, 130)))
    pictures = [jpeg(shift(source, i // 8, i % 8, "reflect"), 70 + i % 20) for i in range(64)]
    found = matches(pictures, workers=2)
    assert len(found) == 63
    assert groups(found, range(64)) == {frozenset(range(64))}


def test_two_sets_of_exact_copies_are_joined_by_their_looser_link():
    source = to_8_bits(casting(0))
    pictures = [shift(each, i, i) for each in (source, jpeg(source, 75)) for i in range(8)]
    assert groups(matches(pictures), range(16)) == {frozenset(range(16))}


def test_related_pictures_are_neither_decoded_nor_reported():
    source = casting(0)
    pictures = [source, source, shift(source, 5, 5), source[::-1]]
    fingerprints = [fingerprint(pixels) for pixels in pictures]
    assert find_copies(fingerprints, pytest.fail, workers=1, related="aaaa") == []
    (match,) = matches([*pictures, jpeg(to_8_bits(source), 90)], related=[*"aaaa", None])
    assert match.second == 4
    with pytest.raises(ValueError, match="shorter"):
        matches(pictures, related="a")


def test_groups_depend_on_neither_order_nor_workers():
    pictures = [casting(seed) for seed in range(5)]
    pictures += [pictures[0], pictures[0].T, EDITS["all at once"](pictures[1])]
    expected = {frozenset({0, 5, 6}), frozenset({1, 7})}
    for workers in (1, 2, 3):
        order = np.random.default_rng(workers).permutation(8).tolist()
        assert groups(matches([pictures[i] for i in order], workers), order) == expected


def test_castings_of_one_design_are_seldom_decoded():
    pictures = [casting(seed, (160, 160)) for seed in range(300)]
    loads = []

    def load(index):
        loads.append(index)
        return pictures[index]

    assert find_copies([fingerprint(pixels) for pixels in pictures], load, workers=1) == []
    assert len(loads) < len(pictures)


def test_no_pictures_give_no_matches():
    assert matches([]) == []


@pytest.mark.parametrize(
    "details, phrase",
    [
        ({"identical": True}, "identical"),
        ({}, "the same values at another depth"),
        ({"retouched": True}, "re-encoded or enhanced"),
        ({"symmetry": 1, "shifted": True, "overlap": 0.912}, "flipped and shifted, 91% shared"),
        ({"symmetry": 5, "inverted": True, "retouched": True}, "turned and inverted"),
        ({"scale": 0.75, "degrees": 4.8}, "resized to 75% and rotated by 5°"),
    ],
)
def test_describe(details, phrase):
    assert Match(0, 1, **details).describe() == phrase


def test_known_pictures_are_compared_with_new_ones_and_not_with_each_other():
    whole = casting(0, (200, 300))
    crops = [whole[:, at : at + 200] for at in (0, 60, 30)]
    pictures = [casting(1), shift(casting(1), 5, 5), *crops]
    fingerprints = [fingerprint(pixels) for pixels in pictures]
    found = find_copies(fingerprints, pictures.__getitem__, workers=1, known=4)
    assert [(match.first, match.second) for match in found] == [(2, 4), (3, 4)]
    assert find_copies(fingerprints, pytest.fail, workers=1, known=5) == []


def test_a_stored_fingerprint_of_the_raw_picture_serves_for_its_enhanced_version():
    raw = [casting(0), casting(1), warp(casting(1), 0.7, 8)]
    on_disk = [*(jpeg(enhance_image(each), 95) for each in raw[:2]), raw[2]]
    found = find_copies(list(map(fingerprint, raw)), on_disk.__getitem__, workers=1, known=2)
    assert [(match.first, match.second) for match in found] == [(1, 2)]


def test_opencv_keeps_its_threads():
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        assert len(matches([casting(0), shift(casting(0), 5, 5)], workers=2)) == 1
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(before)
