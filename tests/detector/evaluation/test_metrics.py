import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.matching import GroundTruth
from xrayprep_detector.evaluation.metrics import score


def truth(boxes=(), labels=None, ignored=None):
    count = len(boxes)
    return GroundTruth(
        np.array(boxes, float).reshape(-1, 4),
        np.array([0] * count if labels is None else labels, np.int64),
        np.array([False] * count if ignored is None else ignored, bool),
    )


def found(boxes=(), scores=(), labels=None):
    plain = truth(boxes, labels)
    return Detections(plain.boxes, np.array(scores, float), plain.labels)


def scene(rng):
    corners = rng.uniform(0, 200, (rng.integers(0, 7), 2))
    boxes = np.hstack([corners, corners + rng.uniform(5, 110, corners.shape)])
    real = truth(boxes, rng.integers(3, size=len(boxes)), rng.random(len(boxes)) < 0.1)
    guesses = np.repeat(boxes, 3, 0) + rng.uniform(-2.4, 2.4, (3 * len(boxes), 4))
    guesses += np.tile(rng.normal(0, 5, (len(guesses), 2)), 2)
    labels = np.where(rng.random(len(guesses)) < 0.7, np.repeat(real.labels, 3), 3)
    order = rng.permutation(len(guesses))
    return real, found(guesses[order], np.sort(rng.random(len(order)))[::-1], labels[order])


def crowded_scene(rng):
    """Whole-pixel boxes that overlap one another, so that IoUs, areas and scores often tie."""

    def boxes(count):
        corners = 8 * rng.integers(0, 4, (count, 2))
        return np.hstack([corners, corners + 16 * rng.integers(1, 6, (count, 2))])

    defects, guesses = rng.integers(0, 12), rng.integers(0, 30)
    real = truth(boxes(defects), rng.integers(3, size=defects), rng.random(defects) < 0.1)
    near = real.boxes + 4 * rng.integers(-1, 2, (defects, 4))
    labels = np.append(real.labels, rng.integers(4, size=guesses))
    order, scores = rng.permutation(len(labels)), np.sort(rng.random(len(labels)).round(1))[::-1]
    return real, found(np.vstack([near, boxes(guesses)])[order], scores, labels[order])


def as_coco(parts, key, field):
    rows = [
        (image, box, label, value)
        for image, part in enumerate(parts)
        for box, label, value in zip(part.boxes, part.labels, getattr(part, field), strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(parts))],
        "categories": [{"id": label} for label in range(4)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": label, key: value}
            | {"bbox": [*box[:2], *(box[2:] - box[:2])], "area": np.prod(box[2:] - box[:2])}
            for number, (image, box, label, value) in enumerate(rows, 1)
        ],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("make", [scene, crowded_scene])
@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_pycocotools(seed, make):
    rng = np.random.default_rng(seed)
    truths, founds = zip(*(make(rng) for _ in range(30)), strict=True)
    coco = as_coco(truths, "iscrowd", "ignored"), as_coco(founds, "score", "scores")
    reference = COCOeval(*coco, "bbox")
    reference.params.areaRng = [[0, 1e10], [0, 32**2], [32**2, 64**2], [64**2, 1e10]]
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    ours, _ = score(truths, founds, "abcd", 0.0)
    figures = [ours.ap, ours.ap50, ours.ap_small, ours.ap_medium, ours.ap_large]
    assert figures == pytest.approx(reference.stats[[0, 1, 3, 4, 5]], abs=1e-9)
    small = reference.eval["precision"][0, :, :, 1, -1]
    assert ours.ap50_small == pytest.approx(small[small >= 0].mean(), abs=1e-9)
    assert 0.05 < ours.ap < ours.ap50 < 0.95
    recalls = [ours.classes[name].recall for name in "abc"]
    assert recalls == pytest.approx(reference.eval["recall"][0, :3, 0, -1])
    assert ours.classes["d"].ap50 is None
    assert np.trace(ours.confusion) == round(ours.recall * ours.defects)
    assert np.sum(ours.confusion[:-1]) == ours.defects


def test_no_detections_score_zero():
    scores, curves = score([truth([(0, 0, 9, 9)]), truth()], [found(), found()], ["pore"])
    assert (scores.ap50, scores.ap, scores.recall, scores.false_calls_per_image) == (0, 0, 0, 0)
    assert scores.confusion == [[0, 1], [0, 0]]
    assert not curves["pore"].any()


def test_only_sound_images_give_false_calls():
    scores, _ = score([truth(), truth()], [found([(0, 0, 9, 9)], [0.9]), found()], ["pore"], 0.5)
    assert (scores.ap50, scores.false_calls_per_image, scores.ap_small) == (0, 0.5, None)


def test_more_than_a_hundred_pores_all_count():
    boxes = [(10 * at, 0, 10 * at + 5, 5) for at in range(150)]
    scores, _ = score([truth(boxes)], [found(boxes, np.linspace(0.9, 0.6, 150))], ["pore"])
    assert (scores.ap50, scores.ap, scores.recall) == pytest.approx((1, 1, 1))


def test_threshold_has_the_best_f1_and_confusion_names_the_mistakes():
    a, b, c, away = (0, 0, 9, 9), (20, 0, 29, 9), (40, 0, 49, 9), (60, 60, 70, 70)
    truths = [truth([a, b, c], [0, 0, 1])]
    founds = [found([a, b, c, away, a], [0.9, 0.8, 0.4, 0.3, 0.2])]
    scores, _ = score(truths, founds, ["pore", "crack"])
    assert (scores.threshold, scores.precision, scores.recall) == pytest.approx((0.6, 1, 2 / 3))
    scores, _ = score(truths, founds, ["pore", "crack"], 0.1)
    assert scores.confusion == [[2, 0, 0], [1, 0, 0], [2, 0, 0]]
    assert scores.false_calls_per_image == 3


def test_ignored_regions_are_neither_missed_nor_false():
    real = truth([(0, 0, 50, 50), (60, 60, 70, 70)], ignored=[True, False])
    guesses = found([(5, 5, 9, 9), (60, 60, 70, 70)], [0.9, 0.8])
    scores, _ = score([real], [guesses], ["pore"], 0.5)
    assert (scores.defects, scores.ap50, scores.precision) == pytest.approx((1, 1, 1))
