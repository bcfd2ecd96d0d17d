import pytest
import safetensors.torch
import timm
import torch

from xrayprep_detector.models.pretrained import TimmBackbone

# Its published weights expect pixels from -1 to 1, not ImageNet's mean and deviation.
NAME = "test_resnet.r160_in1k"


def test_pixels_are_scaled_as_the_published_weights_expect(tmp_path):
    model = timm.create_model(NAME).eval()
    assert set(model.pretrained_cfg["mean"]) == set(model.pretrained_cfg["std"]) == {0.5}
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    trained, reloaded = (TimmBackbone("test_resnet", 3).eval() for _ in range(2))
    trained.load(NAME, str(tmp_path / "model.safetensors"))
    reloaded.load_state_dict(trained.state_dict())
    grey = torch.rand(1, 1, 64, 64)
    with torch.no_grad():
        maps = model.forward_intermediates(2 * grey.expand(-1, 3, -1, -1) - 1)[1]
        torch.testing.assert_close(reloaded(grey)[0], maps[2], atol=1e-4, rtol=1e-4)


def test_weights_that_state_no_normalisation_get_imagenets():
    backbone = TimmBackbone("test_resnet", 3)
    weights = {key: value for key, value in backbone.state_dict().items() if key != "normalisation"}
    backbone.normalisation.fill_(0.5)
    backbone.load_state_dict(weights)
    assert backbone.normalisation.tolist() == pytest.approx([0.449, 0.226])
