import numpy as np
import pytest
from scipy import stats

from detector.evaluation.test_metrics import crowded_scene
from xrayprep_detector.evaluation.intervals import Jackknife, difference, student_t
from xrayprep_detector.evaluation.matching import Matching
from xrayprep_detector.evaluation.metrics import score, score_parts
from xrayprep_detector.evaluation.resampling import bootstrap

RUNS = 300
LEAST_COVERED = stats.binom.ppf(0.01, RUNS, 0.95)


def defects_in(rng, parts):
    """Each defect's part, with some parts holding far more than others."""
    return np.arange(parts).repeat(1 + rng.negative_binomial(2, 0.15, parts))


def covers(figure, true):
    return figure.interval is None or figure.interval[0] <= true <= figure.interval[1]


@pytest.mark.parametrize("freedom", [1, 2, 5, 39])
def test_t_agrees_with_scipy(freedom):
    assert student_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-4)


def test_figures_without_a_part_are_those_of_scoring_the_rest():
    rng = np.random.default_rng(0)
    truths, founds = zip(*(crowded_scene(rng) for _ in range(12)), strict=True)
    parts = Jackknife(list("aabbbcdddeef"))
    _, _, figures = score_parts(Matching(truths, founds), "abcd", 0.4, parts)
    for group in range(parts.groups):
        rest = np.flatnonzero(parts.group != group)
        scores, _ = score([truths[at] for at in rest], [founds[at] for at in rest], "abcd", 0.4)
        for key in ("ap50", "ap", "ap_medium", "recall", "precision", "false_calls_per_image"):
            assert figures[key].left_out[group] == pytest.approx(getattr(scores, key))
        assert figures["classes.b.ap"].left_out[group] == pytest.approx(scores.classes["b"].ap)


@pytest.mark.parametrize("parts", [2, 3, 8, 60])
@pytest.mark.parametrize("recall", [0.6, 0.95])
def test_intervals_cover_the_truth_where_parts_differ(parts, recall):
    rng, covered, jackknife = np.random.default_rng(parts), 0, Jackknife(range(parts))
    for _ in range(RUNS):
        images, own = defects_in(rng, parts), rng.beta(2 * recall, 2 * (1 - recall), parts)
        covered += covers(jackknife.share(images, rng.random(len(images)) < own[images]), recall)
    assert covered >= LEAST_COVERED


@pytest.mark.parametrize("parts", [3, 8, 60])
def test_rates_medians_and_differences_are_covered_too(parts):
    rng, covered, jackknife = np.random.default_rng(parts), np.zeros(3), Jackknife(range(parts))
    for _ in range(RUNS):
        images = defects_in(rng, parts)
        calls = np.arange(parts).repeat(rng.poisson(rng.gamma(1, 2, parts)))
        errors = np.exp(rng.normal(size=parts)[images] + rng.normal(size=len(images)))
        first, second = (
            jackknife.share(images, rng.random(len(images)) < rng.beta(*odds, parts)[images])
            for odds in ((7, 3), (8, 2))
        )
        covered += (
            covers(jackknife.per_image(calls), 2),
            covers(jackknife.median(errors, images), 1),
            covers(difference(first, second), 0.1),
        )
    assert covered.min() >= LEAST_COVERED


def test_many_independent_defects_give_the_binomial_interval():
    images = np.arange(4000)
    figure = Jackknife(images).share(images, np.random.default_rng(0).random(4000) < 0.7)
    exact = stats.binomtest(round(figure.value * 4000), 4000).proportion_ci()
    assert np.ptp(figure.interval) == pytest.approx(np.ptp(exact), rel=0.3)


def test_more_views_of_the_same_parts_are_no_more_evidence():
    found = np.arange(20) % 3 > 0
    once = Jackknife(range(20)).share(np.arange(20), found)
    often = Jackknife(np.arange(20).repeat(10)).share(np.arange(200), found.repeat(10))
    assert often.interval == pytest.approx(once.interval)


def test_few_parts_prove_little():
    images, found = np.arange(3).repeat(50), np.ones(150, bool)
    perfect, blind = (Jackknife("abc").share(images, each) for each in (found, ~found))
    assert perfect.interval == pytest.approx((0.05 ** (1 / 3), 1))
    assert difference(blind, perfect).interval == (0, 1)
    assert Jackknife("aaa").share(images, found).interval is None


def test_a_bootstrap_draws_whole_parts():
    weights = bootstrap("aabccc", 500)
    assert (weights[:, [0, 3, 3]] == weights[:, [1, 4, 5]]).all()
    assert (weights[:, [0, 2, 3]].sum(1) == 3).all()
    assert weights.mean(0) == pytest.approx(1, abs=0.1)
