"""What only Windows does: held files, its pipes, its signals and its names.

`make windows` runs these with the Windows Python of the `serve` install.
"""

import contextlib
import csv
import ctypes
import http.client
import json
import os
import queue
import re
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import xrayprep

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="`make windows` runs these")

RELEASED = Path(__file__).parents[1] / "released"
WHEELS = sorted(RELEASED.glob("raw/*.tif"))
WEIGHTS = ("--weights", RELEASED / "model.onnx")
READ, WRITE, SHARE_READ = 0x80000000, 0x40000000, 1
# What each opens a file for, and what it lets others do meanwhile.
EXCEL, SCANNER, CAMERA = (READ | WRITE, SHARE_READ), (READ, 0), (WRITE, 0)
PATIENCE = 60
PRESS_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    # Otherwise a command would start Wine's desktop, which then keeps that command's pipe open.
    ctypes.windll.user32.GetDesktopWindow()
    shutil.copytree(RELEASED / "raw", tmp_path / "Prüf platz/Räder")
    monkeypatch.chdir(tmp_path / "Prüf platz")


def held(path, holder):
    """Return a file that is open as another program would have it."""
    import msvcrt

    access, share = map(ctypes.c_uint32, holder)
    open_or_create = 4
    handle = ctypes.windll.kernel32.CreateFileW(
        str(path), access, share, None, open_or_create, 0, None
    )
    return open(msvcrt.open_osfhandle(handle, 0), "wb" if holder[0] & WRITE else "rb", 0)


def program(install):
    return Path(sys.prefix).with_name(install) / "Scripts/xrayprep.exe"


def run(*arguments, install="plain"):
    command = [program(install), *arguments]
    return subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)


class Running:
    """A command that goes on until it is stopped, with the lines that it prints."""

    def __init__(self, *arguments, install="onnx"):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = subprocess.Popen(
            [program(install), *arguments],
            creationflags=subprocess.CREATE_NO_WINDOW,  # A console of its own, for Ctrl-C
            **pipes,
        )
        self._out, self._err = queue.Queue(), queue.Queue()
        for pipe, lines in ((self.process.stdout, self._out), (self.process.stderr, self._err)):
            threading.Thread(target=self._read, args=(pipe, lines), daemon=True).start()

    @staticmethod
    def _read(pipe, lines):
        for line in pipe:
            lines.put(line.decode("mbcs"))
        lines.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()

    def answer(self):
        return json.loads(self._out.get(timeout=PATIENCE))

    def says(self, pattern):
        said = ""
        while line := self._err.get(timeout=PATIENCE):
            said += line
            if found := re.search(pattern, line):
                return found[0]
        pytest.fail(f"it ended with: {said}")

    def stop(self):
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(self.process.pid)], check=True)
        self.says("stopped by Ctrl-C")
        assert self.process.wait(PATIENCE) == 130


def test_the_plain_install_names_the_extra_that_a_command_needs():
    done = run("detect", "Räder", *WEIGHTS)
    assert done.returncode == 2 and "[onnx]" in done.stderr
    done = run("serve", *WEIGHTS, "--port", "0", install="onnx")
    assert done.returncode == 2 and "[serve]" in done.stderr


@pytest.mark.parametrize("name", ["xrayprep-manifest.jsonl", "wheel_0001.jpg", "wheel_0001.json"])
def test_a_virus_scanner_is_waited_for(name):
    xrayprep.enhance("Räder", "out")
    before = Path("out/wheel_0001.jpg").read_bytes()
    threading.Timer(1, held(f"out/{name}", SCANNER).close).start()
    xrayprep.enhance("Räder", "out", recipe="strong")
    assert Path("out/wheel_0001.jpg").read_bytes() != before


@pytest.mark.parametrize("holder", [EXCEL, SCANNER])
def test_a_result_that_stays_open_is_named_and_kept(holder):
    xrayprep.convert("Räder", "out", to="coco")
    xrayprep.convert_labelme_to_coco("Räder", "all.json")
    Path("Räder/wheel_0001.json").write_bytes(
        WHEELS[1].with_suffix(".json").read_bytes().replace(b"_0002", b"_0001")
    )
    for result, command in (
        (next(Path("out").rglob("*.json")), lambda: xrayprep.convert("Räder", "out", to="coco")),
        (Path("all.json"), lambda: xrayprep.convert_labelme_to_coco("Räder", "all.json")),
    ):
        before = result.read_bytes()
        with (
            held(result, holder),
            pytest.raises(xrayprep.OutputError, match=f"{result.name}.*another program"),
        ):
            command()
        assert result.read_bytes() == before
        command()
        assert result.read_bytes() != before
    assert sorted(os.listdir()) == ["Räder", "all.json", "out"]


def test_not_even_force_replaces_an_input_whose_name_differs_in_case():
    xrayprep.enhance(WHEELS[0], "out")
    before = Path("out/wheel_0001.jpg").rename("A.JPG").read_bytes()
    with pytest.raises(xrayprep.OutputError, match="one of the inputs"):
        xrayprep.draw("A.JPG", ".", run=xrayprep.RunOptions(force=True), format="jpg")
    assert Path("A.JPG").read_bytes() == before


