import json

import pytest

import xrayprep
from detector import spots
from detector.evaluation.test_selection import trained_on
from detector.spots import CRACK, PORE, spotted, spotter
from xrayprep_detector import compare, evaluate

spot = spots.spot


@pytest.fixture
def wheels(tmp_path):
    """Eight parts in two views. The weights find every pore; `theirs.jsonl` finds one crack."""
    names = [f"data/wheel{part}_view{view}.png" for part in range(8) for view in (1, 2)]
    lines = [{"path": name, "detections": []} for name in names]
    lines[0]["detections"] = [{"label": "crack", "bbox": CRACK[1], "score": 0.2}]
    for name in names:
        spotted(tmp_path / name, PORE, labels=[PORE, CRACK])
    (tmp_path / "theirs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "data"


def test_weights_are_compared_with_predictions(spot, wheels, tmp_path):
    command = "evaluate", "data", "--predictions", "theirs.jsonl"
    report = spot(*command, "--json").json
    first, second, recall = report["first"], report["second"], report["differences"]["recall"]
    assert (first["name"], first["parts"], first["recall"]) == ("run/best.safetensors", 8, 0.5)
    assert (second["name"], second["recall"]) == ("theirs.jsonl", 1 / 32)
    assert recall["interval"][0] < recall["value"] == -15 / 32 < recall["interval"][1] < 0
    assert [each["label"] for each in report["only_first"]] == ["pore"] * 16
    only = {"image": "wheel0_view1.png", "label": "crack", "bbox": list(CRACK[1])}
    assert report["only_second"] == [only]

    result = spot(*command, "--threshold", 0.5, "--threshold", 0.3, "-o", "out")
    assert "only the second finds 0 defects" in result.out and "yes" in result.out
    page = (tmp_path / "out/gallery.html").read_text("utf-8")
    assert page.index("theirs.jsonl") < page.index("<h2>Found only by the first: 16")
    assert (tmp_path / "out/second_confusion.png").exists()


def test_a_second_weights_is_compared_and_a_third_refused(spot, wheels):
    report = spot("evaluate", "data", "--weights", "old.onnx", "--json").json
    assert [report[key]["name"] for key in ("first", "second")] == [
        "old.onnx",
        "run/best.safetensors",
    ]
    low, high = report["differences"]["ap50"]["interval"]
    assert low < 0 < high and not report["only_first"]
    assert spot("evaluate", "data", "--weights", "a", "--weights", "b").code == 2
    assert spot("evaluate", "data", "--threshold", 0.1, "--threshold", 0.2).code == 2


def test_what_either_model_trained_on_is_left_out_for_both(tmp_path):
    spotted(tmp_path / "a.png", PORE, labels=[PORE])
    spotted(tmp_path / "b.png", labels=[CRACK])
    result = compare(tmp_path, spotter(), trained_on(xrayprep.load(tmp_path)[0]))
    assert (result.first.images, result.first.recall, result.second.seen_in_training) == (1, 0, 1)


def test_intervals_follow_the_parts(wheels):
    by_name, alone, one = (
        evaluate(wheels, spotter(), group_by=each) for each in (None, "none", "folder")
    )
    assert (by_name.parts, alone.parts, one.parts) == (8, 16, 1)
    assert by_name.intervals["precision"][0] < alone.intervals["precision"][0] < 1
    assert not any(one.intervals.values())
