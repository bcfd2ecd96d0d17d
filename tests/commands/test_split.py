from collections import Counter

import pytest

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape
from xrayprep import RunOptions


def splits_by(folder, key):
    found = {}
    for sample in xrayprep.load(folder).samples:
        found.setdefault(key(sample), set()).add(sample.split)
    return found


def test_every_stratum_gets_seven_two_one(tmp_path, cli):
    for number in range(60):
        shapes = [[], [shape("pore")], [shape("crack")]][number % 3]
        labelled(tmp_path / f"in/{number}.tif", number, shapes)
    outcome = cli("split", tmp_path / "in", "-o", tmp_path / "out", "--json")
    for split, each in (("train", 14), ("val", 4), ("test", 2)):
        counts = outcome.json["splits"][split]
        assert (counts["sound"], counts["classes"]) == (each, {"crack": each, "pore": each})
        assert len(list((tmp_path / "out" / split).glob("*.tif"))) == 3 * each


@pytest.mark.parametrize("group_by", ["folder", r"wheel(\d+)", r"^(wheel\d+)_"])
def test_group_by_never_parts_a_part_and_is_remembered(tmp_path, group_by):
    for number in range(30):
        labelled(tmp_path / f"in/p{number % 10}/wheel{number % 10}_{number}.tif", number)
    xrayprep.split(tmp_path / "in", tmp_path / "out", group_by=group_by)
    xrayprep.split(tmp_path / "out", tmp_path / "again", seed=5, resplit=True)
    for folder in ("out", "again"):
        found = splits_by(tmp_path / folder, lambda sample: sample.name.split("/")[0])
        assert Counter(tuple(each) for each in found.values()) == {
            ("train",): 7,
            ("val",): 2,
            ("test",): 1,
        }


@pytest.mark.parametrize("manifest", [True, False])
def test_copies_stay_with_their_source_with_or_without_a_manifest(tmp_path, manifest):
    for number in range(10):
        labelled(tmp_path / f"in/part{number:02}.tif", number, size=(160, 128))
    xrayprep.augment(tmp_path / "in", tmp_path / "more")
    xrayprep.enhance(tmp_path / "more", tmp_path / "enhanced")
    if not manifest:
        (tmp_path / "enhanced/xrayprep-manifest.jsonl").unlink()
    assert xrayprep.split(tmp_path / "enhanced", tmp_path / "out").split.groups == 10
    assert all(
        len(each) == 1
        for each in splits_by(tmp_path / "out", lambda sample: sample.name[:6]).values()
    )


def test_one_picture_in_two_encodings_is_one_group(tmp_path):
    source = parts(tmp_path / "in")
    twin = labelled(source / "twin.png")
    save(twin, opened(source / "part03.tif"))
    report = xrayprep.split(source, tmp_path / "out").split
    assert (report.groups, report.joined) == (10, {"picture": 1})


def test_too_few_parts_stop_the_split_and_a_rare_class_is_said(tmp_path, cli):
    for number in range(8):
        labelled(
            tmp_path / f"in/{'ab'[number > 5]}/{number}.tif",
            number,
            [shape("pore" if number else "rare")],
        )
    arguments = ("split", tmp_path / "in", "-o", tmp_path / "out", "--group-by", "folder")
    outcome = cli(*arguments)
    assert (outcome.code, (tmp_path / "out").exists()) == (2, False)
    assert "only 2 parts" in outcome.err and "--group-by" in outcome.err
    outcome = cli(*arguments, "--ratios", "1:1")
    assert outcome.code == 0
    assert "cannot be met: train has" in outcome.err
    assert "class 'rare' is in only 1 group" in outcome.err


def test_a_new_split_leaves_no_image_in_its_old_one(tmp_path):
    source = parts(tmp_path / "in", 20)
    xrayprep.split(source, tmp_path / "out", seed=1)
    first = contents(tmp_path / "out")
    (source / "part00.tif").unlink()
    (source / "part00.json").unlink()
    anew = {"resplit": True, "prune": True, "run": RunOptions(workers=5)}
    xrayprep.split(source, tmp_path / "out", seed=2, ratios="1:1", **anew)
    xrayprep.split(source, tmp_path / "new", seed=2, ratios="1:1", run=RunOptions(workers=1))
    assert contents(tmp_path / "out") == contents(tmp_path / "new") != first
    assert not (tmp_path / "out/test").exists()


def test_equal_names_from_two_old_splits_both_survive(tmp_path):
    labelled(tmp_path / "in/train/0.tif", 1)
    labelled(tmp_path / "in/val/0.tif", 2)
    result = xrayprep.split(tmp_path / "in", tmp_path / "out", ratios="1:0", resplit=True)
    assert [each.name for each in result.dataset.samples] == ["0_train.tif", "0_val.tif"]