def test_workers_keep_to_the_cores_that_the_process_may_use():
    script = """
import ctypes, sys
from xrayprep.parallel.resources import usable_cores
assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), 1 << int(sys.argv[1]))
print(usable_cores())
"""
    command = [sys.executable, "-c", script, str(os.cpu_count() - 1)]
    assert subprocess.run(command, input="", capture_output=True, text=True).stdout == "1\n"


def test_a_refused_run_leaves_no_folder():
    shutil.copy(WHEELS[0], "Räder/wheel_0001.png")
    with pytest.raises(xrayprep.OutputError, match="share a name"):
        xrayprep.enhance(["Räder/wheel_0001.png", "Räder/wheel_0001.tif"], "out")
    assert not os.path.exists("out")


def test_a_second_run_waits_for_the_first():
    from xrayprep.store import open_folder

    with contextlib.ExitStack() as stack:
        with open_folder(Path("out").absolute()):
            second = stack.enter_context(Running("enhance", "Räder", "-o", "out", install="plain"))
            second.says("waiting for another run")
        assert second.process.wait(PATIENCE) == 0


def test_a_pattern_is_not_replaced_by_the_files_that_it_matches():
    Path("poster.txt").touch()
    done = run("stats", "Räder", "--drop", "po*")
    assert done.returncode == 0 and "inclusion" in done.stdout and "pore" not in done.stdout


def test_a_closed_pipe_ends_a_command_quietly():
    with subprocess.Popen(
        [program("plain"), "stats", "Räder"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait(PATIENCE)) == (b"", 141)


def test_ctrl_break_ends_a_command_as_ctrl_c_does():
    # Wine delivers no Ctrl-Break, so the process raises it itself.
    script = """
import signal, sys, xrayprep, xrayprep_cli.main
xrayprep.enhance = lambda *_, **__: signal.raise_signal(signal.SIGBREAK)
xrayprep_cli.main.main()
"""
    command = [sys.executable, "-c", script, "enhance", "Räder", "-o", "out"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 149 and "stopped by Ctrl-Break" in done.stderr


def test_each_piped_path_is_answered_before_the_next_is_sent():
    with Running("detect", "-", *WEIGHTS, "-o", "out", "--to", "labelme") as station:
        for path, key in (("Räder\\wheel_0002.tif", "detections"), ("Räder\\fehlt.tif", "error")):
            station.process.stdin.write(f"{path}\r\n".encode())
            station.process.stdin.flush()
            assert key in (answer := station.answer()) and answer["path"] == path
        station.stop()


def test_a_hot_folder_waits_for_its_camera_and_outlasts_excel():
    camera = Path("Kamera ö")
    camera.mkdir()
    arguments = ("detect", camera, "--watch", *WEIGHTS, "-o", "out", "--to", "csv")
    with Running(*arguments) as station:
        station.says("ready")
        # The second name has no suffix, as DICOM files often have not.
        with held(camera / "a.tif", CAMERA) as first, held(camera / "IM0001", CAMERA) as second:
            for file, wheel in zip((first, second), WHEELS, strict=False):
                file.write(wheel.read_bytes())
            time.sleep(1)
        answers = [station.answer() for _ in range(2)]
        assert {Path(each["path"]).name for each in answers} == {"a.tif", "IM0001"}
        assert all("detections" in each for each in answers)
        station.stop()
    shutil.copy(WHEELS[2], camera / "Größe 2.tif")
    with held("out/detections.csv", EXCEL) as table, Running(*arguments) as station:
        answer = station.answer()
        assert Path(answer["path"]).name == "Größe 2.tif" and "detections" in answer
        station.says("Close the table")
        table.close()
        station.stop()
    with open("out/detections.csv", encoding="utf-8-sig", newline="") as file:
        assert {row["number"] for row in csv.DictReader(file)} == {"1", "2", "3"}


def post(port, name, image):
    head = f'--cut\r\nContent-Disposition: form-data; name="images"; filename="{name}"\r\n\r\n'
    body = head.encode() + image.read_bytes() + b"\r\n--cut--\r\n"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE)) as client:
        client.request(
            "POST", "/inspect", body, {"Content-Type": "multipart/form-data; boundary=cut"}
        )
        response = client.getresponse()
        answer = json.load(response)
        assert response.status == 200, answer
        return answer


def test_a_server_answers_whatever_the_names_and_outlasts_broken_connections():
    arguments = ("serve", *WEIGHTS, "-o", "Schicht ä", "--to", "pictures", "--to", "csv")
    with Running(*arguments, "--port", "0", install="serve") as station:
        port = int(station.says(r"(?<=127\.0\.0\.1:)\d+"))
        for _ in range(20):
            with socket.create_connection(("127.0.0.1", port)) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("hh", 1, 0))
        names = ("Größe 1.tif", "COM1.tif", "aux.1.tif", "a:b.tif")
        for name, wheel in zip(names, WHEELS, strict=False):
            [image] = post(port, name, wheel)["images"]
            assert image["path"] == name and Path(image["picture"]).is_file()
        done = run("serve", *WEIGHTS, "--port", str(port), install="serve")
        assert done.returncode == 2 and "cannot listen" in done.stderr
        station.stop()
    assert len(Path("Schicht ä/record.jsonl").read_bytes().split(b"}\n")) == 2 * len(names) + 1
