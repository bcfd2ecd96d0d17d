"""Worker processes on this machine."""

import shutil
import signal
import subprocess
import sys

import pytest

from faults import spreading, stage
from helpers import contents, labelled
from xrayprep.errors import OutputError

pytestmark = pytest.mark.xdist_group("workers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    for number in range(130):
        labelled(folder / f"in/{number:03}.tif", number % 128, size=(32, 32))
    return folder


@pytest.mark.parametrize(
    "use, forks",
    [
        (spreading.spread, True),
        (spreading.spread_beside_a_thread, False),
        (spreading.spread_where_no_process_may_start, False),
        (spreading.spread_where_one_process_may_start, False),
    ],
)
def test_results_come_in_order_from_other_processes_where_that_is_safe(server, use, forks):
    own, results = server(use)
    assert [each.path for each in results[50::100]] == ["50", "150", "250"]
    del results[50::100]
    assert [number for number, _ in results] == [n for n in spreading.MANY if n % 100 != 50]
    assert bool({pid for _, pid in results} - {own}) == forks


def test_a_workers_exception_reaches_the_caller(server):
    with pytest.raises(OutputError, match="no room\na: b"):
        server(spreading.fail)


@pytest.mark.parametrize("command", ["prepare", "draw"])
def test_processes_write_what_one_thread_does(server, folder, command):
    seen = []
    for workers in ("1", "3"):
        shutil.rmtree(folder / "out", ignore_errors=True)
        line = [command, "in", "-o", "out", "--json", "--workers", workers]
        seen.append((server(stage.perform, folder, line), contents(folder / "out")))
    assert seen[0] == seen[1]
    assert seen[0][0].code == 0


def test_a_killed_worker_ends_the_run_with_its_cause(server, folder):
    line = ["validate", "in", "--workers", "2"]
    ended = server(stage.perform, folder, line, stage.worker_killed, "in/077.tif")
    assert (ended.code, ended.out) == (2, "")
    assert ended.err.startswith("error: a worker process ended early; if memory ran out")


@pytest.mark.parametrize(
    "number, code, message",
    [(signal.SIGKILL, -signal.SIGKILL, ""), (signal.SIGINT, 130, "error: stopped by Ctrl-C\n")],
)
def test_no_worker_outlives_its_run_or_speaks(server, folder, number, code, message):
    line = ["validate", "in", "--workers", "2"]
    ended = server(stage.perform, folder, line, stage.signalled_by_worker, "in/050.tif", number)
    assert ended == (code, "", message)


def test_a_script_needs_no_main_guard(folder, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, xrayprep\n"
        "print('start')\n"
        "os.register_at_fork(before=lambda: os.write(2, b'fork '))\n"
        "print(xrayprep.validate(sys.argv[1], run=xrayprep.RunOptions(workers=2)).passed)\n"
    )
    done = subprocess.run([sys.executable, script, folder / "in"], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"start\nTrue\n", b"fork fork ")


def test_a_full_standard_output_is_named(server, folder):
    ended = server(stage.perform, folder, ["stats", "in/000.json"], stage.output_is_full)
    assert ended == (2, "", "error: standard output: No space left on device\n")
