"""A dataset through new batches, corrections and new settings."""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

import xrayprep
from helpers import contents, labelled, opened, save, shape, write_labelme
from xrayprep import Augmentation, OutputError, RunOptions, UsageError
from xrayprep.splitting import survey
from xrayprep.store import OutputFolder

SIZE = (160, 128)
FORMATS = ["coco", "yolo", "voc", "labelme"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batch(folder, numbers, name="w{n}", label="pore", seed=0):
    for n in numbers:
        path = f"{folder}/{name.format(n=n, part=n // 3, view=n % 3)}.tif"
        labelled(path, seed + n, [shape(label)], SIZE)
    return folder


def copy_of(original, path, change=lambda pixels: pixels[:, ::-1]):
    save(labelled(path, size=SIZE), change(opened(original)))


def split(source, **options):
    return xrayprep.split(source, "data", **options)


def prepare(source, copies=0, **options):
    return xrayprep.prepare(source, "data", augmentation=Augmentation(copies), **options)


def splits():
    """Each original's split as read from the disk, by its name without the suffix."""
    samples = xrayprep.load("data").samples
    return {s.name.rpartition(".")[0]: s.split for s in samples if "_aug" not in s.name}


def one_in(wanted):
    return min(name for name, where in splits().items() if where == wanted)


def held_out(result):
    return [Path(item.path).stem for item in result.findings if item.code == "held-out"]


def remove(image):
    Path(image).unlink()
    Path(image).with_suffix(".json").unlink()


@pytest.mark.parametrize("to", FORMATS)
def test_a_batch_with_the_same_names_and_a_new_class_adds_and_fills_the_ratios(to):
    prepare(batch("monday", range(10)), copies=1, to=to)
    before, files = splits(), contents("data")
    shutil.rmtree("monday")
    result = prepare(batch("tuesday", range(10), label="crack", seed=50), copies=1)
    after = contents("data")
    assert before.items() < splits().items()
    assert Counter(splits().values()) == {"train": 14, "val": 4, "test": 2}
    assert all(after[path] == data for path, data in files.items() if path.endswith(".jpg"))
    assert (result.added, result.changed, result.removed) == (17, 0, 0)
    assert len(result.dataset.samples) == sum(path.endswith(".jpg") for path in after) == 34
    stats = xrayprep.stats("data")
    assert (stats.format, list(stats.classes.items())) == (to, [("pore", 17), ("crack", 17)])
    assert xrayprep.validate("data").passed
    assert prepare("tuesday", copies=1).written == 0
    assert contents("data") == after


@pytest.mark.parametrize("seed", range(5))
def test_no_sequence_of_runs_moves_an_image_or_parts_a_part(seed):
    rng = random.Random(seed)
    numbers = rng.sample(range(45), 45)
    known = {}
    for step in range(5):
        folder = batch(rng.choice(["a", "b", "c"]), numbers[9 * step :][:9], "C{part}_{view}")
        options = {
            "seed": step,
            "ratios": rng.choice(["7:2:1", "1:1:1"]),
            "to": rng.choice(FORMATS),
        }
        split(folder, **options)
        assert known.items() < splits().items()
        known = splits()
    assert len(known) == 45
    assert len({(name.split("_")[0], where) for name, where in known.items()}) == 15


def test_corrected_labels_and_exported_pixels_change_an_image_in_its_place(cli):
    split(batch("raw", range(10)))
    before, name = splits(), one_in("test")
    write_labelme(f"raw/{name}.json", f"{name}.tif", [shape("crack")], SIZE)
    save(f"raw/{one_in('val')}.tif", opened(f"raw/{one_in('val')}.tif") * 2)
    assert "0 added, 2 changed, 0 removed" in cli("split", "raw", "-o", "data").out
    assert splits() == before
    assert xrayprep.stats("data").splits["test"].classes["crack"] == 1


@pytest.mark.parametrize("folder", ["raw", "archive", "archive/2024"])
@pytest.mark.parametrize("prefix", ["", "new"])
def test_moved_and_renamed_sources_are_the_same_images(folder, prefix):
    split(batch("raw", range(10)))
    before = splits()
    shutil.rmtree("raw")
    batch(folder, range(10), prefix + "w{n}")
    result = split(folder.split("/")[0], seed=5)
    assert {name[name.rindex("w") :]: where for name, where in splits().items()} == before
    assert len(splits()) == 10 and not result.findings


def test_a_folder_that_is_filled_again_under_the_same_names_loses_nothing():
    split(batch("inbox", range(10)))
    before = contents("data")
    result = split(batch("inbox", range(10), seed=50))
    assert (result.added, result.changed, result.removed) == (10, 0, 0)
    assert all(contents("data")[p] == data for p, data in before.items() if p.endswith(".tif"))
    assert all(splits()[f"w{n}"] == splits()[f"w{n}~2"] for n in range(10))


def test_copies_of_earlier_images_follow_them_and_no_other_is_decoded(monkeypatch):
    prepare(batch("raw", range(20)))
    tested, trained = one_in("test"), one_in("train")
    copy_of(f"raw/{tested}.tif", "new/flipped.tif")
    copy_of(f"raw/{trained}.tif", "new/same.tif", lambda pixels: pixels)
    shutil.rmtree("raw")
    read, original = set(), survey.sample_pixels
    monkeypatch.setattr(
        survey, "sample_pixels", lambda s, *a: read.add(s.path.stem) or original(s, *a)
    )
    assert prepare(batch("new", range(20, 25))).validation.passed
    assert (splits()["flipped"], splits()["same"], len(splits())) == ("test", "train", 27)
    assert tested in read and len(read & {f"w{n}" for n in range(20)}) < 5


def test_adding_a_batch_neither_hashes_nor_writes_an_earlier_image(monkeypatch):
    prepare(batch("raw", range(20)), copies=1)
    before = {path: path.stat() for path in Path("data").absolute().rglob("*.jpg")}
    hashed, claim = set(), OutputFolder.claim
    monkeypatch.setattr(
        OutputFolder, "claim", lambda own, paths, *a: hashed.update(paths) or claim(own, paths, *a)
    )
    assert prepare(batch("new", range(20, 23))).written == 3
    assert {Path(each).stem for each in hashed if each.endswith(".jpg")} >= {"w20", "w21", "w22"}
    assert not {Path(each).stem for each in hashed} & {path.stem for path in before}
    assert all(path.stat().st_ctime_ns == was.st_ctime_ns for path, was in before.items())


@pytest.mark.parametrize("resplit", [False, True])
def test_what_holds_earlier_batches_is_on_the_disk_before_it_replaces_them(monkeypatch, resplit):
    prepare(batch("raw", range(20)))
    files = Path("data").rglob
    before, flushed = {path: path.read_bytes() for path in files("*.jpg")}, set()
    monkeypatch.setattr(os, "fsync", lambda file: flushed.add(os.fstat(file).st_ino))
    prepare(batch("new", range(20, 40)), resplit=resplit, run=RunOptions(workers=1))
    moved = [p for p in files("*.jpg") if p not in before and p.read_bytes() in before.values()]
    assert bool(moved) == resplit
    assert {path.stat().st_ino for path in (*files("*.json*"), *moved)} <= flushed


def test_an_image_that_ties_two_splits_is_held_out_and_named(cli):
    split(batch("raw", range(30), "C{part}_{view}"))
    before, part = splits(), one_in("train").split("_")[0]
    copy_of(f"raw/{one_in('test')}.tif", f"new/{part}_7.tif")
    labelled(f"new/{part}_8.tif", 99, size=SIZE)
    outcome = cli("split", "new", "-o", "data")
    assert outcome.code == 0
    assert f"{part}_7.tif: it is held out" in outcome.err
    assert "leak" not in outcome.err
    assert splits() == before | {f"{part}_8": "train"}


def test_a_sources_splits_are_kept_but_yield_to_the_datasets():
    batch("raw/train", range(2))
    batch("raw/test", range(2, 8))
    split("raw")
    assert Counter(splits().values()) == {"train": 2, "test": 6}
    copy_of("raw/train/w0.tif", "new/test/twin.tif")
    batch("new/train", [9])
    assert held_out(split("new")) == ["twin"]
    assert splits()["w9"] == "train"


def test_a_sources_leaking_splits_are_kept_with_a_warning_until_resplit():
    batch("raw/train", range(10), "C{part}_{view}")
    batch("raw/val", range(10, 15), "C{part}_{view}")
    assert "leak in 1 group" in split("raw").split.unmet[-1]
    assert not xrayprep.validate("data").passed
    split("raw", resplit=True)
    assert xrayprep.validate("data").passed


def test_only_prune_drops_an_image_and_it_returns_to_its_split():
    split(batch("old", range(10, 15)))
    split(batch("raw", range(10)))
    shutil.rmtree("old")
    before = splits()
    name = min(name for name in before if before[name] == "val" and len(name) == 2)
    remove(f"raw/{name}.tif")
    assert [item.code for item in split("raw").findings] == ["source-gone"]
    assert splits() == before
    assert split("raw", prune=True).removed == 1
    assert before.keys() - splits().keys() == {name}
    split(batch("raw", range(10)), ratios="1:0:0")
    assert splits() == before
    assert split("raw", prune=True, run=RunOptions(force=True)).removed == 5


@pytest.mark.parametrize("to", FORMATS)
def test_resplit_moves_earlier_batches_whose_source_is_gone(to):
    prepare(batch("old", range(10), label="crack"), copies=1, to=to)
    before = {Path(s.name).stem: s.path.read_bytes() for s in xrayprep.load("data").samples}
    shutil.rmtree("old")
    result = prepare(batch("raw", range(10, 20)), copies=1, resplit=True, ratios="2:1:1", seed=3)
    assert Counter(splits().values()) == {"train": 10, "val": 5, "test": 5}
    samples = {Path(s.name).stem: s for s in xrayprep.load("data").samples}
    assert len(samples) == 30 and result.validation.passed
    for n in range(10):
        assert samples[f"w{n}"].path.read_bytes() == before[f"w{n}"]
        assert [each.label for each in samples[f"w{n}"].defects] == ["crack"]
    assert xrayprep.validate("data").passed


@pytest.mark.parametrize("to", ["coco", "labelme"])
@pytest.mark.parametrize("options", [{}, {"resplit": True, "seed": 4}, {"to": "yolo"}])
def test_a_stopped_batch_goes_on_as_it_began(to, options):
    def stop(step, done, _):
        if (step, done) == ("write", 8):
            raise KeyboardInterrupt

    split(batch("old", range(10)), to=to)
    shutil.rmtree("old")
    shutil.copytree("data", "whole")
    xrayprep.split(batch("raw", range(10, 20)), "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        split("raw", run=RunOptions(1, stop), **options)
    split("raw", **options)
    assert contents("data") == contents("whole")


def test_a_dataset_keeps_one_recipe(cli):
    cli("prepare", batch("old", range(5)), "-o", "data", "--alpha", 0.8, "--format", "png")
    cli("prepare", batch("raw", range(5, 8)), "-o", "data")

    def kinds():
        return {(s.header.recipe["alpha"], s.path.suffix) for s in xrayprep.load("data").samples}

    before = splits()
    assert kinds() == {(0.8, ".png")}
    assert cli("prepare", "raw", "-o", "data", "--alpha", 0.3).code == 0
    assert (kinds(), splits()) == ({(0.3, ".png")}, before)
    remove("old/w0.tif")
    outcome = cli("prepare", "raw", "-o", "data", "--recipe", "default")
    assert (outcome.code, kinds()) == (2, {(0.3, ".png")})
    assert "w0.tif" in outcome.err


def test_split_adds_no_raw_images_to_enhanced_ones():
    prepare(batch("old", range(5)))
    before = contents("data")
    with pytest.raises(OutputError, match="xrayprep prepare"):
        split(batch("raw", range(5, 8)))
    assert contents("data") == before


@pytest.mark.parametrize("job", [split, prepare])
@pytest.mark.parametrize("kinds", [("rectangle", "polygon"), ("polygon", "rectangle")])
def test_a_yolo_dataset_never_mixes_boxes_with_outlines(job, kinds):
    points = {"rectangle": [[5, 5], [30, 40]], "polygon": [[5, 5], [30, 30], [5, 40]]}
    for first, kind in zip((0, 5), kinds, strict=True):
        drawn = {"label": "pore", "shape_type": kind, "points": points[kind]}
        for n in range(first, first + 5):
            labelled(f"{kind}/w{n}.tif", n, [drawn], SIZE)
        result = job(kind, to="yolo")
    assert (result.added, result.removed) == (5, 0)
    assert not [item for item in result.findings if "earlier batch" in item.message]
    rows = [data.split() for data in contents("data/labels").values()]
    assert len(rows) == 10 and min(map(len, rows)) > 5
    for sample in xrayprep.load("data").samples:
        assert sample.defects[0].box == pytest.approx((5, 5, 30, 40))


def test_an_image_whose_label_file_is_gone_is_said_to_keep_its_labels():
    split(batch("raw", range(5)))
    Path("raw/w0.json").unlink()
    [warning] = split("raw").findings
    assert "keeps" in warning.message and len(splits()) == 5


def test_a_stopped_change_of_recipe_loses_no_earlier_batch():
    def stop(step, done, _):
        if (step, done) == ("write", 2):
            raise KeyboardInterrupt

    prepare(batch("old", range(5)))
    prepare(batch("raw", range(5, 8)))
    before, other = splits(), {"recipe": "strong", "format": "png"}
    with pytest.raises(KeyboardInterrupt):
        prepare("raw", run=RunOptions(1, stop), **other)
    assert prepare("raw", **other).validation.passed
    assert splits() == before
    assert {Path(path).suffix for path in contents("data/images")} == {".png"}


def test_later_batches_follow_the_group_by_of_the_first():
    split(batch("raw", range(30), "{view}x{part}"), group_by=r"x(\d+)")
    split(batch("new", range(30), "1{view}x{part}", seed=50))
    assert len({(name.split("x")[1], where) for name, where in splits().items()}) == 10


def test_each_batch_may_be_the_folder_of_one_part():
    prepare(batch("raw", range(9), "{part}/{view}"), group_by="folder")
    for n in range(10, 50, 4):
        assert prepare(batch(f"hub{n}", [n, n + 1])).validation.passed
    assert Counter(splits().values())["val"] > 3
    assert all(splits()[f"w{n}"] == splits()[f"w{n + 1}"] for n in range(10, 50, 4))


def test_another_split_dataset_does_not_replace_this_one():
    xrayprep.split(batch("other", range(20, 25)), "divided")
    split(batch("raw", range(5)))
    with pytest.raises(OutputError, match="holds a split dataset"):
        xrayprep.augment("divided", "data")


def test_a_converted_copy_follows_its_own_source_and_no_other():
    split(batch("raw", range(10)))
    xrayprep.convert("data", "copy", to="yolo")
    split("raw", resplit=True, seed=1)
    assert xrayprep.convert("data", "copy", to="yolo").removed
    xrayprep.split("raw", "other", seed=2)
    with pytest.raises(OutputError, match="holds a split dataset"):
        xrayprep.convert("other", "copy", to="yolo")


def test_a_batch_that_is_wholly_held_out_changes_nothing():
    prepare(batch("raw", range(30), "C{part}_{view}"))
    before = splits()
    copy_of(f"raw/{one_in('test')}.tif", f"new/{one_in('train').split('_')[0]}_7.tif")
    result = prepare("new")
    assert (len(held_out(result)), result.validation.passed, splits()) == (1, True, before)


def test_labels_corrected_in_the_dataset_survive_the_next_batch():
    split(batch("raw", range(5)))
    name = one_in("val")
    write_labelme(f"data/val/{name}.json", f"{name}.tif", [shape("slag")], SIZE)
    for options in ({}, {"resplit": True, "to": "coco", "run": RunOptions(force=True)}):
        split(batch("new", range(5, 8)), **options)
        assert xrayprep.stats("data").classes == {"pore": 7, "slag": 1}


def test_a_damaged_image_of_an_earlier_batch_is_not_dropped_in_silence():
    split(batch("raw", range(5)), to="coco").dataset.samples[0].path.write_bytes(b"torn")
    with pytest.raises(OutputError, match="cannot join"):
        split(batch("new", range(5, 8)))


def test_images_that_were_deleted_from_the_dataset_or_put_into_it_are_named():
    prepare(batch("raw", range(10)), to="labelme")
    name = one_in("test")
    remove(f"data/test/{name}.jpg")
    labelled("data/val/stranger.jpg", 99, size=SIZE)
    result = prepare(batch("new", range(10, 13)))
    named = {Path(f.path).stem: f.code for f in (*result.findings, *result.validation.findings)}
    assert named == {name: "image-missing", "stranger": "file-ignored"}
    assert not prepare("raw").findings and splits()[name] == "test"


def pre_label(path):
    file = Path(path).with_suffix(".json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"flags": {"model-labelled": True}}))


def test_model_labels_stay_out_of_val_and_test_and_replace_no_checked_ones():
    batch("raw", range(20))
    for n in range(10):
        pre_label(f"raw/w{n}.tif")
    split("raw")
    assert {splits()[f"w{n}"] for n in range(10)} == {"train"}
    assert Counter(splits().values()) == {"train": 17, "val": 2, "test": 1}
    before = contents("data")
    pre_label(f"raw/{one_in('test')}.tif")
    split("raw")
    assert contents("data") == before
    pre_label(f"data/val/{one_in('val')}.tif")
    assert [item.code for item in xrayprep.validate("data").errors] == ["test-not-real"]


def test_augmented_copies_of_val_and_test_are_left_out():
    xrayprep.augment(batch("raw", range(10)), "more")
    assert len(held_out(split("more"))) == 6
    assert Counter(s.split for s in xrayprep.load("data").samples) == {
        "train": 21,
        "val": 2,
        "test": 1,
    }


@pytest.mark.parametrize("to", FORMATS)
def test_a_prepared_dataset_that_is_prepared_again_gets_no_copies_of_its_copies(to):
    xrayprep.prepare(batch("raw", range(10)), "first", to=to)
    assert prepare("first", copies=2).added == 24


def test_simulated_images_are_a_test_only_while_none_is_real():
    xrayprep.simulate("simulated", count=10, size=64)
    split("simulated")
    assert set(splits().values()) == {"train", "val", "test"}
    with pytest.raises(UsageError, match="--resplit"):
        split(batch("raw", range(10)))
    split("raw", resplit=True)
    assert {where for name, where in splits().items() if "wheel" in name} == {"train"}
    assert xrayprep.validate("data").passed


@pytest.mark.parametrize("job", [split, prepare])
def test_a_number_after_a_dot_is_no_suffix(job):
    for folder, first in (("old", 0), ("new", 9)):
        for n in range(first, first + 9):
            name = f"{folder}/C{n // 3}.00{n % 3}"
            Path(save(f"{name}.tif", opened(labelled("one.tif", n, size=SIZE)))).rename(name)
            write_labelme(f"{name}.json", Path(name).name, [shape()], SIZE)
    job("old"), job("new")
    result = job("old")
    assert (result.added, result.removed) == (0, 0)
    assert splits().keys() == {f"C{n // 3}.00{n % 3}" for n in range(18)}
    assert len({(name[:2], where) for name, where in splits().items()}) == 6
