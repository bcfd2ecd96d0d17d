"""Views that are merely numbered through, in one folder."""

from collections import defaultdict

import cv2
import numpy as np
import pytest

import xrayprep
from helpers import save, shape, write_labelme


def scene(seed):
    return cv2.resize(np.random.default_rng(seed).random((5, 6)), (48, 32))


LOOKS = {
    "programme": lambda part, view: scene(view) + 0.15 * scene(100 + part),
    "new design": lambda part, view: scene(view + 10 * (part > 6)) + 0.15 * scene(100 + part),
    "turned": lambda part, view: scene(100 + part) + 0.15 * scene((part, view)),
}


def write(folder, look, views, first=1):
    """Write (part, view) pairs under running numbers, and return each file's part."""
    parts = {}
    for number, (part, view) in enumerate(views, first):
        noise = np.random.default_rng(number).normal(0, 0.03, (32, 48))
        pixels = (1000 + 2000 * (look(part, view) + noise)).astype(np.uint16)
        path = save(folder / f"{number:04}.tif", pixels)
        write_labelme(path.with_suffix(".json"), path.name, [shape()], (48, 32))
        parts[path.name] = part
    return parts


def views_of(parts, views=4):
    return [(part, view) for part in parts for view in range(views)]


def splits_by_part(dataset, parts):
    found = defaultdict(set)
    for sample in dataset.samples:
        found[parts[sample.name]].add(sample.split)
    return found


def assert_whole(dataset, parts):
    splits = splits_by_part(dataset, parts).values()
    assert all(len(each) == 1 for each in splits)
    assert set().union(*splits) == {"train", "val", "test"}


def divided(folder, **options):
    return xrayprep.split_dataset(xrayprep.load(folder), **options)


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
@pytest.mark.parametrize("views", [2, 5])
def test_each_part_is_found_and_stays_whole(tmp_path, look, views):
    parts = write(tmp_path, look, views_of(range(12), views), first=views // 5 * 1037)
    dataset, report = divided(tmp_path)
    assert_whole(dataset, parts)
    assert (report.groups, report.largest_group) == (12, views)
    assert divided(tmp_path, group_by="none")[1].groups == 12 * views


def test_the_count_survives_views_that_are_repeated_skipped_or_missing(tmp_path):
    views = views_of(range(16))
    views.insert(14, views[14])
    views.remove((8, 0))
    views.remove((11, 3))
    parts = write(tmp_path, LOOKS["programme"], views)
    for path in (*tmp_path.glob("0001.*"), *tmp_path.glob("0023.*")):
        path.unlink()
    dataset, report = divided(tmp_path)
    assert_whole(dataset, parts)
    assert report.groups == 16


@pytest.mark.parametrize("designs", [1, 2, 3, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_single_views_in_any_order_stand_alone(tmp_path, designs, seed):
    views = enumerate(np.random.default_rng(seed).integers(designs, size=30))
    write(tmp_path, LOOKS["programme"], views)
    assert divided(tmp_path)[1].groups == 30


def test_a_change_of_design_still_leaves_enough_groups_for_the_ratios(tmp_path):
    write(tmp_path, LOOKS["programme"], [(part, part // 40) for part in range(80)])
    dataset, _ = divided(tmp_path)
    assert 6 <= sum(each.split == "test" for each in dataset.samples) <= 10


@pytest.mark.parametrize("look", ["programme", "turned"])
def test_a_small_batch_goes_on_where_the_last_one_stopped(tmp_path, look):
    views, parts = views_of(range(14)), {}
    for start, stop in ((0, 42), (42, 48), (48, 52), (52, 56)):
        parts |= write(tmp_path / f"in{start}", LOOKS[look], views[start:stop], start + 1)
        result = xrayprep.split(tmp_path / f"in{start}", tmp_path / "data")
    assert_whole(result.dataset, parts)
    assert result.split.groups == 14
    assert not xrayprep.validate(tmp_path / "data").findings


def test_validate_names_such_views_in_two_splits(tmp_path):
    write(tmp_path / "train", LOOKS["turned"], views_of(range(8)))
    (tmp_path / "test").mkdir()
    for path in (tmp_path / "train").glob("0006.*"):
        path.rename(tmp_path / "test" / path.name)
    [found] = xrayprep.validate(tmp_path).findings
    assert found.code == "parts-unclear" and "0006.tif" in found.path + found.other
    assert not xrayprep.validate(tmp_path, rules=xrayprep.Rules(group_by="none")).findings
