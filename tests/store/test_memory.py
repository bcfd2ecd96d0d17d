import gc
import tracemalloc

import pytest

import xrayprep
from helpers import labelled

SIDE = 500


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
@pytest.mark.parametrize("job", ["enhance", "augment", "split"])
def test_no_pixels_wait_for_the_garbage_collector(tmp_path, job, suffix):
    """A reference cycle would hold each file until a collection, however many come before one."""
    for number in range(12):
        labelled(tmp_path / f"in/{number}{suffix}", number, size=(SIDE, SIDE))
    getattr(xrayprep, job)(tmp_path / "in", tmp_path / "warm")
    gc.disable()
    tracemalloc.start()
    try:
        getattr(xrayprep, job)(tmp_path / "in", tmp_path / "out")
        held = sum(
            trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > 50_000
        )
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < SIDE**2
