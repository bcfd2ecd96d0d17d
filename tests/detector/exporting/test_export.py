import json
import subprocess
import sys

import msgspec
import numpy as np
import onnx
import pytest
import shapely
import torch

from helpers import parts, save, texture
from xrayprep import InputError, UsageError
from xrayprep.enhancement import StoredRecipe
from xrayprep.store.files import write_sealed
from xrayprep_detector import Detector, ModelCard
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.checkpoints.input_settings import Enhancement, Preprocessing, Tiling
from xrayprep_detector.checkpoints.weights import pack, read_checkpoint
from xrayprep_detector.exporting import onnx_graph
from xrayprep_detector.exporting.export import TOLERANCE, compare_engines, difference, export
from xrayprep_detector.models import LMHD_TINY, TINY, FcnConfig, build_model

pytestmark = pytest.mark.usefixtures("one_thread")

CANVAS = (96, 64)
TILING = Tiling(overlap=16, reduction=0.25, max_detections=40)
CARDS = {
    "wheel": ModelCard(
        name="wheel",
        config=msgspec.structs.replace(TINY, decoder_layers=1),
        classes=("crack", "pore", "气孔"),
        preprocessing=Preprocessing(CANVAS),
        threshold=0.25,
    ),
    "lmhd": ModelCard(
        name="lmhd",
        config=msgspec.structs.replace(LMHD_TINY, depths=(0, 0, 0, 1)),
        classes=("crack", "pore"),
        preprocessing=Preprocessing(CANVAS, True, Enhancement(StoredRecipe(), 8, 90), TILING),
        training=TrainingInfo(images=("0123456789ab",), allow_leaks=True, long_sides=(90, 100)),
    ),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory, one_thread):
    """Return a checkpoint with random weights, its ONNX file, and the graph before sealing."""
    folder, made = tmp_path_factory.mktemp("exported"), {}

    def get(name="wheel"):
        if name not in made:
            torch.manual_seed(0)
            weights = build_model(CARDS[name].config, len(CARDS[name].classes)).state_dict()
            for key, value in weights.items():
                if value.ndim > 1 and not key.endswith("log_rate"):
                    value.normal_(0, 1.5 * value[0].numel() ** -0.5)
            (checkpoint := folder / f"{name}.safetensors").write_bytes(pack(CARDS[name], weights))
            graphs, to_onnx = [], onnx_graph.to_onnx
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(
                    onnx_graph,
                    "to_onnx",
                    lambda *given: graphs.append(to_onnx(*given)) or graphs[0],
                )
                made[name] = checkpoint, export(checkpoint, folder / f"{name}.onnx").path, graphs[0]
        return made[name]

    return get


@pytest.fixture
def checkpoint(exported, monkeypatch):
    """The wheel detector's checkpoint; exporting anything gives its graph, without the wait."""
    path, _, graph = exported()
    monkeypatch.setattr(onnx_graph, "to_onnx", lambda *_: graph)
    return path


@pytest.mark.parametrize("name", CARDS)
def test_an_exported_model_is_its_checkpoint(exported, name):
    checkpoint, path, _ = exported(name)
    ours, theirs = Detector.load(checkpoint, precision="float32"), Detector.load(path)
    assert theirs.card == CARDS[name]
    assert theirs.engine.cost(*CANVAS) == ours.engine.cost(*CANVAS)
    images = np.random.default_rng(1).random((3, 1, 64, 96), np.float32)
    for found, wanted in zip(theirs.engine.run(images), ours.engine.run(images), strict=True):
        np.testing.assert_allclose(found.scores, wanted.scores, rtol=1e-3, atol=1e-6)
        np.testing.assert_allclose(found.boxes[:3], wanted.boxes[:3], atol=1e-3)
    found, wanted = (each.detect(texture(0, 150, 100), threshold=0)[0] for each in (theirs, ours))
    assert found.label == wanted.label and found.bbox == pytest.approx(wanted.bbox, abs=0.1)


