"""A frame unlike the training frames is undecided, and an operator is told why."""

import shutil

import cv2
import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import save, shape, write_labelme
from xrayprep.simulation import simulate_wheel
from xrayprep_detector import Detector, Limits, TrainOptions, detect, train
from xrayprep_detector.backends.onnx_engine import Metadata
from xrayprep_detector.checkpoints.appearance import Reference, measure
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.models import TINY

SIDE = 192
ROWS = np.arange(SIDE)[:, None]
CLAMP = cv2.circle(np.zeros((SIDE, SIDE)), (60, 120), 36, 1, -1)
FAULTS = {
    "tube off": (lambda a, rng: rng.normal(100, 5, a.shape), "dark"),
    "no part": (lambda a, rng: rng.normal(np.percentile(a, 99), 200, a.shape), "empty"),
    "half written": (lambda a, _: a * (ROWS < 64), "partly written"),
    "last line repeated": (lambda a, _: np.where(ROWS < 90, a, a[90]), "partly written"),
    "overexposed": (lambda a, _: a * 2.5, "overexposed"),
    "burnt out": (lambda a, _: a * 8, ""),
    "underexposed": (lambda a, _: a / 5, "underexposed"),
    "blurred": (lambda a, _: cv2.GaussianBlur(a, (0, 0), 3), "blurred"),
    "inverted": (lambda a, _: a.max() + a.min() - a, "inverted"),
    "binned": (lambda a, _: a[::2, ::2], "another scale"),
    "smeared": (lambda a, _: cv2.filter2D(a, -1, np.eye(7) / 7), "blurred"),
    "a few rows stuck": (lambda a, _: np.where((ROWS >= 90) & (ROWS < 94), a[90], a), "written"),
    "interlaced": (lambda a, _: np.where(ROWS % 2, np.roll(a, 6, 1), a), ""),
    "half blurred": (lambda a, _: np.where(ROWS > 96, cv2.GaussianBlur(a, (0, 0), 3), a), ""),
    "a clamp": (lambda a, _: a * (1 - 0.95 * cv2.blur(CLAMP, (5, 5))), ""),
    "something else": (
        lambda a, rng: 3e4 + 1e4 * np.sin(ROWS / 3) + rng.normal(0, 99, a.shape),
        "",
    ),
}
PLAIN = ("tube off", "no part", "half written", "burnt out")


def wheel(seed):
    return simulate_wheel((SIDE, SIDE), rng=seed, defects=0).pixels


def trained(source, run):
    options = TrainOptions(model=TINY, epochs=1, batch=20, image_size=SIDE, allow_leaks=True)
    return train(source, run, options, device="cpu", precision="float32").best


@pytest.fixture(scope="module")
def root(tmp_path_factory, one_thread):
    root = tmp_path_factory.mktemp("spoilt")
    for seed in range(102):
        path = save(root / "raw" / ("train" if seed < 100 else "val") / f"{seed}.tif", wheel(seed))
        write_labelme(path.with_suffix(".json"), path.name, [shape()], (SIDE, SIDE))
    xrayprep.enhance(root / "raw", root / "enhanced")
    return root


@pytest.fixture(scope="module")
def model(root):
    return Detector.load(trained(root / "enhanced", root / "run"), precision="float32")


def with_training(model, training):
    return Detector(replace(model.card, training=training), model.engine)


def verdicts(model, folder, fault=lambda a, _: a, count=5, threshold=1):
    rng = np.random.default_rng(0)
    for seed in range(count):
        pixels = fault(wheel(1000 + seed).astype(np.float32), rng)
        save(folder / f"{seed}.tif", pixels.clip(0, 65535).astype(np.uint16))
    return [each.verdict for each in detect(folder, model, threshold=threshold, limits=Limits())]


def test_good_frames_pass_with_any_evidence(model, tmp_path):
    for training in (model.card.training, replace(model.card.training, raw_frames=None), None):
        judged = verdicts(with_training(model, training or TrainingInfo()), tmp_path, count=20)
        assert set(judged) == {("pass", ())}


@pytest.mark.parametrize("name", FAULTS)
def test_a_spoilt_frame_is_undecided_and_named(model, tmp_path, name):
    fault, word = FAULTS[name]
    for verdict in verdicts(model, tmp_path, fault):
        assert verdict.result == "undecided" and word in verdict.reasons[0]


def test_what_is_found_in_a_spoilt_frame_rejects_no_part(model, tmp_path):
    [verdict] = verdicts(model, tmp_path, FAULTS["blurred"][0], count=1, threshold=0)
    assert verdict.result == "undecided" and "0 allowed" in verdict.reasons[-1]


@pytest.mark.parametrize("name", PLAIN)
def test_a_model_without_a_reference_knows_the_plain_faults(model, tmp_path, name):
    judged = verdicts(with_training(model, TrainingInfo()), tmp_path, FAULTS[name][0])
    assert {each.result for each in judged} == {"undecided"}


def test_without_its_raw_frames_a_model_compares_the_enhanced_ones(root, tmp_path):
    shutil.copytree(root / "enhanced", tmp_path / "enhanced")
    best = trained(tmp_path / "enhanced", tmp_path / "run")
    assert read_checkpoint(best)[0].training.raw_frames is None
    judged = verdicts(best, tmp_path / "frames", FAULTS["blurred"][0])
    assert {each.result for each in judged} == {"undecided"}


def test_a_picture_saved_again_is_not_enhanced_twice_but_a_raw_one_is_enhanced(model, tmp_path):
    for seed in range(1000, 1005):
        once = model.prepare(wheel(seed)).levels
        assert np.array_equal(model.prepare(save(tmp_path / "a.png", once)).levels, once)
        raw = (wheel(seed) >> 8).astype(np.uint8)
        expected = with_training(model, TrainingInfo()).prepare(raw).levels
        assert np.array_equal(model.prepare(raw).levels, expected)


def test_the_metadata_of_an_export_holds_the_reference(model):
    stored = msgspec.json.encode(Metadata(1, model.card, 1, 1))
    assert msgspec.json.decode(stored, type=Metadata).card == model.card


def test_the_appearance_of_a_negative_follows_from_the_frame_s():
    frame = wheel(0)
    negative = measure(frame.max() - frame + frame.min())
    assert measure(frame).inverted().measures[4:] == pytest.approx(negative.measures[4:], abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(1, 1), (2, 300), (9, 7), (700, 33)])
@pytest.mark.parametrize("values", [(0,), (0, 1), (-5, 3, np.nan), (np.inf,), (1e30, 1e-30)])
def test_any_frame_has_a_finite_appearance(size, values):
    frame = measure(np.random.default_rng(0).choice(values, size))
    assert np.isfinite([*frame.measures, *frame.flaws]).all()


def test_a_raw_frame_of_8_bits_is_measured_once(model, tmp_path, monkeypatch):
    frames = [(wheel(seed) >> 8).astype(np.uint8) for seed in range(3)]
    reference = Reference.of([measure(each) for each in frames])
    model = with_training(model, replace(model.card.training, raw_frames=reference))
    calls = []
    for module in ("inference.preprocessing", "inspection.spoilt"):
        counting = lambda pixels: calls.append(pixels) or measure(pixels)  # noqa: E731
        monkeypatch.setattr(f"xrayprep_detector.{module}.measure", counting)
    [outcome] = detect(save(tmp_path / "a.png", frames[0]), model, limits=Limits(), threshold=1)
    assert outcome.verdict.result == "pass" and len(calls) == 1
