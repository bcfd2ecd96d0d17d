from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from xrayprep.simulation import VIEWS, simulate_wheel


def fingerprint(seed):
    wheel = simulate_wheel((1600, 900), rng=seed)
    return wheel.pixels.tobytes(), [(d.label, d.outline.tobytes()) for d in wheel.defects]


@pytest.mark.parametrize(
    ("size", "shape"), [(32, (32, 32)), ((45, 33), (33, 45)), ((32, 5001), (5001, 32))]
)
def test_arrays_have_the_size_asked_for(size, shape):
    wheel = simulate_wheel(size, rng=0)
    assert wheel.pixels.shape == wheel.sound_pixels.shape == wheel.thickness.shape == shape
    assert wheel.pixels.dtype == wheel.sound_pixels.dtype == np.uint16
    assert wheel.thickness.dtype == np.float32
    assert wheel.pixels.flags.c_contiguous


def test_same_seed_gives_same_bytes_at_any_thread_count():
    before = cv2.getNumThreads()
    try:
        cv2.setNumThreads(1)
        serial = [fingerprint(seed) for seed in range(3)]
        cv2.setNumThreads(5)
        assert fingerprint(0) == serial[0]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(fingerprint, range(3))) == serial
    finally:
        cv2.setNumThreads(before)
    assert serial[0] != serial[1]


def test_a_generator_starts_as_its_seed_does_and_moves_on():
    rng = np.random.default_rng(7)
    first, second = simulate_wheel(64, rng=rng), simulate_wheel(64, rng=rng)
    assert np.array_equal(first.pixels, simulate_wheel(64, rng=7).pixels)
    assert not np.array_equal(first.pixels, second.pixels)


def test_all_views_are_drawn():
    assert {simulate_wheel(32, rng=seed, defects=0).view for seed in range(20)} == set(VIEWS)


def test_castings_of_one_design_differ_only_slightly():
    a, b = (simulate_wheel(256, rng=seed, design=3) for seed in (0, 1))
    other = simulate_wheel(256, rng=0, design=4, view=a.view)
    assert (a.view, a.exposure) == (b.view, b.exposure)
    assert 0 < np.abs(a.thickness - b.thickness).max() < 1.5
    assert np.abs(a.thickness - other.thickness).max() > 10
    assert (a.pixels != b.pixels).mean() > 0.9
    assert np.corrcoef(a.pixels.ravel(), b.pixels.ravel())[0, 1] > 0.999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 31}, "at least 32"),
        ({"size": (64, 0)}, "at least 32"),
        ({"size": 100_000}, "at most"),
        ({"size": 64.5}, "whole number"),
        ({"size": (64, 64, 3)}, "whole number"),
        ({"rng": -1}, "seed"),
        ({"view": "tyre"}, "hub, spoke, rim"),
        ({"defects": -1}, "defects"),
        ({"design": -1}, "design"),
        ({"kinds": ["dent"]}, "kinds"),
        ({"kinds": "pore"}, "kinds"),
        ({"kinds": []}, "kinds"),
        ({"defect_size": (8, 4)}, "defect_size"),
        ({"defect_size": (1, 4)}, "defect_size"),
        ({"defect_size": (4, 1e9)}, "defect_size"),
        ({"contrast_to_noise": (4, float("nan"))}, "contrast_to_noise"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        simulate_wheel(**{"size": 64, "rng": 0, **arguments})