def test_an_exported_fcn_draws_its_checkpoints_outlines_at_any_size(tmp_path):
    card = ModelCard(
        name="fcn",
        config=FcnConfig(widths=(8, 8, 8, 8), exact_outlines=True, max_detections=20),
        classes=("crack", "pore"),
        preprocessing=Preprocessing(CANVAS, tiling=Tiling(overlap=32, reduction=1, max_side=256)),
    )
    torch.manual_seed(0)
    weights = build_model(card.config, 2).state_dict()
    for key, value in weights.items():
        if value.ndim > 1:
            value.normal_(0, 1.5 * value[0].numel() ** -0.5)
        elif key.endswith(("classify.bias", "mask.0.bias")):
            value.zero_()
    # Alike for a cell's pixels, so that the mask has areas and not only specks.
    weights["mask.0.weight"][1:] = weights["mask.0.weight"][0]
    (checkpoint := tmp_path / "fcn.safetensors").write_bytes(pack(card, weights))
    assert export(checkpoint, tmp_path / "fcn.onnx").any_size
    ours = Detector.load(checkpoint, precision="float32")
    theirs = Detector.load(tmp_path / "fcn.onnx")
    for size in ((64, 32), (160, 224)):
        image = ours.prepare(texture(0, *size))
        [found], [wanted] = (each.find_by_class([image], threshold=0) for each in (theirs, ours))
        assert any(each is not None for each in wanted.outlines)
        assert found.labels.tolist() == wanted.labels.tolist()
        for at in range(len(wanted.labels)):
            rings = (shapely.LinearRing(each.outline(at)) for each in (found, wanted))
            assert shapely.hausdorff_distance(*rings) < 0.25


def test_the_file_is_standard_onnx_with_the_scan_rolled_up(exported):
    _, path, _ = exported()
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [node.op_type for node in model.graph.node].count("Scan") == 1
    sides = model.graph.input[0].type.tensor_type.shape.dim
    assert [side.dim_param or side.dim_value for side in sides] == ["batch", 1, 64, 96]
    [stored] = [json.loads(each.value) for each in model.metadata_props if each.key == "xrayprep"]
    assert stored["version"] == 1 and stored["card"]["classes"] == ["crack", "pore", "气孔"]
    assert b"savss.py" not in path.read_bytes()


@pytest.mark.parametrize("part", ["mixer.log_rate", "refine.layers.2.bias", "0.classify.bias"])
def test_a_graph_that_detects_otherwise_is_not_written(cli, checkpoint, tmp_path, part):
    card, weights = read_checkpoint(checkpoint)
    [name] = [name for name in weights if name.endswith(part)]
    weights[name] = weights[name] - 3 * torch.rand_like(weights[name])
    (other := tmp_path / "other.safetensors").write_bytes(pack(card, weights))
    result = cli("export", "--weights", other, "-o", tmp_path / "model.onnx")
    assert (result.code, result.out) == (2, "") and "does not detect the same" in result.err
    assert list(tmp_path.iterdir()) == [other]


def test_a_fault_in_the_second_image_of_a_batch_is_seen(exported):
    engine = Detector.load(exported()[1]).engine

    class FirstOnly:
        def run(self, images):
            return engine.run(images[:1]) * len(images)

    assert compare_engines(engine, engine, CANVAS) == 0
    assert compare_engines(engine, FirstOnly(), CANVAS) > TOLERANCE


def test_ties_may_swap_places_but_nothing_else_may_change():
    boxes = np.random.default_rng(0).random((6, 4))
    every = Detections(boxes, np.array([0.9, 0.5, 0.5, 0.2, 0.1, 0.1]), np.arange(6) % 2)
    found = every.where(np.arange(5))
    assert difference(found, every.where(np.array([0, 2, 1, 3, 5]))) == 0
    for changed in (
        found._replace(labels=1 - found.labels),
        found._replace(boxes=found.boxes[:, [1, 0, 3, 2]]),
        found._replace(scores=found.scores * 0.99),
        found._replace(boxes=found.boxes * np.nan),
        every,
    ):
        assert difference(found, changed) > TOLERANCE


def test_only_our_own_unedited_file_is_replaced(cli, checkpoint, tmp_path):
    path = tmp_path / "new/model.onnx"
    command = ("export", "--weights", checkpoint, "-o", path)
    result = cli(*command, "--json")
    assert (result.code, result.err) == (0, "")
    ours = path.read_bytes()
    assert (result.json["bytes"], result.json["width"]) == (len(ours), 96)
    assert "96×64" in cli(*command).out
    for data in (b"another tool's model", ours + b" "):
        path.write_bytes(data)
        assert cli(*command).code == 2 and path.read_bytes() == data
    assert cli(*command, "--force").code == 0 and path.read_bytes() == ours
    assert "ends in .onnx" in cli("export", "--weights", checkpoint, "-o", checkpoint).err
    assert "already" in cli("export", "--weights", path, "-o", path, "--force").err


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:], "damaged"),
        (lambda data: data.replace(b"An xrayprep", b"Some others"), "did not write it"),
    ],
)
def test_damaged_and_foreign_files_are_named(exported, tmp_path, spoil, cause):
    (path := tmp_path / "model.ONNX").write_bytes(spoil(exported()[1].read_bytes()))
    with pytest.raises(InputError, match=f"model.ONNX: cannot load the ONNX model: .*{cause}"):
        Detector.load(path)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'{"version":1', b'{"version":2', "needs a newer xrayprep"),
        (b'"family":"deim"', b'"family":"next"', "not ones that this release knows"),
        (b"GridSample", b"NextSample", "refuses it"),
    ],
)
def test_a_file_from_a_later_release_says_so(exported, tmp_path, capfd, old, new, cause):
    write_sealed(path := tmp_path / "renamed", exported()[2].replace(old, new))
    with pytest.raises(InputError, match=cause):
        Detector.load(path)
    assert capfd.readouterr() == ("", "")


