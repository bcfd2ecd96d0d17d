import pickle

import msgspec
import numpy as np
import pytest

from copies.pictures import casting, matches
from xrayprep.copies import Fingerprint, fingerprint
from xrayprep.copies.symmetry import MATRICES, RELATIVE, SYMMETRIES, orient

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (2, 3), (23, 24), (24, 24), (25, 40_000)])
@pytest.mark.parametrize("dtype", ["u1", ">u2", "i4", "f2", "f4", "f8", "?"])
def test_any_shape_and_dtype_finds_its_flip_and_nothing_else(shape, dtype):
    rng = np.random.default_rng(0)
    one, other = rng.integers(0, 2 if dtype == "?" else 200, (2, *shape)).astype(dtype)
    one[0, 0], other[0, 0] = 0, 1
    other[-1, -1] = 1
    found = matches([one, other, one[::-1, ::-1]])
    assert [(match.first, match.second) for match in found] == [(0, 2)]


@pytest.mark.parametrize("shape", [(0, 5), (5,), (5, 5, 3)])
def test_what_is_not_a_grey_picture_is_refused(shape):
    with pytest.raises(ValueError, match="grey image"):
        fingerprint(np.zeros(shape))


@pytest.mark.parametrize("scale, offset", [(1e-20, 0), (1e200, 0), (1, 1e12), (-1, 0)])
def test_floats_of_any_range_with_holes_match_their_source(scale, offset):
    source = casting(0)
    floats = source * float(scale) + offset
    floats[50:60, 70:90] = np.nan
    floats[100, 100], floats[120, 30] = np.inf, -np.inf
    assert len(matches([source, floats, casting(1)])) == 1


def test_a_picture_of_nan_only_matches_itself():
    nothing = np.full((64, 64), np.nan, np.float32)
    assert [match.identical for match in matches([nothing, nothing.copy(), casting(0)])] == [True]


def test_a_fingerprint_is_small_picklable_and_leaves_the_pixels_alone():
    pixels = casting(0, (1100, 1300)).astype(np.float32)
    pixels.flags.writeable = False
    stored = pickle.dumps(fingerprint(pixels))
    assert len(stored) < 8_000
    assert pickle.loads(stored) == fingerprint(pixels)


def test_byte_order_and_memory_layout_do_not_matter():
    pixels = casting(0)
    assert fingerprint(pixels) == fingerprint(np.asfortranarray(pixels.astype(">u2")))


@pytest.mark.parametrize("first", SYMMETRIES)
def test_the_symmetry_tables_agree_with_moving_pixels(first):
    pixels = np.arange(15).reshape(3, 5)
    turned = orient(pixels, first)
    x, y = MATRICES[first] @ (2, -1)
    assert turned[turned.shape[0] // 2 + y, turned.shape[1] // 2 + x] == pixels[0, 4]
    for second in SYMMETRIES:
        via = orient(orient(pixels, RELATIVE[first, second]), first)
        assert np.array_equal(via, orient(pixels, second))


def test_a_stored_fingerprint_comes_back_unless_it_is_damaged_or_of_another_version():
    original = fingerprint(casting(0))
    stored = original.to_bytes()
    assert Fingerprint.from_bytes(stored) == original
    version, *fields = msgspec.msgpack.decode(stored)
    unusable = [b"", stored[:-9], msgspec.msgpack.encode([version + 1, *fields])]
    for at in (2, 3):  # keypoints and thumbnail
        cut = [each[:-1] if index == at else each for index, each in enumerate(fields)]
        unusable.append(msgspec.msgpack.encode([version, *cut]))
    assert [Fingerprint.from_bytes(each) for each in unusable] == [None] * 5
