import math

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binomtest

from pod_coverage import Design, coverage, study
from xrayprep_detector.qualification.pod import confidence_band, probability_of_detection
from xrayprep_detector.qualification.rates import error_rate, found_rate, more_without_error
from xrayprep_detector.qualification.trials import Trial


def independent(sizes, hits):
    rows = enumerate(zip(sizes, hits, strict=True))
    return [Trial(f"p{at}", "", float(size), bool(hit)) for at, (size, hit) in rows]


def drawn(count=150, seed=0):
    return study(Design(count), np.random.default_rng(seed))


def by_statsmodels(x, hits):
    """Return the coefficients and x90/95, by a GLM with an offset for the pinned curve."""
    full = sm.GLM(hits, sm.add_constant(x), sm.families.Binomial()).fit()

    def excess(t):
        offset = np.full(len(x), math.log(9))
        pinned = sm.GLM(hits, x - t, sm.families.Binomial(), offset=offset).fit()
        return 2 * (full.llf - pinned.llf) - 3.8415

    x90 = (math.log(9) - full.params[0]) / full.params[1]
    return full.params, brentq(excess, x90, x.max())


@pytest.mark.parametrize("factor", [1, 1e-6, 1e4])
@pytest.mark.parametrize("axis", ["linear", "log"])
def test_the_fit_and_the_bound_are_those_of_statsmodels(axis, factor):
    sizes, hits = np.array([(each.size, each.hit) for each in drawn()]).T
    there, back = (np.log, np.exp) if axis == "log" else (np.asarray, np.asarray)
    (intercept, slope), bound = by_statsmodels(there(sizes), hits)
    pod = probability_of_detection(independent(sizes * factor, hits), axis=axis)
    expected = back([-intercept / slope, (math.log(9) - intercept) / slope, bound]) * factor
    assert (pod.a50, pod.a90, pod.a90_95) == pytest.approx(expected, rel=1e-5)
    assert pod.curve.at(np.array([pod.a50, pod.a90])) == pytest.approx([0.5, 0.9])


@pytest.mark.parametrize(
    ("truth", "flaws", "axis"),
    [("linear", 2000, "linear"), ("log", 2000, "log"), ("linear", 100, "log")],
)
def test_the_axis_is_linear_only_on_strong_evidence(truth, flaws, axis):
    trials = study(Design(flaws, truth=truth), np.random.default_rng(1))
    assert probability_of_detection(trials).curve.axis == axis


def test_the_band_passes_through_a90_95_and_lies_under_the_curve():
    pod = probability_of_detection(trials := drawn())
    band = confidence_band(trials, pod.curve)
    assert [size for size, share in band if share == 0.9] == pytest.approx([pod.a90_95])
    assert all(pod.curve.at(np.array(size)) > share for size, share in band)


def test_repeating_every_view_adds_no_evidence():
    once, repeated = probability_of_detection(drawn()), probability_of_detection(drawn() * 5)
    assert (repeated.flaws, repeated.a90) == (150, pytest.approx(once.a90))
    assert repeated.curve.a90_95_independent < 0.9 * once.a90_95
    assert repeated.a90_95 == pytest.approx(once.a90_95, rel=0.05)
    assert found_rate(drawn() * 5).bound <= found_rate(drawn()).bound


def test_the_order_of_the_trials_changes_nothing():
    trials = study(Design(30, 3, 2, 0.5), np.random.default_rng(0))
    assert probability_of_detection(trials) == probability_of_detection(trials[::-1])


@pytest.mark.parametrize("design", [Design(100), Design(100, 1, 4, 0.9)], ids=["one view", "four"])
def test_the_bounds_cover(design):
    """The benchmark runs thousands of studies. These few can only show a clear shortfall."""
    studies = 200
    held = coverage(design, studies, resamples=99)
    assert held.answered > 0.9
    for share in (held.a90_95, held.found):
        assert binomtest(round(share * studies), studies, 0.95, "less").pvalue > 0.05
    assert design.views == 1 or held.if_independent < 0.88


SIZES = np.geomspace(1, 10, 80)
LUCK = np.random.default_rng(0).random(80)


@pytest.mark.parametrize(
    ("trials", "said"),
    [
        ([], "add at least 60 more"),
        (drawn(59), "add at least 1 more"),
        (drawn(20) * 5, "add at least 40 more"),
        (study(Design(6, 20), np.random.default_rng(0)), "add at least 4 more with flaws"),
        (independent(SIZES, SIZES > 0), "add flaws under 1 mm"),
        (independent(SIZES, SIZES < 0), "add flaws over 10 mm"),
        (independent(SIZES, SIZES > 3), "add flaws near 2.98"),
        (independent([1] * 30 + [2] * 30 + [3] * 30, [0] * 45 + [1] * 45), "near 2 mm"),
        (independent(SIZES, SIZES < 3), "not found clearly more often"),
        (independent(SIZES, expit(3 - SIZES) > LUCK), "not found clearly more often"),
        (independent(SIZES, LUCK < 0.7), "not found clearly more often"),
        (independent([2] * 80, LUCK < 0.7), "not found clearly more often"),
        (independent(SIZES, expit((SIZES - 7) / 2) > LUCK), "largest flaw, of 10 mm, is not found"),
        (independent(SIZES, expit(2 * np.log(SIZES / 2)) > LUCK), "more flaws of these sizes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_too_little_evidence_gives_no_number_and_says_what_is_needed(trials, said):
    pod = probability_of_detection(trials, "mm")
    assert (pod.a50, pod.a90, pod.a90_95, pod.curve) == (None,) * 4
    assert said in " ".join(pod.needed)


def test_a_curve_that_levels_off_under_90_percent_gives_no_number():
    rng, sizes = np.random.default_rng(0), np.geomspace(0.1, 10, 1500)
    pod = probability_of_detection(independent(sizes, rng.random(1500) < 0.82 * (sizes > 1)))
    assert pod.a90_95 is None and "does not fit" in pod.needed[0]


@pytest.mark.parametrize(("hits", "total"), [(0, 5), (3, 10), (29, 29), (45, 46), (700, 1000)])
def test_rates_have_the_exact_one_sided_bounds(hits, total):
    found = found_rate(independent([1] * total, np.arange(total) < hits))
    assert found.bound == pytest.approx(
        binomtest(hits, total, alternative="greater").proportion_ci().low
    )
    wrong = error_rate(hits, total)
    assert wrong.bound == pytest.approx(
        binomtest(hits, total, alternative="less").proportion_ci().high
    )


def test_the_flaws_that_a_rate_takes():
    assert more_without_error(0, 0, 0.9) == 29
    assert 1 + more_without_error(0, 1, 0.9) == 46
    assert more_without_error(0, 0, 0.99) == 299
    assert more_without_error(29, 29, 0.9) == 0


def test_many_views_of_few_flaws_without_a_miss_show_little():
    rate = found_rate(independent([1] * 5, [True] * 5) * 20)
    assert (rate.total, rate.independent, rate.bound) == (100, 5, pytest.approx(0.05 ** (1 / 5)))
