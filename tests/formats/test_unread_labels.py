"""Which of several formats is read, and what becomes of the label files that are not."""

import json

import numpy as np
import pytest

import xrayprep
from formats.files import boxes, coco_text, codes, image, messages, put, read, voc_object, voc_text
from helpers import save, shape, texture, write_labelme


@pytest.fixture
def voc(tmp_path):
    for seed, name in enumerate("abc"):
        image(tmp_path / f"{name}.png", seed)
        put(tmp_path / f"{name}.xml", voc_text(voc_object(), filename=f"{name}.png"))
    return tmp_path


@pytest.mark.parametrize("form", ["labelme", "coco"])
def test_a_stray_file_does_not_hide_a_dataset(voc, form):
    stray = voc / "a.json"
    write_labelme(stray, "a.png", [], (100, 50)) if form == "labelme" else put(stray, coco_text())
    dataset = xrayprep.load(voc)
    assert (dataset.format, [len(each.defects) for each in dataset.samples]) == ("voc", [1, 1, 1])
    assert [item.path for item in dataset.findings] == [str(stray)]
    assert f"--from {form}" in messages(dataset)


def test_an_image_that_only_the_other_format_labels_is_an_error(voc):
    image(voc / "d.png")
    write_labelme(voc / "d.json", "d.png", [shape()], (100, 50))
    with pytest.raises(xrayprep.InputError, match=r"d\.json"):
        xrayprep.load(voc)
    assert boxes(read(voc, unlabelled_as_sound=True))["d.png"] is None


def test_an_image_on_which_another_format_has_shapes_is_not_sound(voc):
    put(voc / "a.xml", voc_text())
    write_labelme(voc / "a.json", "a.png", [shape()], (100, 50))
    dataset = read(voc, unlabelled_as_sound=True)
    assert (boxes(dataset)["a.png"], codes(dataset)) == (None, ["labels-unread"])
    assert boxes(read(voc, format="voc"))["a.png"] == []


def test_cvat_puts_brush_masks_beside_empty_voc_files(tmp_path):
    pixels = np.zeros((50, 100), np.uint8)
    pixels[20:25, 10:18] = 255
    image(tmp_path / "JPEGImages/a.png")
    put(tmp_path / "Annotations/a.xml", voc_text())
    save(tmp_path / "SegmentationClass/a.png", pixels)
    assert boxes(xrayprep.load(tmp_path)) == {"a.png": [("defect", 10, 20, 8, 5)]}


@pytest.mark.parametrize("name", ["masks/a.npy", "a_mask.gif", "labels.zip"])
def test_labels_in_a_file_type_that_is_not_read_leave_nothing_sound(tmp_path, name):
    image(tmp_path / "a.png")
    put(tmp_path / name, "\0\1\2\3")
    dataset = read(tmp_path, unlabelled_as_sound=True)
    assert boxes(dataset) == {"a.png": None} and "labels-unread" in codes(dataset)


def test_a_format_that_is_asked_for_leaves_the_others_named(voc):
    write_labelme(voc / "a.json", "a.png", [], (100, 50))
    dataset = read(voc, format="labelme", unlabelled_as_sound=True)
    assert boxes(dataset) == {"a.png": [], "b.png": None, "c.png": None}
    assert codes(dataset) == ["file-ignored", "labels-unread", "labels-unread"]


def test_predictions_do_not_outvote_labels(voc):
    image(voc / "d.png")
    put(
        voc / "found.csv",
        "image,x1,y1,x2,y2,score\n" + "".join(f"{n},1,1,5,5,.5\n" for n in "abcd"),
    )
    assert read(voc).format == "voc"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("boxes/other.txt", "10 10 30 30 1\n"),
        ("_annotations.txt", "a.png 10,10,30,30,0\n"),
        ("train.csv", 'image_id,bbox\na,"[10.0, 10.0, 30.0, 30.0]"\n'),
        ("via.json", json.dumps({"a.png1": {"filename": "a.png", "regions": []}})),
        ("create.json", json.dumps([{"image": "a.png", "annotations": [{"coordinates": {}}]}])),
        ("dlib.xml", '<dataset><image file="a.png"><box top="1"/></image></dataset>'),
        ("boxes/other.txt", "10 10 30 30\r\n"),
        ("export.csv", 'id,image,label\n1,a.png,"[{""x"":10,""y"":10}]"\n'),
        ("circles.csv", "file,x,y,r\na.png,10,10,3\n"),
        ("labels.xlsx", "PK"),
        ("a.mat", "MATLAB"),
    ],
)
def test_unknown_labels_are_named_and_leave_nothing_sound(tmp_path, name, text):
    image(tmp_path / "a.png")
    path = str(put(tmp_path / name, text))
    assert [(f.code, f.path) for f in read(tmp_path).findings] == [("file-ignored", path)]
    dataset = read(tmp_path, unlabelled_as_sound=True)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": None}, ["labels-unread"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("README.txt", "Exported on 2026-05-01 at 10:15:30, version 1.2.3.4, 640 x 640 pixels."),
        ("a.txt", "kV 120\nmA 3.5\n"),
        ("log.csv", "file,kV,mA\na.png,120,3.5\n"),
        ("notes.json", '{"categories": [{"id": 0, "name": "pore"}]}'),
    ],
)
def test_other_files_keep_no_image_from_being_sound(tmp_path, name, text):
    image(tmp_path / "a.png")
    put(tmp_path / name, text)
    options = xrayprep.ReadOptions(unlabelled_as_sound=True)
    assert boxes(xrayprep.load(tmp_path, options)) == {"a.png": []}


def test_one_coco_file_in_two_places(tmp_path):
    image(tmp_path / "train/a.png")
    for name in ("train/_annotations.coco.json", "annotations/train.json"):
        put(tmp_path / name, coco_text())
    assert (len(read(tmp_path).samples), codes(read(tmp_path))) == (1, [])
    put(tmp_path / "annotations/train.json", coco_text([{"bbox": [1, 1, 4, 4]}]))
    assert codes(read(tmp_path)) == ["image-ambiguous"]


def test_no_picture_is_passed_over_in_silence(tmp_path):
    put(tmp_path / "batch.zip", "PK")
    (tmp_path / "frame.raw").write_bytes(texture().tobytes())
    with pytest.raises(xrayprep.InputError, match=r"(?s)unpack it.*--raw"):
        xrayprep.load(tmp_path)
    save(tmp_path / "a.png", texture()).rename(tmp_path / "a.scan")
    dataset = read(tmp_path, raw="96x64")
    assert [each.name for each in dataset.samples] == ["a.scan", "frame.raw"]
    assert codes(dataset) == ["file-ignored"]
