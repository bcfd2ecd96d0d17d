"""A defect that the network gives several classes is one detection, and escapes no limit."""

import csv

import numpy as np
import pytest

from detector.spots import SIZE, spotted
from xrayprep_detector import ClassLimits, Detector, Limits, ModelCard, Scale, detect, evaluate
from xrayprep_detector.boxes import Detections
from xrayprep_detector.checkpoints.input_settings import Preprocessing
from xrayprep_detector.models import TINY

CLASSES = ("pore", "crack", "inclusion")
PORE = ("pore", 0.9, (10, 10, 30, 30))
CRACK = ("crack", 0.8, (10, 10, 32, 30))
INCLUSION = ("inclusion", 0.7, (10, 10, 30, 30))


class Fixed:
    description = "fixed"

    def __init__(self, rows):
        labels, scores, boxes = zip(*rows, ("pore", 0.01, (80, 50, 90, 60)), strict=True)
        labels = np.array([CLASSES.index(each) for each in labels])
        self.found = Detections(np.array(boxes) / (SIZE * 2), np.array(scores), labels)

    def run(self, images):
        return [self.found] * len(images)

    def cost(self, width, height):
        return 1, 1


def model(*rows):
    card = ModelCard(name="a", config=TINY, classes=CLASSES, preprocessing=Preprocessing(SIZE))
    return Detector(card, Fixed(rows))


@pytest.fixture
def image(tmp_path):
    return spotted(tmp_path / "in/a.png", labels=[("pore", (10, 10, 20, 20))])


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([CRACK, INCLUSION], [["pore", "crack", "inclusion"]]),
        ([("pore", 0.85, (11, 10, 30, 30)), CRACK], [["pore", "crack"]]),
        ([("crack", 0.4, (10, 10, 30, 30))], [["pore"]]),
        ([("crack", 0.8, (28, 10, 48, 30))], [["pore"], ["crack"]]),
        ([("crack", 0.8, (12, 12, 27, 27))], [["pore"], ["crack"]]),
        # The third is like the second, but not like the first, which took the second's place.
        (
            [("crack", 0.8, (14, 10, 34, 30)), ("crack", 0.7, (18, 10, 38, 30))],
            [["pore", "crack"], ["crack"]],
        ),
    ],
    ids=["three classes", "twice", "faint", "touching", "nested", "chain"],
)
def test_one_defect_is_one_detection(image, others, expected):
    found = model(PORE, *others).detect(image)
    assert [[each.label for each in (d, *d.runners_up)] for d in found] == expected


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        (Limits(max_count=1), None),
        (Limits(classes={"pore": ClassLimits(ignore=True)}), "crack: 1 found, 0 allowed"),
        (Limits(max_count=1, classes={"inclusion": ClassLimits(max_count=0)}), "inclusion: 1"),
        (Limits(max_size="21mm"), "crack: 1 over 21 mm, up to 22 mm"),
        (Limits(max_count=0, classes={"pore": ClassLimits(ignore=True)}), "all classes: 1 found"),
    ],
)
def test_a_defect_counts_once_but_meets_the_limits_of_all_its_classes(image, limits, reason):
    [outcome] = detect(image, model(PORE, CRACK, INCLUSION), limits=limits, scale=Scale(1))
    assert outcome.verdict.result == ("reject" if reason else "pass")
    assert not reason or outcome.verdict.reasons[0].startswith(reason)


def test_evaluate_scores_what_detect_reports(image):
    scores = evaluate(image.parent, model(PORE, CRACK))
    assert (scores.recall, scores.false_calls_per_image) == (1, 0)


def test_a_table_names_the_runner_up_and_widens_older_rows(image, tmp_path, monkeypatch):
    from xrayprep_detector.inspection import tables

    with monkeypatch.context() as patch:
        patch.setattr(tables, "COLUMNS", tables.COLUMNS[:-2])
        list(detect(spotted(tmp_path / "old/b.png"), model(PORE), tmp_path / "out", to="csv"))
    list(detect(image, model(PORE, CRACK), tmp_path / "out", to="csv"))
    rows = csv.DictReader((tmp_path / "out/detections.csv").read_text().splitlines())
    cells = [(row["label"], row["runner_up"], row["runner_up_score"]) for row in rows]
    assert cells == [("pore", "", ""), ("pore", "crack", "0.8")]
