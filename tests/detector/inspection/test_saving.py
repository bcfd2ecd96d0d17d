import csv
import json
import os
import subprocess

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import xrayprep
from detector import spots
from detector.spots import CRACK, PORE, lines, spot_pixels, spotted
from formats.test_other_readers import PYTHON
from helpers import contents, opened, save, shape, write_labelme

spot = spots.spot

OPEN_IN_LABELME = """
import json, sys, labelme
file = labelme.LabelFile(sys.argv[1])
shapes = [(s["label"], s["shape_type"], s["points"], s["description"]) for s in file.shapes]
print(json.dumps([file.flags, shapes, len(file.image_data) > 0]))
"""


@pytest.fixture
def images(tmp_path):
    spotted(tmp_path / "in/a.png", PORE, CRACK, labels=[PORE, CRACK])
    spotted(tmp_path / "in/sound.png", labels=[])
    spotted(tmp_path / "in/sub/a.png", CRACK, labels=[CRACK])
    return tmp_path / "in"


def rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def coco_ap(labels, results):
    truth = COCO(labels)
    scorer = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return scorer.stats[0]


@pytest.mark.skipif(not PYTHON.exists(), reason="there is no .venv-labelme")
def test_labelme_opens_a_prelabel_that_says_it_is_a_models(spot, images):
    line = spot("detect", images / "a.png", "-o", "out", "--to", "labelme").json
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen"}
    command = [PYTHON, "-I", "-c", OPEN_IN_LABELME, line["labels"]]
    flags, shapes, has_image = json.loads(subprocess.check_output(command, env=environment))
    assert flags == {"model-labelled": True} and has_image
    assert shapes[0] == ["pore", "rectangle", [[10, 20], [18, 24]], "model-labelled, score 0.90"]


def test_prelabels_are_a_dataset_beside_all_other_outputs(spot, images, tmp_path):
    save(images / "white.tif", 255 - spot_pixels(PORE), photometric="miniswhite")
    before = contents(images)
    flags = [each for to in ("labelme", "pictures", "coco", "csv") for each in ("--to", to)]
    assert spot("detect", "in", "-o", "out", *flags).code == 0
    written = contents(tmp_path / "out")
    assert written["a.png"] == before["a.png"] != written["pictures/a.png"]
    assert np.array_equal(opened(tmp_path / "out/white.tif"), spot_pixels(PORE))
    boxes = {s.name: [d.xywh for d in s.defects] for s in xrayprep.load(tmp_path / "out").samples}
    pore, crack = PORE[1], CRACK[1]
    assert boxes == {"a.png": [pore, crack], "sound.png": [], "sub/a.png": [crack]} | {
        "white.tif": [pore]
    }
    assert "3 images are a model's" in spot("evaluate", "out", "--split", "all").err
    assert spot("detect", "in", "-o", "out", *flags).code == 0
    assert (contents(tmp_path / "out"), contents(images)) == (written, before)


@pytest.mark.parametrize("force", [(), ("--force",)])
@pytest.mark.parametrize("source", ["in", "-"])
def test_a_persons_labels_are_never_replaced(spot, images, tmp_path, force, source):
    def prelabel(*flags):
        paths = "in/a.png\nin/sound.png\nin/sub/a.png"
        where = "--images", "in", "-o", "out", "--to", "labelme"
        return spot("detect", source, *where, *flags, stdin=paths)

    foreign = write_labelme(tmp_path / "out/sound.json", "sound.png", [shape("void")])
    prelabel()
    corrected = write_labelme(tmp_path / "out/a.json", "a.png", [shape("void")])
    kept = [corrected.read_bytes(), foreign.read_bytes(), (images / "a.png").read_bytes()]
    spotted(images / "a.png", CRACK)
    result = prelabel("--threshold", 0.85, *force)
    assert result.code == 0 and "a person's labels" in result.err
    assert "out/a.json" in result.err and "out/sound.json" in result.err
    assert ["labels" in line for line in lines(result)] == [False, False, True]
    assert json.loads((tmp_path / "out/sub/a.json").read_text())["shapes"] == []

    for name in ("a.png", "sub/a.png"):
        (images / name).write_bytes(b"")
    assert prelabel(*force).code == 2
    after = contents(tmp_path / "out")
    assert [after.get(name) for name in ("a.json", "sound.json", "a.png")] == kept
    assert not (tmp_path / "out/sub").exists()


def test_prelabels_keep_out_of_a_dataset_that_we_wrote(spot, images, tmp_path):
    xrayprep.convert(images, tmp_path / "out", to="labelme")
    before = contents(tmp_path / "out")
    for to in ("labelme", "pictures"):
        result = spot("detect", "in", "-o", "out", "--to", to, "--force")
        assert (result.code, contents(tmp_path / "out")) == (2, before) and "dataset" in result.err


def test_prelabels_beside_their_own_image_are_refused_before_anything_is_written(spot, images):
    before = contents(images)
    result = spot("detect", images / "sound.png", "-o", images, "--to", "labelme")
    assert (result.code, result.out) == (2, "") and "a folder of their own" in result.err
    assert contents(images) == before


