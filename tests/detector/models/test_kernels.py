"""Each CPU kernel against the plain torch form that other devices use."""

import copy

import pytest
import torch

from xrayprep_detector.models.deim.deformable import Memory
from xrayprep_detector.models.kernels import launch
from xrayprep_detector.models.layers.casab import Casab
from xrayprep_detector.models.layers.conv import ConvNorm
from xrayprep_detector.models.layers.pinwheel import PinwheelConv
from xrayprep_detector.models.layers.savss import GatedBottleneck


def run(module, x, d_out):
    x = x.clone().requires_grad_()
    out = module(x)
    gradients = torch.autograd.grad(out, [x, *module.parameters()], d_out.to(out.dtype))
    return [out, *gradients, *module.buffers()]


def assert_near(actual, expected, tolerance):
    for found, wanted in zip(actual, expected, strict=True):
        assert (found.double() - wanted).norm() <= tolerance * (wanted.double().norm() + 1)


LAYERS = {
    "silu": lambda: ConvNorm(32, 48),
    "ragged channels": lambda: ConvNorm(32, 21),
    "affine relu": lambda: ConvNorm(32, 8, activation="relu-affine"),
    "strided depthwise": lambda: ConvNorm(32, 32, 3, stride=2, depthwise=True, activation="none"),
    "wide depthwise": lambda: ConvNorm(32, 32, 5, depthwise=True),
    "pinwheel": lambda: PinwheelConv(32, 16),
    "casab": lambda: Casab(32),
    "gated bottleneck": lambda: GatedBottleneck(32),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("size", [(32, 18), (5, 7)])
def test_training_layers_match_their_float64_torch_form(name, size, randomise):
    module = randomise(LAYERS[name]())
    x = torch.randn(3, 32, *size).relu()  # With the ties that a real map has.
    x = x.contiguous(memory_format=torch.channels_last)
    d_out = torch.randn_like(copy.deepcopy(module)(x))
    expected = run(copy.deepcopy(module).double(), x.double(), d_out)
    assert_near(run(module, x, d_out), expected, 2e-4)


@pytest.mark.parametrize("name", ["silu", "strided depthwise", "pinwheel"])
def test_bfloat16_costs_only_its_rounding(name, randomise):
    module = randomise(LAYERS[name]())
    x = torch.randn(2, 32, 16, 14).bfloat16()
    d_out = torch.randn_like(copy.deepcopy(module)(x.float()))
    expected = run(copy.deepcopy(module).double(), x.double(), d_out)
    with torch.autocast("cpu", torch.bfloat16):
        actual = run(module, x, d_out)
    assert actual[0].dtype == torch.bfloat16
    assert_near(actual, expected, 0.03)


def test_the_norm_keeps_a_faint_signal_on_a_high_level():
    layer = ConvNorm(16, 16, activation="none")
    x = 1000 + 0.1 * torch.randn(4, 16, 32, 32)
    assert_near([layer.finish(x)], [copy.deepcopy(layer).double().finish(x.double())], 2e-3)


@pytest.mark.parametrize("width", [32, 64])
def test_sampling_matches_grid_sample(width):
    maps = [torch.randn(2, width, *size) for size in [(6, 9), (3, 4)]]
    locations = 1.6 * torch.rand(2, 7, 2, 5, 2) - 0.3  # Inside, on the border and outside.
    inputs = [tensor.requires_grad_() for tensor in (*maps, locations, torch.rand(2, 7, 2, 5))]
    results = []
    for heads_fit in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.compiler, "is_compiling", lambda fit=heads_fit: not fit)
            out = Memory(maps, 2, (3, 2)).sample(*inputs[2:])
        results.append([out, *torch.autograd.grad(out.sin().sum(), inputs)])
    assert results[0][0].grad_fn.name() != results[1][0].grad_fn.name()
    assert_near(*results, 1e-5)


@pytest.mark.parametrize("wild", [torch.nan, torch.inf, -1e30])
def test_sampling_reads_nothing_at_wild_locations(wild):
    memory = Memory([torch.ones(1, 16, 2, 2)], 1, (1,))
    assert not memory.sample(torch.full((1, 1, 1, 1, 2), wild), torch.ones(1, 1, 1, 1)).any()


def test_an_error_on_another_thread_reaches_the_caller():
    def fail(first, last):
        if first:
            raise MemoryError

    torch.set_num_threads(2)
    with pytest.raises(MemoryError):
        launch.launch(fail, 2)
