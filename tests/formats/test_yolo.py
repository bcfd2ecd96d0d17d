import numpy as np
import pytest
import yaml

import xrayprep
from formats.files import boxes, codes, image, mask_of, messages, put, read
from helpers import labelled, opened, shape

ROW = "0 0.12 0.24 0.04 0.08\n"
PORE = [("pore", 10, 10, 4, 4)]


def one(folder, rows=ROW, description="names: [pore]", **options):
    image(folder / "images/a.png")
    put(folder / "labels/a.txt", rows)
    if description is not None:
        put(folder / "data.yaml", description)
    return read(folder, **options)


def pairs(folder, images, labels):
    for split, name in (("train", "a"), ("valid", "b")):
        image(folder / images.format(split) / f"{name}.png")
        put(folder / labels.format(split) / f"{name}.txt", ROW)


@pytest.mark.parametrize(
    ("images", "labels", "splits"),
    [
        (
            "images/{}",
            "labels/{}",
            "path: /gone/set\ntrain: images/train\nval: images/valid\ntest:",
        ),
        (
            "{}/images",
            "{}/labels",
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        ),
        ("{}/images", "{}/labels", "train: [D:\\set\\train\\images]\nval: [valid/images/]"),
        ("{}", "{}", ""),
    ],
)
def test_layouts(tmp_path, images, labels, splits):
    pairs(tmp_path, images, labels)
    put(tmp_path / "data.yaml", f"names: [pore]\n{splits}")
    for note in ("README.txt", "README.roboflow.txt", f"{labels.format('train')}/readme.txt"):
        put(tmp_path / note, "1 set of 2 images")
    put(tmp_path / "args.yaml", "epochs: 3")
    for source in (tmp_path, tmp_path / "data.yaml"):
        dataset = read(source)
        assert (boxes(dataset), codes(dataset)) == ({"train/a.png": PORE, "val/b.png": PORE}, [])


def test_one_split_finds_the_names_above_it(tmp_path):
    pairs(tmp_path, "{}/images", "{}/labels")
    put(tmp_path / "data.yaml", "names: [pore]\ntrain: train/images\nval: valid/images")
    assert boxes(read(tmp_path / "valid")) == {"b.png": PORE}


def test_splits_from_lists_include_unlabelled_images(tmp_path):
    image(tmp_path / "images/b.png")
    put(tmp_path / "lists/fit.txt", "./images/a.png\r\n")
    put(tmp_path / "lists/check.txt", "/old/place/images/b.png\n")
    dataset = one(tmp_path, ROW, "names: [pore]\ntrain: lists/fit.txt\nval: lists/check.txt")
    assert (boxes(dataset), codes(dataset)) == ({"train/a.png": PORE, "val/b.png": None}, [])
    put(tmp_path / "lists/check.txt", "images/a.png\nimages/gone.png")
    assert codes(read(tmp_path)) == ["image-missing", "leak"]


def test_darknet_layout(tmp_path):
    image(tmp_path / "obj_train_data/a.png")
    put(tmp_path / "obj_train_data/a.txt", ROW)
    put(tmp_path / "obj.names", "pore\ncrack\n")
    put(tmp_path / "train.txt", "data/obj_train_data/a.png\n")
    dataset = read(tmp_path)
    assert boxes(dataset) == {"train/obj_train_data/a.png": PORE}
    assert (dataset.classes, codes(dataset)) == (("pore", "crack"), [])


def test_each_folder_may_have_its_own_class_list(tmp_path):
    pairs(tmp_path, "{}", "{}")
    put(tmp_path / "train/classes.txt", "pore\ncrack")
    put(tmp_path / "valid/classes.txt", "crack\npore")
    dataset = read(tmp_path)
    assert [sample.defects[0].label for sample in dataset.samples] == ["pore", "crack"]
    assert codes(dataset) == ["class-tables-differ"]


@pytest.mark.parametrize(
    ("description", "classes"),
    [
        ("names: [no, yes, 010, 1.50, null]", ("no", "yes", "010", "1.50", "null")),
        ("nc: 2\nnames:\n  1: crack\n  '0': 气孔", ("气孔", "crack")),
        ("nc: 1\ntrain: images", ("0",)),
    ],
)
def test_names_stay_text(tmp_path, description, classes):
    dataset = one(tmp_path / "in", ROW, description)
    assert dataset.classes == classes
    xrayprep.convert(dataset, tmp_path / "out")
    written = yaml.safe_load((tmp_path / "out/data.yaml").read_bytes())
    assert written["names"] == dict(enumerate(classes))


def test_without_names_the_ids_are_the_names_and_keep_their_numbers(tmp_path):
    dataset = one(tmp_path, f"11{ROW[1:]}", None)
    assert dataset.classes == tuple(map(str, range(12)))


def test_an_empty_class_list_is_reported(tmp_path):
    put(tmp_path / "classes.txt", "")
    assert codes(one(tmp_path, ROW, None)) == ["file-ignored"]


def test_labels_supply_the_names_which_can_then_be_renamed(tmp_path):
    one(tmp_path / "in", f"1{ROW[1:]}", None)
    for labels in (
        put(tmp_path / "list.txt", "__ignore__\n_background_\ncrack\nvoid\n"),
        put(tmp_path / "other.yaml", "names: [crack, void]"),
    ):
        dataset = read(tmp_path / "in", labels=labels, rename={"void": "pore"})
        assert (dataset.classes, boxes(dataset)) == (("crack", "pore"), {"a.png": PORE})


