import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional

from detector.networks import gradients, make_targets
from xrayprep_detector.models import LMHD_TINY, TINY, FcnConfig, Target, build_model
from xrayprep_detector.models.fcn.contrast import LocalContrast
from xrayprep_detector.models.network import IGNORED

SMALL = FcnConfig(blocks=(1, 1, 1), widths=(8, 8, 8, 8))


@pytest.mark.parametrize("counts", [(3, 0), (0, 0)])
def test_every_parameter_gets_a_gradient_with_and_without_boxes(counts):
    with torch.autocast("cpu", torch.bfloat16):
        losses, found = gradients(
            build_model(SMALL, 2), torch.rand(2, 1, 64, 96), make_targets(*counts)
        )
    assert list(losses) == ["class", "box", "dfl", "mask"]
    assert all(gradient is not None and gradient.isfinite().all() for gradient in found)


def test_predictions_are_the_best_of_what_the_loss_is_taught():
    model, images = build_model(SMALL, 2).eval(), torch.rand(2, 1, 64, 96)
    with torch.no_grad():
        scores, labels, boxes, masks = model.fold().predict(images)
        dense, _ = model.dense(images)
    assert masks.shape == (2, 64, 96)
    logits, best = dense.logits.flatten(1).topk(5)
    torch.testing.assert_close(scores[:, :5], logits.sigmoid())
    assert torch.equal(labels[:, :5], best % 2)
    points = dense.points[best // 2] / torch.tensor([96, 64])
    assert (boxes[:, :5, :2] < points).all() and (points < boxes[:, :5, 2:]).all()


def test_a_defect_looks_alike_at_any_exposure():
    grain = torch.randn(1, 1, 128, 128)
    pore = torch.zeros_like(grain)
    pore[..., 60:68, 60:68] = 2
    rises = []
    for level, noise in [(0.2, 0.005), (0.7, 0.005), (0.5, 0.04)]:
        sound, flawed = (LocalContrast()(level + noise * x) for x in (grain, grain + pore))
        rises.append(float((flawed - sound)[..., 62:66, 62:66].mean()))
    assert max(rises) < 2 * min(rises)  # The grey levels differ eightfold.


def test_the_quick_pooling_is_torchs():
    x = torch.randn(2, 3, 10, 14)
    pool = build_model(SMALL, 1).backbone.features.maxpool
    assert torch.equal(pool(x), functional.max_pool2d(x, 3, 2, 1))


@pytest.mark.parametrize(
    "config", [SMALL, LMHD_TINY, replace(TINY, dense=1, auxiliary=1, denoising=0)]
)
def test_an_ignored_region_gives_no_loss(config):
    model, images = build_model(config, 2), torch.rand(2, 1, 64, 64)

    def loss(ignored_columns):
        mask = torch.zeros(64, 64)
        mask[:, :ignored_columns] = IGNORED
        nothing = Target(torch.zeros(0).long(), torch.zeros(0, 4), mask)
        terms = model.loss(images, [nothing] * 2)
        # D-FINE's distillation compares its layers with each other, and no label.
        return float(sum(term.detach() for name, term in terms.items() if "ddf" not in name))

    assert loss(0) > loss(32) > loss(64) == 0
