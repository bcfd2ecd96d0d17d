import shutil

import numpy as np
import pytest
import shapely
from msgspec.structs import replace

import xrayprep
from helpers import save, shape, write_labelme
from xrayprep import ReadOptions, RunOptions
from xrayprep.simulation import simulate_wheel
from xrayprep_detector.checkpoints.input_settings import Tiling
from xrayprep_detector.inference.preprocessing import fractions, preprocessing_for
from xrayprep_detector.training.image_store import ImageStore
from xrayprep_detector.training.planted import Planter

SIZE = (160, 112)


@pytest.fixture
def raw(tmp_path):
    for number in range(3):
        name = f"{'abc'[number]}.tif"
        save(tmp_path / "raw/train" / name, simulate_wheel(SIZE, rng=number, defects=0).pixels)
        region = shape("__ignore__", "rectangle", [[30, 10], [90, 60]])
        write_labelme((tmp_path / "raw/train" / name).with_suffix(".json"), name, [region], SIZE)
    return tmp_path / "raw"


def planter_of(source, scale=1.0):
    samples = xrayprep.load(source).samples
    tiling = Tiling(scale=scale, overlap=16, reduction=0.5)
    store = ImageStore(samples, preprocessing_for(samples, (64, 64), tiling), run=RunOptions())
    return store, Planter(store, ["defect"])


def check_changes(store, planter, index, where=None, share=1.0):
    """Check that the outlines hold the change, and keep off the ignored region."""
    image, boxes, labels, outlines = planter.frame(
        index, np.random.default_rng(0), where, spacing=30
    )
    left, top, right, bottom = where or (0, 0, *store[index].size)
    change = fractions(image.levels) - fractions(store[index].levels)[top:bottom, left:right]
    y, x = np.indices(change.shape) + 0.5
    shapes = shapely.union_all([shapely.Polygon(each) for each in outlines])
    near = shapely.contains_xy(shapes.buffer(3), x, y)
    assert len(boxes) == len(labels) == len(outlines) > 1
    assert (change[near] ** 2).sum() > 0.99 * share * (change**2).sum() > 0
    for box, outline in zip(boxes, outlines, strict=True):
        assert box == pytest.approx([*outline.min(0), *outline.max(0)], abs=5)
    zoom = store[index].size[0] / store[index].original[0]
    region = np.multiply(store.samples[index].reserved[0].box, zoom) - (left, top, left, top)
    assert shapes.intersection(shapely.box(*region)).area == 0


@pytest.mark.parametrize(("scale", "where"), [(1, None), (0.75, None), (1, (20, 8, 150, 108))])
def test_raw_images_change_inside_the_outlines_alone(raw, scale, where):
    store, planter = planter_of(raw, scale)
    for index in range(3):
        check_changes(store, planter, index, where)
    once, again = (planter.frame(1, np.random.default_rng(5), where) for _ in range(2))
    assert np.array_equal(once.image.levels, again.image.levels)


def test_a_window_may_pass_the_edge(raw):
    _, planter = planter_of(raw)
    frame = planter.frame(0, np.random.default_rng(0), (-40, -8, 200, 130), spacing=30)
    assert frame.image.size == (240, 138)
    assert (frame.boxes[:, :2] >= (40, 8)).all() and len(frame.boxes)


@pytest.mark.parametrize("corrected", [False, True])
def test_prepared_images_and_their_copies_are_planted_before_enhancement(raw, tmp_path, corrected):
    dark = np.random.default_rng(0).integers(100, 900, SIZE[::-1]).astype(np.uint16)
    read = ReadOptions(dark=save(tmp_path / "dark.tif", dark) if corrected else None)
    turns = xrayprep.Augmentation(quarter_turns=True)
    xrayprep.prepare(raw, tmp_path / "out", augmentation=turns, to="labelme", read=read)
    store, planter = planter_of(tmp_path / "out")
    assert len(store) == 9 and not planter.missing
    for index in range(9):
        untouched = planter.frame(index, np.random.default_rng(0), spacing=1e6)
        assert np.array_equal(untouched.image.levels, store[index].levels)
        # Enhancement adapts to the whole frame, and leaves halos.
        check_changes(store, planter, index, share=0.5)


def test_raw_frames_are_found_through_several_datasets_or_named_as_gone(raw, tmp_path):
    xrayprep.enhance(raw, tmp_path / "enhanced")
    xrayprep.augment(tmp_path / "enhanced", tmp_path / "more")
    store, planter = planter_of(tmp_path / "more")
    assert all(map(planter.enhances, range(len(store))))
    shutil.rmtree(raw)
    store, planter = planter_of(tmp_path / "more")
    assert len(planter.missing) == len(store)
    assert all("raw" in item.path for item in planter.missing)


def test_each_image_is_planted_in_by_its_own_intensity_sign(tmp_path):
    wheel = simulate_wheel(SIZE, rng=0, defects=0)
    save(tmp_path / "a.tif", wheel.pixels), save(tmp_path / "b.tif", ~wheel.pixels)
    store, _ = planter_of(tmp_path)
    film = store.samples[1]
    store.samples[1] = replace(film, header=replace(film.header, negative=True))
    planter = Planter(store, ["pore"])
    for index, sign in enumerate((1, -1)):
        new = planter.frame(index, np.random.default_rng(0), spacing=25)
        change = sign * (fractions(new.image.levels) - fractions(store[index].levels))
        assert change.min() == 0 < change.max()
        x, y = np.array([each.mean(0) for each in new.outlines]).astype(int).T
        assert (wheel.thickness[y, x] > 0).all()
