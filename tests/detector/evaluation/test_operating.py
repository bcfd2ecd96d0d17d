import json
import re

import numpy as np
import pytest

from detector import spots
from detector.evaluation.test_metrics import scene
from detector.spots import CRACK, PORE, spotted, spotter
from xrayprep_detector import evaluate
from xrayprep_detector.checkpoints.input_settings import Tiling
from xrayprep_detector.evaluation.matching import Matching
from xrayprep_detector.evaluation.metrics import score
from xrayprep_detector.evaluation.operating import Calls

spot = spots.spot

FAINT = ("pore", (70, 40, 5, 5), 0.3)
UNSEEN = ("pore", (60, 5, 3, 3))


@pytest.fixture
def images(tmp_path):
    """Five defects, found at 0.9, 0.8, 0.3, never and never; false calls at 0.7, 0.6 and 0.2."""
    folder = tmp_path / "data"
    spotted(folder / "a.png", PORE, CRACK, labels=[PORE, CRACK, UNSEEN])
    spotted(folder / "b.png", FAINT, labels=[FAINT])
    spotted(folder / "c<i>.png", ("pore", CRACK[1], 0.7), labels=[CRACK])
    spotted(folder / "d.png", ("pore", PORE[1], 0.6), ("crack", CRACK[1], 0.2), labels=[])
    spotted(folder / "e.png", labels=[])
    return folder


def test_the_figures_of_a_line(spot, images):
    report = spot("evaluate", images, "--json").json
    keys = "recall", "false_calls_per_image", "sound_rejected", "defective_passed"
    assert [report[key] for key in keys] == pytest.approx([2 / 5, 2 / 5, 1 / 2, 1 / 3])
    sizes = [tuple(each.values()) for each in report["recall_by_size"]]
    assert sizes == [(0, 4, 1, 0), (4, 8, 1, 0), (8, 16, 1, 1), (16, 32, 2, 0.5)]
    curves = report["curves"]
    at = curves["thresholds"].index(0.2)
    assert [curves[key][at] for key in keys] == pytest.approx([3 / 5, 3 / 5, 1 / 2, 0])
    assert [each[at] for each in curves["recall_by_size"]] == [0, 1, 1, 0.5]
    assert "sound images rejected: 1 of 2" in spot("evaluate", images).out


def test_curves_agree_with_scoring_only_what_reaches_each_threshold():
    rng = np.random.default_rng(0)
    truths, founds = zip(*(scene(rng) for _ in range(30)), strict=True)
    matching = Matching(truths, founds)
    calls = Calls(matching, matching.by_iou())
    curves = calls.curves([0.1, 0.5, 0.9])
    for at, least in enumerate(curves.thresholds):
        scores, _ = score(truths, [f.where(f.scores >= least) for f in founds], "abcd", 0)
        assert curves.recall[at] == scores.recall > 0
        assert curves.false_calls_per_image[at] == scores.false_calls_per_image
    every = np.concatenate([each.scores for each in founds])
    for target in (0.01, 0.25, 0.5):
        picked = calls.threshold_for(target)
        here, higher = calls.curves([picked, every[every >= picked].min() + 1e-12]).recall
        assert higher < target <= here


@pytest.mark.parametrize(
    ("target", "threshold", "recall", "code"),
    [(0.2, 0.85, 0.2, 0), (0.4, 0.75, 0.4, 0), (0.41, 0.25, 0.6, 0), (0.61, 0.25, 0.6, 1)],
)
def test_a_target_recall_picks_the_threshold(spot, images, target, threshold, recall, code):
    result = spot("evaluate", images, "--target-recall", target, "--json")
    assert (result.json["threshold"], result.json["recall"]) == (threshold, recall)
    assert (result.code, result.json["target_reached"]) == (code, not code)
    assert ("no threshold reaches" in result.err) == bool(code)


def test_a_target_recall_is_picked_on_val_or_owns_up(spot, tmp_path):
    for split in ("val", "test"):
        spotted(tmp_path / f"data/{split}/a.png", PORE, labels=[PORE])
    command = "evaluate", "data", "--target-recall", 1, "--json"
    assert spot(*command).json["split"] == "val" and "test split" not in spot(*command).err
    assert "picked on the test split" in spot(*command, "--split", "test").err
    assert spot(*command, "--threshold", 0.5).code == 2
    assert spot("evaluate", "data", "--target-recall", 95).code == 2
    (tmp_path / "data/val").rename(tmp_path / "data/train")
    refused = spot(*command)
    assert refused.code == 2 and "spoils the test" in refused.err
    assert spot(*command, "--split", "test").code == 0


