"""Write this folder's files. Run it here, with the code of commit 27163bb on the path."""

import json
import shutil
import tempfile
from pathlib import Path

import torch
from msgspec.structs import replace

import xrayprep
from xrayprep_detector import Detector, TrainOptions, export, train
from xrayprep_detector.models import TINY
from xrayprep_detector.training.recipe import Augmentation, recipe_for

MODEL = replace(TINY, width=16, feedforward=32, gelan_width=8, decoder_layers=1)

torch.set_num_threads(1)
looks = {"kinds": ["pore", "inclusion"], "defect_size": (10, 14), "contrast_to_noise": (20, 30)}
xrayprep.simulate("raw", count=8, size=96, seed=1, **looks)
once = xrayprep.Augmentation(copies=1)
xrayprep.prepare("raw", "dataset", ratios=(2, 1, 1), augmentation=once)
Path("dataset/report.html").unlink()

recipe = replace(recipe_for(MODEL, "default"), augmentation=Augmentation(flip_x=False))
options = TrainOptions(model=MODEL, recipe=recipe, epochs=150, learning_rate=4e-3)
with tempfile.TemporaryDirectory() as run:
    result = train("dataset", run, options, device="cpu", precision="float32")
    shutil.copy(result.last, "model.safetensors")
export("model.safetensors", "model.onnx")

expected = {"samples": {}, "detections": {}}
for sample in xrayprep.load("dataset").samples:
    expected["samples"][sample.name] = {
        "split": sample.split,
        "source": sample.source.name,
        "defects": [[each.label, *each.xywh] for each in sample.defects],
    }
frames = [*sorted(Path("raw").glob("*.tif")), *sorted(Path("dataset").rglob("*.jpg"))]
for name in ("model.safetensors", "model.onnx"):
    detector = Detector.load(name, device="cpu", precision="float32")
    expected["detections"][name] = {
        path.as_posix(): [
            [each.label, each.score, *each.bbox] for each in detector.detect(path, threshold=0.3)
        ]
        for path in frames
    }
Path("expected.json").write_text(json.dumps(expected) + "\n")
