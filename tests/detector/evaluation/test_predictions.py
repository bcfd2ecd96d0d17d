import json
import subprocess
import sys

import numpy as np
import pytest
from pycocotools import mask as coco_mask

import xrayprep
from detector import spots
from detector.spots import CRACK, PORE, SIZE, spotted, spotter
from helpers import shape, write_labelme
from xrayprep_detector import Predictions, evaluate

spot = spots.spot

FIGURES = "ap50", "ap", "recall", "precision", "on_defect", "intervals", "curves", "recall_by_size"
LOOSE = ("crack", (40, 10, 6, 12), 0.7)
SEEN = {"a": [PORE, CRACK], "b": [LOOSE], "c": [("pore", (60, 30, 9, 9), 0.6)], "d": []}
LABELS = {"a": [PORE, CRACK], "b": [CRACK], "c": [], "d": [PORE]}
CATEGORY = {"crack": 1, "pore": 2}


@pytest.fixture
def data(tmp_path, monkeypatch):
    """LabelMe files in `data`, and their COCO copy."""
    monkeypatch.chdir(tmp_path)
    for name in SEEN:
        spotted(tmp_path / f"data/{name}.png", *SEEN[name], labels=LABELS[name])
    xrayprep.convert_labelme_to_coco("data", "coco.json")
    return tmp_path


def results(**changes):
    return [
        {"image_id": image, "category_id": CATEGORY[label], "bbox": box, "score": score} | changes
        for image, name in enumerate(SEEN, 1)
        for label, box, score in SEEN[name]
    ]


def masked(**mask):
    return results(bbox=None, segmentation=mask)


def lines(folder="data", **changes):
    def line(name):
        found = [{"label": a, "bbox": b, "score": c} | changes for a, b, c in SEEN[name]]
        return json.dumps({"path": f"{folder}/{name}.png", "detections": found})

    return list(map(line, SEEN))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_lines = path.suffix != ".json"
    path.write_text("\n".join(content) if is_lines else json.dumps(content))
    return path


def write_yolo(folder, ids=None):
    (across, down), ids = SIZE, ids or {"crack": 0, "pore": 1}
    for name in "abc":
        rows = [
            f"{ids[label]} {(x + w / 2) / across} {(y + h / 2) / down} {w / across} {h / down} {s}"
            for label, (x, y, w, h), s in SEEN[name]
        ]
        write(folder / f"labels/{name}.txt", rows)
    return folder


def figures(result):
    assert result.code == 0, result.err
    return [result.json[key] for key in FIGURES]


def test_every_form_gives_the_figures_of_the_weights(cli, spot, data):
    (data / "ours.jsonl").write_text(spot("detect", "data", "--threshold", 0).out)
    spot("detect", "data", "-o", "listed", "--to", "coco", "--threshold", 0)
    spot("detect", "coco.json", "-o", "by-id", "--to", "coco", "--threshold", 0)
    expected = figures(spot("evaluate", "data", "--json"))
    for source, path in (
        ("data", "ours.jsonl"),
        ("data", "listed/coco-images.results.json"),
        ("coco.json", "by-id/coco.results.json"),
    ):
        flags = "--predictions", path, "--threshold", 0.5, "--json"
        assert figures(cli("evaluate", source, *flags)) == expected
    called = evaluate("data", lambda pixels: spotter().detect(pixels, threshold=0), threshold=0.5)
    assert [called.ap50, called.ap, called.recall, called.precision] == expected[:4]


def test_other_programs_files_agree(cli, data):
    named = [each | {"image_id": "abcd"[each["image_id"] - 1]} for each in results()]
    floats = [each | {key: float(each[key]) for key in list(each)[:2]} for each in results()]
    from_0 = [each | {"category_id": each["category_id"] - 1} for each in named]
    reordered = write_yolo(data / "reordered", {"pore": 0, "crack": 1})
    write(reordered / "classes.txt", ["pore", "crack"])
    (reordered / "labels/a.txt").rename(reordered / "labels/a.TXT")
    scored = [
        figures(cli("evaluate", source, "--predictions", path, "--json"))
        for source, path in (
            ("coco.json", write(data / "results.json", results()[::-1])),
            ("coco.json", write(data / "floats.json", floats)),
            ("coco.json", write(data / "from-0.json", from_0)),
            ("data", write(data / "stems.json", named)),
            ("data", write(data / "windows.jsonl", lines("D:\\\\scans"))),
            ("data", write_yolo(data / "yolo")),
            ("data", reordered),
        )
    ]
    assert all(each == scored[0] for each in scored)
    assert scored[0][2:5] == [
        0.5,
        0.5,
        {"recall": 0.75, "precision": 0.75, "false_calls_per_image": 0.25},
    ]


def test_iou_changes_the_counts_but_not_ap(cli, data):
    command = "evaluate", "data", "--predictions", write(data / "p.jsonl", lines()), "--json"
    usual, loose = cli(*command).json, cli(*command, "--iou", 0.3).json
    assert (usual["recall"], loose["recall"], loose["ap50"]) == (0.5, 0.75, usual["ap50"])
    assert cli(*command, "--iou", 50).code == 2


