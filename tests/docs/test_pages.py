"""The tutorial and the how-to pages, followed as they are written."""

import contextlib
import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import xrayprep
from manual import DOCS, follow
from xrayprep_detector import Detector

after_tutorial = pytest.mark.xdist_group("tutorial")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def followed_tutorial(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("tutorial")):
        return Path.cwd(), list(follow("tutorial.md"))


@pytest.fixture
def tutorial(followed_tutorial, tmp_path):
    """Copy the tutorial's folder here, and return its commands with their outputs."""
    folder, outputs = followed_tutorial
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    return outputs


def how_to(name):
    return list(follow(f"how-to/{name}.md"))


def test_every_how_to_page_has_a_test():
    names = {f"test_{page.stem.replace('-', '_')}" for page in DOCS.glob("how-to/*.md")}
    assert names and names <= set(globals())


@after_tutorial
def test_the_tutorial_ends_in_verdicts(tutorial):
    parts = [json.loads(line) for line in tutorial[-1][1].splitlines()]
    assert len(parts) == 4 and all("verdict" in part for part in parts)
    named = "dataset/report.html scores/gallery.html scores/operating.png marked/wheel_0001.png"
    assert all(Path(name).is_file() for name in named.split())


@after_tutorial
def test_pre_label(tutorial):
    before = len(xrayprep.load("dataset"))
    (_, _), (_, findings), (_, _) = how_to("pre-label")
    assert "wheel_0001" not in findings and "wheel_0002" in findings
    dataset = xrayprep.load("dataset")
    assert len(dataset) > before and all("simulated" in each.provenance for each in dataset)
    assert all(each.split == "train" for each in dataset if "model-labelled" in each.provenance)


@after_tutorial
def test_fine_tune(tutorial):
    how_to("fine-tune")
    old, new = (Detector.load(f"{run}/best.safetensors").card for run in ("run", "run-2"))
    assert list(new.classes) == [*old.classes, "shrinkage"]


@after_tutorial
def test_improve_a_model(tutorial):
    before = {each.name: each.split for each in xrayprep.load("dataset")}
    how_to("improve-a-model")
    dataset = xrayprep.load("dataset")
    assert before.items() <= {each.name: each.split for each in dataset}.items()
    review = json.loads(Path("review/review.json").read_text())
    originals = [each for each in dataset if "augmented" not in each.provenance]
    assert review["images"] == len(originals) == len(list(Path("review/labelme").glob("*.json")))
    assert len(Path("choice/next.txt").read_text().splitlines()) == 12
    assert review["folds"] == 3 and any(Path("qualification").glob("*.html"))


@after_tutorial
def test_compare_models(tutorial):
    how_to("compare-models")
    report = json.loads(Path("compared/evaluation.json").read_text())
    assert report["second"]["name"] == "flips.jsonl" and "ap50" in report["differences"]


@after_tutorial
def test_run_without_pytorch(tutorial):
    _, (_, of_folder), (_, of_stream) = how_to("run-without-pytorch")
    recorded = [json.loads(line) for line in of_stream.splitlines()]
    assert [line.pop("number") for line in recorded] == [1, 2, 3, 4]
    assert recorded == [json.loads(line) for line in of_folder.splitlines()]
    with open("shift-1/detections.csv", newline="") as file:
        assert len({row["path"] for row in csv.DictReader(file)}) == 4


@after_tutorial
def test_send_parts_over_http(tutorial, capsys):
    how_to("send-parts-over-http")
    answers = capsys.readouterr().out
    expected = [json.loads(line)["verdict"] for line in tutorial[-1][1].splitlines()]
    assert answers.split()[1::2] == expected and "Part W-1" in Path("W-1.html").read_text("utf-8")


@after_tutorial
def test_qualify_a_model(tutorial):
    how_to("qualify-a-model")
    planted, later = (
        json.loads(Path(name, "qualification.json").read_text()) for name in ("planted", "evidence")
    )
    assert (planted["basis"], later["basis"], later["unit"]) == ("planted", "simulated", "mm")
    assert planted["subject"]["model_sha256"] == later["subject"]["model_sha256"] is not None


def test_run_a_station():
    [judged] = [output for command, output in how_to("run-a-station") if " detect " in command]
    parts = [line for line in map(json.loads, judged.splitlines()) if "verdict" in line]
    assert [part["part"] for part in parts] == ["W1", "W2", "W3", "W4"]
    assert parts[2]["verdict"] != "pass" and "tube was off" in " ".join(parts[2]["reasons"])
    assert parts[3]["verdict"] == "undecided" and "1 of 2" in parts[3]["reasons"][0]
    digest = hashlib.sha256(Path("camera/W2_side.tif").read_bytes()).hexdigest()
    assert digest in Path("W2.html").read_text("utf-8")


@after_tutorial
def test_set_limits(tutorial):
    [(_, output)] = how_to("set-limits")
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line.get("view") for line in lines] == ["front", "front", None]
    assert lines[2]["verdict"] == "undecided"


def test_correct_detector_frames():
    def dead_row(path):
        rows = xrayprep.read_image(path).pixels.mean(axis=1)
        return np.mean(rows[[97, 103]]) - rows[100]

    how_to("correct-detector-frames")
    assert dead_row("uncorrected/0.jpg") > 30 and abs(dead_row("corrected/0.jpg")) < 5


def test_import_labels():
    how_to("import-labels")
    stats = xrayprep.stats("for-yolo")
    assert (stats.images, stats.sound, stats.classes) == (3, 1, {"pore": 2, "crack": 1})


def test_train_on_weld_films():
    how_to("train-on-weld-films")
    assert Detector.load("weld-run/best.safetensors").card.preprocessing.tiling
    planted = xrayprep.load("more-welds").filter(lambda each: "planted" in each.provenance)
    assert {each.split for each in planted} == {"train"}


def test_new_part():
    _, (_, trained), _, (_, scores) = how_to("new-part")
    assert "planted val" in trained and "AP50" in scores


def test_check_data_in_ci():
    [failure] = [output for command, output in how_to("check-data-in-ci") if "# exits" in command]
    assert all(word in failure for word in ("leak", "train/wheel_0001", "test/wheel_0001"))
    assert "<testsuite" in Path("findings.xml").read_text()


def test_grow_a_dataset():
    tests, sizes = [], []
    for command, _ in follow("how-to/grow-a-dataset.md"):
        if command.startswith("xrayprep prepare"):
            labels = json.loads(Path("dataset/annotations/instances_test.json").read_text())
            images = {each: each.read_bytes() for each in Path("dataset/images/test").iterdir()}
            tests.append((images, labels["images"], labels["annotations"]))
            sizes.append(len(xrayprep.load("dataset")))
    assert tests[0][0] and all(each == tests[0] for each in tests)
    assert sizes[0] < sizes[1] < sizes[2]
