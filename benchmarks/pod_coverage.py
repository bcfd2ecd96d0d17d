"""How often the bounds of `qualify` hold, in seeded studies whose true curve is known.

    python benchmarks/pod_coverage.py --studies 2000

A bound holds if a90/95 is at or above the true a90, or the bound on found defects at or below
their true rate. Coverage is counted among the studies that gave a number.
"""

import argparse
import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from xrayprep_detector.qualification.pod import RESAMPLES, probability_of_detection
from xrayprep_detector.qualification.rates import found_rate
from xrayprep_detector.qualification.trials import Trial

A50, A90 = 1.2, 2.5
SMALLEST, LARGEST = 0.3, 8.0


class Design(NamedTuple):
    """A study. The shares are those of the chance in a trial that its flaw and its part fix."""

    parts: int
    flaws_per_part: int = 1
    views: int = 1
    flaw_share: float = 0.0
    part_share: float = 0.0
    truth: str = "log"


DESIGNS = {
    "60 flaws": Design(60),
    "60 flaws, linear truth": Design(60, truth="linear"),
    "120 flaws": Design(120),
    "200 flaws": Design(200),
    "200 flaws, linear truth": Design(200, truth="linear"),
    "60 flaws, 4 views that mostly agree": Design(60, 1, 4, 0.8),
    "60 flaws, 4 views that always agree": Design(60, 1, 4, 1.0),
    "120 flaws, 4 views, linear truth": Design(120, 1, 4, 0.8, truth="linear"),
    "30 parts that differ, 3 flaws each, 3 views": Design(30, 3, 3, 0.5, 0.3),
    "10 parts that differ, 8 flaws each, 3 views": Design(10, 8, 3, 0.5, 0.3),
}


def true_logit(sizes, truth):
    scale = np.log if truth == "log" else np.asarray
    return math.log(9) * (scale(sizes) - scale(A50)) / (scale(A90) - scale(A50))


def study(design, rng):
    """Return trials that are correlated through a Gaussian copula, which keeps the true curve."""
    shape = design.parts, design.flaws_per_part, design.views
    sizes = np.exp(rng.uniform(math.log(SMALLEST), math.log(LARGEST), (*shape[:2], 1)))
    luck = (
        math.sqrt(design.part_share) * rng.standard_normal((shape[0], 1, 1))
        + math.sqrt(design.flaw_share) * rng.standard_normal(sizes.shape)
        + math.sqrt(1 - design.part_share - design.flaw_share) * rng.standard_normal(shape)
    )
    hits = ndtr(luck) < expit(true_logit(sizes, design.truth))
    return [
        Trial(str(part), str(flaw), float(sizes[part, flaw, 0]), bool(hit))
        for (part, flaw, _), hit in np.ndenumerate(hits)
    ]


class Coverage(NamedTuple):
    """Shares of the studies: with a number, and in which each bound held."""

    answered: float
    a90_95: float
    if_independent: float
    found: float


def coverage(design, studies, seed=0, resamples=RESAMPLES):
    rng, bounds, found = np.random.default_rng(seed), [], []
    true_rate = expit(true_logit(np.geomspace(SMALLEST, LARGEST, 10**5), design.truth)).mean()
    for number in range(studies):
        trials = study(design, rng)
        pod = probability_of_detection(trials, seed=number, resamples=resamples)
        found.append(found_rate(trials).bound <= true_rate)
        if pod.curve:
            bounds.append((pod.a90_95, pod.curve.a90_95_independent))
    held = np.mean(np.array(bounds) >= A90, axis=0).tolist()
    return Coverage(len(bounds) / studies, *held, float(np.mean(found)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--resamples", type=int, default=RESAMPLES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Study | Gave a number | a90/95 held | If taken as independent | Found rate's held |")
    print("|---|--:|--:|--:|--:|")
    for name, design in DESIGNS.items():
        shares = coverage(design, arguments.studies, arguments.seed, arguments.resamples)
        print(f"| {name} | {' | '.join(f'{each:.1%}' for each in shares)} |", flush=True)


if __name__ == "__main__":
    main()
