"""Faults that only one format can have must not pass the gate either."""

import json

import pytest

import xrayprep
from helpers import labelled, save, texture

AS_SOUND = xrayprep.ReadOptions(unlabelled_as_sound=True)


def foreign(tmp_path, to):
    """A sound dataset as another tool would leave it."""
    for number, name in enumerate(["train/a", "train/b", "val/c", "val/d"]):
        labelled(tmp_path / f"in/{name}.tif", number)
    out = xrayprep.convert(tmp_path / "in", tmp_path / "out", to=to).output
    (out / "xrayprep-manifest.jsonl").unlink()
    assert codes(out) == set()
    return out


def codes(folder, read=None):
    return {item.code for item in xrayprep.validate(folder, read=read).findings}


SPLITS = "train: images/train\nval: images/val\n"


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("data.yaml", "train: images/train\nval: images/train\nnames: [pore]", "leak"),
        ("data.yaml", "train: images\nval: images\nnames: [pore]", "split-missing"),
        ("data.yaml", "train: images/train\nval: images/vla\nnames: [pore]", "split-empty"),
        ("data.yaml", SPLITS + "names: [pore, pore]", "class-names-alike"),
        ("labels/val/classes.txt", "pore\ncrack", "class-tables-differ"),
        ("labels/val/c.txt", "0 .5 .5 1.3 .2", "shape-overshoots"),
        ("args.yaml", "names: 3", "file-ignored"),
        ("images/val/e.gif", "", "file-ignored"),
    ],
)
def test_yolo_faults(tmp_path, name, text, code):
    out = foreign(tmp_path, "yolo")
    (out / name).write_text(text)
    assert codes(out) == {code}


def test_a_class_count_without_names_still_bounds_the_ids(tmp_path):
    out = foreign(tmp_path, "yolo")
    (out / "data.yaml").write_text(SPLITS + "nc: 1")
    (out / "labels/val/c.txt").write_text("7 .5 .5 .2 .2")
    assert "class-unknown" in codes(out)


@pytest.mark.parametrize(
    ("name", "text"),
    [("labels/a.txt", "0 0.5 0.5 0.2"), ("images/a.xml", ""), ("cvat.xml", "<annotations/>")],
)
def test_a_dataset_whose_only_labels_are_unreadable_is_not_sound(tmp_path, name, text):
    save(tmp_path / "images/a.png", texture())
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    assert codes(tmp_path, AS_SOUND) > {"unlabelled"}


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (lambda coco: coco["annotations"][0].update(bbox=[500, 500, 9, 9]), "shape-malformed"),
        (lambda coco: coco["annotations"][0].update(id="0"), "id-zero"),
        (
            lambda coco: coco["annotations"][0].update(
                segmentation={"size": [20, 20], "counts": [210, 4, 186]}
            ),
            "size-mismatch",
        ),
        (lambda coco: coco.update(annotations=None), "label-malformed"),
        (lambda coco: coco.update(annotation=coco.pop("annotations")), "label-malformed"),
        (lambda coco: coco["images"][0].update(file_name="../train/a.tif"), "leak"),
    ],
)
def test_coco_faults(tmp_path, edit, code):
    path = foreign(tmp_path, "coco") / "annotations/instances_val.json"
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    assert {item.code for item in xrayprep.validate(tmp_path / "out").errors} == {code}


def test_a_coco_file_that_joins_two_splits_is_no_fault(tmp_path):
    out = foreign(tmp_path, "coco")
    xrayprep.convert_labelme_to_coco(out, tmp_path / "out/trainval.json")
    (out / "annotations/instances_val.json").rename(out / "annotations/instancesVal.json")
    assert codes(out) == set()
    assert [len(xrayprep.load(out).samples), xrayprep.load(out).splits] == [4, ("train", "val")]


@pytest.mark.parametrize("folder", ["ImageSets/Segmentation", "."])
def test_voc_lists_elsewhere_give_the_splits(tmp_path, folder):
    out = foreign(tmp_path, "voc")
    (out / folder).mkdir(exist_ok=True)
    for path in list((out / "ImageSets/Main").iterdir()):
        path.rename(out / folder / path.name)
    assert xrayprep.load(out).splits == ("train", "val")
