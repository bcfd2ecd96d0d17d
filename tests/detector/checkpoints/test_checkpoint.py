import pickle

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from xrayprep import InputError, XrayprepError
from xrayprep_detector import Detector, ModelCard
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.checkpoints.weights import pack, read_checkpoint
from xrayprep_detector.models import TINY, build_model

pytestmark = pytest.mark.usefixtures("one_thread")

CARD = ModelCard(name="tiny", config=TINY, classes=("气孔",), preprocessing=Preprocessing((64, 64)))


@pytest.fixture(scope="module")
def weights():
    return build_model(TINY, 1).state_dict()


def test_round_trip_in_a_plain_safetensors_file(tmp_path, weights):
    (path := tmp_path / "model").write_bytes(pack(CARD, weights))
    card, tensors = read_checkpoint(path)
    assert card == CARD
    torch.testing.assert_close(tensors, dict(weights), rtol=0, atol=0)
    assert safetensors.torch.load_file(path).keys() == weights.keys()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"not a model at all", "not a safetensors"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'threshold\\":0.5', b'threshold\\":0.9'), "checksum"),
        (lambda data: data.replace(b'version\\":1', b'version\\":9'), "newer xrayprep"),
        (lambda data: safetensors.torch.save({"w": torch.ones(1)}), "did not write it"),
        (lambda data: pack(TINY, {}), "another kind"),
        (lambda data: pack(CARD, {"w": torch.ones(1)}), "do not fit"),
        (lambda data: pack(replace(CARD, classes=()), {}), "settings"),
    ],
)
def test_damaged_and_foreign_files_are_named(tmp_path, weights, spoil, cause):
    (path := tmp_path / "model.safetensors").write_bytes(spoil(pack(CARD, weights)))
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        Detector.load(path)


def test_pickles_are_never_opened(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Marker()))
    torch.save({"model": Marker()}, tmp_path / "b.pt")
    for name in ("a.pkl", "b.pt"):
        with pytest.raises(InputError, match="pickle"):
            Detector.load(tmp_path / name)
    assert not (tmp_path / "opened").exists()


def test_missing_file_and_folder(cli, tmp_path):
    for path, cause in ((tmp_path / "none", "No such file"), (tmp_path, "best.safetensors")):
        result = cli("detect", tmp_path, "--weights", path)
        assert (result.code, result.out) == (2, "") and cause in result.err


def test_a_model_that_gives_nan_passes_nothing(tmp_path, weights):
    broken = {name: each * torch.nan for name, each in weights.items() if each.is_floating_point()}
    (path := tmp_path / "model").write_bytes(pack(CARD, weights | broken))
    with pytest.raises(XrayprepError, match="not finite"):
        Detector.load(path).detect(torch.rand(64, 64).numpy())
