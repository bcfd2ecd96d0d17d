"""LabelMe and supervision open what we write. They run in their own environment."""

import json
import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

import xrayprep
from formats.files import FORMATS, SIZE, every_shape, image, mask_of, overlap, read
from helpers import write_labelme

HERE = Path(__file__).parent
PYTHON = (
    HERE.parents[1] / ".venv-labelme" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
)
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="there is no .venv-labelme")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("readers")
    for seed, (name, shapes) in enumerate({"a": every_shape(), "sound": []}.items()):
        image(root / f"in/{name}.png", seed, SIZE)
        write_labelme(root / f"in/{name}.json", f"{name}.png", shapes, SIZE)
    for to in FORMATS:
        xrayprep.convert(root / "in", root / to, to=to)
    xrayprep.convert(root / "voc", root / "yolo_boxes", to="yolo")
    environment = os.environ | {"QT_QPA_PLATFORM": "offscreen", "PYTHONUTF8": "1"}
    subprocess.run([PYTHON, "-I", HERE / "other_readers.py", root], check=True, env=environment)
    return root


@pytest.fixture(scope="module")
def found(root):
    return json.loads((root / "found.json").read_text())


@pytest.fixture(scope="module")
def defects(root):
    return read(root / "in").samples[0].defects


def assert_alike_but_for_the_rim(theirs, ours):
    """Both draw the pixels that an outline touches, where we take those whose centre is inside."""
    theirs, ours, square = np.uint8(theirs), np.uint8(ours), np.ones((5, 5))
    assert (theirs <= cv2.dilate(ours, square)).all() and (ours <= cv2.dilate(theirs, square)).all()
    assert overlap(theirs, ours) > 0.6


def test_labelme_opens_our_file_and_agrees_on_masks(found, defects):
    assert found["labelme"]["labels"] == [each["label"] for each in every_shape()]
    instances = np.array(found["labelme"]["instances"])
    assert instances.max() == len(defects)
    for number, defect in enumerate(defects, 1):
        assert_alike_but_for_the_rim(instances == number, mask_of(defect))
        if defect.shapes[0].kind == "mask":
            assert ((instances == number) == mask_of(defect)).all()


@pytest.mark.parametrize("name", ["coco", "yolo", "yolo_boxes", "voc"])
def test_supervision_reads_the_same_boxes(found, defects, name):
    assert found[name]["sound.png"]["labels"] == []
    assert found[name]["a.png"]["labels"] == [each.label for each in defects]
    error = np.abs(found[name]["a.png"]["boxes"] - np.array([each.box for each in defects]))
    assert error.max() <= (0.5 if name == "yolo" else 1e-3)  # It rounds outlines to whole pixels.


@pytest.mark.parametrize("name", ["coco", "yolo"])
def test_supervision_reads_the_same_masks(found, defects, name):
    for theirs, defect in zip(found[name]["a.png"]["masks"], defects, strict=True):
        assert overlap(theirs, mask_of(defect)) > 0.6


@pytest.mark.parametrize("name", FORMATS)
def test_we_read_what_supervision_writes(root, defects, name):
    dataset = xrayprep.load(root / "theirs" / name)
    assert dataset.format == name and dataset.samples[1].annotations == ()
    for ours, original in zip(dataset.samples[0].defects, defects, strict=True):
        assert ours.label == original.label
        assert ours.box == pytest.approx(original.box, abs=0.501 if name == "voc" else 0.01)
