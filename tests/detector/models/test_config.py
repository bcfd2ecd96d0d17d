import subprocess
import sys

import msgspec
import pytest
import torch
from msgspec.structs import replace

from xrayprep.errors import UsageError
from xrayprep_detector.models import (
    PRESETS,
    TINY,
    BackboneConfig,
    ModelConfig,
    StageConfig,
    build_model,
    count_flops,
)

TWO = ("savss", "savss")
ALL = {"pconv": True, "casab": True}
B2 = BackboneConfig(
    (24, 32),
    (
        StageConfig(32, 96),
        StageConfig(64, 384),
        StageConfig(128, 768, 3, light=True),
        StageConfig(256, 1536, light=True),
    ),
    layers=4,
)


def count_parameters(config):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_model(config, 1).parameters())


@pytest.mark.parametrize(
    ("switches", "count"),
    [
        ({}, 10_220_439),
        ({"pconv": True}, 10_556_297),
        ({"casab": True}, 10_393_068),
        (ALL, 10_728_926),
        ({"mfdpn": ("savss",)}, 10_053_263),
        ({"mfdpn": TWO}, 12_657_543),
        ({"mfdpn": TWO, "pconv": True}, 12_993_401),
        ({"mfdpn": TWO, **ALL}, 13_166_030),
        ({"mfdpn": ("depthwise", "savss"), **ALL}, 12_470_870),
        ({"mfdpn": ("savss", "depthwise"), **ALL}, 12_470_870),
        ({"mfdpn": ("depthwise", "depthwise"), **ALL}, 11_775_710),
        ({"backbone": B2, "gelan_width": 128, "gelan_repeats": 2, "decoder_layers": 4}, 19_468_323),
    ],
)
def test_parameter_counts_of_the_ablations_and_size_m(switches, count):
    assert count_parameters(replace(PRESETS["deim-s"], **switches)) == count


def test_parameter_counts_of_the_presets():
    assert {name: count_parameters(config) for name, config in PRESETS.items()} == {
        "fcn": 2_204_436,
        "wheel-s": 13_166_030,
        "deim-s": 10_220_439,
        "wheel-n": 5_294_566,
        "deim-n": 3_731_815,
        "lmhd": 18_090_785,
        "lmhd-n": 2_962_765,
    }


@pytest.mark.parametrize(("name", "published"), [("deim-s", 24.8), ("wheel-s", 29.4)])
def test_gflops_are_near_the_published_ones(name, published):
    model = build_model(PRESETS[name], 1)
    assert count_flops(model, 640, 640) / 1e9 == pytest.approx(published, rel=0.03)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("config", [*PRESETS.values(), TINY])
def test_settings_survive_json(config):
    text = msgspec.json.encode(config)
    assert msgspec.json.decode(text)["family"] in ("deim", "lmhd", "fcn")
    assert msgspec.json.decode(text, type=ModelConfig) == config


def test_settings_load_without_torch():
    code = "import sys; from xrayprep_detector.models import PRESETS; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "changes",
    [{"queries": 0}, {"denoising": -1}, {"heads": 5}, {"points": (6, 6)}, {"mfdpn": ("mamba",)}],
)
def test_impossible_settings_are_refused(changes):
    with pytest.raises(UsageError):
        build_model(replace(TINY, **changes), 1)
