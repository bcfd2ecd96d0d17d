"""Packed defects must be what the same shapes give one by one, and areas what GEOS gives."""

import json
import pickle

import numpy as np
import pytest
import shapely
from PIL import Image

import xrayprep
from xrayprep.dataset import areas
from xrayprep.dataset.packed import PackedDefects
from xrayprep.dataset.regions import polygon_areas
from xrayprep.formats import plain_labelme


def random_ring(rng):
    """A blob, a star that goes round twice, a scribble, or a figure on whole pixels."""
    count, kind = rng.integers(3, 12), rng.integers(4)
    angles = np.linspace(0, (4 if kind == 1 else 2) * np.pi, count, endpoint=False)
    ring = 30 + np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(5, 20, (count, 1))
    if kind > 1:
        ring = rng.uniform(10, 14, (count, 2))
    return (ring.round() if kind == 3 else ring)[:: rng.choice([1, -1])]


def test_areas_are_those_of_geos():
    rng = np.random.default_rng(0)
    rings = [random_ring(rng) for _ in range(1000)]
    expected = [shapely.make_valid(shapely.Polygon(ring)).area for ring in rings]
    found = polygon_areas(np.vstack(rings), np.array([len(ring) for ring in rings]))
    assert found.tolist() == pytest.approx(expected, abs=1e-11)


def random_shape(rng):
    points, kind = random_ring(rng), "polygon"
    match rng.integers(30):
        case 0:
            points = points[:2]
        case 1:
            points = points + 25  # Over the edge
        case 2:
            points = points * 1e12
        case number if number < 10:
            points, kind = points[:2], "rectangle"
    label = rng.choice(["pore", "crack", "__ignore__", " "], p=[0.5, 0.44, 0.04, 0.02])
    return {"label": label, "points": points.tolist(), "shape_type": kind}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two folders with the same labels. An empty key makes the second's files not plain."""
    rng = np.random.default_rng(0)
    folders = [tmp_path_factory.mktemp(name) for name in ("plain", "careful")]
    for number in range(120):
        content = {
            "shapes": [random_shape(rng) for _ in range(rng.integers(4))],
            "imagePath": f"{number}.png",
            "flags": [{}, {"NG": True}, {"simulated": True, "seen": False}][number % 3],
        }
        for folder, more in zip(folders, ({}, {"note": None}), strict=True):
            Image.new("L", (64, 60)).save(folder / f"{number}.png")
            (folder / f"{number}.json").write_text(json.dumps(content | more))
    return folders


@pytest.mark.parametrize("workers", [1, 2])
def test_plain_files_load_as_any_other(twins, workers, monkeypatch):
    monkeypatch.setattr(plain_labelme, "_FILES_PER_WORKER", 10)
    monkeypatch.setattr(plain_labelme, "_FILES_AT_ONCE", 16)
    monkeypatch.setattr(plain_labelme, "_CHARACTERS_AT_ONCE", 2000)
    plain, careful = (xrayprep.load(each, skip_bad=True, workers=workers) for each in twins)
    assert sum(isinstance(each.annotations, PackedDefects) for each in plain) > 40
    assert not any(isinstance(each.annotations, PackedDefects) for each in careful)
    for field in ("name", "annotations", "reserved", "doubtful", "provenance", "extra", "header"):
        assert [getattr(each, field) for each in plain] == [
            getattr(each, field) for each in careful
        ]
    assert [(f.code, f.shape) for f in plain.findings] == [
        (f.code, f.shape) for f in careful.findings
    ]
    assert xrayprep.stats(plain, skip_bad=True) == xrayprep.stats(careful, skip_bad=True)


def test_plain_files_give_the_same_coco_file(twins):
    run = xrayprep.RunOptions(skip_bad=True)
    plain, careful = (
        json.loads(xrayprep.convert_labelme_to_coco(f, f"{f}.json", run=run).output.read_text())
        for f in twins
    )
    assert (plain["images"], plain["annotations"]) == (careful["images"], careful["annotations"])


def test_packed_defects_act_as_their_tuple(twins):
    loaded = (each.defects for each in xrayprep.load(twins[0], skip_bad=True))
    packed = next(each for each in loaded if isinstance(each, PackedDefects) and len(each) == 3)
    own = tuple(packed)
    assert packed == own == pickle.loads(pickle.dumps(packed))
    assert packed not in ((), None, own[::-1])
    assert (packed[-1], packed[1:], packed.index(own[1])) == (own[-1], own[1:], 1)
    assert (packed + own, own + packed, sum([packed, packed], ())) == (own * 2,) * 3
    assert packed.areas == areas(own)
    with pytest.raises(IndexError):
        packed[3]
