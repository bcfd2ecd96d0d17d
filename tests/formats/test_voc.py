from xml.etree import ElementTree

import pytest

import xrayprep
from formats.files import boxes, codes, image, messages, put, read, voc_object, voc_text
from helpers import labelled, shape

PORE = [("pore", 10, 10, 4, 4)]


def one(folder, text, saved_as="utf-8", **options):
    image(folder / "a.png")
    put(folder / "a.xml", text, saved_as)
    return read(folder, **options)


@pytest.mark.parametrize(
    ("picture", "label", "name"),
    [
        ("JPEGImages/a.jpg", "Annotations/a.xml", "a.jpg"),
        ("images/sub/a.png", "annotations/sub/a.xml", "sub/a.png"),
        ("val/IMAGES/a.jpg", "val/ANNOTATIONS/a.XML", "val/a.jpg"),
        ("train/a_jpg.rf.1f.jpg", "train/a_jpg.rf.1f.xml", "train/a_jpg.rf.1f.jpg"),
        ("a.png", "Annotations/a.xml", "a.png"),
        ("a.png", "a.png.xml", "a.png"),
        ("JPEGImages/stale.jpg", "Annotations/0001.xml", "stale.jpg"),
    ],
)
def test_layouts(tmp_path, picture, label, name):
    image(tmp_path / picture)
    put(tmp_path / label, voc_text(voc_object(), filename="stale"))
    dataset = read(tmp_path)
    assert (dataset.format, boxes(dataset), codes(dataset)) == ("voc", {name: PORE}, [])


def test_the_files_own_name_beats_a_stale_filename(tmp_path):
    image(tmp_path / "b.png")
    dataset = one(tmp_path, voc_text(voc_object(), filename="b.png"))
    assert boxes(dataset) == {"a.png": PORE, "b.png": None}


def test_filename_chooses_between_namesakes(tmp_path):
    image(tmp_path / "a.jpg")
    assert boxes(one(tmp_path, voc_text(voc_object()))) == {"a.jpg": None, "a.png": PORE}
    assert codes(one(tmp_path, voc_text(voc_object(), filename="a"))) == ["image-ambiguous"]


def with_sets(folder, **sets):
    for name in "abc":
        image(folder / f"VOC2007/JPEGImages/{name}.jpg")
        put(folder / f"VOC2007/Annotations/{name}.xml", voc_text())
    for name, text in sets.items():
        put(folder / f"VOC2007/ImageSets/Main/{name}.txt", text)
    dataset = read(folder)
    return [s.split for s in sorted(dataset.samples, key=lambda s: s.name)], codes(dataset)


@pytest.mark.parametrize(
    ("sets", "splits", "found"),
    [
        ({"train": "a\r\n\r\n", "val": "b.jpg", "pore_train": "c -1"}, ["train", "val", None], []),
        ({"trainval": "a\nb", "val": "b", "test": "c"}, ["train", "val", "test"], []),
        ({"train": "a\nb\nc", "val": "b"}, ["train"] * 3, ["leak"]),
        ({"train": "a\nb\nc\nd"}, ["train"] * 3, ["image-missing"]),
    ],
)
def test_image_sets(tmp_path, sets, splits, found):
    assert with_sets(tmp_path, **sets) == (splits, found)


@pytest.mark.parametrize(
    ("corners", "box"),
    [
        ((1, 1, 100, 50), (0, 0, 100, 50)),
        ((0, 0, 1, 1), (0, 0, 1, 1)),
        ((5, 5, 5, 5), (4, 4, 1, 1)),
        ((14, 14, 11, 11), (10, 10, 4, 4)),
        (("11.5", " 11.25 ", "14.0", "11"), (10.5, 10.25, 3.5, 0.75)),
    ],
)
def test_boxes_are_one_based_inclusive_and_may_have_decimals(tmp_path, corners, box):
    dataset = one(tmp_path / "0", voc_text(voc_object(box=corners)))
    assert codes(dataset) == []
    for step in range(3):
        xrayprep.convert(tmp_path / f"{step}", tmp_path / f"{step + 1}")
        assert boxes(read(tmp_path / f"{step + 1}")) == {"a.png": [("pore", *box)]}