@pytest.mark.parametrize(
    ("source", "name", "content", "words"),
    [
        ("coco.json", "p.json", results(image_id=0), "no image_id 0"),
        ("coco.json", "p.json", results(category_id=0), "no category_id 0"),
        ("coco.json", "p.json", results(score=87), "not from 0 to 1"),
        ("coco.json", "p.json", results(bbox=[0.1, 0.2, 0.3, 0.1]), "in pixels"),
        ("coco.json", "p.json", results(bbox=[80, 50, 90, 60]), "outside their images"),
        ("coco.json", "p.json", results(bbox=[9, 9, -3, 4]), "negative"),
        ("coco.json", "p.json", results(bbox=[9, 9, 3]), "bbox"),
        ("coco.json", "p.json", results(bbox=None), "no bbox"),
        ("coco.json", "p.json", masked(size=[96, 64], counts=[6144]), "64×96 pixels"),
        ("coco.json", "p.json", masked(size=[64, 96], counts="!"), "unusable"),
        ("coco.json", "p.json", {"images": [], "annotations": []}, "neither"),
        ("data", "p.json", results(), "not in COCO's format"),
        ("data", "p.jsonl", lines(label="Pore"), "did you mean 'pore'"),
        ("data", "p.jsonl", [*lines()[:2], *lines(label="pore ")[2:]], "no class 'pore '"),
        ("data", "p.jsonl", [*lines()[:2], *lines(label="")[2:]], "no class ''"),
        ("data", "p.jsonl", lines()[1:], "no line for it"),
        ("data", "p.jsonl", [*lines(), lines("other")[0]], "would be the image a.png"),
        ("data", "p.jsonl", [each.replace("/a.", "/x.") for each in lines()], "no image for"),
        ("data", "p.jsonl", [*lines()[1:], '{"path": "a.png", "error": "blank"}'], "blank"),
        ("data", "p.jsonl", [], "empty"),
        ("data", "p/a.txt", ["0 0.5 0.5 0.1 0.1"], "save_conf"),
        ("data", "p/a.txt", ["2 0.5 0.5 0.1 0.1 0.9"], "no class 2"),
        ("data", "p/a.txt", ["0 nan 0.5 0.1 0.1 0.9"], "not finite"),
        ("data", "p/x.txt", ["0 0.5 0.5 0.1 0.1 0.9"], "no image for"),
    ],
)
def test_predictions_that_do_not_fit_are_refused(cli, data, source, name, content, words):
    write(data / name, content)
    given = name.partition("/")[0]
    result = cli("evaluate", source, "--predictions", given)
    assert (result.code, result.out) == (2, "") and words in result.err and given in result.err


def test_the_same_names_in_two_splits_are_told_apart_by_folder(cli, tmp_path):
    for split in ("val", "test"):
        spotted(tmp_path / f"data/{split}/a.png", labels=[PORE])
    row = [f"0 {14 / 96} {22 / 64} {8 / 96} {4 / 64} 0.9"]

    def scored(folder):
        write(tmp_path / folder / "labels/a.txt", row)
        return cli("evaluate", tmp_path / "data", "--predictions", tmp_path / folder, "--json")

    assert "may be val/a.png or test/a.png" in scored("run").err
    assert "for other images" in scored("val").err
    assert scored("test").json["recall"] == 1


def test_a_class_that_the_labels_lack_gives_false_calls_and_renaming_applies(data):
    extra = json.dumps(
        {"path": "data/d.png", "detections": [{"label": "chip", "score": 1, "bbox": PORE[1]}]}
    )
    predictions = Predictions(write(data / "p.jsonl", [*lines(), extra]))
    result = evaluate("data", predictions)
    assert result.classes["chip"].false_calls == 1 and result.findings[0].code == "class-unknown"
    merged = evaluate("data", predictions, read=xrayprep.ReadOptions(rename={"*": "defect"}))
    assert list(merged.classes) == ["defect"] and merged.recall == 0.75


@pytest.mark.parametrize(
    ("label", "x", "words"),
    [("pore", 10, None), ("crack", 10, "class ids may differ"), ("pore", 70, "other images")],
)
def test_ids_that_exist_but_mean_something_else_are_suspected(tmp_path, label, x, words):
    for at in range(10):
        spotted(tmp_path / f"{at}.png", labels=[PORE, CRACK])
    result = evaluate(tmp_path, lambda _: [{"label": label, "score": 1, "bbox": (x, 20, 8, 4)}])
    assert [words in each.message for each in result.findings] == ([True] if words else [])


def test_weak_detections_everywhere_do_not_allay_the_suspicion(tmp_path):
    for at in range(10):
        spotted(tmp_path / f"{at}.png", labels=[PORE])
    found = [("pore", (70, 20, 8, 4), 0.9), (*PORE[:2], 0.01)]
    result = evaluate(
        tmp_path, lambda _: [{"label": a, "bbox": b, "score": c} for a, b, c in found]
    )
    assert [each.code for each in result.findings] == ["predictions-suspect"]


