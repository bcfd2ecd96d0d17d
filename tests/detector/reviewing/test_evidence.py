"""The ranking's pieces, against independent references."""

import numpy as np
import pytest
from scipy.optimize import minimize

from xrayprep_detector.boxes import Detections
from xrayprep_detector.evaluation.matching import GroundTruth, Matching
from xrayprep_detector.reviewing.evidence import Evidence
from xrayprep_detector.reviewing.logistic import fit_log_odds
from xrayprep_detector.reviewing.next_images import farthest_first, uncertainty
from xrayprep_detector.reviewing.patches import traits_of
from xrayprep_detector.reviewing.ranking import rank_errors


def test_the_regression_finds_the_weighted_maximum_likelihood():
    rng = np.random.default_rng(0)
    yes, no = rng.normal((1, 5, 0), 2, (300, 3)), rng.normal((0, 3, 0), 2, (100, 3))

    def loss(beta):
        ups, downs = (rows @ beta[:3] + beta[3] for rows in (yes, no))
        return 0.2 * np.log1p(np.exp(-ups)).sum() + np.log1p(np.exp(downs)).sum()

    beta = minimize(loss, np.zeros(4)).x
    fitted = fit_log_odds(yes, no, weight=0.2, ridge=1e-6)
    assert fitted(no) == pytest.approx(no @ beta[:3] + beta[3], abs=1e-3)


@pytest.mark.parametrize("count", [0, 5])
def test_the_regression_stays_finite_when_the_outcomes_are_apart(count):
    log_odds = fit_log_odds(np.full((count, 1), 50.0), np.zeros((5, 1)))(np.array([[0.0], [50.0]]))
    assert np.isfinite(log_odds).all() and log_odds[0] < -1 and (log_odds[1] > 1) == bool(count)


def test_a_detection_s_chance_is_the_hit_rate_of_its_class_and_score():
    rng, box = np.random.default_rng(0), np.array([[0.0, 0, 10, 10]])
    scores, labels = rng.uniform(0.05, 0.95, 2000), rng.integers(0, 2, 2000)
    rates = np.where(labels, scores, scores**3)
    hits = rng.random(2000) < rates
    truths = [
        GroundTruth(box[: int(hit)], np.full(int(hit), label), np.zeros(int(hit), bool))
        for hit, label in zip(hits, labels, strict=True)
    ]
    found = [Detections(box, scores[[at]], labels[[at]]) for at in range(2000)]
    chance = Evidence(Matching(truths, found), ["a"] * 2000).chance
    assert np.abs(chance - rates).mean() < 0.03


def test_a_miss_says_more_in_a_class_that_the_model_seldom_misses():
    rng, truths, found = np.random.default_rng(0), [], []
    for image in range(200):
        box, label = np.tile(rng.uniform(0, 80, 2), 2)[None] + (0, 0, 12, 12), np.array([image % 2])
        truths.append(GroundTruth(box, label, np.zeros(1, bool)))
        seen = Detections(box + rng.normal(0, 0.5, 4), rng.uniform(0.5, 0.9, 1), label)
        found.append(seen.where(np.array([image != 100 and image % 4 != 1])))
    frames, parts = np.full((200, 2), 100.0), list(map(str, range(200)))
    first, second, *_ = rank_errors(
        Matching(truths, found), frames, parts, lambda each: np.zeros((len(each.images), 1)), 0
    )
    assert (first.label, first.kind) == (100, "spurious") and first.score > 2 * second.score


def test_traits_ignore_the_range_of_values_and_tell_a_spot_from_an_edge():
    pixels = np.random.default_rng(0).normal(100, 1, (60, 90))
    pixels[:, 60:] += 30
    pixels[20:30, 15:25] += 30
    boxes = np.array([[15.0, 20, 25, 30], [58, 20, 68, 30], [0, 0, 0.3, 60], [85, 55, 90, 60]])
    traits = traits_of(pixels, boxes)
    assert traits_of(40 * pixels + 7, boxes) == pytest.approx(traits, abs=1e-2)
    assert traits[0, 1] > 1 and traits[1, 1] == 0
    pixels[25, 20] = np.nan
    assert np.isfinite(traits_of(pixels, boxes)).all()
    assert np.isfinite(traits_of(np.zeros((9, 99), np.uint8), boxes)).all()


def test_one_image_of_each_new_cluster_comes_before_a_second_of_any():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(5, 32))
    pool = centres.repeat(10, 0) + rng.normal(0, 0.05, (50, 32))
    chosen = farthest_first(pool, rng.uniform(0.2, 1.2, 50), centres[:2], 50)
    assert {at // 10 for at in chosen[:3]} == {2, 3, 4} and sorted(chosen) == list(range(50))


def test_uncertainty_is_greatest_at_the_threshold():
    def of(*scores):
        count = len(scores)
        return uncertainty(Detections(np.zeros((count, 4)), np.array(scores), np.zeros(count)), 0.3)

    assert of(0.3, 0.3) > of(0.3) > of(0.4) > of(0.95) >= of() == 0 and of(0.01) < 0.01
