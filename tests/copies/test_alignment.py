"""Resized and rotated copies, and what is reported of them."""

import cv2
import numpy as np
import pytest

from copies.pictures import casting, groups, jpeg, matches, to_8_bits, warp
from xrayprep.copies.alignment import Alignment
from xrayprep.copies.symmetry import orient
from xrayprep.enhancement import enhance_image

pytestmark = pytest.mark.filterwarnings("error")

SHAPE = (301, 362)


@pytest.mark.parametrize("seed", range(16))
def test_a_warped_copy_is_found_and_measured_and_another_casting_is_not(seed):
    rng = np.random.default_rng(seed)
    zoom, degrees, symmetry = 2 ** rng.uniform(-1, 1), rng.uniform(-15, 15), seed % 8
    one, other, third = (casting(3 * seed + each, SHAPE) for each in range(3))
    copy, stranger = (orient(warp(each, zoom, degrees), symmetry) for each in (one, third))
    (match,) = matches([one, copy, other, stranger])
    assert (match.first, match.second) == (0, 1)
    assert match.scale == pytest.approx(zoom, rel=0.003)
    assert match.degrees == pytest.approx(abs(degrees), abs=0.15)
    assert np.array_equal(orient(copy, match.symmetry), warp(one, zoom, degrees))


@pytest.mark.parametrize("zoom", [0.5, 0.99, 2])
@pytest.mark.parametrize("degrees", [0, -15])
def test_an_enhanced_warped_flipped_and_compressed_copy_is_found(zoom, degrees):
    one = casting(0, SHAPE)
    copy = jpeg(255 - warp(enhance_image(one), zoom, degrees)[::-1], 85)
    assert groups(matches([one, casting(1, SHAPE), copy]), "abc") == {frozenset("ac")}


@pytest.mark.parametrize("size", [(181, 150), (256, 256), (640, 640), (724, 602)])
@pytest.mark.parametrize("method", ["NEAREST", "LINEAR", "CUBIC", "AREA"])
def test_a_copy_resized_by_any_filter_to_any_shape_is_found(method, size):
    one = casting(0, SHAPE)
    copy = cv2.resize(one, size, interpolation=getattr(cv2, f"INTER_{method}"))
    assert len(matches([one, copy])) == 1


@pytest.mark.parametrize("zoom, degrees", [(0.5, 0), (0.75, 10), (1, 5), (2, -15)])
@pytest.mark.parametrize("shape", [(96, 128), (192, 192)])
def test_a_warped_copy_of_a_soft_texture_is_found(shape, zoom, degrees):
    noises = np.random.default_rng(0).normal(0, 200, (2, *shape))
    one, other = ((128 + cv2.GaussianBlur(each, (0, 0), 2)).astype(np.uint8) for each in noises)
    assert groups(matches([one, other, warp(one, zoom, degrees)]), "abc") == {frozenset("ac")}


@pytest.mark.parametrize("zoom", [0.6, 1.3, 2])
def test_a_zoom_within_the_frame_is_found(zoom):
    one = to_8_bits(casting(0, SHAPE))
    copy = cv2.warpAffine(one, cv2.getRotationMatrix2D((170, 160), 6, zoom), SHAPE[::-1])
    assert len(matches([one, copy])) == 1


def test_two_rotations_of_one_image_match_without_it():
    one = to_8_bits(casting(0, SHAPE))
    assert len(matches([jpeg(warp(one, 1, degrees), 90) for degrees in (12, -14)])) == 1


@pytest.mark.parametrize("seed", range(5))
def test_overlap_agrees_with_counting_pixels(seed):
    rng = np.random.default_rng(seed)
    affine = cv2.getRotationMatrix2D(rng.uniform(0, 200, 2).tolist(), rng.uniform(-40, 40), 1.3)
    alignment = Alignment((200, 300), (400, 500), np.vstack([affine, (0, 0, 1)]))
    inside = cv2.warpAffine(np.ones((200, 300)), affine, (500, 400)).sum()
    assert alignment.overlap == pytest.approx(inside / (200 * 300 * 1.3**2), abs=0.005)
    assert alignment.reversed().overlap == pytest.approx(alignment.overlap, abs=1e-4)
