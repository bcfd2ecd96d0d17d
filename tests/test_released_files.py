"""What users stored with the first release opens whole, and means what it meant."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import xrayprep
from xrayprep_detector import Detector

RELEASED = Path(__file__).with_name("released")
EXPECTED = json.loads((RELEASED / "expected.json").read_bytes())
RECIPE = {"alpha": 0.5, "emphasis_gain": 38.0, "emphasis_fine_gain": 7.0, "headroom": 0.08}


def described(dataset):
    return {
        sample.name: {
            "split": sample.split,
            "source": sample.source.name,
            "defects": [[each.label, *each.xywh] for each in sample.defects],
        }
        for sample in dataset.samples
    }


@pytest.fixture
def copy(tmp_path):
    for name in ("raw", "dataset"):
        shutil.copytree(RELEASED / name, tmp_path / name)
    return tmp_path


def test_a_dataset_has_its_labels_splits_and_lineage():
    dataset = xrayprep.load(RELEASED / "dataset")
    assert (dataset.format, dataset.classes) == ("coco", ("inclusion", "pore"))
    assert described(dataset) == EXPECTED["samples"]
    assert all(sample.labelled for sample in dataset.samples)
    assert not [each for each in dataset.findings if each.severity == "error"]


def test_its_coco_files_alone_lead_to_the_images_and_their_sources(copy):
    (copy / "dataset/xrayprep-manifest.jsonl").unlink()
    dataset = xrayprep.load(copy / "dataset/annotations/instances_val.json")
    in_val = {name: each for name, each in EXPECTED["samples"].items() if each["split"] == "val"}
    assert described(dataset) == in_val


def test_its_images_keep_their_pixels_and_their_recipe():
    for sample in xrayprep.load(RELEASED / "dataset").samples:
        with Image.open(sample.path) as image:
            assert np.array_equal(xrayprep.sample_pixels(sample), np.asarray(image))
        assert sample.header.recipe.items() >= RECIPE.items()


def test_its_manifest_leads_back_to_the_raw_images():
    read = xrayprep.ReadOptions(originals=True)  # The flipped copies' labels fit no raw image.
    first = xrayprep.load(RELEASED / "dataset", read, skip_bad=True).filter(split="test")[0]
    assert first.path.resolve() == RELEASED / "raw/wheel_0001.tif"
    assert (first.header.bits, first.defects[0].xywh) == (16, (25.88, 81.38, 11.5, 11.5))


def test_preparing_into_it_again_moves_no_image(copy):
    xrayprep.prepare(copy / "raw", copy / "dataset")
    after = described(xrayprep.load(copy / "dataset"))
    for name, before in EXPECTED["samples"].items():
        assert "_aug" in name or after[name] == before


@pytest.mark.parametrize("frames", ["raw", "dataset"])
@pytest.mark.parametrize("model", ["model.safetensors", "model.onnx"])
def test_a_model_gives_the_same_detections(model, frames):
    detector = Detector.load(RELEASED / model, device="cpu", precision="float32")
    assert (detector.card.classes, detector.card.threshold) == (("inclusion", "pore"), 0.5)
    expected = {k: v for k, v in EXPECTED["detections"][model].items() if k.startswith(frames)}
    assert sum(map(len, expected.values())) >= 6
    for path, rows in expected.items():
        # That release reported a defect once for each of its classes.
        [found] = detector.find_by_class([detector.prepare(RELEASED / path)])
        boxes, scores, labels = found.where(found.scores >= 0.3)[:3]
        boxes[:, 2:] -= boxes[:, :2]
        assert [detector.card.classes[each] for each in labels] == [row[0] for row in rows], path
        assert scores == pytest.approx([row[1] for row in rows], abs=0.002), path
        assert boxes.ravel() == pytest.approx([v for row in rows for v in row[2:]], abs=0.05), path
        reported = detector.detect(RELEASED / path, threshold=0.3)
        assert bool(reported) == bool(rows)
        for each in (one for best in reported for one in (best, *best.runners_up)):
            near = pytest.approx(each.score, abs=0.002), pytest.approx(each.bbox, abs=0.05)
            assert (each.label, *near) in [(row[0], row[1], tuple(row[2:])) for row in rows], path
