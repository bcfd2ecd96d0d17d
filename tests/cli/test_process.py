"""The command as a real process."""

import os
import subprocess
import sys

import pytest

import xrayprep
from helpers import labelled, parts, shape

COMMAND = [sys.executable, "-c", "from xrayprep_cli.main import main; main()"]


def imported_by(*arguments):
    script = (
        "import sys\n"
        "calls = ('socket.connect', 'socket.getaddrinfo')\n"
        "sys.addaudithook(lambda event, _: event in calls and sys.exit('network'))\n"
        "from xrayprep_cli.main import run\n"
        "assert run(sys.argv[1:]) == 0\n"
        "print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return set(done.stdout.splitlines()[-1].split())


def test_help_loads_no_pixel_library():
    assert not imported_by("--help") & {"numpy", "cv2", "torch"}


def test_a_command_loads_only_what_it_needs(tmp_path):
    modules = imported_by("stats", parts(tmp_path / "in"), "--workers", 1)
    assert not modules & {"pydantic", "rich.console", "xrayprep_cli.train", "xrayprep_detector"}


def test_the_main_job_uses_no_network_qt_or_torch(tmp_path):
    modules = imported_by("prepare", parts(tmp_path / "in"), "-o", tmp_path / "out")
    assert "cv2" in modules
    assert not modules & {"torch", "distributed", "PyQt5", "PySide6", "labelme"}


def test_chinese_labels_and_paths_work_in_an_ascii_locale(tmp_path):
    labelled(tmp_path / "in/a.tif", 0, [shape("气孔")])
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in (["convert", "in", "-o", "out", "--to", "coco"], ["stats", "out"]):
        subprocess.run(
            [*COMMAND, *arguments], cwd=tmp_path, env=environment, check=True, capture_output=True
        )
    assert xrayprep.load(tmp_path / "out").classes == ("气孔",)


@pytest.mark.parametrize("arguments", [["stats"], ["validate", "--json"]])
def test_a_closed_pipe_ends_quietly(tmp_path, arguments):
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(
        [*COMMAND, *arguments, parts(tmp_path, 2)],
        stdout=write,
        stderr=subprocess.PIPE,
        check=False,
    )
    os.close(write)
    assert done.stderr == b""


@pytest.mark.parametrize(
    "command", ["enhance", "augment", "split", "convert", "prepare", "convert-labelme-to-coco"]
)
@pytest.mark.parametrize("source", ["empty", "absent", "-"])
def test_finding_no_input_is_an_error(tmp_path, cli, monkeypatch, command, source):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    outcome = cli(command, source, "-o", "out")
    assert (outcome.code, outcome.out) == (2, "")
    assert not os.path.exists("out")


def test_a_crash_does_not_pass_for_a_failed_check():
    script = "from xrayprep_cli import main; main.run = lambda: 1 / 0; main.main()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2 and "ZeroDivisionError" in done.stderr
