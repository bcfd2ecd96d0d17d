import numpy as np
import pytest

from detector.evaluation.test_metrics import crowded_scene, found, truth
from xrayprep_detector.evaluation import matching
from xrayprep_detector.evaluation.matching import NEVER, Matching

CRACK = (100, 100, 200, 110)
PORE = (300, 300, 304, 304)


@pytest.mark.parametrize(
    ("box", "hits"),
    [
        ((120, 101, 135, 109), [True, False]),
        ((90, 90, 210, 125), [True, False]),
        ((294, 294, 310, 310), [False, True]),
        ((195, 100, 260, 110), [False, False]),
        ((250, 250, 350, 350), [False, False]),
        ((0, 0, 512, 400), [False, False]),
    ],
    ids=["piece", "loose", "loose-on-speck", "grazing", "oversized", "half-the-image"],
)
def test_an_indication_must_lie_on_the_defect_and_point_it_out(box, hits):
    both = Matching([truth([CRACK, PORE])], [found([box], [0.9], [1])])
    assert (both.on_defect().found_at == 0.9).tolist() == hits
    assert both.on_defect().false.tolist() == [not any(hits)]
    assert (both.by_iou().found_at == NEVER).all()


def test_pieces_of_a_crack_are_no_false_calls_and_one_box_may_hold_a_cluster():
    pores = [(300, 300, 308, 308), (310, 300, 318, 308)]
    boxes = [(100, 100, 130, 110), (160, 100, 200, 110), (299, 299, 319, 309), (5, 5, 9, 9)]
    real = truth([CRACK, *pores, (0, 0, 50, 50)], ignored=[False, False, False, True])
    hits = Matching([real], [found(boxes, [0.9, 0.8, 0.7, 0.6])]).on_defect()
    assert hits.found_at.tolist() == [0.9, 0.7, 0.7, NEVER] and not hits.false.any()


def test_images_match_together_as_they_do_alone(monkeypatch):
    rng = np.random.default_rng(1)
    scenes = [crowded_scene(rng) for _ in range(20)] + [(truth(), found())]
    alone = [Matching([real], [guesses]) for real, guesses in scenes]
    monkeypatch.setattr(matching, "_PAIRS_AT_ONCE", 7)
    together = Matching(*zip(*scenes, strict=True))
    for rule in (Matching.by_iou, Matching.on_defect):
        found_at, _, false = map(np.concatenate, zip(*map(rule, alone), strict=True))
        assert (rule(together).found_at == found_at).all() and (rule(together).false == false).all()


@pytest.mark.parametrize(("right", "hit"), [(60, False), (100, True)])
def test_half_the_image_hits_only_a_defect_that_fills_much_of_it(right, hit):
    real = truth([(0, 0, right, 120)])._replace(image_area=200 * 200)
    assert Matching([real], [found([(0, 0, 100, 200)], [1])]).on_defect().false[0] != hit
