import pytest
import safetensors.torch
import timm
import torch

import xrayprep
from helpers import texture
from xrayprep_detector import Detector, TrainOptions
from xrayprep_detector.checkpoints.weights import read_checkpoint
from xrayprep_detector.models import TINY, build_model
from xrayprep_detector.models.lmhd_config import LMHD_TINY
from xrayprep_detector.models.pretrained import TimmBackbone
from xrayprep_detector.training.first_weights import load_first_weights

NAME = "resnet10t.c3_in1k"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A timm classifier with random weights, and their file."""
    torch.manual_seed(1)
    model = timm.create_model(NAME).eval()
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    path = tmp_path_factory.mktemp("published") / "model.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    return model, str(path)


def test_a_grey_image_gives_the_published_networks_maps(published):
    model, path = published
    backbone = TimmBackbone("resnet10t", 3).eval()
    backbone.load(NAME, path)
    grey = torch.rand(1, 1, 64, 96)
    with torch.no_grad():
        wanted = model.forward_intermediates(grey.expand(-1, 3, -1, -1), intermediates_only=True)
        for ours, theirs in zip(backbone.features(grey), wanted[2:4], strict=True):
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
        assert [each.shape[2] for each in backbone(grey)] == [8, 4, 2]


@pytest.mark.parametrize("model", [TINY, LMHD_TINY], ids=["deim", "lmhd"])
def test_early_layers_stay_and_the_checkpoint_stands_alone(quick, data, published, model, tmp_path):
    copy = tmp_path / "copy.safetensors"
    safetensors.torch.save_file(before := published[0].state_dict(), copy)
    result = quick(data, model=model, pretrained=NAME, pretrained_file=str(copy))
    copy.unlink()
    card, after = read_checkpoint(result.best)
    assert card.name == "custom+resnet10t"
    for name in ("layer1.0.conv1.weight", "layer1.0.bn1.running_mean", "layer3.0.conv1.weight"):
        change = (after[f"backbone.features.{name}"] - before[name]).abs().max()
        assert change == 0 if "layer1" in name else 0 < change < 0.01
    assert Detector.load(result.best).detect(texture(), threshold=0)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--pretrained-name", "resnet81"], "no model 'resnet81'"),
        (["--pretrained-name", "hf-hub:someone/something"], "no model"),
        (["--pretrained-name", "resnet18.nonsense"], "resnet18.nonsense"),
        (["--pretrained-name", "test_vit"], "test_vit"),
        (["--pretrained-file", "missing.safetensors"], "missing.safetensors"),
        (["--pretrained", "--weights", "a.safetensors"], "--weights decides"),
        (["--weights", "a.safetensors"], "a.safetensors"),
    ],
)
def test_weights_that_cannot_be_used(cli, data, tmp_path, flags, said):
    result = cli("train", data, "-o", tmp_path / "run", "--epochs", "1", *flags)
    assert result.code == 2 and said in result.err


def test_another_networks_file_is_refused(published):
    with pytest.raises(xrayprep.InputError, match="not weights of resnet18"):
        TimmBackbone("resnet18", 3).load("resnet18", published[1])


@pytest.mark.parametrize("fault", ["foreign", "a layer less", "a layer more"])
def test_a_file_that_fits_only_in_part_is_refused(published, tmp_path, fault):
    own = published[0].state_dict()
    weights = {
        "foreign": {f"module.{name}": tensor for name, tensor in own.items()},
        "a layer less": {name: tensor for name, tensor in own.items() if "layer2" not in name},
        "a layer more": own | {"layer1.1.conv1.weight": torch.zeros(64, 64, 3, 3)},
    }[fault]
    safetensors.torch.save_file(weights, path := tmp_path / "model.safetensors")
    with pytest.raises(xrayprep.InputError, match=f"not weights of {NAME}"):
        TimmBackbone("resnet10t", 3).load(NAME, str(path))


def test_a_classifier_of_other_classes_serves_too(tmp_path):
    weights = timm.create_model(NAME, num_classes=3).state_dict()
    safetensors.torch.save_file(weights, path := tmp_path / "model.safetensors")
    backbone = TimmBackbone("resnet10t", 3)
    backbone.load(NAME, str(path))
    name = "layer2.0.conv1.weight"
    assert torch.equal(backbone.features.state_dict()[name], weights[name])


def test_classes_keep_their_outputs_by_name(overfitted):
    path = overfitted[1].best
    card, before = read_checkpoint(path)
    network = build_model(card.config, 2)
    fresh = network.selection.classify.weight.clone()
    load_first_weights(network, ["crack", card.classes[0]], TrainOptions(weights=str(path)))
    after = network.state_dict()
    assert torch.equal(after["selection.classify.weight"][0], fresh[0])
    assert torch.equal(
        after["selection.classify.weight"][1], before["selection.classify.weight"][0]
    )
    assert all(torch.equal(after[name], before[name]) for name in after if "encoder" in name)


def test_a_tuned_model_starts_from_what_it_knew(quick, overfitted):
    data, earlier = overfitted
    result = quick(
        data, model=None, weights=str(earlier.best), learning_rate=1e-6, allow_leaks=True
    )
    assert result.val.ap50 > 0.5


def test_the_model_to_tune_is_never_replaced(quick, data):
    first = quick(data).best
    before = first.read_bytes()
    with pytest.raises(xrayprep.UsageError, match="another folder"):
        quick(data, model=None, weights=str(first))
    assert first.read_bytes() == before
