"""LMHD through the shared trainer and detector, and both families' heat maps."""

import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import xrayprep
from helpers import opened, texture
from xrayprep import UsageError
from xrayprep_detector import Detector, TrainOptions, train
from xrayprep_detector.models import LMHD_TINY
from xrayprep_detector.models.gradcam import grad_cam
from xrayprep_detector.models.network import Predictions
from xrayprep_detector.training.recipe import Augmentation, recipe_for
from xrayprep_detector.training.state import Callbacks
from xrayprep_detector.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def weights(overfitted, one_thread, tmp_path_factory):
    """A checkpoint of each family that has learnt the same four wheels."""
    data, deim = overfitted
    recipe = replace(recipe_for(LMHD_TINY, "default"), augmentation=Augmentation(flip_x=False))
    options = TrainOptions(
        model=LMHD_TINY, recipe=recipe, epochs=120, learning_rate=1e-2, allow_leaks=True
    )
    run = tmp_path_factory.mktemp("lmhd")
    lmhd = train(data, run, options, device="cpu", precision="float32")
    return {"deim": deim.best, "lmhd": lmhd.best}


def test_evaluate_and_detect_see_each_defect_once(cli, overfitted, weights):
    flags = overfitted[0] / "val", "--weights", weights["lmhd"]
    report = cli("evaluate", *flags, "--json").json
    assert (report["ap50"], report["max_detections"]) == (1, 300)
    for more in [(0.3,), (0.01, "--max-detections", 1)]:
        lines = cli("detect", *flags, "--threshold", *more).out.splitlines()
        assert [len(json.loads(line)["detections"]) for line in lines] == [0, 1, 1, 1]


def test_the_command_takes_the_preset(cli, data, tmp_path):
    result = cli("train", data, "-o", tmp_path / "run", "--model", "lmhd-n", "--epochs", 1)
    assert result.code == 0 and "model: lmhd-n" in result.err


def test_the_papers_recipe_sums_batches_and_warms_up(quick, data, monkeypatch):
    updates, update = [], Trainer._update

    def spy(self, *arguments):
        update(self, *arguments)
        groups = self._optimisers[0].param_groups
        rates = {group["biases"]: group["lr"] for group in groups}
        decay = max(group["weight_decay"] for group in groups)
        updates.append((rates[False], rates[True], groups[0]["momentum"], decay))

    monkeypatch.setattr(Trainer, "_update", spy)
    quick(data, model=LMHD_TINY, recipe="paper", batch=10, image_size=32, epochs=24)
    assert len(updates) == 1 + 24 // 6
    assert updates[0] == pytest.approx((1e-4, 0.0991, 0.80137, 5e-4 * 60 / 64))
    halfway = 0.01 * (1 - 0.99 * 11 / 24)
    assert updates[2][:3] == pytest.approx((halfway, halfway, 0.937))


def test_a_resumed_run_keeps_the_gradients_that_were_waiting(quick, data):
    def interrupt(epoch, _):
        if epoch.epoch == 2:
            raise KeyboardInterrupt

    options = {"model": LMHD_TINY, "recipe": "paper", "batch": 10, "image_size": 64, "epochs": 6}
    whole = quick(data, "whole", **options)
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr("xrayprep_detector.training.loop._SAVING_SHARE", np.inf)
        quick(data, callbacks=Callbacks(epoch=interrupt), **options)
    assert quick(data, resume=True, **options).last.read_bytes() == whole.last.read_bytes()


@pytest.mark.parametrize("family", ["deim", "lmhd"])
def test_the_heat_lies_on_the_defect(overfitted, weights, family):
    detector = Detector.load(weights[family])
    sound, *faulty = xrayprep.load(overfitted[0] / "val").samples
    assert detector.heatmap(detector.prepare(sound.path)).max() < 0.5
    plain_ratios = []
    for sample in faulty:
        image = detector.prepare(sample.path)
        with torch.no_grad():
            sharp, plain = (detector.heatmap(image, kind=kind) for kind in ("sharp", "plain"))
        # The box and one cell around it: about a sixth of the image.
        left, top, right, bottom = (round(edge) for edge in sample.defects[0].box)
        near = np.s_[max(0, top - 8) : bottom + 8, max(0, left - 8) : right + 8]
        assert sharp.shape == (64, 96) and sharp.min() >= 0 and sharp[near].max() == 1
        assert sharp[near].mean() > 2 * sharp.mean()
        plain_ratios.append(plain[near].mean() / plain.mean())
    # The plain map is so diffuse that it can miss in a single image.
    assert np.mean(plain_ratios) > 1


def test_the_heat_of_an_outer_cell_peaks_at_its_centre():
    class Corner(torch.nn.Module):
        encoder = torch.nn.Identity()

        def predict(self, images):
            [cells] = self.encoder([torch.ones(1, 1, 2, 3)])
            scores = cells[:, 0, :1, 0].sigmoid()
            return Predictions(scores, torch.zeros(1, 1), torch.zeros(1, 1, 4))

    heat = grad_cam(Corner(), torch.zeros(1, 66, 99), lambda _: [0], sharp=True)
    assert divmod(int(heat.argmax()), 99) == (16, 16)


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (500, 20)])
def test_a_heat_map_has_the_images_shape_even_without_a_detection(weights, size):
    detector = Detector.load(weights["lmhd"])
    image = detector.prepare(texture(0, *size))
    heat = detector.heatmap(image, threshold=1)
    assert heat.shape == size[::-1] and np.isfinite(heat).all()
    with pytest.raises(UsageError, match="plain or sharp"):
        detector.heatmap(image, kind="hot")


def test_the_flag_changes_the_picture_and_not_the_answer(cli, overfitted, weights, tmp_path):
    command = "detect", overfitted[0] / "val/wheel1.tif", "--weights", weights["lmhd"]
    refused = cli(*command, "--heatmap")
    assert refused.code == 2 and "-o OUT" in refused.err
    answers, coloured = [], []
    for flags in ([], ["--heatmap"]):
        answers.append(cli(*command, "-o", tmp_path, *flags).json)
        coloured.append(np.ptp(opened(answers[-1]["picture"]), axis=2).astype(bool).sum())
    assert answers[0] == answers[1] and coloured[0] < coloured[1]
