import itertools
from pathlib import Path

import numpy as np
import pytest

from xrayprep.dataset import Sample, annotate, make_shape
from xrayprep.images import Header
from xrayprep.validation.labels import check_shapes
from xrayprep.validation.rules import Rules


def repeats(*boxes):
    defects = tuple(
        annotate("pore", [make_shape("rectangle", box)], index=at) for at, box in enumerate(boxes)
    )
    sample = Sample(
        name="a", path=Path("a"), header=Header("png", 400, 400, 8), annotations=defects
    )
    return [each for each in check_shapes([sample], Rules()) if each.code == "box-repeated"]


@pytest.mark.parametrize("side", [4, 10, 200])
def test_a_box_moved_by_up_to_two_pixels_repeats(side):
    box = np.array([20, 30, 20 + side, 30 + side])
    for x, y in itertools.product(range(-3, 4), repeat=2):
        found = repeats(box.tolist(), (box + (x, y) * 2).tolist())
        assert [each.shape for each in found] == ([1] if max(abs(x), abs(y)) <= 2 else [])


def test_the_message_names_the_first_shape_and_the_distance():
    [found] = repeats((50, 50, 60, 60), (10, 10, 30, 30), (9, 12, 31, 29))
    assert (found.shape, found.message) == (2, "'pore' has the same box as shape 1, to within 2 px")


@pytest.mark.parametrize(
    "boxes",
    [
        [(10, 10, 12, 12), (12, 10, 14, 12)],
        [(10, 10, 13, 13), (12, 12, 15, 15)],
        [(10, 10, 90, 12), (10, 12, 90, 14)],
        [(10, 10, 30, 30), (10, 10, 30, 40)],
    ],
    ids=["specks that touch", "specks that overlap", "parallel cracks", "one inside another"],
)
def test_neighbours_do_not_repeat(boxes):
    assert repeats(*boxes) == []


def test_each_further_copy_is_named_once():
    assert [each.shape for each in repeats(*[(10, 10, 30, 30)] * 4)] == [1, 2, 3]