def test_empty_elements_zero_size_and_parts(tmp_path):
    part = voc_object("tip", (1, 1, 3, 3)).replace("object", "part")
    more = f"<pose/><truncated></truncated><difficult/>{part}"
    dataset = one(tmp_path / "in", voc_text(voc_object(more=more), "<object/>", size=(0, "")))
    assert (boxes(dataset), codes(dataset)) == ({"a.png": PORE}, [])
    assert "<part>" in messages(xrayprep.convert(dataset, tmp_path / "out"))


def test_a_wrong_size_is_an_error(tmp_path):
    assert codes(one(tmp_path, voc_text(voc_object(), size=(200, 100)))) == ["size-mismatch"]


def test_difficult_survives_the_formats_that_can_hold_it(tmp_path):
    source = one(tmp_path / "in", voc_text(voc_object(more="<difficult>1</difficult>")))
    for to in ("coco", "labelme", "voc"):
        xrayprep.convert(source, tmp_path / to, to=to)
        source = xrayprep.load(tmp_path / to)
        assert source.samples[0].defects[0].difficult
    assert "difficult" in messages(xrayprep.convert(source, tmp_path / "yolo", to="yolo"))


@pytest.mark.parametrize(
    ("declared", "actual", "option"),
    [
        ("GBK", "gbk", None),
        ("gb2312", "gbk", "cp1252"),
        ("GBK", "utf-8", None),
        ("utf-8", "gbk", "gbk"),
        ("UTF-16", "utf-16", None),
    ],
)
def test_encodings(tmp_path, declared, actual, option):
    text = f'<?xml version="1.0" encoding="{declared}"?>\n{voc_text(voc_object("气孔"))}'
    assert one(tmp_path, text, actual, encoding=option).classes == ("气孔",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY e "pore">]>' + voc_text(voc_object("&e;")), "entities"),
        (voc_text(voc_object())[:-20], "well-formed"),
        (voc_text(voc_object(box=("11,5", 11, 14, 14))), "comma"),
        (voc_text(voc_object(box=("", 11, 14, 14))), "<xmin>"),
        (voc_text(voc_object(box=("nan", 11, 14, 14))), "not a position"),
        (voc_text(voc_object("")), "<name>"),
        (voc_text("<object><name>pore</name></object>"), "<bndbox>"),
    ],
)
def test_bad_files_name_their_cause_and_are_never_sound(tmp_path, text, cause):
    dataset = one(tmp_path, text, unlabelled_as_sound=True)
    assert boxes(dataset) == {"a.png": None} and cause in messages(dataset)


def test_exposure_settings_in_xml_are_not_labels(tmp_path):
    dataset = one(tmp_path, "<exposure><kv>120</kv></exposure>")
    assert (dataset.format, codes(dataset)) == (None, [])


def test_the_written_layout(tmp_path):
    labelled(tmp_path / "in/train/a.png", 0, [shape("a<b & 气孔")])
    labelled(tmp_path / "in/val/b.png", 1)
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to="voc")
    assert (tmp_path / "out/JPEGImages/a.png").is_file()
    assert (tmp_path / "out/ImageSets/Main/val.txt").read_text() == "b\n"
    root = ElementTree.parse(tmp_path / "out/Annotations/a.xml")
    assert root.findtext("object/name") == "a<b & 气孔"
    assert [each.text for each in root.find("object/bndbox")] == ["11", "11", "14", "14"]


def test_equal_names_in_two_splits_get_a_folder_each(tmp_path):
    for seed, split in enumerate(("train", "val")):
        labelled(tmp_path / f"in/{split}/a.png", seed)
    xrayprep.convert(tmp_path / "in", tmp_path / "out", to="voc")
    assert (tmp_path / "out/ImageSets/Main/val.txt").read_text() == "val/a\n"
    assert boxes(read(tmp_path / "out")) == {"train/a.png": PORE, "val/a.png": PORE}


def test_a_class_that_the_list_lacks_is_added_and_reported_once(tmp_path):
    image(tmp_path / "a.png")
    put(tmp_path / "a.xml", voc_text(*map(voc_object, ("pore", "pores", "pores", "__ignore__"))))
    put(tmp_path / "labels.txt", "pore\ncrack\n")
    dataset = read(tmp_path)
    assert dataset.classes == ("pore", "crack", "pores")
    (found,) = dataset.findings
    assert (found.code, found.shape) == ("class-unlisted", 1)
    assert "did you mean 'pore'" in found.message