@pytest.mark.parametrize("target", [(), ("--target-recall", 0.9)])
def test_sound_images_alone_have_no_recall_to_aim_at(spot, tmp_path, target):
    spotted(tmp_path / "data/a.png", PORE, labels=[])
    result = spot("evaluate", "data", "-o", "out", *target)
    assert result.code == (2 if target else 0)
    assert target or "sound images rejected: 1 of 1" in result.out


def test_the_gallery_shows_each_mistake_with_its_cause(spot, images, tmp_path):
    assert spot("evaluate", images, "-o", "out").code == 0
    page = (tmp_path / "out/gallery.html").read_text("utf-8")
    assert re.findall(r"</b>\n<span>(.*?)</span>", page) == [
        *("nothing detected", "found only at score 0.3", "detected as pore"),
        *("on a sound image", "labelled as crack"),
    ]
    assert page.count(">on the defect</small>") == 2
    assert page.index("run/best.safetensors") < page.index("AP50") < page.index("<figure>")
    assert page.count("data:image/jpeg") == 5 and "<i>" not in page and "c&lt;i&gt;" in page
    assert (tmp_path / "out/operating.png").stat().st_size


@pytest.mark.parametrize("x", [0, 40, 88])
def test_the_gallery_draws_the_box_that_a_mistake_overlaps(spot, tmp_path, x):
    found, labelled = ("pore", (x, 20, 8, 4), 0.9), ("pore", (x, 22, 8, 6))
    spotted(tmp_path / "data/a.png", found, labels=[labelled])
    assert "sound images rejected: not known" in spot("evaluate", "data", "-o", "out").out
    page = (tmp_path / "out/gallery.html").read_text("utf-8")
    pairs = re.findall(r'<path d="(.*?)"/><path class="beside" d="(.*?)"/>', page)
    shown = []
    for paths in pairs:
        own, beside = (np.array(re.findall(r"-?[\d.]+", each), float) for each in paths)
        centre = (own.reshape(-1, 2).min(0) + own.reshape(-1, 2).max(0)) / 2
        shown.append((beside[:4] - np.tile(centre, 2)).tolist())
    assert shown == [[-4, -5, 4, -1], [-4, 0, 4, 6]]


def test_val_can_be_what_the_run_held_out(spot, images, tmp_path):
    def scored(split, **names):
        (tmp_path / "run").mkdir(exist_ok=True)
        (tmp_path / "run/splits.json").write_text(json.dumps(names))
        return spot("evaluate", images, "--split", split, "--json")

    names = {"train": ["a.png", "d.png", "e.png"], "val": ["b.png", "c<i>.png"], "test": []}
    assert [scored(split, **names).json["defects"] for split in ("train", "val", "all")] == [
        3,
        2,
        5,
    ]
    assert scored("val", train=["a.png"], val=["b.png", "of another dataset.png"]).code == 2


def test_a_target_recall_is_picked_on_what_the_run_held_out(spot, tmp_path):
    for name, defect in {"train/a": PORE, "train/b": FAINT, "test/c": CRACK}.items():
        spotted(tmp_path / f"data/{name}.png", defect, labels=[defect])
    (tmp_path / "run").mkdir(exist_ok=True)
    (tmp_path / "run/splits.json").write_text(json.dumps({"train": ["a.png"], "val": ["b.png"]}))
    result = spot("evaluate", "data", "--target-recall", 1, "--json").json
    assert (result["split"], result["defects"], result["recall"]) == ("val", 1, 1)
    assert result["threshold"] <= FAINT[2]


def test_the_cost_of_an_image_counts_every_tile(tmp_path):
    detector = spotter(tiling=Tiling(scale=1, overlap=16, reduction=0.5, max_detections=100))
    spotted(tmp_path / "film.png", labels=[], size=(400, 64))
    assert evaluate(tmp_path, detector).gflops == detector.engine.runs > 4
