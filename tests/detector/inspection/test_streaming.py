import csv
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from detector import spots
from detector.spots import PORE, lines, spotted, spotter
from helpers import contents
from xrayprep import RunOptions
from xrayprep.dataset.manifest import MANIFEST_NAME, read_manifest
from xrayprep_cli import piping
from xrayprep_detector import detect
from xrayprep_detector.inspection import saving, station, tables

spot = spots.spot

PATIENCE = 120
"""Seconds after which a test that would hang fails."""


@pytest.mark.skipif(os.name == "nt", reason="it needs signals")
def test_a_real_pipe_gets_each_answer_while_it_stays_open(overfitted, tmp_path):
    data, run = overfitted
    program = Path(sys.executable).with_name("xrayprep")
    flags = "--fail-on-defect", "-o", tmp_path, "--to", "csv", "--to", "pictures"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    command = [program, "detect", "-", "--weights", run.best, *flags]
    with subprocess.Popen(command, env=environment, **pipes) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            assert process.stderr.readline() == b"ready for paths\n"
            for number, verdict in ((1, "reject"), (9, "undecided"), (0, "pass")):
                path = data / f"val/wheel{number}.tif"
                process.stdin.write(os.fsencode(path) + b"\n")
                process.stdin.flush()
                line = json.loads(process.stdout.readline())
                assert (line["path"], line["verdict"]) == (str(path), verdict)
                assert "error" in line or Path(line["picture"]).stat().st_size
            process.terminate()
            assert process.wait() == 128 + signal.SIGTERM
        finally:
            watchdog.cancel()
            process.kill()
        assert b"Traceback" not in process.stderr.read()
    with open(tmp_path / "detections.csv", newline="") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["defect", "unreadable", "sound"]
    assert read_manifest(tmp_path / MANIFEST_NAME).head.finished


@pytest.mark.parametrize(
    ("chunks", "paths"),
    [
        ([b"\xef\xbb\xbfa b\r", b"\n\n c", b"d\n", b"e"], ["a b", " cd", "e"]),
        ([b"a\nb\0c", b"\nd", b"\0"], ["a\nb", "c\nd"]),
        (["气".encode()[:2], "气\0".encode()[2:]], ["气"]),
    ],
)
def test_paths_are_whole_however_they_arrive(monkeypatch, chunks, paths):
    pending = [*chunks, b""]
    monkeypatch.setattr(piping, "_read", lambda: pending.pop(0))
    piped = piping.piped_paths()
    assert next(piped) == paths[0] and pending
    assert list(piped) == paths[1:]


def test_every_piped_path_is_answered_in_its_turn(spot, tmp_path):
    spotted(tmp_path / "z.png", PORE, labels=[])
    spotted(tmp_path / "lot/a\nb.png")
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.doc").write_text("no image")
    paths = ["z.png", "gone.png", "empty", "notes.doc", "z.png", "z.json", "lot"]
    result = spot("detect", "-", "-0", stdin="\0".join(paths))
    assert [line["path"] for line in lines(result)] == [*paths[:5], "z.png", "lot/a\nb.png"]
    assert ["error" in line for line in lines(result)] == [0, 1, 1, 1, 0, 0, 0]
    assert result.code == 2


def test_an_answer_has_its_path_as_it_was_sent(spot, tmp_path):
    paths = [str(spotted(tmp_path / "a.png")), "./a.png", f"../{tmp_path.name}/a.png", "./gone.png"]
    result = spot("detect", "-", stdin="\n".join(paths))
    assert [line["path"] for line in lines(result)] == paths
    assert "Check the path" in result.err and "label file" not in result.err


@pytest.mark.parametrize("stdin", ["", "\n \n", "a" * 300_000], ids=["empty", "blank", "long"])
def test_input_without_a_path_is_an_error(spot, stdin):
    result = spot("detect", "-", "--fail-on-defect", stdin=stdin)
    assert (result.code, result.out) == (2, "") and "standard input" in result.err


@pytest.mark.parametrize("workers", [1, 3])
def test_an_iterator_may_wait_for_each_answer(tmp_path, workers):
    detector, asked, runs = spotter(), queue.SimpleQueue(), []

    def paths():
        runs.append(detector.engine.runs)
        while True:
            yield asked.get(timeout=PATIENCE)

    outcomes = detect(paths(), detector, run=RunOptions(workers))
    for count in (1, 0, 1):
        asked.put(spotted(tmp_path / "current.png", *[PORE] * count))
        assert len(next(outcomes).detections) == count
    outcomes.close()
    asked.put("")
    assert runs[0] > 0, "the model is warm before the first path is asked for"


