import numpy as np
import pytest
import shapely

from xrayprep_detector.models.network import IGNORED, NO_OUTLINE
from xrayprep_detector.training.labels import Labels

NONE = np.zeros((0, 4))


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_has_the_area_and_the_centre_of_its_outline(seed):
    rng = np.random.default_rng(seed)
    disc = shapely.Point(rng.uniform(15, 25, 2)).buffer(rng.uniform(4, 12))
    ring = shapely.get_coordinates(disc)[:-1]
    mask = Labels(np.array([disc.bounds]), np.zeros(1, int), ((ring,),), NONE).mask((50, 40))
    assert mask.shape == (40, 50)
    assert mask.sum() == pytest.approx(disc.area, rel=0.03)
    rows, columns = np.indices(mask.shape) + 0.5
    centre = [np.average(each, weights=mask) for each in (columns, rows)]
    assert centre == pytest.approx(disc.centroid.coords[0], abs=0.1)


def test_boxes_and_ignored_regions_are_marked_also_past_the_edge():
    boxes, ignored = np.array([[-5.0, 2, 4, 6]]), np.array([[6.0, -9, 30, 3], [-9, -9, -2, -2]])
    expected = np.zeros((8, 10))
    expected[2:6, :4], expected[:3, 6:] = NO_OUTLINE, IGNORED
    assert np.array_equal(Labels(boxes, np.zeros(1, int), ((),), ignored).mask((10, 8)), expected)
