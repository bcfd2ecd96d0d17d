"""Corrections on their way from `review`'s copy into a dataset, and through later runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import contents, labelled, opened, shape
from xrayprep import Augmentation, OutputError, RunOptions
from xrayprep.store import write_review_copy

FORCE = RunOptions(1, force=True)
BOX = (40, 20, 52, 30)
CRACK = shape("crack", points=(BOX[:2], BOX[2:]))


@pytest.fixture(autouse=True)
def raw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(6):
        labelled(f"raw/w{number}.tif", number)


def prepare(source, output="data", copies=0, run=None, **options):
    options = {"ratios": "4:1:1", "augmentation": Augmentation(copies, max_shift=0)} | options
    return xrayprep.prepare(source, output, run=run or RunOptions(1), **options)


def copy(source, root="copy", run=None):
    """Write the copy in reverse order, with a hint for each image."""
    dataset = xrayprep.load(source).filter(lambda each: "augmented" not in each.provenance)
    dataset = replace(dataset, samples=dataset.samples[::-1])
    hints = {each.path: ["look here"] for each in dataset}
    write_review_copy(dataset, hints, Path(root).absolute(), run or RunOptions(1))


def edit(stem, shapes, root="copy", **keys):
    """Save a label file as LabelMe does, which keeps the keys that it does not know."""
    [path] = Path(root).glob(f"*{stem}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shapes": shapes} | keys))


def state(root="data"):
    return {
        Path(each.name).stem: (each.split, [(d.label, *np.round(d.box, 2)) for d in each.defects])
        for each in xrayprep.load(root)
    }


def corrected(before, *stems):
    return before | {stem: (before[stem][0], [("crack", *BOX)]) for stem in stems}


def one_in(split):
    return min(stem for stem, (own, _) in state().items() if own == split)


@pytest.mark.parametrize(
    ("reviewed", "recipe", "to"),
    [
        ("data", "default", "coco"),
        ("raw", "default", "yolo"),
        ("data", None, "labelme"),
        ("raw", None, "voc"),
    ],
)
def test_corrections_change_only_labels_and_outlast_the_source(reviewed, recipe, to):
    prepare("raw", recipe=recipe, to=to)
    before, images = state(), {s.path: s.path.read_bytes() for s in xrayprep.load("data")}
    stems = one_in("train"), one_in("test")
    copy(reviewed)
    for stem in stems:
        edit(stem, [CRACK])
    result = prepare("copy", prune=True)
    assert (result.added, result.changed, result.removed) == (0, 2, 0)
    assert state() == corrected(before, *stems)
    assert {s.path: s.path.read_bytes() for s in xrayprep.load("data")} == images
    assert not any(b"suspect" in data for data in contents("data").values())

    for source in ("raw", "copy", "raw"):
        result = prepare(source)
        assert (result.added, result.removed) == (0, 0)
        assert state() == corrected(before, *stems)


def test_the_copy_sorts_in_the_order_given_and_reads_as_its_source():
    prepare("raw")
    copy("data")
    names = [Path(each.name).stem for each in xrayprep.load("data")][::-1]
    files = sorted(Path("copy").glob("*.json"))
    assert [each.stem for each in files] == [f"000{n}_{name}" for n, name in enumerate(names, 1)]
    assert json.loads(files[0].read_text())["flags"] == {"suspect: look here": False}
    assert state("copy") == state()


def test_augmented_copies_get_the_correction_where_their_pixels_show_it():
    prepare("raw", copies=2, recipe=None)
    stem = one_in("train")
    copy("data")
    edit(stem, [CRACK])
    assert prepare("copy", copies=2).changed == 3

    def inside(sample):
        left, top, right, bottom = map(round, sample.defects[0].box)
        return sorted(opened(sample.path)[top:bottom, left:right].ravel())

    family = [each for each in xrayprep.load("data") if each.name.startswith(stem)]
    assert len({each.defects[0].box for each in family}) == 3
    assert all(inside(each) == inside(family[0]) for each in family)


def test_copies_that_came_ready_made_are_named_since_they_cannot_follow():
    xrayprep.augment("raw", "larger", augmentation=Augmentation(1), run=RunOptions(1))
    prepare("larger", recipe=None)
    stem = one_in("train")
    copy("data")
    edit(stem, [CRACK])
    named = [Path(each.path).stem for each in prepare("copy").findings if "old labels" in str(each)]
    assert named == [f"{stem}_aug1"]


def test_a_new_recipe_keeps_corrections_made_before_or_after_it():
    prepare("raw")
    before = state()
    copy("data")
    edit("w0", [CRACK])
    prepare("copy")
    prepare("raw", recipe="fixed")
    edit("w1", [CRACK])
    prepare("copy")
    edit("w2", [CRACK])
    prepare("copy", recipe="default", format="png")
    prepare("raw")
    assert state() == corrected(before, "w0", "w1", "w2")


def test_the_copy_alone_gives_the_dataset_with_its_splits_and_the_source_may_follow():
    xrayprep.split("raw", "divided", ratios="4:1:1", seed=5)
    copy("divided")
    edit("w3", [CRACK])
    for source in ("copy", "divided", "copy"):
        prepare(source)
        assert state() == corrected(state("divided"), "w3")
    assert "the corrected labels of 1 image are kept" in prepare("divided").split.hints


def test_an_edit_can_be_taken_back_but_an_untouched_file_takes_nothing_back():
    prepare("raw")
    before = state()
    copy("raw")
    edit("w0", [CRACK])
    edit("w1", [CRACK])
    prepare("copy")
    edit("w1", [shape()])
    prepare("copy")
    assert state() == corrected(before, "w0")
    shutil.rmtree("copy")
    copy("raw")
    prepare("copy")
    assert state() == corrected(before, "w0")


@pytest.mark.parametrize(("first", "second"), [("raw", "copy"), ("copy", "raw"), ("copy", "other")])
def test_two_edits_of_one_image_are_refused_until_forced(first, second):
    prepare("raw")
    before = state()
    copy("data")
    copy("data", "other")
    edit("w0", [], first)
    edit("w0", [CRACK], second)
    prepare(first)
    with pytest.raises(OutputError, match="1 image were changed here and in"):
        prepare(second)
    assert state()["w0"][1] == []
    prepare(second, run=FORCE)
    assert state() == corrected(before, "w0")


def test_clearing_the_model_labelled_tick_is_a_correction():
    edit("w0", [CRACK], "raw", flags={"model-labelled": True})
    prepare("raw")
    copy("data")
    edit("w0", [CRACK], flags={"model-labelled": False})
    for source in ("copy", "raw"):
        prepare(source)
        assert xrayprep.load("data")["w0.jpg"].provenance == ()


def test_not_even_force_replaces_a_copy_that_was_edited():
    copy("raw")
    copy("raw")
    edit("w0", [CRACK])
    files = contents("copy")
    with pytest.raises(OutputError, match="refusing to replace 1 file"):
        copy("raw", run=FORCE)
    assert contents("copy") == files


def test_a_stated_name_cannot_lead_out_of_the_dataset():
    copy("raw")
    mark = {"name": "../../w0.tif", "split": None, "image": "", "labels": ""}
    edit("w0", [], **{"xrayprep-review": mark})
    with pytest.raises(xrayprep.InputError) as refusal:
        prepare("copy")
    assert any("leads out" in each.message for each in refusal.value.findings)


@pytest.mark.parametrize("later", [[shape()], []], ids=["the first labels", "others"])
def test_an_earlier_round_never_undoes_a_later_one(later):
    prepare("raw")
    copy("data")
    edit("w0", [CRACK])
    prepare("copy")
    copy("data", "second")
    edit("w0", later, "second")
    prepare("second")
    expected = corrected(state(), "w1")
    edit("w1", [CRACK])
    for run in (None, FORCE):
        prepare("copy", run=run)
        assert state() == expected


def test_a_copy_that_has_moved_is_still_followed():
    prepare("raw")
    before = state()
    copy("raw")
    edit("w0", [CRACK])
    edit("w1", [])
    prepare("copy")
    Path("copy").rename("moved")
    edit("w0", [shape()], "moved")
    edit("w1", [CRACK], "moved")
    prepare("moved")
    assert state() == corrected(before, "w1")


def test_an_image_that_has_lost_its_mark_is_never_added_under_its_rank():
    prepare("raw")
    before = state()
    copy("data")
    edit("w0", [CRACK], **{"xrayprep-review": None})
    next(Path("copy").glob("*w1.json")).unlink()
    edit("w2", [CRACK])
    read = xrayprep.ReadOptions(unlabelled_as_sound=True)
    with pytest.raises(xrayprep.InputError) as refusal:
        prepare("copy", read=read)
    errors = [each for each in refusal.value.findings if each.severity == "error"]
    assert sorted(Path(each.path).stem[-2:] for each in errors) == ["w0", "w1"]
    prepare("copy", read=read, run=RunOptions(1, skip_bad=True))
    assert state() == corrected(before, "w2")


def test_restoring_a_deleted_image_says_where_its_correction_is():
    prepare("raw")
    before = state()
    copy("data")
    edit("w0", [CRACK])
    prepare("copy")
    xrayprep.load("data")["w0.jpg"].path.unlink()
    [lost] = [each for each in prepare("raw").findings if each.code == "not-kept"]
    assert str(Path("copy").absolute()) in lost.fix
    prepare("copy")
    assert state() == corrected(before, "w0")