def test_labels_reorder_names_that_the_dataset_has(tmp_path):
    dataset = one(tmp_path, labels=["crack", "pore"])
    assert (dataset.classes, boxes(dataset)) == (("crack", "pore"), {"a.png": PORE})


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    "description",
    [
        ALIASES + "names: *a60",
        ALIASES + "names: [pore]\ntrain: *a60",
        "names: " + "[" * 600,
        "names: [pore",
        "nc: 2\nnames: [pore]",
        "names: [pore]\nkpt_shape: [2, 2]",
    ],
    ids=range(6),
)
def test_an_unusable_description_leaves_nothing_sound(tmp_path, description):
    dataset = one(tmp_path, ROW, description, unlabelled_as_sound=True)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": None}, ["label-malformed"])


def test_empty_is_sound_missing_is_unlabelled_and_an_orphan_is_an_error(tmp_path):
    image(tmp_path / "images/b.png")
    put(tmp_path / "labels/gone.txt", "")
    dataset = one(tmp_path, "\n")
    assert (boxes(dataset), codes(dataset)) == ({"a.png": [], "b.png": None}, ["image-missing"])


def test_one_label_file_for_two_images_is_ambiguous(tmp_path):
    image(tmp_path / "images/a.tif")
    dataset = one(tmp_path, unlabelled_as_sound=True)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": None, "a.tif": None}, ["image-ambiguous"])


def test_exposure_settings_in_text_are_not_labels(tmp_path):
    image(tmp_path / "a.png")
    put(tmp_path / "a.txt", "kV 120\nmA 3\n")
    assert read(tmp_path).format is None


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 0,12 0,24 0,04 0,08", "decimal comma"),
        ("0,0.12,0.24,0.04,0.08", "spaces"),
        ("0 12 12 4 4", "pixels"),
        ("pore 0.12 0.24 0.04 0.08", "class id"),
        ("0.5 0.12 0.24 0.04 0.08", "whole number"),
        ("1 0.12 0.24 0.04 0.08", "no name"),
        ("0 0.12 0.24 0.04 0.08 0.9", "confidence"),
        ("0 0.12 0.24 -0.04 0.08", "negative"),
        ("0 0.12 nan 0.04 0.08", "not a position"),
    ],
)
def test_bad_rows_name_their_line_and_cause(tmp_path, row, cause):
    dataset = one(tmp_path, f"\n{row}\n")
    assert boxes(dataset) == {"a.png": None}
    assert "line 2" in messages(dataset) and cause in messages(dataset)


def test_a_box_just_over_the_edge_is_clipped_quietly(tmp_path):
    dataset = one(tmp_path, "0 0.9503 0.5 0.1006 0.2")
    assert (boxes(dataset), codes(dataset)) == ({"a.png": [("pore", 90, 20, 10, 10)]}, [])


def test_six_decimals_give_back_whole_pixels(tmp_path):
    image(tmp_path / "a.png", size=(3001, 7))
    put(tmp_path / "a.txt", f"0 {1002.5 / 3001:.6f} {2.5 / 7:.6f} {5 / 3001:.6f} {3 / 7:.6f}")
    assert read(tmp_path).samples[0].defects[0].box == (1000, 1, 1005, 4)


def test_one_outline_makes_every_row_an_outline(tmp_path):
    labelled(tmp_path / "in/a.png", 0)
    xrayprep.convert(tmp_path / "in", tmp_path / "boxes", to="yolo")
    assert len((tmp_path / "boxes/labels/a.txt").read_text().split()) == 5
    labelled(tmp_path / "in/b.png", 1, [shape("pore", "polygon", [(5, 5), (20, 5), (9, 30)])])
    assert "cannot mix" in messages(xrayprep.convert(tmp_path / "in", tmp_path / "out", to="yolo"))
    assert len((tmp_path / "out/labels/a.txt").read_text().split()) == 9
    assert read(tmp_path / "out").samples[0].defects[0].box_only


@pytest.mark.parametrize("seed", range(8))
def test_a_defect_in_several_parts_stays_one_instance(tmp_path, seed):
    corners = np.random.default_rng(seed).integers(0, 6, (5, 2)) * [6, 10][seed % 2]
    parts = [shape(points=[(x, y), (x + 10, y + 10)], group_id=1) for x, y in corners.tolist()]
    labelled(tmp_path / "in/a.png", 0, parts)
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to="yolo")
    (before,), (after,) = (read(tmp_path / each).samples[0].defects for each in ("in", "out"))
    assert (mask_of(before) == mask_of(after)).all()


def test_sixteen_bits_are_kept_with_a_warning_until_enhanced(tmp_path):
    labelled(tmp_path / "in/a.tif")
    result = xrayprep.convert(tmp_path / "in", tmp_path / "out", to="yolo")
    assert "only 8 bits" in messages(result)
    assert opened(tmp_path / "out/images/a.tif").dtype == np.uint16
    assert not xrayprep.enhance(tmp_path / "in", tmp_path / "enhanced", to="yolo").findings


def test_a_folder_named_images_does_not_hide_the_labels_from_trainers(tmp_path):
    labelled(tmp_path / "in/images/a.png")
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to="yolo")
    assert (tmp_path / "out/images/a.png").is_file() and (tmp_path / "out/labels/a.txt").is_file()


def test_a_file_of_boxes_and_outlines_fails_the_gate_until_it_is_converted(tmp_path):
    image(tmp_path / "in/images/a.png")
    put(tmp_path / "in/labels/a.txt", "0 0.1 0.1 0.5 0.1 0.3 0.6\n0 0.5 0.5 0.2 0.2\n")
    (found,) = xrayprep.validate(tmp_path / "in").errors
    assert (found.code, found.shape) == ("rows-mixed", 1)
    xrayprep.convert(tmp_path / "in", tmp_path / "out")
    mended = xrayprep.validate(tmp_path / "out")
    assert mended.passed and len(mended.dataset.samples[0].defects) == 2
