import numpy as np
import pytest
from torch.utils.data import DataLoader

import xrayprep
from helpers import save, shape, write_labelme
from xrayprep_detector import torch_dataset
from xrayprep_detector.models import TINY, build_model

SIZES = {"train/wide": (200, 90), "train/tall": (60, 130), "val/small": (40, 30)}


@pytest.fixture
def blocks(tmp_path):
    """Images of odd shapes with one labelled black block each, a sound one and a bare one."""
    for name, (width, height) in SIZES.items():
        pixels = np.full((height, width), 200, np.uint8)
        pixels[10:20, 5:30] = 0
        path = save(tmp_path / f"{name}.png", pixels)
        block = shape("pore", "rectangle", [[5, 10], [30, 20]])
        write_labelme(path.with_suffix(".json"), path.name, [block], (width, height))
    for name in ("sound", "bare"):
        save(tmp_path / f"train/{name}.png", np.full((50, 50), 90, np.uint8))
    write_labelme(tmp_path / "train/sound.json", "sound.png", [], (50, 50))
    return tmp_path


def test_each_box_lies_on_its_defect(blocks):
    data = torch_dataset(blocks, image_size=128)
    assert len(data) == 4 and data.classes == ("pore",)
    for sample, (image, target) in zip(data.samples, data, strict=True):
        assert image.shape == (1, 128, 128) and len(target.labels) == len(sample.defects)
        if sample.defects:
            rows, columns = np.nonzero(image[0].numpy() < 0.4)
            left, top, right, bottom = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            dark = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            assert (128 * target.boxes[0]).tolist() == pytest.approx(dark, abs=1)


def test_a_loader_feeds_a_network(blocks, one_thread):
    data = torch_dataset(xrayprep.load(blocks), "train", image_size=64)
    [(images, targets)] = DataLoader(data, 8, collate_fn=data.collate)
    assert len(images) == 3
    assert sum(build_model(TINY, 1).loss(images, targets).values()).isfinite()


def test_an_empty_split_and_an_odd_size_are_refused(blocks):
    with pytest.raises(xrayprep.InputError, match="no labelled image in test"):
        torch_dataset(blocks, "test")
    with pytest.raises(xrayprep.UsageError, match="multiple of 32"):
        torch_dataset(blocks, image_size=100)
