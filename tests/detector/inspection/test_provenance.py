"""A pre-label keeps what a manifest says of its image."""

import pytest

import xrayprep
from detector.spots import spotted, spotter
from xrayprep_detector import detect


@pytest.mark.parametrize("given", [list, iter])
def test_a_simulated_image_stays_so_whether_listed_or_streamed(tmp_path, given):
    made = xrayprep.simulate(tmp_path / "raw", count=2, size=64).dataset
    paths = [*(each.path for each in made), spotted(tmp_path / "raw/real.png")]
    list(detect(given(paths), spotter(), tmp_path / "out", to="labelme"))
    simulated = {s.path.name: "simulated" in s.provenance for s in xrayprep.load(tmp_path / "out")}
    assert simulated == {path.name: path.name != "real.png" for path in paths}
