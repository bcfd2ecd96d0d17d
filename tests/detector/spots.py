"""A stand-in for a network, which reports the rectangles that `spotted` draws, and their greys."""

import json

import cv2
import numpy as np
import pytest

from helpers import save, shape, write_labelme
from xrayprep_detector import Detector, ModelCard
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.models import TINY

SIZE = (96, 64)
CLASSES = ("pore", "crack")
PORE = ("pore", (10, 20, 8, 4), 0.9)
CRACK = ("crack", (40, 10, 6, 30), 0.8)


class Spotter:
    description = "spots"

    def __init__(self):
        self.runs = 0

    def run(self, images):
        self.runs += len(images)
        return [self._found(np.rint(image[0] * 255).astype(np.uint8)) for image in images]

    @staticmethod
    def _found(grey):
        _, parts, stats, _ = cv2.connectedComponentsWithStats(np.uint8((grey > 0) & (grey < 200)))
        rows = [(0.001, 0, (90, 60, 92, 62))]
        for number, (x, y, w, h, _) in enumerate(stats[1:], 1):
            label, percent = divmod(int(grey[parts == number][0]), 100)
            rows.append((percent / 100, label, (x, y, x + w, y + h)))
        scores, labels, boxes = map(np.array, zip(*sorted(rows, reverse=True), strict=True))
        return Detections(boxes / np.tile(grey.shape[::-1], 2), scores, labels)

    def cost(self, width, height):
        return 1, 10**9


def spotter(classes=CLASSES, limit=None, **preprocessing):
    card = ModelCard(
        name="spots",
        config=TINY,
        classes=classes,
        preprocessing=Preprocessing(SIZE, **preprocessing),
    )
    return Detector(card, Spotter(), limit)


def spot_pixels(*spots, size=SIZE):
    pixels = np.full(size[::-1], 255, np.uint8)
    pixels[::2] = 250
    for label, (x, y, w, h), score in spots:
        pixels[y : y + h, x : x + w] = 100 * CLASSES.index(label) + round(100 * score)
    return pixels


def spotted(path, *spots, labels=None, size=SIZE):
    """An image in which the spotter finds `spots`; `labels` go into a LabelMe file beside it."""
    save(path, spot_pixels(*spots, size=size))
    if labels is not None:
        shapes = [shape(name, points=((x, y), (x + w, y + h))) for name, (x, y, w, h), *_ in labels]
        write_labelme(path.with_suffix(".json"), path.name, shapes, size)
    return path


def lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


@pytest.fixture
def spot(cli, monkeypatch, tmp_path):
    """Run a command in `tmp_path`, with the spotter for a model."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, classes=CLASSES, **keys):
        monkeypatch.setattr(
            Detector, "load", lambda _, max_detections, **__: spotter(classes, max_detections)
        )
        return cli(*arguments, "--weights", "run/best.safetensors", **keys)

    return call
