import math

import cv2
import msgspec
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from xrayprep.dataset import annotate, make_shape
from xrayprep.images import Spacing
from xrayprep_detector import Detection
from xrayprep_detector.inspection.measuring import measured
from xrayprep_detector.measures import label_region, measure, outline_region


def blob(seed):
    rng = np.random.default_rng(seed)
    angles = np.linspace(0, math.tau, 24, endpoint=False)
    return 100 + rng.uniform(20, 80, (24, 1)) * np.c_[np.cos(angles), np.sin(angles)]


def outlined(points):
    return Detection.from_arrays("pore", 0.9, (*points.min(0), *points.max(0)), points)


@pytest.mark.parametrize("seed", range(5))
def test_measures_match_their_definitions_on_oblong_pixels(seed):
    found = measured(outlined(blob(seed)), Spacing(0.1, 0.3, "part"))
    for scale, sizes in (
        ((1, 1), (found.area, found.length, found.diameter)),
        ((0.3, 0.1), (found.area_mm2, found.length_mm, found.diameter_mm)),
    ):
        points = np.multiply(found.outline, scale)
        area = cv2.contourArea(np.float32(points))
        length = max(math.dist(one, other) for one in points for other in points)
        assert sizes == pytest.approx((area, length, math.sqrt(4 * area / math.pi)), 1e-5)


@pytest.mark.parametrize("outline", [None, [], [(1, 2), (4, 6)], [(1, 2), (2, 3), (3, 4)]])
def test_the_box_stands_in_for_an_outline_that_encloses_nothing(outline):
    found = Detection.from_arrays("pore", 0.9, (1, 2, 4, 6), outline)
    assert found.outline == ((1, 2), (4, 2), (4, 6), (1, 6))
    assert (found.area, found.length, found.as_annotation().box_only) == (12, 5, True)


def test_a_ring_that_crosses_itself_keeps_both_lobes():
    assert measure(outline_region([(0, 0), (4, 4), (4, 0), (0, 4)])).area == 8


def test_a_label_in_pieces_is_measured_as_one():
    label = annotate("a", [make_shape("rectangle", (x, 0, x + 2, 5)) for x in (0, 1, 10)])
    assert measure(label_region(label))[:2] == (25, 13)


def test_every_output_has_the_same_outline():
    found = outlined(blob(0))
    assert msgspec.json.decode(msgspec.json.encode(found), type=Detection) == found
    flat = np.ravel(found.outline).tolist()
    assert list(map(float, found.row()["outline"].split())) == flat
    assert list(found.as_annotation().shapes[0].points) == flat
    entry = found.coco()
    [painted] = coco_mask.area(coco_mask.frPyObjects(entry["segmentation"], 200, 200))
    assert painted == pytest.approx(entry["area"], 0.01)