def test_what_an_exported_model_cannot_do_is_refused(cli, exported, tmp_path):
    _, path, _ = exported()
    for keys, cause in (
        ({"precision": "bfloat16"}, "runs in float32"),
        ({"device": "mps"}, "not available"),
        ({"device": "cuda:99"}, "cuda:99|CUDA"),
        ({"max_detections": 21}, "export it again with --max-detections 21"),
    ):
        with pytest.raises((UsageError, InputError), match=cause):
            Detector.load(path, **keys)
    assert len(Detector.load(path, max_detections=3).detect(texture(), threshold=0)) == 3
    assert Detector.load(exported("lmhd")[1], max_detections=900).card.config.max_detections == 900
    image = save(tmp_path / "in/a.tif", texture())
    for source in (image, "-"):
        flags = "--weights", path, "-o", tmp_path / "out", "--heatmap"
        result = cli("detect", source, *flags, stdin=str(image))
        assert result.code == 2 and "use the checkpoint" in result.err
        assert "ready" not in result.err and not (tmp_path / "out").exists()


def test_the_file_can_carry_another_threshold(cli, exported, tmp_path):
    command = "export", "--weights", exported()[0], "-o", tmp_path / "model.onnx", "--threshold"
    assert cli(*command, 92).code == 2 and not list(tmp_path.iterdir())
    assert cli(*command, 0.092, "--json").json["threshold"] == 0.092
    assert Detector.load(tmp_path / "model.onnx").card.threshold == 0.092


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "numba", "safetensors", "scipy", "timm", "onnx"]))
from xrayprep_cli.main import run
data, model, checkpoint, out = sys.argv[1:]
assert run(["detect", data, "--weights", model, "--threshold", "0", "-o", out]) == 0
assert run(["evaluate", data, "--weights", model, "--json"]) == 0
assert run(["detect", data, "--weights", checkpoint]) == 2
assert run(["train", data, "-o", out]) == 2
try:
    from xrayprep_detector import train
except ImportError as error:
    print(error, file=sys.stderr)
"""


def test_detect_and_evaluate_need_no_torch(exported, tmp_path, monkeypatch):
    checkpoint, path, _ = exported()
    parts(tmp_path / "data", 2)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    arguments = (tmp_path / "data", path, checkpoint, tmp_path / "out")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    *lines, scores = map(json.loads, done.stdout.splitlines())
    assert len(lines) == scores["images"] == 2 and all(line["detections"] for line in lines)
    assert scores["engine"] == "onnxruntime, cpu, float32" and scores["gflops"] > 0
    assert done.stderr.count('".[detector]"') == 3 and "training needs" in done.stderr


TELEMETRY = """
import os, sys
from xrayprep.enhancement import StoredRecipe
from xrayprep_detector import Detector
class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime.capi":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"))
            sys.meta_path.remove(self)
sys.meta_path.insert(0, Watcher())
Detector.load(sys.argv[1])
print(os.environ.get("ORT_DISABLE_TELEMETRY"))
"""


def test_telemetry_is_off_and_the_environment_as_it_was(exported, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    command = [sys.executable, "-c", TELEMETRY, exported()[1]]
    assert subprocess.check_output(command, text=True).split() == ["1", "None"]


def test_a_missing_extra_is_named(cli, exported, monkeypatch, tmp_path):
    checkpoint, path, _ = exported()
    monkeypatch.setattr("xrayprep_detector.extras.find_spec", lambda name: None)
    for extra, *command in (
        ("detector", "detect", "data", "--weights", checkpoint),
        ("onnx", "evaluate", "data", "--weights", path),
        ("export", "export", "--weights", checkpoint, "-o", tmp_path / "model.onnx"),
        ("serve", "serve", "--weights", path),
    ):
        result = cli(*command)
        assert result.code == 2 and f'".[{extra}]"' in result.err
