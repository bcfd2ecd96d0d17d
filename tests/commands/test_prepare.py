import dataclasses
import shutil

import pytest
from pycocotools.coco import COCO

import xrayprep
from helpers import contents, labelled, opened, parts, save, shape
from xrayprep import RunOptions
from xrayprep.splitting import ties
from xrayprep.store import making


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return xrayprep.simulate(tmp_path_factory.mktemp("wheels"), count=40, size=192).output


def test_simulate_writes_labelled_16_bit_wheels_with_sound_ones(wheels, tmp_path):
    stats = xrayprep.stats(wheels)
    assert (stats.images, stats.sound, stats.bit_depths) == (40, 8, {"16": 40})
    assert all(stats.classes.values())
    xrayprep.simulate(tmp_path, count=50, size=64, seed=1)
    xrayprep.simulate(tmp_path, count=40, size=192, run=RunOptions(workers=3))
    assert contents(tmp_path) == contents(wheels)


def test_the_main_job_gives_a_movable_coco_dataset_without_leaks(wheels, tmp_path, cli):
    outcome = cli("prepare", wheels, "-o", tmp_path / "out", "--json")
    assert (outcome.code, outcome.json["validation"]["passed"]) == (0, True)
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    sources = {}
    for split, count in (("train", 84), ("val", 8), ("test", 4)):
        coco = COCO(moved / f"annotations/instances_{split}.json")
        assert len(coco.imgs) == count
        assert [each["name"] for each in coco.cats.values()] == [
            "crack",
            "inclusion",
            "pore",
            "shrinkage",
        ]
        assert all(coco.annToMask(each).any() for each in coco.anns.values())
        for image in coco.imgs.values():
            assert opened(moved / "images" / split / image["file_name"]).shape == (192, 192)
            assert sources.setdefault(image["file_name"][:10], split) == split
    assert xrayprep.validate(moved).passed


def test_the_rules_group_by_decides_the_split(tmp_path):
    rules = xrayprep.Rules(group_by=r"part(\d)")
    result = xrayprep.prepare(parts(tmp_path / "in", 30), tmp_path / "out", rules=rules)
    assert (result.split.groups, result.validation.passed) == (3, True)


def test_it_equals_its_steps_run_one_by_one(wheels, tmp_path):
    xrayprep.prepare(wheels, tmp_path / "out", format="tif", seed=3)
    xrayprep.split(wheels, tmp_path / "a", seed=3)
    xrayprep.enhance(tmp_path / "a", tmp_path / "b", format="tif")
    xrayprep.augment(tmp_path / "b", tmp_path / "c", seed=3, to="coco")
    assert contents(tmp_path / "out/images") == contents(tmp_path / "c/images")
    assert contents(tmp_path / "out/annotations") == contents(tmp_path / "c/annotations")


def test_all_copies_come_from_one_decode_and_a_rerun_needs_none(wheels, tmp_path, monkeypatch):
    calls = []
    decode = making.decode_sample
    monkeypatch.setattr(
        making, "decode_sample", lambda *a, **k: calls.append(a[1]) or decode(*a, **k)
    )
    xrayprep.prepare(wheels, tmp_path / "out", run=RunOptions(workers=1))
    assert (len(calls), len(set(calls))) == (40, 40)
    before = contents(tmp_path / "out")
    assert xrayprep.prepare(wheels, tmp_path / "out", run=RunOptions(workers=4)).up_to_date == 96
    assert len(calls) == 40
    assert contents(tmp_path / "out") == before


def test_without_enhancement_the_pixels_are_kept(wheels, tmp_path, cli):
    cli("prepare", wheels, "-o", tmp_path / "out", "--no-enhance", "--copies", 0)
    images = list((tmp_path / "out/images").rglob("*.tif"))
    assert len(images) == 40
    assert all(path.read_bytes() == (wheels / path.name).read_bytes() for path in images)


def test_all_faults_are_listed_and_nothing_is_written(tmp_path, cli):
    source = parts(tmp_path / "in")
    (source / "part01.tif").unlink()
    labelled(source / "part02.tif", 2, [shape(), shape(kind="polygon")])
    data = labelled(source / "holed.jpg", 77).read_bytes()
    (source / "holed.jpg").write_bytes(data[:800] + data[1800:])
    outcome = cli("prepare", source, "-o", tmp_path / "out")
    assert outcome.code == 2
    assert all(
        text in outcome.err
        for text in ("part01.json", "part02.json, shape 1", "holed.jpg", "--skip-bad")
    )
    assert not (tmp_path / "out").exists()
    assert cli("prepare", source, "-o", tmp_path / "out", "--skip-bad", "--copies", 0).code == 0
    assert xrayprep.stats(tmp_path / "out").images == 9


def test_kept_splits_that_leak_fail_the_final_check(tmp_path, cli):
    labelled(tmp_path / "in/train/a.tif", 1)
    labelled(tmp_path / "in/val/b.tif", 1)
    outcome = cli("prepare", tmp_path / "in", "-o", tmp_path / "out", "--keep-splits")
    assert outcome.code == 1
    assert "[leak]" in outcome.err


def test_split_fails_on_kept_splits_that_leak_until_they_are_divided_anew(tmp_path, cli):
    for number in range(10):
        labelled(tmp_path / f"in/train/{number}.tif", number)
    labelled(tmp_path / "in/val/again.tif", 1)
    line = "split", tmp_path / "in", "-o", tmp_path / "out"
    for _ in range(2):
        assert cli(*line).code == 1
    assert cli(*line, "--resplit").code == cli(*line).code == 0


def test_copies_that_show_only_after_enhancement_are_grouped_before_writing(tmp_path, monkeypatch):
    for number in range(10):
        image = labelled(tmp_path / f"in/{number}.tif", number // 2, size=(160, 128))
        save(image, opened(image) + number % 2)
    survey = ties.survey
    monkeypatch.setattr(
        ties, "survey", lambda *a, **k: dataclasses.replace(survey(*a, **k), copies=[])
    )
    result = xrayprep.prepare(tmp_path / "in", tmp_path / "out")
    assert (result.split.joined, result.removed) == ({"picture": 5}, 0)
    assert xrayprep.validate(tmp_path / "out").passed
    assert result.dataset.splits == ("train", "val", "test")


def test_findings_name_the_users_own_files_once(tmp_path):
    source = parts(tmp_path / "in")
    labelled(
        source / "part03.tif", 3, [shape("crack", points=[(30, 30), (40, 40)]), *[shape()] * 2]
    )
    shutil.copy(source / "part01.tif", source / "part02.tif")
    findings = xrayprep.prepare(source, tmp_path / "out", ratios="1:0").validation.findings
    assert [(item.code, item.place) for item in findings] == [
        ("box-repeated", f"{source / 'part03.json'}, shape 2"),
        ("duplicate", str(source / "part02.tif")),
    ]
