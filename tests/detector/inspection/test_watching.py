"""A watched folder's files are answered once each, when they are complete."""

import os
import queue
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import tifffile

from detector import spots
from detector.spots import CRACK, PORE, lines, spot_pixels, spotted, spotter
from xrayprep.errors import InputError
from xrayprep.images import encode_image
from xrayprep_detector import Limits, detect
from xrayprep_detector.inspection import watching
from xrayprep_detector.inspection.parts import Parts
from xrayprep_detector.inspection.watching import HotFolder

spot = spots.spot

PATIENCE = 120
PAUSE = 0.25
"""Several times as long as a file must be quiet to be read."""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(watching, "_QUIET_SECONDS", 0.02)


@contextmanager
def watched(folder, wait=PATIENCE, **options):
    """Yield a function that returns the next answer. At the end, there must be none left."""
    answers, ready, end = queue.SimpleQueue(), threading.Event(), folder / "end.png"

    def run():
        source = HotFolder(folder, wait, ready.set)
        outcomes = detect(source, spotter(), folder.parent / "out", limits=Limits(), **options)
        for outcome in outcomes:
            if getattr(outcome, "path", None) == end:
                break
            answers.put(outcome)
        outcomes.close()

    folder.mkdir(exist_ok=True)
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    assert ready.wait(PATIENCE)
    yield lambda: answers.get(timeout=PATIENCE)
    time.sleep(PAUSE)
    spotted(end)
    thread.join(PATIENCE)
    end.unlink()
    assert not thread.is_alive() and answers.empty(), answers.get_nowait()


def test_slow_writers_are_waited_for(tmp_path):
    pixels, folder = spot_pixels(("pore", (10, 58, 8, 4), 0.9)), tmp_path / "in"
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    kinds = {suffix: encode_image(pixels, suffix) for suffix in (".png", ".jpg")}
    kinds[".tif"] = (tmp_path / "a.tif").read_bytes()
    files = {f"{how}{suffix}": kinds[suffix] for suffix in kinds for how in ("grows", "reserved")}
    with watched(folder) as answer:
        for name, data in files.items():
            (folder / name).write_bytes(bytes(len(data) if "reserved" in name else 0))
        (folder / "renamed.png.part").write_bytes(kinds[".png"])
        for share in (0.5, 0.98, 0.999, 1):
            time.sleep(PAUSE)
            for name, data in files.items():
                with open(folder / name, "r+b") as file:
                    file.write(data[: int(share * len(data))])
        (folder / "renamed.png.part").rename(folder / "renamed.png")
        answers = {each.path.name: each for each in (answer() for _ in range(7))}
    assert answers.keys() == {*files, "renamed.png"}
    assert all(len(each.detections) == 1 and not each.error for each in answers.values())


def test_a_restart_neither_skips_nor_repeats(tmp_path):
    folder = tmp_path / "in"
    for age, name in enumerate(("touched", "same", "reused", "moved")):
        os.utime(spotted(folder / f"{name}.png", PORE), (0, 1e9 - age))
    with watched(folder) as answer:
        assert [answer().path.stem for _ in range(4)] == ["moved", "reused", "same", "touched"]
        spotted(folder / "lot/deep/new.png")
        assert answer().path.stem == "new"
        (folder / "lot").rename(folder / "done")
    os.utime(folder / "touched.png")
    (folder / "moved.png").rename(folder / "done/moved.png")
    os.utime(spotted(folder / "old.png", PORE), (0, 1))
    spotted(folder / "reused.png", CRACK)
    (folder / "notes.txt").write_text("no image")
    with watched(folder) as answer:
        assert [answer().path.stem for _ in range(2)] == ["old", "reused"]
        spotted(folder / "reused.png", PORE, CRACK)
        assert len(answer().detections) == 2
    with watched(folder):
        pass