def test_a_function_that_returns_something_else_is_named(data):
    def my_model(pixels):
        return pixels[:2, :4]

    with pytest.raises(xrayprep.InputError, match=r"my_model: for a\.png it must return"):
        evaluate("data", my_model)


def test_no_detection_and_odd_boxes_still_give_a_gallery(cli, data):
    odd = [*results() * 3, *results(bbox=[200, 9, 5, 5])[:1], *results(bbox=[9, 9, 0, 0])[:1]]
    assert (
        cli("evaluate", "coco.json", "--predictions", write(data / "p.json", []), "--json").json[
            "ap50"
        ]
        == 0
    )
    assert (
        cli("evaluate", "coco.json", "--predictions", write(data / "p.json", odd), "-o", "out").code
        == 0
    )
    assert (data / "out/gallery.html").read_text("utf-8").count("<figure>") == 2 + 12


def test_a_plain_install_scores_predictions(data):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numba", "safetensors", "scipy", "onnxruntime"]))
from xrayprep_cli.main import run
sys.exit(run(["evaluate", "coco.json", "--predictions", "p.json", "--json"]))
"""
    write(data / "p.json", results())
    assert json.loads(subprocess.check_output([sys.executable, "-c", script]))["recall"] == 0.5


def test_dropping_a_class_does_not_shift_yolos_numbers(cli, data):
    command = "evaluate", "data", "--predictions", write_yolo(data / "p"), "--drop", "crack"
    assert "classes.txt" in cli(*command).err
    write(data / "p/classes.txt", ["crack", "pore"])
    report = cli(*command, "--json").json
    assert (report["recall"], report["classes"]["pore"]["false_calls"]) == (0.5, 1)


def test_outlines_are_read_from_each_format(tmp_path):
    halves = [[10, 10, 30, 10, 10, 26], [50, 30, 70, 30, 70, 46]]
    pieces = [shape("pore", "polygon", points=np.reshape(h, (3, 2)).tolist()) for h in halves]
    path = spotted(tmp_path / "data/a.png")
    write_labelme(path.with_suffix(".json"), path.name, pieces, SIZE)
    coco = {"image_id": "a", "category_id": 0, "bbox": [10, 10, 60, 36], "score": 1}
    yolo = [" ".join(map(str, [0, *np.divide(each, SIZE * 3), 1])) for each in halves]
    write(tmp_path / "yolo/a.txt", yolo)
    for given in (write(tmp_path / "p.json", [coco | {"segmentation": halves}]), tmp_path / "yolo"):
        assert evaluate(tmp_path / "data", Predictions(given)).outlines.dice == 1


@pytest.mark.parametrize("with_box", [True, False])
def test_run_length_masks_are_outlines(tmp_path, with_box):
    corners = [[10, 10], [30, 10], [30, 16], [16, 16], [16, 30], [10, 30]]
    path = spotted(tmp_path / "data/a.png")
    label = shape("pore", "polygon", points=corners)
    write_labelme(path.with_suffix(".json"), path.name, [label], SIZE)
    pixels = np.zeros(SIZE[::-1], np.uint8, order="F")
    pixels[10:16, 10:30] = pixels[10:28, 10:16] = 1
    mask = coco_mask.encode(pixels)
    result = {"image_id": "a", "category_id": 0, "score": 1}
    result |= {"bbox": coco_mask.toBbox(mask).tolist()} if with_box else {}
    result["segmentation"] = mask | {"counts": mask["counts"].decode()}
    scored = evaluate(tmp_path / "data", Predictions(write(tmp_path / "p.json", [result])))
    assert scored.ap50 == 1 and scored.outlines.dice == pytest.approx(2 * 192 / (192 + 204))


@pytest.mark.parametrize("seed", range(4))
def test_a_mask_with_holes_and_islands_fits_itself(tmp_path, seed):
    pixels = np.zeros(SIZE[::-1], np.uint8, order="F")
    pixels[10:30, 10:34] = 1
    pixels[12:28, 12:32] = np.kron(np.random.default_rng(seed).random((8, 10)) < 0.4, [[1, 1]] * 2)
    mask = coco_mask.encode(pixels)
    result = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 10, 24, 20]}
    result["segmentation"] = mask | {"counts": mask["counts"].decode()}
    spotted(tmp_path / "a.png").with_suffix(".json").unlink(missing_ok=True)
    image = {"id": 1, "file_name": "a.png", "width": SIZE[0], "height": SIZE[1]}
    labels = {"images": [image], "annotations": [result], "categories": [{"id": 1, "name": "pore"}]}
    predictions = Predictions(write(tmp_path / "p.json", [result | {"score": 1}]))
    scores = evaluate(write(tmp_path / "labels.json", labels), predictions).outlines
    assert scores.dice == 1
    assert scores.errors.area == pytest.approx(0, abs=1e-9)
