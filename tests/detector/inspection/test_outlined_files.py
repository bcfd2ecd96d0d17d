"""Outlines in pictures and pre-labels."""

import json

import numpy as np
import pytest
import shapely

from detector.spots import spotted, spotter
from xrayprep.images import Spacing
from xrayprep_detector import Detection, Detector, Limits, detect
from xrayprep_detector.inspection.measuring import measured
from xrayprep_detector.inspection.pictures import draw_outcome


def outlined(region):
    return Detection.from_arrays("pore", 0.9, region.bounds, region.exterior.coords[:-1])


def painted(picture):
    return np.ptp(picture, axis=2) > 0


def test_a_pre_label_is_a_polygon_of_few_points(tmp_path, monkeypatch):
    region = shapely.Point(40, 30).buffer(12, quad_segs=40)
    found = [outlined(region), Detection("crack", 0.8, (5, 5, 10, 4))]
    monkeypatch.setattr(Detector, "describe", lambda *_: found)
    [outcome] = detect(spotted(tmp_path / "in/a.png"), spotter(), tmp_path / "out", to="labelme")
    polygon, box = json.loads(outcome.labels.read_text())["shapes"]
    assert (polygon["shape_type"], box["shape_type"]) == ("polygon", "rectangle")
    assert len(polygon["points"]) <= 32
    assert shapely.Polygon(polygon["points"]).area == pytest.approx(region.area, 0.05)


@pytest.mark.parametrize(
    "region",
    [shapely.Point(50, 50).buffer(1.5), shapely.LineString([(40, 40), (60, 60)]).buffer(0.7)],
    ids=["speck", "slanting crack"],
)
def test_an_outline_runs_all_around_a_small_defect_and_leaves_it_bare(region):
    picture = draw_outcome(np.zeros((100, 100), np.uint8), [outlined(region)], ["pore"])
    ys, xs = np.nonzero(painted(picture))
    drawn = shapely.multipoints(np.c_[xs, ys] + 0.5)
    around = shapely.points(region.buffer(2.5).exterior.segmentize(1).coords)
    assert drawn.distance(region) > 0.5 and shapely.distance(around, drawn).max() < 1


def test_captions_do_not_bury_a_crowded_film():
    film = np.zeros((200, 1500), np.uint8)
    corners = [(x, y) for x in range(10, 1490, 30) for y in range(20, 190, 40)]
    found = [Detection("pore", 0.9, (x, y, 5, 5)) for x, y in corners]
    for assessment in (None, Limits().assess(found, film, None)):
        covered = painted(draw_outcome(film, found, ["pore"], assessment)[:200])
        assert 0.02 < covered.mean() < 0.15
        assert not any(covered[y : y + 5, x : x + 5].any() for x, y in corners)


def test_a_caption_has_the_measure_that_its_reason_has(monkeypatch):
    captions = []
    monkeypatch.setattr(
        "xrayprep_detector.inspection.pictures.draw_annotations",
        lambda *_, **keys: captions.extend(keys["captions"]) or np.zeros((99, 99, 3), np.uint8),
    )
    spacing, pixels = Spacing(0.1, 0.1, "part"), np.zeros((99, 99), np.uint8)
    outlines = [(20, 20), (50, 20), (50, 60), (20, 60)], [(70, 70), (76, 70), (76, 78), (70, 78)]
    found = [
        measured(Detection.from_arrays("pore", 0.9, (0, 0, 90, 90), each), spacing)
        for each in outlines
    ]
    draw_outcome(pixels, found, ["pore"], Limits(max_diameter="3mm").assess(found, pixels, spacing))
    assert captions == ["[1] pore 0.90, diameter 3.91 mm", "pore 0.90, length 1 mm"]
