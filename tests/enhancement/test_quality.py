"""The recipes must show pores and never erase one, by the measure of the quality benchmark."""

import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from xrayprep.enhancement import RECIPES, enhance_image

quality = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "enhance_quality.py"))
)


def score(name, scenes, *, jpeg=True):
    method = partial(enhance_image, recipe=RECIPES[name])
    return quality.measure(quality.through_jpeg(method) if jpeg else method, scenes)


@pytest.fixture(scope="module", params=["wheels", "wedges"])
def scenes(request):
    return list(getattr(quality, request.param)(size=1024, count=3, seed=31))


@pytest.mark.parametrize("jpeg", [False, True])
def test_default_recipe(scenes, jpeg):
    gain, cnr = score("default", scenes, jpeg=jpeg)
    assert np.median(gain) >= 2.5
    assert gain.min() >= 1.2
    assert np.median(cnr) >= 0.9


@pytest.mark.parametrize("jpeg", [False, True])
def test_strong_recipe(scenes, jpeg):
    gain, _ = score("strong", scenes, jpeg=jpeg)
    assert np.median(gain) >= 5
    assert gain.min() >= 1


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("sign", [1, -1], ids=["pores", "inclusions"])
def test_defects_beside_a_wall_at_either_end_of_the_range_are_not_weakened(name, sign):
    mean = cv2.GaussianBlur(np.tile(np.repeat([3000.0, 30_000.0], 200), (400, 1)), (0, 0), 1)
    noise = np.sqrt(mean)
    sound = quality.to_uint16(np.random.default_rng(0).normal(mean, noise))
    places = zip([186, 213, 180, 220, 170, 230, 60, 340], range(25, 400, 50), strict=True)
    spots = [(x, y, 4, sign * 0.04 * mean[y, x]) for x, y in places]
    assert score(name, [quality.plant(sound, noise, spots)]).gain.min() >= 1


def test_the_measure_gives_a_plain_stretch_no_gain(scenes):
    scale = 255 / float(np.ptp(scenes[0].pixels))
    gain, cnr = quality.measure(lambda image: image * scale, scenes[:1])
    np.testing.assert_allclose([gain, cnr], 1, atol=0.01)
