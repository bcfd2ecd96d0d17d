"""A part gets one verdict, and passes only if each of its views came and passed."""

import csv
import queue
import time

import numpy as np
import pytest

from detector import spots
from detector.spots import PORE, lines, spot_pixels, spotter
from helpers import save
from xrayprep_detector import detect
from xrayprep_detector.inspection.outcome import PartOutcome
from xrayprep_detector.inspection.parts import Parts
from xrayprep_detector.inspection.record import read_parts

spot = spots.spot

BY_NAME = r"(.+)-"


def view(folder, name, *found, like=None):
    """Save a picture that differs with its name, unless it is to be `like` another."""
    pixels = spot_pixels(*found)
    pixels[1, :8] = np.frombuffer((like or name).encode().ljust(8)[:8], np.uint8) % 50 + 205
    return save(folder / f"{name}.png", pixels)


def verdicts(answers):
    parts = (each for each in answers if isinstance(each, PartOutcome))
    return [(each.name, each.verdict.result) for each in parts]


@pytest.mark.parametrize("source", ["in", "-"])
def test_only_a_part_s_line_has_a_verdict(spot, tmp_path, source):
    folder = tmp_path / "in"
    paths = [view(folder, name) for name in ("a-1", "b-1", "a-2", "c-1", "d-1", "stray")]
    paths += [view(folder, "b-2", PORE), view(folder, "d-2", like="d-1"), view(folder, "e-1", PORE)]
    flags = "--group-by", BY_NAME, "--views", 2, "-o", "out", "--to", "csv", "--images", "in"
    result = spot("detect", source, *flags, stdin="\n".join(map(str, paths)))
    judged = [line for line in lines(result) if "verdict" in line]
    expected = {"a": "pass", "b": "reject"} | dict.fromkeys([*"cde", "stray.png"], "undecided")
    assert {line["part"]: line["verdict"] for line in judged} == expected and len(judged) == 6
    reasons = {line["part"]: " ".join(line["reasons"]) for line in judged}
    assert "1 of 2" in reasons["c"] and "d-2.png is the same picture as d-1.png" in reasons["d"]
    assert "e-1.png: pore" in reasons["e"] and "--group-by" in reasons["stray.png"]
    assert result.code == 2 and "6 parts: 1 passed, 1 rejected, 4 undecided" in result.err
    assert {each.name: each.verdict for each in read_parts("out")} == expected
    with open("out/detections.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["verdict"]]
    assert {row["part"]: row["verdict"] for row in rows} == expected


def test_the_diconde_component_names_the_part(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    for number, part in enumerate(("w1", "w2", "w1")):
        tags, pixels = pydicom.Dataset(), spot_pixels()
        pixels[1, number] = 254
        tags.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        tags.PatientID, tags.SoftwareVersions = part, "DICONDE11"
        tags.set_pixel_data(pixels, "MONOCHROME2", 8)
        tags.save_as(tmp_path / f"{number}.dcm", enforce_file_format=True)
    for source in (tmp_path, iter(sorted(tmp_path.iterdir()))):
        found = verdicts(detect(source, spotter(), parts=Parts(views=2)))
        assert sorted(found) == [("w1", "pass"), ("w2", "undecided")]
    assert [each.part for each in detect(tmp_path, spotter())] == ["w1", "w2", "w1"]


def test_a_view_too_many(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths, parts = [view(tmp_path, f"a-{n}") for n in range(3)], Parts(BY_NAME, 2)
    assert verdicts(detect(paths, spotter(), parts=parts)) == [("a", "undecided")]
    assert verdicts(detect(paths, spotter(), parts=Parts(BY_NAME))) == [("a", "pass")]
    answers = list(detect(iter(paths), spotter(), parts=parts))
    assert verdicts(answers) == [("a", "pass"), ("a", "undecided")]
    assert "already had a verdict" in answers[-1].verdict.reasons[0]


def test_a_retaken_view_counts_once_and_its_defect_still_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sent = queue.SimpleQueue()
    answers = detect(iter(sent.get, None), spotter(), parts=Parts(BY_NAME, 2))
    for name, found in (("a-1", [PORE]), ("a-1", []), ("a-2", [])):
        sent.put(view(tmp_path, name, *found))
        assert next(answers).gathered
    sent.put(None)
    assert verdicts(answers) == [("a", "reject")]


def test_a_part_is_given_up_while_the_stream_is_idle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sent = queue.SimpleQueue()
    sent.put(view(tmp_path, "a-1"))
    answers = detect(iter(sent.get, None), spotter(), parts=Parts(BY_NAME, 2, wait=0.01))
    assert verdicts([next(answers), next(answers)]) == [("a", "undecided")]
    sent.put(None)
    assert not list(answers)


@pytest.mark.parametrize(
    ("found", "changed", "expected"),
    [
        ([], {}, ["pass"]),
        ([PORE], {}, ["reject"]),
        ([], {"threshold": 0.6}, ["undecided"]),
        ([], {"parts": Parts(BY_NAME, 2, wait=0.01)}, ["undecided", "undecided"]),
    ],
)
def test_a_restart_in_the_middle_of_a_part(tmp_path, monkeypatch, found, changed, expected):
    monkeypatch.chdir(tmp_path)
    options = {"to": "record", "parts": Parts(BY_NAME, 2)}
    stopped = detect(iter([view(tmp_path, "a-1", *found)]), spotter(), "out", **options)
    next(stopped)
    stopped.close()
    assert [each.verdict for each in read_parts("out")] == ["undecided"]
    time.sleep(0.02)
    answers = detect(iter([view(tmp_path, "a-2")]), spotter(), "out", **options | changed)
    assert [result for _, result in verdicts(answers)] == expected
    assert [each.verdict for each in read_parts("out")] == expected


@pytest.mark.parametrize(
    "flags",
    [("--views", 0), ("--group-by", "("), ("--wait", 1), ("-0",), ("--watch", "--group-by", "a")],
)
def test_flags_that_cannot_work_are_refused(spot, tmp_path, flags):
    view(tmp_path / "in", "a")
    result = spot("detect", "in", *flags)
    assert (result.code, result.out) == (2, "") and "error: " in result.err