def test_by_default_a_restart_repeats_no_file(spot, tmp_path, monkeypatch):
    def a_while(*_, **__):
        yield set()
        time.sleep(PAUSE)
        yield set()

    monkeypatch.setattr("watchfiles.watch", a_while)
    for name in ("a.png", "b.png"):
        spotted(tmp_path / "in" / name)
        assert [each["path"] for each in lines(spot("detect", "in", "--watch"))] == [f"in/{name}"]
    assert not list(tmp_path.glob("inspections/*.png"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_unicode_gets_an_error_and_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "_SCAN_SECONDS", 0.05)
    with watched(tmp_path / "in", wait=0.05) as answer:
        (tmp_path / "in" / "caf\udce9.png").write_bytes(encode_image(spot_pixels(), ".png"))
        assert "not Unicode" in answer().error
        assert spotted(tmp_path / "in/b.png", PORE) == answer().path


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_a_file_is_not_answered_again_through_a_link(tmp_path):
    folder = tmp_path / "in"
    with watched(folder) as answer:
        assert spotted(folder / "lot/a.png") == answer().path
        (folder / "latest").symlink_to("lot")
        (folder / "latest.png").symlink_to("lot/a.png")
    (tmp_path / "mount").symlink_to("in")
    with watched(tmp_path / "mount"):
        pass


def test_a_file_that_is_never_finished_is_undecided_and_holds_up_no_other(tmp_path):
    folder = tmp_path / "in"
    with watched(folder, wait=1) as answer:
        (folder / "cut.png").write_bytes(encode_image(spot_pixels(), ".png")[:-30])
        spotted(folder / "whole.png")
        assert answer().path.name == "whole.png"
        assert answer().verdict.result == "undecided"
    with watched(folder, wait=0.05):
        pass


def test_only_the_first_frame_with_a_black_border_waits(tmp_path):
    folder, pixels = tmp_path / "in", np.pad(spot_pixels()[2:-2], ((2, 2), (0, 0)))
    with watched(folder, wait=1) as answer:
        tifffile.imwrite(folder / "a.tif", pixels)
        assert answer().verdict.result == "pass"
        (folder / "cut.tif").write_bytes(b"")
        time.sleep(PAUSE)
        tifffile.imwrite(folder / "b.tif", pixels)
        assert [answer().path.name for _ in range(2)] == ["b.tif", "cut.tif"]


def test_after_one_writer_stalled_the_next_is_still_waited_for(tmp_path):
    folder = tmp_path / "in"
    stalled, slow = spot_pixels(), spot_pixels(PORE)
    for each in (stalled, slow):
        each[-1, -9:] = 0
    with watched(folder, wait=1) as answer:
        tifffile.imwrite(folder / "a.tif", stalled)
        answer()
        tifffile.imwrite(folder / "a.tif", spot_pixels())
        answer()
        tifffile.imwrite(folder / "b.tif", slow)
        time.sleep(PAUSE)
        tifffile.imwrite(folder / "b.tif", spot_pixels(CRACK))
        assert [each.label for each in answer().detections] == ["crack"]


def test_a_part_that_never_completes_is_given_up(tmp_path):
    with watched(tmp_path / "in", parts=Parts("folder", 2, wait=0.1)) as answer:
        spotted(tmp_path / "in/w1/a.png")
        assert answer().part == "w1" and answer().verdict.result == "undecided"


def test_changes_that_are_not_reported_are_found_and_a_lost_folder_ends_it(tmp_path, monkeypatch):
    def silent(*_, **__):
        while True:
            yield set()

    monkeypatch.setattr("watchfiles.watch", silent)
    monkeypatch.setattr(watching, "_SCAN_SECONDS", 0)
    first = spotted(tmp_path / "in/a.png")
    outcomes = detect(HotFolder(first.parent), spotter())
    assert next(outcomes).path == first
    assert spotted(tmp_path / "in/b.png", PORE) == next(outcomes).path
    first.parent.rename(tmp_path / "gone")
    with pytest.raises(InputError, match="has gone"):
        next(outcomes)
