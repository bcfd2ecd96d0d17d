import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import xrayprep
from formats.files import SIZE as ODD_SIZE
from formats.files import (
    boxes,
    coco_text,
    codes,
    every_shape,
    image,
    mask_of,
    messages,
    overlap,
    put,
    read,
    split_source,
)
from helpers import labelled, shape
from xrayprep.formats.coco import rle

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
PORE = [("pore", 10, 10, 4, 4)]


@pytest.mark.parametrize(
    ("file", "picture", "name"),
    [
        ("annotations/instances_train2017.json", "train2017/a.png", "train/a.png"),
        ("annotations/instances_val2017.json", "images/val2017/a.png", "val/a.png"),
        ("valid/_annotations.coco.json", "valid/a.png", "val/a.png"),
        ("annotations/instances_default.json", "images/a.png", "a.png"),
        ("labels.json", "data/a.png", "a.png"),
    ],
)
def test_layouts(tmp_path, file, picture, name):
    put(tmp_path / file, coco_text())
    image(tmp_path / picture)
    for source in (tmp_path, tmp_path / file):
        dataset = read(source)
        assert (list(boxes(dataset).values()), codes(dataset)) == ([PORE], [])
    assert list(boxes(read(tmp_path))) == [name]


def test_images_elsewhere(tmp_path):
    file = put(tmp_path / "labels/x/c.json", coco_text(names=["sub\\a.png"]))
    image(tmp_path / "pictures/sub/a.png")
    assert codes(read(file)) == ["image-missing"]
    assert boxes(read(file, images=tmp_path / "pictures")) == {"sub/a.png": PORE}


def test_class_ids_from_zero_or_with_gaps_map_by_table(tmp_path):
    categories = {7: "crack", 0: "_background_", 3: "pore"}
    put(tmp_path / "in/c.json", coco_text([{"category_id": 7}], categories=categories))
    image(tmp_path / "in/a.png")
    xrayprep.convert(tmp_path / "in", tmp_path / "coco")
    content = json.loads((tmp_path / "coco/annotations/instances.json").read_text())
    assert [(c["id"], c["name"]) for c in content["categories"]] == [(1, "pore"), (2, "crack")]
    assert content["annotations"][0]["category_id"] == 2
    xrayprep.convert(tmp_path / "in", tmp_path / "yolo", to="yolo")
    assert (tmp_path / "yolo/labels/a.txt").read_text().startswith("1 ")


def test_class_tables_that_differ_between_splits_become_one(tmp_path):
    for split, categories in (("train", {1: "pore", 2: "crack"}), ("val", {1: "crack"})):
        put(tmp_path / f"in/{split}/c.json", coco_text(categories=categories))
        image(tmp_path / f"in/{split}/a.png")
    assert codes(read(tmp_path / "in")) == ["class-tables-differ"]
    xrayprep.convert(tmp_path / "in", tmp_path / "out")
    train, val = (COCO(tmp_path / f"out/annotations/instances_{s}.json") for s in ("train", "val"))
    assert train.cats == val.cats
    assert val.cats[val.anns[1]["category_id"]]["name"] == "crack"


def test_zero_and_repeated_annotation_ids_are_flagged_and_renumbered(tmp_path):
    put(tmp_path / "in/c.json", coco_text([{"id": 0}, {"id": 5}, {"id": 5}]))
    image(tmp_path / "in/a.png")
    assert codes(read(tmp_path / "in")) == ["id-repeated", "id-zero"]
    xrayprep.convert(tmp_path / "in", tmp_path / "out", run=xrayprep.RunOptions(skip_bad=True))
    assert list(COCO(tmp_path / "out/annotations/instances.json").anns) == [1, 2, 3]


def test_invalid_json_is_named_by_line_and_text(tmp_path):
    put(tmp_path / "c.json", "\n" + coco_text([{"area": float("nan")}]))
    image(tmp_path / "a.png")
    assert "line 2, at 'NaN" in messages(read(tmp_path))


def test_a_list_of_images_without_annotations_is_not_a_sound_set(tmp_path):
    content = json.loads(coco_text())
    del content["annotations"]
    put(tmp_path / "image_info.json", json.dumps(content))
    image(tmp_path / "a.png")
    assert boxes(read(tmp_path)) == {"a.png": None}


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"category_id": 9}, "class-unknown"),
        ({"bbox": [10, 10, -4, 4]}, "shape-malformed"),
        ({"bbox": []}, "shape-empty"),
        ({"bbox": None, "segmentation": {"size": [50, 100], "counts": [1, 2]}}, "shape-malformed"),
    ],
)
def test_an_image_whose_only_annotation_is_bad_is_not_sound(tmp_path, keys, code):
    put(tmp_path / "c.json", coco_text([keys]))
    image(tmp_path / "a.png")
    dataset = read(tmp_path, unlabelled_as_sound=True)
    assert (boxes(dataset), codes(dataset)) == ({"a.png": None}, [code])


