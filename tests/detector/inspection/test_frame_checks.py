"""Checks of single frames that need no trained model: shear, movement, and what is burnt out."""

import cv2
import msgspec
import numpy as np

from xrayprep.simulation import simulate_wheel
from xrayprep_detector.checkpoints.appearance import Reference, measure
from xrayprep_detector.inspection.spoilt import misread


def is_sheared(frame):
    return "sheared" in (misread(frame) or "")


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


def test_a_stuck_row_is_told_from_padding_enlargement_and_bare_beam():
    frame, rows = wheel(0), np.arange(192)[:, None]
    band = (rows >= 90) & (rows < 96)
    assert "partly written" in misread(np.where(band, frame[90], frame))
    good = np.pad(frame, 9, "edge"), frame.repeat(4, 0), np.where(band, 65535, frame)
    assert not any(map(misread, good))


def test_a_part_that_moved_is_known_though_the_noise_is_sharp():
    reference, rng = (
        Reference.of([measure(wheel(seed)) for seed in range(60)]),
        np.random.default_rng(0),
    )
    for seed, path in enumerate([np.eye(9), np.eye(9)[::-1], np.ones((1, 11)), np.ones((11, 1))]):
        frame = wheel(100 + seed).astype(np.float32)
        smeared = cv2.filter2D(frame, -1, path / path.sum())
        assert reference.fits(measure(frame))
        assert "crisp low" in reference.outside(measure(rng.normal(smeared, np.sqrt(smeared))))


def test_a_reference_from_before_a_measure_was_added_doubts_nothing_by_it():
    rows = msgspec.to_builtins(Reference.of([measure(wheel(seed, 0)) for seed in range(5)]))
    rows["frames"] = [[*measures, flaws[:-1]] for *measures, flaws in rows["frames"]]
    assert msgspec.convert(rows, Reference).fits(measure(wheel(9, 0)))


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
