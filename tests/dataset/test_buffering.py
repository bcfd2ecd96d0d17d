"""Buffering in pieces, against GEOS doing it at once."""

import time

import numpy as np
import pytest
import shapely

from xrayprep.dataset.buffering import buffer


def rough(count, seed=0, radius=100, roughness=3):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    radii = radius + np.random.default_rng(seed).uniform(-roughness, roughness, count)
    return (radii * [np.cos(angles), np.sin(angles)]).T


GEOMETRIES = {
    "outline": shapely.Polygon(rough(401)),
    "with a hole": shapely.Polygon(rough(300), [rough(250, 1, 50)]),
    "pieces": shapely.MultiPolygon([(rough(300), []), (rough(30) + 300, [])]),
    "line": shapely.LineString(rough(600)[:409]),
    "mixed": shapely.GeometryCollection(
        [shapely.Polygon(rough(300)), shapely.MultiLineString([[(200, 0), (250, 0)]])]
    ),
}


@pytest.mark.parametrize("distance", [2, 20])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_it_covers_what_geos_does(name, distance):
    ours, theirs = buffer(GEOMETRIES[name], distance), GEOMETRIES[name].buffer(distance)
    assert ours.is_valid
    assert ours.symmetric_difference(theirs).area < 0.005 * distance * theirs.length


def test_a_line_keeps_its_flat_ends_and_has_no_gaps():
    line = shapely.LineString([(x, 0) for x in range(501)])
    assert buffer(line, 5, cap_style="flat").equals(shapely.box(0, -5, 500, 5))


def test_its_cost_follows_the_points():
    def seconds(count):
        start = time.process_time()
        buffer(shapely.Polygon(rough(count)), 100)
        return time.process_time() - start

    assert seconds(8000) < 24 * seconds(1000)  # Quadratic would be 64.
