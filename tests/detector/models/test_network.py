import os
import subprocess
import sys

import pytest
import torch
from msgspec.structs import replace
from torch import distributed, nn

from detector.networks import gradients, make_targets
from xrayprep.errors import UsageError
from xrayprep_detector.models import PRESETS, TINY, Target, build_model
from xrayprep_detector.models.boxes import cxcywh_to_xyxy, iou_and_giou
from xrayprep_detector.models.deim.deformable import Memory

VARIANTS = {
    "wheel": replace(TINY, mfdpn=("depthwise", "savss")),
    "baseline": replace(PRESETS["deim-n"], queries=20, denoising=0),
}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_batches_with_and_without_boxes_give_the_same_keys_and_all_gradients(name, dtype):
    model, keys = build_model(VARIANTS[name], 2), []
    for counts in [(3, 0), (0, 0), (30, 1)]:
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            losses, found = gradients(model, torch.rand(2, 1, 64, 96), make_targets(*counts))
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
        assert all(gradient is not None and gradient.isfinite().all() for gradient in found)
        keys.append(list(losses))
    assert keys[0] == keys[1] == keys[2]


def test_float16_autocast_and_boxes_without_area_give_finite_gradients():
    targets = [Target(torch.tensor([0, 1]), torch.tensor([[0.5, 0.5, 0, 0], [1, 1, 1e-4, 2]]))]
    with torch.autocast("cpu", torch.float16):
        _, found = gradients(build_model(TINY, 2), torch.rand(1, 1, 64, 64), targets)
    assert all(gradient.isfinite().all() for gradient in found)


def test_every_parameter_learns(randomise):
    model = randomise(build_model(TINY, 2))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.eps = 0.1  # Else it undoes a gain before it, whose gradient is then mere rounding.
    gradients(model, torch.rand(2, 3, 64, 64), make_targets(2, 1))
    assert [name for name, value in model.named_parameters() if not value.grad.any()] == []


def test_a_seed_fixes_the_step_bit_for_bit():
    torch.set_num_threads(2)
    results = []
    for _ in range(2):
        torch.manual_seed(5)
        results.append(
            gradients(build_model(TINY, 2), torch.rand(2, 1, 64, 64), make_targets(2, 3))
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_failed_step_shows_as_nan_and_not_as_zero_or_an_exception():
    images = torch.rand(2, 1, 64, 64)
    images[0, 0, 9, 9] = torch.nan
    losses, _ = gradients(build_model(TINY, 2), images, make_targets(2, 1))
    assert sum(losses.values()).isnan()


def test_one_model_takes_any_shape_and_saves_none():
    model = build_model(replace(TINY, queries=300), 2)
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    for height, width, detections in [(32, 32, 42), (32, 416, 300), (160, 64, 300)]:
        images = torch.rand(1, 3, height, width)
        with torch.inference_mode():
            scores, labels, boxes = model.eval()(images)
        assert scores.shape == labels.shape == boxes.shape[:2] == (1, detections)
        assert (scores.diff() <= 0).all()
        assert (boxes[..., :2] <= boxes[..., 2:]).all() and 0 <= boxes.min() <= boxes.max() <= 1
        assert sum(gradients(model.train(), images, make_targets(1))[0].values()).isfinite()
    assert shapes == {name: value.shape for name, value in model.state_dict().items()}


def test_anchors_on_the_border_are_never_chosen():
    model = build_model(replace(TINY, queries=1000), 1)
    boxes = model.selection(Memory([torch.randn(1, 32, 2, 80)], 2, (1,))).boxes
    assert boxes.shape[1] == 2 * 78
    assert 0.01 < boxes[..., 0].min() < boxes[..., 0].max() < 0.99


@pytest.mark.parametrize(
    "images",
    [torch.rand(1, 1, 48, 64), torch.rand(1, 2, 32, 32), torch.ones(1, 1, 32, 32).byte()],
)
def test_unfit_images_are_refused(images):
    with pytest.raises(UsageError):
        build_model(TINY, 1).predict(images)


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_folding_grey_and_batching_change_nothing(name, randomise):
    model = randomise(build_model(VARIANTS[name], 2)).eval()
    grey = torch.rand(2, 1, 64, 96)
    folded = model.fold().fold()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())
    expected = model(grey)
    for found in (folded(grey), model(grey.expand(-1, 3, -1, -1))):
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    alone = [field[0] for field in model(grey[1:])]
    torch.testing.assert_close(alone, [field[1] for field in expected], rtol=1e-3, atol=1e-4)


def test_an_exported_graph_holds_the_scan_as_one_node(randomise):
    model, images = randomise(build_model(TINY, 2)).fold(), torch.rand(2, 1, 64, 96)
    exported = torch.export.export(model, (images,), strict=False)
    assert sum("selective_scan" in str(node.target) for node in exported.graph.nodes) == 1
    torch.testing.assert_close(exported.module()(images), model(images), rtol=1e-3, atol=1e-4)


def test_parameter_groups_hold_each_parameter_once():
    model = build_model(TINY, 2)
    groups = model.parameter_groups()
    assert sum(len(group.parameters) for group in groups) == len(list(model.parameters()))
    group_of = {parameter: group for group in groups for parameter in group.parameters}
    for name, parameter in model.named_parameters():
        assert group_of[parameter].backbone == name.startswith("backbone.")
        if name.endswith(("log_rate", "skip", "bias", "norm.weight")):
            assert not group_of[parameter].decay
        if name.endswith("conv.weight"):
            assert group_of[parameter].decay


def test_the_tiny_model_overfits_a_few_images():
    images, targets = 0.6 + 0.01 * torch.randn(4, 1, 64, 64), []
    for index, image in enumerate(images):
        left, top, width, height = 4 + 9 * index, 36 - 10 * index, 12 + 3 * index, 16
        image[:, top : top + height, left : left + width] += 0.1 if index % 2 else -0.1
        box = torch.tensor([[left + width / 2, top + height / 2, width, height]]) / 64
        targets.append(Target(torch.tensor([index % 2]), box))
    model = build_model(TINY, 2)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, 100)
    for _ in range(100):
        gradients(model, images, targets)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        schedule.step()

    _, labels, boxes = model.fold()(images)
    assert labels[:, 0].tolist() == [0, 1, 0, 1]
    wanted = cxcywh_to_xyxy(torch.cat([target.boxes for target in targets]))
    assert iou_and_giou(boxes[:, 0], wanted)[0].min() > 0.7


def train_as_one_of_two_ranks(rank, meeting_point):
    torch.manual_seed(0)
    model, images = build_model(TINY, 2), torch.rand(1, 1, 64, 64)
    targets = make_targets(0 if rank else 4)
    alone = model(images, targets)["mal"]
    distributed.init_process_group("gloo", init_method=meeting_point, rank=rank, world_size=2)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # An untouched parameter is only noticed in the second step.
        losses, _ = gradients(wrapped, images, targets)
    # Both now divide by the mean of 4 boxes and 0, in the place of 4 and 1.
    torch.testing.assert_close(losses["mal"], alone * (1 if rank else 4) / 2)
    del wrapped, losses  # They hold the group, whose threads must end before the process does.
    distributed.barrier()
    distributed.destroy_process_group()


def test_two_ranks_share_their_normalisers_though_one_has_no_boxes(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, (tmp_path / "meeting").as_uri()]
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    train_as_one_of_two_ranks(int(sys.argv[2]), sys.argv[1])