def test_a_later_lot_does_not_take_an_earlier_ones_name(spot, images, tmp_path):
    flags = "-o", "out", "--to", "labelme"
    spot("detect", "in/a.png", *flags)
    before = contents(tmp_path / "out")["a.json"]
    result = spot("detect", "in/sub/a.png", *flags)
    assert result.code == 2 and "name-collision" in result.err
    assert contents(tmp_path / "out")["a.json"] == before
    images.rename(tmp_path / "moved")
    assert spot("detect", "moved/a.png", *flags).code == 0


def test_no_old_picture_stands_for_an_unreadable_image(spot, images, tmp_path):
    spot("detect", "in", "-o", "out")
    (images / "a.png").write_bytes(b"")
    assert spot("detect", "in", "-o", "out").code == 2
    assert {"a.png", "sound.png"} & contents(tmp_path / "out").keys() == {"sound.png"}


@pytest.mark.parametrize("source", [("in",), ("in/coco.json",)])
def test_coco_results_have_the_sources_ids(spot, images, tmp_path, source):
    xrayprep.convert_labelme_to_coco(images, tmp_path / "coco.json")
    content = json.loads((tmp_path / "coco.json").read_text())
    for path in images.rglob("*.json"):
        path.unlink()
    for key, field in (("categories", "category_id"), ("images", "image_id")):
        for each in content[key]:
            each["id"] = 90 - 7 * each["id"]
        for each in content["annotations"]:
            each[field] = 90 - 7 * each[field]
    (images / "coco.json").write_text(json.dumps(content | {"info": {}}))
    assert spot("detect", *source, "-o", "out", "--to", "coco").code == 0
    assert coco_ap(images / "coco.json", tmp_path / "out/coco.results.json") == pytest.approx(1)
    assert not (tmp_path / "out/coco-images.json").exists()


@pytest.mark.parametrize("source", ["data", "data/images/val"])
def test_each_split_has_its_own_coco_results(spot, tmp_path, source):
    for name, one in (("train/a", PORE), ("train/b", CRACK), ("val/a", CRACK), ("val/c", PORE)):
        spotted(tmp_path / f"in/{name}.png", one, labels=[one])
    xrayprep.convert(tmp_path / "in", tmp_path / "data", to="coco")
    assert spot("detect", source, "-o", "out", "--to", "coco").code == 0
    for split in ("train", "val") if source == "data" else ("val",):
        labels = tmp_path / f"data/annotations/instances_{split}.json"
        assert coco_ap(labels, f"out/instances_{split}.results.json") == pytest.approx(1)


def test_batches_add_up(spot, images, tmp_path):
    flags = "-o", "out", "--to", "coco", "--to", "csv"
    spot("detect", "-", *flags, stdin="in/a.png\nin/sound.png\nin/sub/a.png")
    spotted(images / "a.png", PORE)
    spotted(images / "new.png", CRACK)
    (images / "sound.png").unlink()
    spot("detect", "-", *flags, stdin="in/new.png\nin/a.png\nin/sound.png")
    listed = COCO(tmp_path / "out/coco-images.json")
    found = [
        (listed.imgs[a["image_id"]]["file_name"], listed.cats[a["category_id"]]["name"])
        for a in listed.loadRes("out/coco-images.results.json").anns.values()
    ]
    expected = [("a.png", "pore"), ("sub/a.png", "crack"), ("new.png", "crack")]
    assert found == [(f"../in/{name}", label) for name, label in expected]
    assert list(listed.imgs) == [1, 3, 4]
    table = [(row["path"], row["label"]) for row in rows("out/detections.csv")]
    first = [("a.png", "pore"), ("a.png", "crack"), ("sound.png", ""), ("sub/a.png", "crack")]
    expected = [*first, ("new.png", "crack"), ("a.png", "pore"), ("sound.png", "")]
    assert table == [(str(images / name), label) for name, label in expected]

    (tmp_path / "out/detections.csv").write_text("a person's notes")
    assert spot("detect", "in", *flags).code == 2
    assert (tmp_path / "out/detections.csv").read_text() == "a person's notes"


def test_csv_lists_every_image_and_holds_no_formula(spot, images):
    (images / "x;=1+1\n.png").write_bytes(b"")
    flags = "-o", "out", "--to", "csv", "--pixel-size", 0.5, "--fail-on-defect"
    spot("detect", "in", *flags, classes=("=SUM(A1)", " @裂纹"))
    table = rows("out/detections.csv")
    assert [(row["status"], row["verdict"], row["label"]) for row in table] == [
        ("defect", "reject", "'=SUM(A1)"),
        ("defect", "reject", "' @裂纹"),
        ("sound", "pass", ""),
        ("defect", "reject", "' @裂纹"),
        ("unreadable", "undecided", ""),
    ]
    numbers = ("score", "x", "y", "width", "height", "width_mm", "height_mm")
    assert [float(table[0][key]) for key in numbers] == [0.9, 10, 20, 8, 4, 4, 2]
    assert table[0]["note"].startswith("'=") and "empty" in table[-1]["note"]
    assert table[-1]["path"].endswith("x;'=1+1\\n.png")
