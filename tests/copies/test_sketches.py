import cv2
import numpy as np
import pytest

from helpers import texture
from xrayprep.copies import Sketches, sketch

SIZE = (200, 150)


def casting(seed, pattern=0):
    """One scene, with a detector's fixed pattern of this strength and noise of its own."""
    scene = cv2.GaussianBlur(texture(0, *SIZE, np.uint8).astype(np.float32), (0, 0), 4)
    cv2.circle(scene, (100, 75), 50, 30, 9)
    fixed, own = (np.random.default_rng(each).normal(0, 5, scene.shape) for each in (999, seed))
    return (scene + pattern * fixed + own).clip(0, 255).astype(np.uint8)


def jpeg(pixels, quality=85):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


EDITS = {
    "jpeg": jpeg,
    # Shrinking weakens the noise, so that a lower quality would erase it.
    "smaller": lambda pixels: jpeg(
        cv2.resize(pixels, (140, 105), interpolation=cv2.INTER_AREA), 95
    ),
    "stretched": lambda pixels: jpeg(cv2.resize(pixels, (640, 640))),
    "flipped": lambda pixels: jpeg(pixels[::-1].copy()),
    "turned": np.rot90,
    "inverted": lambda pixels: 255 - pixels,
    "toned": lambda pixels: (pixels / 255) ** 0.5 * 1e-9,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("count", [1, 12])
def test_a_copy_is_known_and_another_casting_is_not(edit, count):
    known = Sketches(sketch(casting(seed)) for seed in range(count))
    assert sketch(edit(casting(0))) in known
    assert not any(sketch(edit(casting(seed))) in known for seed in range(20, 24))


@pytest.mark.parametrize("pattern", [0.5, 1, 3])
def test_a_fixed_pattern_makes_no_frame_known(pattern):
    known = Sketches(sketch(casting(seed, pattern)) for seed in range(12))
    assert not any(sketch(casting(seed, pattern)) in known for seed in range(20, 30))


def test_a_picture_that_is_there_twice_is_known():
    pictures = [jpeg(casting(0)), *map(casting, range(6))]
    assert sketch(EDITS["smaller"](casting(0))) in Sketches(map(sketch, pictures))


def test_plain_pictures_are_never_known():
    ramp = np.outer(np.arange(100.0), np.arange(120))
    plain = [np.zeros((1, 1), np.uint8), np.full((300, 9), np.nan), np.ones((90, 90)), ramp]
    known = Sketches(map(sketch, plain))
    assert not any(sketch(pixels) in known for pixels in plain)


def test_sketches_of_another_method_are_passed_over():
    own = sketch(casting(0))
    assert own not in Sketches([])
    assert own in Sketches([b"later", own])
