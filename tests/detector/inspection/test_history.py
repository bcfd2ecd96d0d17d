"""Drift is reported before it changes verdicts, and what is left from earlier frames is known."""

import functools

import numpy as np
import pytest
from msgspec.structs import replace

from detector.spots import lines, spotter
from helpers import save
from xrayprep.images import encode_image
from xrayprep.simulation import simulate_wheel
from xrayprep_detector import Detector, Limits, Parts, Upload, detect, open_station
from xrayprep_detector.checkpoints.appearance import Reference, measure
from xrayprep_detector.checkpoints.card import TrainingInfo
from xrayprep_detector.inspection.history import RecentFrames, RecentGrain
from xrayprep_detector.inspection.record import read_record

SIZE = 96, 64
ROWS = np.arange(64)[:, None]


@functools.cache
def wheel(seed):
    """One design in its fixture, so that frames differ only in noise and texture."""
    return simulate_wheel(SIZE, rng=seed, defects=0, design=0).pixels


@pytest.fixture(scope="module")
def model():
    reference = Reference.of([measure(wheel(seed)) for seed in range(100, 130)])
    plain = spotter()
    card = replace(plain.card, training=TrainingInfo(raw_frames=reference), threshold=1)
    plain.engine.run = lambda _, run=plain.engine.run: run(np.ones((1, 1, 64, 96)))
    return Detector(card, plain.engine)


def test_a_fading_tube_is_reported_before_any_frame_is_undecided(model, cli, tmp_path, monkeypatch):
    doses = [1] * 25 + [0.995**n for n in range(80)] + [1] * 25
    for number, dose in enumerate(doses):
        save(tmp_path / f"in/{number:03}.tif", (wheel(number % 20) * dose).astype(np.uint16))
    monkeypatch.setattr(Detector, "load", lambda *_, **__: model)
    flags = "--weights", "model", "--fail-on-defect", "-o", tmp_path / "out", "--to", "record"
    result = cli("detect", tmp_path / "in", *flags)
    answers = lines(result)
    reported = next(at for at, line in enumerate(answers) if "drift" in line)
    doubted = next(at for at, line in enumerate(answers) if line["verdict"] != "pass")
    assert 25 < reported < doubted - 10 and "drift" not in answers[-1]
    darker = round(100 * (1 - np.mean(doses[reported - 19 : reported + 1])))
    assert answers[reported]["drift"] == [
        f"the latest frames are {darker}% darker than the training frames"
    ]
    assert result.err.count("darker than") == result.err.count("frames again") == 1
    recorded = [list(each.drift) for each in read_record(tmp_path / "out")]
    assert recorded == [line.get("drift", []) for line in answers]


def test_a_frame_that_keeps_rows_of_the_last_is_undecided(model, tmp_path):
    half_old = np.where(ROWS < 30, wheel(1), wheel(0))
    frames = [half_old, *map(wheel, range(2, 6)), wheel(6), wheel(0), half_old, wheel(1)]
    paths = [save(tmp_path / f"{number}.tif", each) for number, each in enumerate(frames)]
    verdicts = [each.verdict for each in detect(paths, model, limits=Limits())]
    # By itself it shows no seam.
    assert [each.result for each in verdicts] == [*["pass"] * 7, "undecided", "pass"]
    assert "from another frame" in verdicts[7].reasons[0]


def test_a_caption_or_a_drawn_defect_is_no_leftover():
    caption = np.random.default_rng(0).choice([0, 65535], (64, 96), p=[0.8, 0.2])
    drawn, recent = wheel(0).copy(), RecentFrames()
    drawn[20:40, 30:60] += 99
    recent.add(wheel(0))
    recent.add(np.where(ROWS < 12, caption, wheel(1)))
    assert not recent.is_partly_old(np.where(ROWS < 12, caption, wheel(2)))
    assert not recent.is_partly_old(drawn)


def large(seed, design=0):
    return simulate_wheel(192, rng=seed, defects=0, design=design).pixels


