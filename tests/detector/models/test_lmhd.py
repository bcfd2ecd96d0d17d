import pytest
import torch
from msgspec.structs import replace
from torch import nn

from xrayprep.errors import UsageError
from xrayprep_detector.models import LMHD_TINY, PRESETS, Target, build_model, count_flops
from xrayprep_detector.models.boxes import cxcywh_to_xyxy, iou_and_giou
from xrayprep_detector.models.lmhd.attention import Ela, SimAm
from xrayprep_detector.models.lmhd.nodes import DoConv, GsConv

VARIANTS = {
    "paper": LMHD_TINY,
    "plain": replace(LMHD_TINY, lateral="plain", node="plain", attention="none", box_loss="ciou"),
    "other": replace(LMHD_TINY, activation="silu", attention="simam", box_prior=0.4),
}


def make_targets(*counts):
    return [Target(torch.randint(2, (n,)), 0.2 + 0.4 * torch.rand(n, 4)) for n in counts]


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_the_size_is_the_published_one():
    model = build_model(PRESETS["lmhd"], 6)
    parts = (model.backbone, model.encoder, model.head)
    assert list(map(count_parameters, parts)) == [2_165_652, 10_802_378, 5_126_610]
    folded = model.fold()
    assert count_parameters(folded) == pytest.approx(17.9e6, rel=0.02)
    # The cost is proportional to the pixels, and a quarter of them is quicker to count.
    assert 4 * count_flops(folded, 320, 320) == pytest.approx(58.9e9, rel=0.02)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("bfloat16", [False, True])
def test_any_batch_gives_the_same_keys_and_all_gradients(name, bfloat16):
    model = build_model(VARIANTS[name], 2)
    for counts, size in [((3, 0), (64, 96)), ((0, 0), (64, 96)), ((30,), (32, 32))]:
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            losses = model(torch.rand(len(counts), 1, *size), make_targets(*counts))
        sum(losses.values()).backward()
        assert list(losses) == ["class", "box", "dfl"]
        assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
        assert (losses["box"] > 0) == any(counts)
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_narrowest_neck_takes_the_smallest_image():
    model = build_model(replace(LMHD_TINY, neck=(16, 16, 16)), 1)
    assert sum(model(torch.rand(1, 1, 32, 32), make_targets(0)).values()).isfinite()


def test_a_failed_step_shows_as_nan_and_not_as_an_exception():
    images = torch.rand(2, 1, 64, 64)
    images[0, 0, 9, 9] = torch.nan
    assert sum(build_model(LMHD_TINY, 2)(images, make_targets(2, 1)).values()).isnan()


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_folding_grey_and_batching_change_nothing(name, randomise):
    model = randomise(build_model(VARIANTS[name], 2)).eval()
    grey = torch.rand(2, 1, 64, 96)
    folded, expected = model.fold().fold(), model.dense(grey)
    assert not any(isinstance(module, nn.BatchNorm2d | DoConv) for module in folded.modules())
    torch.testing.assert_close(model.dense(grey.expand(-1, 3, -1, -1)), expected)
    torch.testing.assert_close(folded.dense(grey), expected)
    torch.testing.assert_close(model.dense(grey[1:]).edges, expected.edges[1:])
    # Deep in a random network, biases drown the image. Stage by stage, they cannot.
    torch.testing.assert_close(folded.backbone(grey), model.backbone(grey))
    maps = [torch.randn_like(each) for each in model.backbone(grey)]
    torch.testing.assert_close(folded.encoder(maps), model.encoder(maps))


@torch.no_grad()
def test_predictions_are_ranked_and_inside_the_image(randomise):
    scores, labels, boxes = randomise(build_model(LMHD_TINY, 3)).eval()(torch.rand(2, 1, 32, 96))
    assert scores.shape == labels.shape == boxes.shape[:2] == (2, 3 * (48 + 12 + 3))
    assert (scores.diff() <= 0).all()
    assert (boxes[..., :2] < boxes[..., 2:]).all() and 0 <= boxes.min() <= boxes.max() <= 1


def test_only_kernels_decay():
    model = build_model(LMHD_TINY, 2)
    decayed = {
        each for group in model.parameter_groups() if group.decay for each in group.parameters
    }
    assert decayed == {each for each in model.parameters() if each.ndim > 1}


@torch.no_grad()
def test_gsconv_puts_the_even_channels_first():
    layer, x = GsConv(4, 8, 1, "silu").eval(), torch.randn(2, 4, 3, 5)
    joined = torch.cat([layer.dense(x), layer.cheap(layer.dense(x))], 1)
    torch.testing.assert_close(layer(x), joined[:, [0, 2, 4, 6, 1, 3, 5, 7]])


@torch.no_grad()
def test_doconv_mixes_each_input_channels_taps():
    layer = DoConv(2, 3)
    layer.mixing[1, 0, 8] = 2  # Of input 1, the first tap gains twice the last.
    expected = layer.layer.conv.weight.clone()
    expected[:, 1, 0, 0] += 2 * expected[:, 1, 2, 2]
    torch.testing.assert_close(layer.kernel(), expected)


@torch.no_grad()
def test_the_attentions_follow_their_formulas(randomise):
    x, ela = torch.randn(2, 32, 5, 9), randomise(Ela(32))
    rows, columns = (ela.norm(ela.conv(x.mean(axis))).sigmoid() for axis in (3, 2))
    torch.testing.assert_close(ela(x), torch.einsum("bchw,bch,bcw->bchw", x, rows, columns))
    variance, mean = torch.var_mean(x, (2, 3), keepdim=True)
    energy = (x - mean) ** 2 / (4 * (variance + 1e-4)) + 0.5
    torch.testing.assert_close(SimAm()(x), x * energy.sigmoid())


@pytest.mark.parametrize(
    "changes",
    [
        {"neck": (24, 32, 32)},
        {"widths": (0, 16, 16, 16)},
        {"depths": (1, -1, 1, 1)},
        {"attention": "cbam"},
        {"box_loss": "giou"},
        {"nms_iou": 1.0},
        {"max_detections": 0},
    ],
)
def test_impossible_settings_are_refused(changes):
    with pytest.raises(UsageError, match=next(iter(changes))):
        build_model(replace(LMHD_TINY, **changes), 1)


def test_a_defect_of_six_pixels_is_learnt():
    # Cells have their centres at 4, 12, 20 and so on: the first two defects contain none.
    images, targets = 0.6 + 0.01 * torch.randn(4, 1, 64, 64), []
    for image, (left, top) in zip(images, [(13, 37), (45, 5), (25, 49), (34, 18)], strict=True):
        image[:, top : top + 6, left : left + 6] -= 0.2
        box = torch.tensor([[left + 3, top + 3, 6, 6]]) / 64
        targets.append(Target(torch.tensor([0]), box))
    steps, model = 90, build_model(LMHD_TINY, 1)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        sum(model(images, targets).values()).backward()
        optimiser.step()
        schedule.step()

    scores, _, boxes = model.fold()(images)
    wanted = cxcywh_to_xyxy(torch.cat([target.boxes for target in targets]))
    assert iou_and_giou(boxes[:, 0], wanted)[0].min() > 0.6
    assert scores[:, 0].min() > 0.4
