"""Headerless frames, and their correction, in `detect` and `evaluate`."""

import numpy as np
import pytest

import xrayprep
from detector import spots
from detector.spots import SIZE, lines
from helpers import save, shape, write_labelme
from xrayprep import UsageError
from xrayprep_detector import Detector, ModelCard
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.models import TINY

spot = spots.spot

READING = {"raw": "96x64", "dark": "dark.raw", "flat": "flat.raw"}
FLAGS = [text for name, value in READING.items() for text in (f"--{name}", value)]
PORE = [60, 20, 8, 8]


class Brightest:
    """Stands in for a network: the brightest square of 8×8 pixels is a defect."""

    description = "brightest"

    def run(self, images):
        means = np.lib.stride_tricks.sliding_window_view(images[0, 0], (8, 8)).mean((2, 3))
        y, x = np.unravel_index(means.argmax(), means.shape)
        box = np.array([[x, y, x + 8, y + 8]]) / (SIZE * 2)
        return [Detections(box, np.array([0.9]), np.array([0]))]

    def cost(self, width, height):
        return 1, 1


@pytest.fixture(autouse=True)
def detector(tmp_path, monkeypatch):
    """A frame in which the panel's uneven gain outshines the pore until it is corrected."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    gain = np.linspace(1.2, 0.8, 96) * np.ones((64, 1))
    scene = np.full((64, 96), 10_000.0)
    scene[20:28, 60:68] = 11_000
    (tmp_path / "in").mkdir()
    for name, signal in {"dark": 0, "flat": 30_000, "in/a": scene}.items():
        frame = 500 + gain * signal + rng.normal(0, 3, gain.shape)
        frame.astype("<u2").tofile(tmp_path / f"{name}.raw")
    card = ModelCard(name="a", config=TINY, classes=("pore",), preprocessing=Preprocessing(SIZE))
    detector = Detector(card, Brightest())
    monkeypatch.setattr(spots, "spotter", lambda *_: detector)
    return detector


@pytest.mark.parametrize("source", ["in", "in/a.raw", "-"])
def test_detect_corrects_a_frame_and_its_prelabel_is_corrected_too(spot, source):
    plain = spot("detect", source, "--raw", "96x64", stdin="in/a.raw")
    assert plain.json["detections"][0]["bbox"] != PORE
    line = spot("detect", source, *FLAGS, "-o", "out", "--to", "labelme", stdin="in/a.raw").json
    assert line["detections"][0]["bbox"] == PORE
    [copy] = xrayprep.load(line["labels"]).samples
    corrected = xrayprep.read_image("in/a.raw", **READING).pixels
    assert np.array_equal(xrayprep.sample_pixels(copy), corrected)


def test_a_frame_of_another_size_spoils_only_its_own_answer(spot, tmp_path):
    (tmp_path / "short.raw").write_bytes(bytes(100))
    save(tmp_path / "other.tif", np.arange(100, dtype=np.uint16).reshape(10, 10))
    result = spot("detect", "-", *FLAGS, stdin="short.raw\nother.tif\nin/a.raw")
    assert (result.code, ["error" in line for line in lines(result)]) == (2, [True, True, False])


def test_unusable_calibration_stops_a_stream_before_it_is_ready(spot, tmp_path):
    (tmp_path / "flat.raw").write_bytes(bytes(100))
    result = spot("detect", "-", *FLAGS, stdin="in/a.raw")
    assert (result.code, result.out) == (2, "")
    assert "flat.raw" in result.err and "ready for paths" not in result.err


def test_evaluate_corrects_frames(spot, tmp_path):
    write_labelme(tmp_path / "in/a.json", "a.raw", [shape(points=((60, 20), (68, 28)))], SIZE)
    assert spot("evaluate", "in", *FLAGS, "--json").json["recall"] == 1
    assert spot("evaluate", "in", "--raw", "96x64", "-o", "out", "--json").json["recall"] == 0


def test_a_detector_corrects_files_but_not_arrays(detector):
    assert list(detector.detect("in/a.raw", **READING)[0].bbox) == PORE
    with pytest.raises(UsageError, match="no path"):
        detector.detect(np.ones((64, 96)), flat="flat.raw")
