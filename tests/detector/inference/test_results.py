import io
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import xrayprep
from detector.spots import CRACK, PORE, SIZE, spot_pixels, spotted, spotter
from xrayprep.drawing import class_colour
from xrayprep_detector import Limits, Scale, detect, evaluate
from xrayprep_detector.checkpoints.card import TrainingInfo


def outlined(result, index):
    """Return the centre, in the image's pixels, of what a picture shows in a class's colour."""
    picture = np.asarray(Image.open(io.BytesIO(result._repr_png_())), int)
    ys, xs = np.nonzero(abs(picture - class_colour(index)).max(2) < 40)
    return np.array([xs.mean(), ys.mean()]) * SIZE[0] / picture.shape[1] if len(xs) else None


def test_detections_show_themselves_on_their_image(tmp_path):
    path, detector = spotted(tmp_path / "a.png", CRACK), spotter()
    [outcome] = detect(path, detector)
    for result in (detector.detect(path), detector.detect(spot_pixels(CRACK)), outcome):
        assert outlined(result, 1) == pytest.approx((43, 25), abs=15)
        assert outlined(result, 0) is None
        assert pickle.loads(pickle.dumps(result))._repr_png_() == result._repr_png_()


def test_a_result_does_not_hold_on_to_its_frame():
    frame = spot_pixels(PORE)
    result, alive = spotter().detect(frame), weakref.ref(frame)
    before = result._repr_png_()
    frame[:] = 0
    del frame
    assert alive() is None and result._repr_png_() == before


def test_reprs_are_short(tmp_path):
    many = [("pore", (x, y, 3, 3), 0.9) for x in range(2, 90, 9) for y in (10, 30)]
    path, detector = spotted(tmp_path / "a.png", *many, labels=many), spotter()
    (tmp_path / "b.png").write_bytes(b"")
    good, bad = detect(tmp_path, detector, limits=Limits())
    assert repr(good) == "<Outcome 'a.png': 20 detections, reject>"
    assert "empty" in repr(bad) and bad._repr_png_() is None
    assert repr(detector.detect(path)).endswith("... 15 more]")
    assert max(len(repr(detector)), len(repr(evaluate(path, detector)))) < 100
    assert len(repr(TrainingInfo(images=tuple(map(str, range(9999)))))) < 200


def test_a_sample_gives_what_its_file_does(tmp_path):
    path, detector = spotted(tmp_path / "a.png", CRACK, PORE), spotter()
    found = detector.detect(xrayprep.load(tmp_path)[0])
    assert len(found) == 2 and found == detector.detect(path)


def test_pandas_takes_detections_as_it_takes_their_csv_table(tmp_path):
    path = spotted(tmp_path / "a.png", CRACK, PORE)
    [outcome] = detect(path, spotter(), tmp_path / "out", to="csv", scale=Scale(0.5))
    table = pd.DataFrame(outcome.detections.rows())
    assert table.shape == (2, 15)
    assert table.equals(pd.read_csv(tmp_path / "out/detections.csv")[table.columns])
