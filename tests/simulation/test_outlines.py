import numpy as np
import pytest
import shapely
from scipy.spatial.distance import pdist
from skimage.measure import find_contours

from xrayprep.simulation import DEFECT_KINDS, simulate_wheel
from xrayprep.simulation.synthetic import draw_defect


@pytest.mark.parametrize("kind", DEFECT_KINDS)
def test_a_wheels_outline_has_the_diameter_and_length_of_its_shadow(kind):
    errors = []
    for seed in range(12):
        wheel = simulate_wheel(
            192, rng=seed, defects=1, kinds=[kind], defect_size=(8, 30), contrast_to_noise=(25, 50)
        )
        shadow = np.abs(wheel.pixels.astype(float) - wheel.sound_pixels)
        contours = [each for each in find_contours(shadow, 0.2 * shadow.max()) if len(each) > 3]
        area = shapely.union_all([shapely.Polygon(each).buffer(0) for each in contours]).area
        outline = wheel.defects[0].outline
        length = pdist(outline).max() / pdist(np.vstack(contours)).max()
        errors.append((np.sqrt(shapely.Polygon(outline).area / area) - 1, length - 1))
    assert (np.median(np.abs(errors), axis=0) < (0.07, 0.05)).all()


@pytest.mark.parametrize("kind", DEFECT_KINDS)
def test_any_synthetic_outline_is_a_simple_polygon_inside_its_patch(kind):
    rng = np.random.default_rng(0)
    for length in np.geomspace(3, 300, 60):
        depth, outline = draw_defect(kind, length, rng.uniform(0.5, 2), rng)
        assert depth.max() == pytest.approx(1) and depth.min() >= 0
        assert shapely.Polygon(outline).is_valid
        assert outline.min() >= 0 and (outline <= depth.shape[::-1]).all()
