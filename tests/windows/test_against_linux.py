"""The same commands on Linux and under Wine. `make windows` sets this up and runs it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import contents, opened

RELEASED = Path(__file__).parents[1] / "released"
# Their order differs where `\` parts the folders, or where case is ignored.
NAMES = [
    *("Teil/Rad ä", "Teil/rad Ö", "Teil/Zahn", "Teil1/Größe 1"),
    *("TeilB/a", "teil c/轮毂", "b [1]", "C"),
]
RAW = "Rohe Bilder äöü"
COMMANDS = {
    "Datensatz ö": ["prepare", RAW, "--ratios", "2:1:1"],
    "split": ["split", RAW, "--ratios", "2:1:1"],
    "enhance": ["enhance", RAW],
    "augment": ["augment", RAW],
    "draw": ["draw", RAW],
    "simulate": ["simulate", "--count", "2", "--size", "96"],
    **{to: ["convert", RAW, "--to", to] for to in ("coco", "yolo", "voc", "masks")},
}
# The libraries' builds round differently, so these may differ in a few pixels.
COMPUTED = ("Datensatz ö", "enhance", "draw", "simulate")

pytestmark = pytest.mark.skipif("WINDOWS" not in os.environ, reason="`make windows` runs these")


class System:
    """A working folder with the raw images and the model, and the way to run commands in it."""

    def __init__(self, folder, *, wine):
        self.folder, self._wine = folder, wine
        for name, label in zip(NAMES, sorted(RELEASED.glob("raw/*.json")), strict=True):
            image, content = folder / RAW / f"{name}.tif", json.loads(label.read_bytes())
            image.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(label.with_name(content["imagePath"]), image)
            for shape in content["shapes"]:
                shape["label"] += " größer"
            text = json.dumps(content | {"imagePath": image.name}, ensure_ascii=False)
            image.with_suffix(".json").write_bytes(text.encode())
        shutil.copy(RELEASED / "model.onnx", folder / "Modell ü.onnx")

    def run(self, *arguments, install="plain", status=0):
        """Return what a command prints into a pipe."""
        exe = Path(os.environ["WINDOWS"], install, "Scripts/xrayprep.exe").absolute()
        program = ["wine", exe] if self._wine else [Path(sys.executable).with_name("xrayprep")]
        done = subprocess.run(
            [*program, *arguments], cwd=self.folder, input=b"", capture_output=True, timeout=300
        )
        assert done.returncode == status, done.stderr.decode(errors="replace")
        return done.stdout.decode("cp1252" if self._wine else "utf-8").replace("\r\n", "\n")

    def made(self, output):
        if not (self.folder / output).exists():
            self.run(*COMMANDS[output], "-o", output, "--workers", "3")
        return self.folder / output


@pytest.fixture(scope="module")
def systems(tmp_path_factory):
    linux, windows = map(tmp_path_factory.mktemp, ("linux", "Prüf platz"))
    return System(linux, wine=False), System(windows, wine=True)


@pytest.mark.parametrize("output", COMMANDS)
def test_a_command_writes_the_same_names_labels_and_pixels(systems, output):
    linux, windows = (system.made(output) for system in systems)
    ours, theirs = contents(linux), contents(windows)
    assert ours.keys() == theirs.keys() and len(ours) > 2
    different = {name for name in ours if ours[name] != theirs[name]}
    if output not in COMPUTED:
        assert not different
    for name in different - {"xrayprep-manifest.jsonl", "report.html"}:
        assert name.endswith((".jpg", ".png", ".tif"))
        first, second = (opened(each / name).astype(int) for each in (linux, windows))
        if output == "draw":  # The names are written in the system's own font.
            assert first.shape == second.shape and (first == second).mean() > 0.5
        else:
            assert np.abs(first - second).mean() < 0.05


def test_a_single_file_is_the_same(systems):
    for system in systems:
        system.run("convert-labelme-to-coco", RAW, "-o", "alle Räder.json")
    linux, windows = ((system.folder / "alle Räder.json").read_bytes() for system in systems)
    assert linux == windows


def test_each_system_reads_and_adds_to_the_dataset_of_the_other(systems):
    for system, other in (systems, systems[::-1]):
        moved = shutil.copytree(other.made("Datensatz ö"), system.folder / "fremd")
        own, foreign = (
            system.run("stats", each) for each in (system.made("Datensatz ö").name, "fremd")
        )
        assert own == foreign and "größer" in own
        before = contents(moved / "images")
        system.run("prepare", system.made("simulate").name, "-o", "fremd", "--ratios", "2:1:1")
        after = contents(moved / "images")
        assert before.items() < after.items()
        system.run("validate", "fremd")


def test_reports_in_the_ansi_code_page_say_the_same(systems):
    for system in systems:
        shutil.copytree(system.folder / RAW, system.folder / "kaputt")
        (system.folder / "kaputt/teil c/轮毂.json").write_bytes(b"{")
    linux, windows = (system.run("validate", "kaputt", status=1) for system in systems)
    assert "轮毂" in linux
    assert windows.replace("kaputt\\teil c\\", "kaputt/teil c/") == linux.replace(
        "轮毂", r"\u8f6e\u6bc2"
    )


def test_detect_finds_the_same_defects(systems):
    answers = []
    for system in systems:
        kinds = [f"--to={kind}" for kind in ("pictures", "labelme", "coco", "csv", "record")]
        arguments = ("detect", RAW, "--weights", "Modell ü.onnx", "-o", "Befund ä", *kinds)
        printed = system.run(*arguments, "--workers", "3", install="onnx")
        answers.append([json.loads(line.replace("\\\\", "/")) for line in printed.splitlines()])
    assert any(each["detections"] for each in answers[0])
    for ours, theirs in zip(*answers, strict=True):
        for first, second in zip(ours.pop("detections"), theirs.pop("detections"), strict=True):
            # This model enhances each image first.
            assert first["label"] == second["label"]
            assert first["score"] == pytest.approx(second["score"], abs=0.01)
            assert first["bbox"] == pytest.approx(second["bbox"], abs=0.1)
        assert ours == theirs
    # A frame is named by the hash of its enhanced pixels.
    linux, windows = (
        sorted(re.sub("^frames/.*", "frame", name) for name in contents(system.folder / "Befund ä"))
        for system in systems
    )
    assert linux == windows
    for system, other in (systems, systems[::-1]):
        shutil.copytree(other.folder / "Befund ä", system.folder / "Schicht")
        system.run("report", "Schicht", "-o", "Schicht.html")
        assert "8 images" in (system.folder / "Schicht.html").read_text("utf-8")
