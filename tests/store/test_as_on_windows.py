"""Windows' refusals, played on any system. tests/windows meets the real ones."""

import builtins
import errno
import os
import threading
import time
from pathlib import PureWindowsPath

import pytest

import xrayprep
from detector.spots import PORE, spotted, spotter
from helpers import contents, labelled, parts
from xrayprep import OutputError, RunOptions
from xrayprep.store import files, open_folder, suits_windows
from xrayprep_detector import Limits, detect

FORCE = RunOptions(force=True)


@pytest.fixture
def hold(monkeypatch):
    """Return a table of how many more attempts to open or replace each file name will fail."""
    refusals = {}
    monkeypatch.setattr(files, "_WINDOWS", True)
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))

    def guarded(real, at):
        def call(*arguments, **keys):
            if refusals.get(name := os.path.basename(str(arguments[at]))):
                refusals[name] -= 1
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(*arguments, **keys)

        return call

    monkeypatch.setattr(os, "replace", guarded(os.replace, 1))
    monkeypatch.setattr(builtins, "open", guarded(open, 0))
    return refusals


@pytest.mark.parametrize("name", ["part00.jpg", "xrayprep-manifest.jsonl"])
def test_a_held_file_is_waited_for_and_never_passes_for_edited(tmp_path, hold, name):
    source, out = parts(tmp_path / "in", 2), tmp_path / "out"
    hold[name] = 3
    xrayprep.enhance(source, out)
    before, hold[name] = contents(out), 100
    with pytest.raises(OutputError, match=f"{name}.*another program has it open"):
        xrayprep.enhance(source, out, recipe="strong", run=FORCE)
    assert contents(out) == before
    hold[name] = 3
    xrayprep.enhance(source, out, recipe="strong")
    assert contents(out)[name] != before[name]


def test_a_held_picture_costs_only_that_picture(tmp_path, hold):
    for name in "ab":
        spotted(tmp_path / f"in/{name}.tif", PORE)
    hold["a.png"] = 100
    first, second = detect(tmp_path / "in", spotter(), tmp_path / "out")
    assert first.detections and "another program" in first.findings[0].message
    assert second.picture.is_file()


def test_a_held_table_loses_no_rows_and_keeps_no_line_from_starting(tmp_path, hold):
    def run(name, **options):
        spotted(path := tmp_path / f"in/{name}.tif", PORE)
        return detect(path, spotter(), tmp_path / "out", to="csv", **options)

    list(run("a"))
    hold["detections.csv"] = 1
    list(run("b"))
    list(run("c", limits=Limits()))
    hold["detections.csv"] = 100
    with pytest.raises(OutputError, match="another program"):
        list(run("d", limits=Limits()))
    hold.clear()
    list(run("e", limits=Limits()))
    rows = (tmp_path / "out/detections.csv").read_text().splitlines()[1:]
    assert [row.partition(".tif")[0][-1] for row in rows] == list("abce")


def test_names_are_judged_as_pathlib_judges_them():
    for stem in ("con", "AUX", "nul ", "com1", "LPT9", "com10", "console", "a"):
        for name in (f"{stem}.png", f"{stem}.1.png", f"x/{stem}.png"):
            assert suits_windows(name) != PureWindowsPath(name).is_reserved()
    assert not any(map(suits_windows, ["a:b.png", "a?.png", "a./b.png", "aux/b.png", "a\\b.png"]))


def test_a_name_that_windows_forbids_is_refused_before_writing(tmp_path, hold):
    labelled(tmp_path / "in/12:30.tif")
    with pytest.raises(OutputError, match="Windows does not allow this name"):
        xrayprep.enhance(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_path_that_is_too_long_is_called_so(tmp_path, hold):
    missing = FileNotFoundError(errno.ENOENT, "No such file or directory")
    assert "too long" in str(files.write_error(tmp_path / ("a" * 250), missing))
    assert "too long" not in str(files.write_error(tmp_path / "a", missing))


def test_an_input_is_kept_where_the_disk_ignores_case(tmp_path):
    image = labelled(tmp_path / "A.JPG")
    (tmp_path / "a.jpg").write_bytes(b"another file")
    with open_folder(tmp_path, force=True) as folder:
        folder.claim(["a.jpg"], [image])
        (tmp_path / "a.jpg").unlink()
        (tmp_path / "a.jpg").hardlink_to(image)
        with pytest.raises(OutputError, match="one of the inputs"):
            folder.claim(["a.jpg"], [image])


def test_a_waiting_run_goes_on_when_the_first_takes_its_empty_folder_away(tmp_path, caplog):
    source = parts(tmp_path / "in", 1)
    second = threading.Thread(target=xrayprep.enhance, args=(source, tmp_path / "out"))
    with open_folder(tmp_path / "out"):
        second.start()
        while second.is_alive() and "waiting" not in caplog.text:
            time.sleep(0.01)
    second.join()
    assert (tmp_path / "out/part00.jpg").is_file()
