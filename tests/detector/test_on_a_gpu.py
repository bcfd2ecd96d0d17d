"""The GPU against the CPU. `XRAYPREP_TEST_DEVICE` names another GPU, or `cpu` to try the tests."""

import copy
import importlib
import os
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from detector.networks import (
    SCAN_SHAPES,
    SMALL,
    assert_matches_loop,
    gradients,
    make_targets,
    randomised,
    scan_inputs,
)
from xrayprep_detector import Detector, TrainOptions, train
from xrayprep_detector.backends.torch_engine import choose_runtime
from xrayprep_detector.models import DeimConfig, build_model

DEVICE = os.environ.get("XRAYPREP_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "")
RELEASED = Path(__file__).parents[1] / "released"

pytestmark = pytest.mark.skipif(not DEVICE, reason="needs a GPU")


@pytest.fixture(autouse=True)
def with_the_kernels(caplog):
    torch.manual_seed(0)
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@pytest.mark.parametrize("shape", SCAN_SHAPES)
def test_the_scan_kernel_matches_a_float64_loop(shape):
    name = f"xrayprep_detector.backends.acceleration.scan_{torch.device(DEVICE).type}"
    assert_matches_loop(importlib.import_module(name), scan_inputs(*shape), DEVICE)


@pytest.mark.parametrize("name", SMALL)
def test_a_training_step_is_the_one_on_the_cpu(name):
    config, runtime = SMALL[name], choose_runtime(DEVICE, "float32")
    if isinstance(config, DeimConfig):
        config = replace(config, denoising=0)  # Each device has its own random numbers.
    plain = randomised(build_model(config, 2))
    placed = runtime.place(copy.deepcopy(plain))
    images, targets = torch.rand(2, 1, 96, 128), make_targets(2, 1)
    with runtime.autocast():
        found, found_gradients = gradients(placed, images.to(DEVICE), targets)
    wanted, wanted_gradients = gradients(plain, images, targets)
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-4, check_device=False)
    found, wanted = (
        torch.cat([gradient.cpu().flatten() for gradient in each if gradient is not None])
        for each in (found_gradients, wanted_gradients)
    )
    assert (found - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-3), ("bfloat16", 0.05)])
def test_a_released_checkpoint_finds_what_it_does_on_the_cpu(precision, error):
    weights, image = RELEASED / "model.safetensors", RELEASED / "raw/wheel_0002.tif"
    found = Detector.load(weights, device=DEVICE, precision=precision).detect(image, threshold=0)
    wanted = Detector.load(weights, device="cpu", precision="float32").detect(image, threshold=0)
    assert found[0].score == pytest.approx(wanted[0].score, abs=error)
    # Rounding may reorder detections that nearly tie.
    assert any(each.bbox == pytest.approx(wanted[0].bbox, abs=20 * error) for each in found)


@pytest.mark.parametrize("name", SMALL)
def test_a_run_trains_and_its_model_detects_and_explains(name, data, tmp_path):
    options = TrainOptions(model=SMALL[name], epochs=1, batch=3, image_size=96)
    result = train(data, tmp_path / "run", options, device=DEVICE)
    assert result.steps > 0 and result.skipped == 0
    detector = Detector.load(result.best, device=DEVICE)
    image = detector.prepare(next(data.glob("val/*.tif")))
    assert detector.heatmap(image).shape == (64, 96)
