import dataclasses

import numpy as np

from detector.spots import PORE, SIZE, spotted, spotter
from detector.stations import post, serving, tiff
from helpers import save
from xrayprep import ReadOptions
from xrayprep_detector import Parts, Scale, detect, open_station, read_record


def test_the_record_names_the_options_and_each_images_calibration(tmp_path):
    spotted(image := tmp_path / "in/a.tif", PORE)
    dark = save(tmp_path / "dark.tif", np.zeros(SIZE[::-1], np.uint8))
    model, read = dataclasses.replace(spotter(limit=7), flips=True), ReadOptions(dark=dark)
    with open_station(model, tmp_path / "out", scale=Scale((0.1, 0.2)), read=read) as station:
        station.inspect_part([image])
        save(dark, np.ones(SIZE[::-1], np.uint8))
        station.inspect_part([image])
    first, part, second, _ = read_record(tmp_path / "out")
    assert part.settings == first.settings == station.settings
    assert first.options == {
        "engine": "spots",
        "flips": True,
        "max-detections": 7,
        "dark": str(dark),
        "pixel-size": [0.1, 0.2],
    }
    assert first.calibration != second.calibration == read.header(image).correction.digest


def test_a_part_whose_views_were_judged_with_other_options_is_undecided(tmp_path):
    spotted(front := tmp_path / "in/W1_front.tif")
    spotted(side := tmp_path / "in/W1_side.tif", ("pore", (10, 20, 8, 4), 0.1))
    options = {"output": tmp_path / "out", "parts": Parts(r"(W\d)_", views=2)}
    stopped = detect(iter([front]), spotter(), **options)
    next(stopped)
    stopped.close()
    *_, part = detect(iter([side]), dataclasses.replace(spotter(), flips=True), **options)
    assert part.verdict.result == "undecided" and "options" in part.verdict.reasons[0]


def test_a_server_shows_its_options_and_writes_no_picture_under_a_device_name(tmp_path):
    with serving(tmp_path, to="pictures") as client:
        assert client.get("/health").json()["options"]["flips"] is False
        [image] = post(client, ("COM1.tif", tiff(PORE))).json()["images"]
    assert image["path"] == "COM1.tif" and (tmp_path / "_COM1.png").is_file()