@pytest.mark.parametrize("given", [list, iter])
def test_the_next_image_is_decoded_during_inference(tmp_path, monkeypatch, given):
    paths = [spotted(tmp_path / name, PORE) for name in ("a.png", "b.png")]
    detector, decoded, read, waits = spotter(), threading.Event(), station.load_image, []

    def reading(sample, *rest, **keys):
        seen = read(sample, *rest, **keys)
        if sample.path == paths[1]:
            decoded.set()
        return seen

    def running(images, run=detector.engine.run):
        waits.append(decoded.wait(PATIENCE))
        return run(images)

    monkeypatch.setattr(station, "load_image", reading)
    monkeypatch.setattr(station.Station, "warm_up", lambda *_: None)
    detector.engine.run = running
    assert len(list(detect(given(paths), detector, run=RunOptions(1)))) == 2
    assert waits == [True, True]


def test_an_endless_source_is_drawn_on_only_a_little_ahead(tmp_path):
    path, drawn = spotted(tmp_path / "a.png"), []

    def endless():
        while True:
            drawn.append(path)
            yield path

    outcomes = detect(endless(), spotter(), run=RunOptions(3))
    for number in range(50):
        assert next(outcomes).detections == [] and len(drawn) <= number + 4
    outcomes.close()


def test_a_failing_source_raises_after_the_answers_before_it(tmp_path):
    def failing():
        yield spotted(tmp_path / "a.png", PORE)
        raise OSError("camera")

    outcomes = detect(failing(), spotter())
    assert len(next(outcomes).detections) == 1
    with pytest.raises(OSError, match="camera"):
        next(outcomes)


def test_a_stream_replaces_no_file(spot, tmp_path):
    for name in ("in/a.png", "in/a.bmp", "in/b.png", "in/c.png", "out/d.bmp", "out/d.png"):
        spotted(tmp_path / name, PORE)
    (tmp_path / "out/b.png").write_text("someone's")
    paths = "in/a.png\nin/a.bmp\nin/b.png\nin/c.png\n"
    result = spot("detect", "-", "--images", "in", "-o", "out", stdin=paths)
    pictures = [line["picture"] for line in lines(result)]
    assert pictures == ["out/a.png", "out/a.png", "out/b~3.png", "out/c.png"] and result.code == 0
    assert (tmp_path / "out/b.png").read_text() == "someone's"

    before = contents(tmp_path / "out")["d.png"]
    flags = "--images", "out", "-o", "out", "--force"
    assert spot("detect", "-", *flags, stdin="out/d.bmp\nout/d.png").code == 2
    assert contents(tmp_path / "out")["d.png"] == before


@pytest.mark.parametrize("spreadsheet", ["saves", "locks"])
def test_a_table_in_a_spreadsheet_does_not_stop_the_line(tmp_path, monkeypatch, spreadsheet):
    def locked(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(saving, "_TABLE_SHARE", float("inf"))
    paths = [spotted(tmp_path / f"in/{name}.png", PORE) for name in "abc"]
    outcomes = detect(iter(paths), spotter(), tmp_path / "out", to=["csv", "coco"])
    table = tmp_path / "out/detections.csv"
    next(outcomes)
    with monkeypatch.context() as patch:
        if spreadsheet == "saves":
            table.write_text("notes")
        else:
            patch.setattr(tables, "open", locked, raising=False)
        before, second = table.read_bytes(), next(outcomes)
    assert second.detections and [each.severity for each in second.findings] == ["warning"]
    assert table.read_bytes() == before
    assert len(json.loads((tmp_path / "out/coco-images.results.json").read_text())) == 2
    table.unlink()
    assert [each.findings for each in outcomes] == [()]
    with open(table, newline="") as file:
        assert [row["path"] for row in csv.DictReader(file)] == list(map(str, paths))


@pytest.mark.parametrize(
    "bad",
    [
        "a.png\r\n".encode("utf-16"),
        "/\n".encode("utf-16-le"),
        b"\xe9.png",
        b".\0.\0",
        b"a" * 300_000,
    ],
    ids=["utf-16", "no mark", "latin-1", "nul", "long"],
)
def test_a_line_that_is_no_path_gets_an_error_and_the_stream_goes_on(spot, tmp_path, bad):
    spotted(tmp_path / "a.png")
    flags = "--fail-on-defect", "-o", "out", "--to", "csv"
    result = spot("detect", "-", *flags, stdin=bad + b"\na.png\n")
    assert [line["verdict"] for line in lines(result)] == ["undecided", "pass"]
    assert result.code == 2 and "no path" in lines(result)[0]["error"]
