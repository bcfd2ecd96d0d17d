from itertools import combinations

import numpy as np
import pytest
import shapely

from xrayprep.simulation import DEFECT_KINDS, simulate_wheel
from xrayprep.simulation.shapes import draw_shape


def check_labels(wheel):
    """Hold the labels against the pixels that differ from the sound image."""
    height, width = wheel.pixels.shape
    polygons = [shapely.Polygon(defect.outline) for defect in wheel.defects]
    assert not any(a.intersects(b) for a, b in combinations(polygons, 2))

    rows, columns = np.nonzero(wheel.pixels != wheel.sound_pixels)
    sound = wheel.sound_pixels[rows, columns].astype(float)
    signal = (wheel.pixels[rows, columns] - sound) / [wheel.exposure.noise(s) for s in sound]
    points = shapely.points(columns + 0.5, rows + 0.5)
    distances = np.array([shapely.distance(polygon, points) for polygon in polygons])
    assert distances.min(axis=0).max() < 6
    assert wheel.thickness[rows, columns].min() > 1.5

    for index, (defect, polygon) in enumerate(zip(wheel.defects, polygons, strict=True)):
        assert polygon.is_valid
        assert shapely.box(0, 0, width, height).covers(polygon)
        assert np.array_equal(defect.outline, defect.outline.round(2))
        assert np.ptp(defect.outline, axis=0).min() >= 2

        own = distances.argmin(axis=0) == index
        inside = distances[index] == 0
        strength = -signal if defect.label == "inclusion" else signal
        peak = strength[inside].max()
        assert strength[own].min() > 0
        assert peak > 3.8
        # What a matched filter sees: noise alone reaches about 5.5 in four million pixels.
        assert np.linalg.norm(strength[inside]) > 6
        assert strength[own & ~inside].max(initial=0) < 0.5 * peak
        assert strength[inside].sum() > 0.75 * strength[own].sum()
        assert (strength[inside] > 0.1 * peak).sum() > 0.65 * polygon.area
        walls = wheel.thickness[rows[own], columns[own]]
        assert walls.min() - 0.5 < defect.thickness < walls.max() + 0.5


@pytest.mark.parametrize("kind", DEFECT_KINDS)
def test_outlines_match_the_changed_pixels_at_full_size(kind):
    wheel = simulate_wheel(2048, rng=5, defects=12, kinds=[kind])
    assert [defect.label for defect in wheel.defects] == [kind] * 12
    check_labels(wheel)


@pytest.mark.parametrize("size", [32, 64, 128, 256, (33, 47), (32, 400), (1027, 35), (515, 300)])
def test_outlines_match_at_small_and_odd_sizes(size):
    for seed in range(6):
        wheel = simulate_wheel(size, rng=seed)
        assert wheel.defects
        check_labels(wheel)


@pytest.mark.parametrize("kind", DEFECT_KINDS)
def test_shapes_are_simple_polygons_centred_on_their_shadow(kind):
    rng = np.random.default_rng(0)
    offsets = []
    for extent in np.geomspace(2, 150, 50):
        shape = draw_shape(kind, float(extent), 0.6, rng)
        polygon = shapely.Polygon(shape.outline.round(2))
        assert polygon.is_valid
        rows, columns = np.indices(shape.depth.shape) + 0.5
        centre = [np.average(axis, weights=shape.depth) for axis in (columns, rows)]
        offsets.append(np.subtract(centre, polygon.centroid.coords[0]))
    assert np.abs(np.median(offsets, axis=0)).max() < 0.1


def test_pores_land_in_thin_and_thick_sections_at_the_size_asked_for():
    wheel = simulate_wheel(1024, rng=3, view="hub", defects=60, kinds=["pore"], defect_size=(8, 9))
    walls = [defect.thickness for defect in wheel.defects]
    assert min(walls) < 15 < 35 < max(walls)
    assert all(7 < np.ptp(defect.outline, axis=0).max() < 11 for defect in wheel.defects)


@pytest.mark.parametrize("ratio", [3, 15])
def test_contrast_is_as_asked_for(ratio):
    wheel = simulate_wheel(1024, rng=0, defects=1, contrast_to_noise=(ratio, ratio))
    change = np.abs(wheel.pixels.astype(float) - wheel.sound_pixels)
    noise = wheel.exposure.noise(wheel.sound_pixels.flat[change.argmax()])
    assert change.max() / noise == pytest.approx(ratio, rel=0.1)


def test_sound_pixels_are_the_same_seed_without_defects():
    flawed, sound = simulate_wheel(600, rng=4), simulate_wheel(600, rng=4, defects=0)
    assert sound.defects == []
    assert np.array_equal(flawed.sound_pixels, sound.pixels)
    assert np.array_equal(sound.sound_pixels, sound.pixels)


def test_defects_that_cannot_fit_are_refused():
    with pytest.raises(ValueError, match=r"only \d+ of 50 defects fit"):
        simulate_wheel(32, rng=0, defects=50)
