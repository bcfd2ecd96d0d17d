import pytest
import torch
from torch.nn import functional

from xrayprep_detector.models.layers.casab import Casab
from xrayprep_detector.models.layers.conv import ConvNorm, ImageConv
from xrayprep_detector.models.layers.pinwheel import PinwheelConv
from xrayprep_detector.models.layers.savss import Savss, ScanMixer
from xrayprep_detector.models.layers.transformer import position_code


def test_pinwheel_equals_four_separately_padded_arms(randomise):
    layer = randomise(PinwheelConv(6, 8)).eval()
    x = torch.randn(2, 6, 5, 9)
    paddings = [(3, 0, 1, 0), (0, 3, 0, 1), (0, 1, 3, 0), (1, 0, 0, 3)]
    arms = [
        unit.finish(functional.conv2d(functional.pad(x, padding), unit.conv.weight))
        for unit, padding in zip([layer.across] * 2 + [layer.down] * 2, paddings, strict=True)
    ]
    torch.testing.assert_close(layer(x), layer.join(torch.cat(arms, 1)))


def test_pinwheel_sees_25_pixels():
    x = torch.randn(1, 4, 11, 11, requires_grad=True)
    PinwheelConv(4, 8).eval()(x)[0, :, 5, 5].sum().backward()
    assert x.grad.any(1).sum() == 25


@pytest.mark.parametrize(("channels", "count"), [(256, 617_936), (288, 775_800)])
def test_savss_parameter_count(channels, count):
    assert sum(parameter.numel() for parameter in Savss(channels).parameters()) == count


def test_the_mixer_connects_opposite_corners_of_an_oblong_map():
    tokens = torch.randn(1, 5 * 9, 16, requires_grad=True)
    ScanMixer(16)(tokens, 5, 9)[0, 8].sum().backward()
    assert tokens.grad[0, 36].any()


def test_casab_does_not_start_saturated_on_a_wide_map():
    layer, gates = Casab(1024), []
    layer.pixel_gate.register_forward_hook(lambda _, __, out: gates.append(out))
    layer(torch.randn(1, 1024, 7, 7).relu())
    assert 0.02 < gates[0].min() < gates[0].max() < 0.98


@pytest.mark.parametrize("gain", [-0.7, 0.0, 1.3])
@torch.no_grad()
def test_an_affine_relu_folds_at_any_gain(gain, randomise):
    layer = randomise(ConvNorm(4, 4, 3, activation="relu-affine")).eval()
    layer.activation.gain.fill_(gain)
    x = torch.randn(1, 4, 5, 6)
    torch.testing.assert_close(layer(x), layer.folded()(x))


@pytest.mark.parametrize("training", [True, False])
@torch.no_grad()
def test_the_first_layer_sees_one_16_bit_step_under_autocast(training):
    layer = ImageConv(16, 1, stride=1, activation="none")
    layer.norm.momentum, layer.norm.eps = 1.0, 1e-14
    image = torch.full((1, 1, 8, 8), 50_000 / 65_535)
    image[..., 3, 3] = 50_001 / 65_535
    layer(image)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer.train(training)(image)
    assert out.dtype == torch.bfloat16
    assert (out[..., 3, 3] - out[..., 0, 0]).abs().median() > 1


def test_position_code_holds_rows_then_columns():
    code = position_code(2, 3, 4, torch.device("cpu"))
    row, column = torch.tensor([1.0, 2.0])
    torch.testing.assert_close(
        code[5], torch.stack([row.sin(), row.cos(), column.sin(), column.cos()])
    )
