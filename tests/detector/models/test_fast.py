"""Each faster layer against the plain one that it replaces, on odd and oblong maps."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from xrayprep_detector.models import LMHD_TINY, TINY, build_model
from xrayprep_detector.models.deim.backbone import Stem
from xrayprep_detector.models.deim.deformable import DeformableAttention, Memory
from xrayprep_detector.models.deim.mfdpn import MfdpnStage, Shrink
from xrayprep_detector.models.deim.selection import QuerySelection
from xrayprep_detector.models.fast.rewrite import accelerate, can_accelerate
from xrayprep_detector.models.kernels import launch
from xrayprep_detector.models.kernels.group_norm import GroupNorm
from xrayprep_detector.models.layers.casab import Casab
from xrayprep_detector.models.layers.conv import ConvNorm, ImageConv
from xrayprep_detector.models.layers.folding import fold_children
from xrayprep_detector.models.layers.pinwheel import PinwheelConv
from xrayprep_detector.models.layers.savss import GatedBottleneck, ScanMixer
from xrayprep_detector.models.layers.transformer import Mlp, SelfAttention

pytestmark = pytest.mark.skipif(not can_accelerate(torch.float32), reason="needs oneDNN on x86")
needs_bfloat16 = pytest.mark.skipif(not can_accelerate(torch.bfloat16), reason="needs AVX-512")


@pytest.fixture(autouse=True)
def in_three_shares(seeded_on_one_thread, monkeypatch):
    """Split each kernel's tasks as three threads would, but run the shares one after another."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(launch, "_openmp", lambda: lambda job, *_: job(None))


def noise(channels, height=7, width=10):
    return torch.randn(2, channels, height, width).contiguous(memory_format=torch.channels_last)


def both(layer):
    holder = nn.ModuleList([layer]).eval().requires_grad_(False)
    fold_children(holder)
    return holder.requires_grad_(False)[0], accelerate(holder)[0]


def with_gain(layer, gain, offset):
    for module in layer.modules():
        if hasattr(module, "gain"):
            module.gain.data.fill_(gain)
            module.bias.data.fill_(offset)
    return layer


def looking():
    boxes = torch.rand(2, 9, 4) * torch.tensor([1.4, 1.4, 1, 1]) - torch.tensor([0.2, 0.2, 0, 0])
    return torch.randn(2, 9, 64), boxes, Memory([noise(64, 6, 10), noise(64, 3, 5)], 2, (3, 6))


CASES = {
    "conv": lambda: (ConvNorm(5, 7, 3, stride=2), [noise(5)]),
    "depthwise": lambda: (ConvNorm(8, 8, 5, depthwise=True), [noise(8)]),
    "upper bound": lambda: (with_gain(ConvNorm(5, 7, activation="relu-affine"), -2, 1), [noise(5)]),
    "grey": lambda: (ImageConv(8, 3, stride=2, activation="silu"), [noise(1)]),
    "colour": lambda: (ImageConv(8, 3, stride=2, activation="silu"), [noise(3)]),
    "mlp": lambda: (Mlp(4, 9, 9, 3), [torch.randn(2, 5, 4)]),
    "stem": lambda: (with_gain(Stem(32, 8), 1, -0.5), [noise(1, 12, 20)]),
    "pinwheel, four arms to a vector": lambda: (PinwheelConv(5, 16), [noise(5)]),
    "pinwheel, two": lambda: (PinwheelConv(5, 32), [noise(5, 1, 1)]),
    "pinwheel, a half": lambda: (PinwheelConv(5, 128), [noise(5)]),
    "casab": lambda: (Casab(48), [noise(48)]),
    "group norm": lambda: (GroupNorm(16, 48), [noise(48, 9, 11) + 20]),
    "group norm of two pixels": lambda: (GroupNorm(2, 32, relu=True), [noise(32, 1, 2)]),
    "gated bottleneck": lambda: (GatedBottleneck(48), [noise(48)]),
    "shrink": lambda: (Shrink(64, 8), [noise(64, 6, 10)]),
    "stage": lambda: (MfdpnStage(32, 16, "savss"), [[noise(32, 4 * n, 6 * n) for n in (4, 2, 1)]]),
    "attention": lambda: (SelfAttention(64, 2), [3 * torch.randn(2, 37, 64), torch.randn(37, 64)]),
    "selection": lambda: (QuerySelection(64, 3, 10), looking()[2:]),
    "deformable": lambda: (DeformableAttention(64, 2, (3, 6)), looking()),
}


@pytest.mark.parametrize("name", CASES)
def test_a_faster_layer_equals_the_plain_one(randomise, name):
    layer, inputs = CASES[name]()
    plain, fast = both(randomise(layer))
    assert type(fast) is not type(plain)
    with torch.inference_mode():
        # The faster one goes first, so that writing to its inputs would show.
        torch.testing.assert_close(fast(*inputs), plain(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "layer",
    [PinwheelConv(8, 24), Casab(8), GroupNorm(2, 8), Shrink(8, 8), nn.Conv2d(8, 8, 2, 1, "valid")],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_that_fits_no_kernel_keeps_its_form(layer):
    plain, fast = both(layer)
    assert type(fast) is type(plain)
    with torch.inference_mode():
        torch.testing.assert_close(fast(x := noise(8, 6, 10)), plain(x))


@needs_bfloat16
@pytest.mark.parametrize("step", [-7.0, -2.0, 3.0])
def test_the_bfloat16_scan_follows_float32_at_any_rate_of_decay(randomise, step):
    layer = randomise(ScanMixer(48))
    layer.step.bias.data.fill_(step)
    # So the output is the scan's alone, and large enough for that to show.
    layer.skip.data.zero_()
    layer.out.bias.data.zero_()
    plain, fast = both(layer)
    tokens = torch.randn(2, 15 * 22, 48)
    with torch.inference_mode():
        wanted = plain(tokens, 15, 22)
        with torch.autocast("cpu", torch.bfloat16):
            found = fast(tokens, 15, 22)
    assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_a_box_that_is_not_finite_reads_nothing_outside_the_memory():
    queries, boxes, memory = looking()
    boxes[0, :3] = torch.tensor([torch.nan, torch.inf, -1e30])[:, None]
    _, fast = both(DeformableAttention(64, 2, (3, 6)))
    assert not fast(queries, boxes, memory)[0, :3].any()


@pytest.mark.parametrize("config", [TINY, replace(TINY, mfdpn=(), pconv=False), LMHD_TINY])
def test_a_network_predicts_the_same_and_the_original_is_untouched(randomise, config):
    folded = randomise(build_model(config, 2)).fold()
    images = torch.rand(2, 1, 64, 96)
    with torch.inference_mode():
        before = folded.predict(images)
        found = accelerate(folded).predict(images)
        torch.testing.assert_close(folded.predict(images), before, rtol=0, atol=0)
    torch.testing.assert_close(found.scores, before.scores, rtol=1e-3, atol=0)
    # Nearly equal scores may swap places.
    assert torch.cdist(found.boxes[:, :10], before.boxes, torch.inf).amin(2).max() < 1e-3