@pytest.mark.parametrize("designs", [[0] * 7, range(7)], ids=["one fixture", "any part"])
def test_a_detector_that_begins_to_lag_passes_no_further_frame(designs):
    frames = [large(seed, design) for seed, design in enumerate(designs)]
    for at in range(3, 7):
        frames[at] = (0.7 * frames[at] + 0.3 * frames[at - 1]).astype(np.uint16)
    # The last one is sent again.
    sent = [Upload(f"{at}.tif", encode_image(frames[at], ".tif")) for at in [*range(7), 6]]
    with open_station(spotter(), threshold=1) as station:
        verdicts = [station.inspect_part([each]).verdict for each in sent]
    assert [each.result for each in verdicts] == ["pass"] * 3 + ["undecided"] * 5
    assert all("ghost" in each.reasons[0] for each in verdicts[3:])


@pytest.mark.parametrize("detectors", [1, 2, 3, 4])
def test_the_fixed_pattern_of_detectors_that_take_turns_is_no_ghost(detectors):
    rng, recent = np.random.default_rng(0), RecentGrain()
    patterns = rng.normal(1000, 10, (detectors, 192, 192))
    frames = (rng.normal(patterns[at % detectors], 10) for at in range(14))
    assert not any(map(recent.add, frames))


def test_a_darker_copy_is_no_ghost():
    frames = *map(large, range(3)), large(2) * 0.7
    assert not any(map(RecentGrain().add, frames))


def test_a_time_stamp_does_not_hide_a_frozen_camera(model, tmp_path):
    stamped = [wheel(0).copy() for _ in range(3)]
    stamped[1][2:5, 10:13] += 2000
    stamped[2][-4:-1, 20:23] += 2000
    paths = [save(tmp_path / f"{at}.tif", each) for at, each in enumerate(stamped)]
    verdicts = [each.verdict for each in detect(paths, model, limits=Limits())]
    assert [frozen(each) for each in verdicts] == [False, True, True]


def frozen(verdict):
    return verdict.result == "undecided" and "frozen" in verdict.reasons[0]


@pytest.mark.parametrize("given_as", [list, iter])
def test_a_frozen_camera_passes_no_further_part(model, tmp_path, given_as):
    seeds = 0, 1, 1, 1, 2
    paths = [save(tmp_path / f"in/{at}.tif", wheel(seed)) for at, seed in enumerate(seeds)]
    outcomes = list(detect(given_as(paths), model, tmp_path / "out", limits=Limits()))
    assert [frozen(each.verdict) for each in outcomes] == [False, False, True, True, False]
    assert outcomes[3].verdict.reasons[0].endswith("1.tif")
    recorded = [each.verdict for each in read_record(tmp_path / "out")]
    assert recorded == ["pass", "pass", "undecided", "undecided", "pass"]


def test_one_frozen_camera_of_two_holds_back_each_part(model, tmp_path):
    for part in range(12):
        save(tmp_path / f"{part:02}_front.tif", wheel(part))
        save(tmp_path / f"{part:02}_side.tif", wheel(19))
    first, *others = list(detect(tmp_path, model, parts=Parts("(.+)_", 2)))[2::3]
    assert first.verdict.result == "pass" and all(frozen(each.verdict) for each in others)


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ([("a", 0), ("b", 1), ("a", 0)], False),
        ([("a", 0), ("b", 0), ("a", 0)], False),
        ([("a", 0), ("b", 0)], True),
        ([("a", 0), ("a", 1)], False),
        ([("a", 0), *[("a", 1)] * 12], True),
        ([("a", 0), *((f"b{seed}", seed) for seed in range(1, 9)), ("c", 0)], False),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
def test_a_picture_may_come_again_only_for_its_own_part(
    model, tmp_path, monkeypatch, sent, expected, restarts
):
    monkeypatch.setattr("xrayprep_detector.inspection.record._LATEST", 10)
    uploads = [Upload(name, encode_image(wheel(seed), ".tif")) for name, seed in sent]
    for batch in (uploads[:-1], uploads[-1:]) if restarts else (uploads,):
        with open_station(model, tmp_path, to="record") as station:
            verdicts = [station.inspect_part([each]).verdict for each in batch]
    assert frozen(verdicts[-1]) == expected and (expected or verdicts[-1].result == "pass")
