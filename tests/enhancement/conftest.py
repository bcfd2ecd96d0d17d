import cv2
import numpy as np
import pytest

from xrayprep.simulation import simulate_wheel


@pytest.fixture(scope="session")
def wheel():
    pixels = simulate_wheel((411, 333), rng=7).pixels
    pixels.flags.writeable = False
    return pixels


@pytest.fixture
def brightness():
    """A smooth scene from 0.1 to 0.9 with an edge, in float32."""
    y, x = np.mgrid[:97, :131]
    scene = 0.1 + 0.5 * x / 130 + 0.3 * (y > 50)
    return cv2.GaussianBlur(scene, (0, 0), 1).astype(np.float32)
