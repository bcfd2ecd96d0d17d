"""Checks of single frames that need no trained model: shear, and what is burnt out."""

import numpy as np

from xrayprep.simulation import simulate_wheel
from xrayprep_detector.checkpoints.appearance import Reference, measure
from xrayprep_detector.inspection.spoilt import is_sheared


def wheel(seed, design=None):
    return simulate_wheel((256, 192), rng=seed, defects=0, design=design).pixels


def test_a_wrong_row_length_shears_a_frame():
    frames = [wheel(seed) for seed in range(10)]
    assert not any(map(is_sheared, frames))
    sheared = [np.resize(each, (192, 256 + more)) for each in frames for more in (-1, 1, 2)]
    assert sum(map(is_sheared, sheared)) >= 28


def test_a_picture_may_be_the_same_at_both_edges():
    frame = wheel(0)
    scenes = np.hstack([frame, frame[:, ::-1]]), np.tile(frame[:, :1], 256), np.pad(frame, 4)
    rng = np.random.default_rng(0)
    assert not any(is_sheared(rng.normal(each, 50)) for each in scenes)
    assert not any(map(is_sheared, [*scenes, np.zeros((3, 5))]))


def test_a_view_may_burn_out_only_as_much_as_its_like_did():
    def exposed(frame, share):
        return np.minimum(frame / np.quantile(frame, 1 - share) * 60000, 60000)

    first, other = wheel(0, 0), np.tile(wheel(1, 1), 2)
    rng = np.random.default_rng(0)
    views = ((first, 0.02), (other, 0.4))
    frames = [exposed(rng.normal(view, 100), share) for view, share in views for _ in range(20)]
    reference = Reference.of([measure(each) for each in frames])
    judged = (reference.outside(measure(exposed(first, share))) for share in (0.02, 0.12))
    assert ["burnt high" in each for each in judged] == [False, True]
