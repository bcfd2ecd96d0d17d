import json
import shutil

import numpy as np
import pytest

import xrayprep
from helpers import labelled, save, shape
from xrayprep import InputError, ReadOptions, UsageError
from xrayprep.simulation import simulate_wheel
from xrayprep_detector import Callbacks, TrainOptions
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.evaluation.matching import GroundTruth
from xrayprep_detector.training.validation import _false_scores, threshold_for
from xrayprep_detector.training.wanted import classes_for, wanted_lengths, with_planting

SOUND = ReadOptions(unlabelled_as_sound=True)


@pytest.fixture
def sound(tmp_path):
    for number in range(10):
        pixels = simulate_wheel((96, 64), rng=number, defects=0).pixels
        save(tmp_path / f"sound/SN{number // 2}_{number % 2}.tif", pixels)
    return tmp_path / "sound"


def test_sound_images_alone_train_and_say_what_the_score_is(cli, sound, tmp_path):
    flags = "--unlabelled-as-sound", "--epochs", 1, "--group-by", r"SN\d", "--false-calls", 0.5
    sizes = "--kind", "pore", "--kind", "crack", "--defect-size", 1, 3, "--pixel-size", 0.2
    result = cli("train", sound, "-o", tmp_path / "run", *flags, *sizes)
    assert result.code == 0
    assert "planted val: AP50" in result.out and "not one on real defects" in result.out
    assert "crack, pore; mostly 5 to 15 pixels" in result.err
    card = read_checkpoint(tmp_path / "run/best.safetensors")[0]
    assert card.classes == ("crack", "pore")
    assert card.training.validated_on_planted and card.training.false_calls == 0.5
    held = json.loads((tmp_path / "run/splits.json").read_text())["val"]
    assert len(held) == 2 and len({name[:3] for name in held}) == 1
    # The deployed model keeps to the rate on the images that chose its threshold.
    paths = [sound / name for name in held]
    lines = cli("detect", *paths, "--weights", tmp_path / "run/best.safetensors", "--json").out
    assert sum(len(json.loads(line)["detections"]) for line in lines.splitlines()) <= 1


def test_a_resumed_run_on_prepared_sound_images_has_the_same_bytes(quick, sound, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    data = xrayprep.enhance(sound, tmp_path / "enhanced", read=SOUND).output
    whole = quick(data, "whole", epochs=2)
    with pytest.raises(KeyboardInterrupt):
        quick(data, epochs=2, callbacks=Callbacks(epoch=interrupt))
    assert quick(data, epochs=2, resume=True).best.read_bytes() == whole.best.read_bytes()
    assert read_checkpoint(whole.best)[0].classes == ("defect",)
    shutil.rmtree(sound)
    with pytest.raises(InputError, match="raw frames of 10 images"):
        quick(data, "late")


def test_ignored_regions_are_no_defects_and_a_real_test_is_scored(quick, tmp_path):
    region = shape("__ignore__", "rectangle", [[0, 0], [30, 30]])
    for number in range(5):
        labelled(tmp_path / f"data/train/part{number}.tif", number, [region])
    labelled(tmp_path / "data/test/other.tif", 9, [shape("flaw")])
    result = quick(tmp_path / "data")
    assert result.validated_on == "planted val" and result.val.defects > 0
    assert list(result.test.classes) == ["flaw"] and result.test.defects == 1
    assert result.test.threshold == result.val.threshold


@pytest.mark.parametrize(
    ("given", "kinds", "classes"),
    [
        ((), None, ("defect",)),
        (("flaw",), ("pore",), ("flaw",)),
        ((), ("pore", "crack"), ("crack", "pore")),
        (("Porosity",), ("pore", "crack"), ("Porosity", "crack")),
        (("dent", "slag"), None, ("dent", "slag")),
        (("a", "b"), None, ("a", "b", "crack", "inclusion", "pore", "shrinkage")),
    ],
)
def test_classes(given, kinds, classes, tmp_path):
    dataset = xrayprep.Dataset(samples=(), classes=given, format=None, root=tmp_path)
    assert classes_for(dataset, [], TrainOptions(kinds=kinds), None) == classes


def test_sizes_in_millimetres(sound):
    samples = xrayprep.load(sound, SOUND).samples
    options = TrainOptions(defect_size=(1, 4), pixel_size=0.25)
    assert wanted_lengths(options, samples) == (4, 16)
    for wrong, cause in (
        ({"defect_size": (1, 4)}, "pass --pixel-size"),
        ({"defect_size": (4, 1), "pixel_size": 0.1}, "in that order"),
        ({"defect_size": (0.2, 4), "pixel_size": 0.2}, "1.0 pixels"),
        ({"pixel_size": 0.2}, "both or neither"),
        ({"kinds": ("pores",)}, "no --kind"),
        ({"simulate": False}, "no training image has a defect"),
    ):
        with pytest.raises(UsageError, match=cause):
            with_planting(TrainOptions(**wrong), samples)


def test_the_threshold_lets_through_the_allowed_false_calls_and_no_fewer_than_ties_force():
    rng = np.random.default_rng(0)
    for _ in range(200):
        scores = rng.integers(20, 99, rng.integers(30)) / 100
        allowed = rng.uniform(0, 8)
        counts = [(scores >= each).sum() for each in (*scores, 1)]
        most = max(count for count in counts if count <= allowed)
        assert (scores >= threshold_for(scores, allowed)).sum() == most


def test_a_detection_in_an_ignored_region_is_no_false_call():

    truth = GroundTruth(np.array([[0.0, 0, 50, 50]]), np.array([0]), np.array([True]))
    boxes = np.array([[10.0, 10, 20, 20], [60, 10, 70, 20]])
    found = Detections(boxes, np.array([0.9, 0.4]), np.array([1, 0]))
    assert _false_scores([truth], [found]).tolist() == [0.4]