@pytest.mark.parametrize("seed", range(12))
def test_run_lengths_agree_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    height, width = (int(n) for n in rng.integers(3, 90, 2))
    mask = rng.random((height, width)) < [0.02, 0.5, 0.98, 1][seed % 4]
    mask[:, : seed % 3] = False
    mask[-1, -1] = True
    reference = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    plain = rle.encode(0, 0, mask, width, height)
    assert (
        coco_mask.frPyObjects({"size": [height, width], "counts": plain}, height, width)
        == reference
    )
    for counts in (plain, reference["counts"].decode()):
        left, patch = rle.decode_rle(counts, width, height)
        assert patch.sum() == mask.sum()
        assert (patch == mask[:, left : left + patch.shape[1]]).all()


def test_a_compressed_crowd_mask_survives_labelme(tmp_path):
    mask = np.zeros((50, 100), np.uint8, order="F")
    mask[5:20, 30:60] = 1
    mask[9:12, 40:45] = 0
    segmentation = {"size": [50, 100], "counts": coco_mask.encode(mask)["counts"].decode()}
    crowd = {"segmentation": segmentation, "bbox": [30, 5, 30, 15], "iscrowd": 1}
    put(tmp_path / "in/c.json", coco_text([crowd]))
    image(tmp_path / "in/a.png")
    xrayprep.convert(tmp_path / "in", tmp_path / "middle", to="labelme")
    xrayprep.convert(tmp_path / "middle", tmp_path / "out", to="coco")
    coco = COCO(tmp_path / "out/annotations/instances.json")
    assert coco.anns[1]["iscrowd"] == 1 and (coco.annToMask(coco.anns[1]) == mask).all()


@pytest.mark.parametrize("to", ["labelme", "yolo"])
def test_a_box_that_differs_from_its_outline_stands_or_is_reported(tmp_path, to):
    loose = {"bbox": [5, 5, 30, 30], "segmentation": [[10, 10, 20, 10, 20, 20]]}
    put(tmp_path / "in/c.json", coco_text([loose]))
    image(tmp_path / "in/a.png")
    assert boxes(read(tmp_path / "in")) == {"a.png": [("pore", 5, 5, 30, 30)]}
    assert "differs is lost" in messages(xrayprep.convert(tmp_path / "in", tmp_path / "o", to=to))


def test_pycocotools_loads_and_rasterises_everything(tmp_path):
    source = xrayprep.load(split_source(tmp_path / "in", every_shape()))
    xrayprep.convert(source, tmp_path / "out", to="coco")
    for sample in source.samples:
        file = tmp_path / f"out/annotations/instances_{sample.split}.json"
        assert file.read_bytes().isascii()
        coco = COCO(file)
        (entry,) = [each for each in coco.imgs.values() if each["file_name"] == sample.name]
        assert (tmp_path / "out/images" / sample.split / entry["file_name"]).is_file()
        for theirs, ours in zip(coco.imgToAnns[entry["id"]], sample.defects, strict=True):
            assert coco.cats[theirs["category_id"]]["name"] == ours.label
            assert overlap(coco.annToMask(theirs), mask_of(ours, ODD_SIZE)) > 0.85
            assert coco.annToMask(theirs).sum() == pytest.approx(theirs["area"], rel=0.1)


def test_ignored_regions_outlast_prepare_and_are_no_class(tmp_path):
    ring = [[10, 10], [40, 12], [20, 30]]
    for number in range(6):
        shapes = [shape("__ignore__", "polygon", ring), shape("_background_")]
        labelled(tmp_path / f"in/part{number}.tif", number, shapes + [shape()] * (number % 2))
    xrayprep.prepare(tmp_path / "in", tmp_path / "out")
    dataset = read(tmp_path / "out")
    assert (dataset.format, dataset.classes) == ("coco", ("pore",))
    assert all(len(sample.reserved) == 2 for sample in dataset.samples)
    originals = [sample for sample in dataset.samples if not sample.provenance]
    assert len(originals) == 6 < len(dataset)
    for sample in originals:
        ignored, background = sample.reserved
        assert (ignored.label, background.label) == ("__ignore__", "_background_")
        assert list(ignored.shapes[0].points) == np.ravel(ring).tolist() and not sample.extra
    coco = COCO(tmp_path / "out/annotations/instances_train.json")
    assert [each["name"] for each in coco.cats.values()] == ["pore"]
    assert {each["category_id"] for each in coco.anns.values()} == {1}


@pytest.mark.parametrize(
    "region", [{"label": "pore", "bbox": [1, 1, 5, 5]}, {"label": "__ignore__"}, {"label": []}]
)
def test_an_image_with_a_faulty_ignored_region_is_not_sound(tmp_path, region):
    image(tmp_path / "a.png")
    images = [{"id": 1, "file_name": "a.png", "xrayprep_reserved": [region]}]
    put(tmp_path / "c.json", json.dumps({"images": images, "categories": [], "annotations": []}))
    dataset = read(tmp_path)
    assert dataset.samples[0].doubtful and "xrayprep_reserved" in messages(dataset)
