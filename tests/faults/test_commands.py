"""Every command that writes, under every fault."""

import json
import os
import random
import shutil
import signal
from typing import NamedTuple

import pytest

import xrayprep
from faults import stage
from helpers import labelled, parts

MANIFEST = "xrayprep-manifest.jsonl"
FINGERPRINTS = ".xrayprep-fingerprints"
MODEL = "model/best.safetensors"
TRAIN = "--model tiny --epochs 2 --batch 3 --device cpu --precision float32"
EVERYTHING = "--to pictures --to csv --to coco --to labelme --threshold 0.9"
ROUNDS = int(os.environ.get("XRAYPREP_FAULT_ROUNDS", "1"))
"""Multiplies the number of moments that are tried."""


class Case(NamedTuple):
    """A command line, what makes it write something else, and how many moments to try."""

    line: str
    otherwise: str
    tries: int = 2


CASES = {
    "prepare": Case(
        "prepare in -o out --alpha 0.5 --to coco --workers 2", "--alpha 0.9 --to voc", 1
    ),
    "enhance": Case("enhance in -o out --workers 2", "--alpha 0.9"),
    "augment": Case("augment in -o out --to coco --workers 2", "--seed 1 --copies 3"),
    "split": Case("split in -o out --to yolo --resplit --workers 2", "--seed 1"),
    "convert": Case("convert in -o out --to voc --workers 2", "--rename pore=hole"),
    "forked": Case("convert many -o out --to coco --workers 2", "--rename pore=hole"),
    "to-coco": Case("convert-labelme-to-coco in -o out/a.json", "--drop pore"),
    "stats": Case("stats in --html out/a.html --workers 2", "--drop pore", 1),
    "draw": Case("draw in -o out --workers 2", "--no-names"),
    "simulate": Case("simulate -o out --count 3 --size 64 --workers 2", "--seed 1 --count 4", 1),
    "train": Case(f"train in -o out --force {TRAIN}", "--seed 1", 1),
    "evaluate": Case(f"evaluate in -o out --weights {MODEL}", "--drop pore", 1),
    "detect": Case(f"detect in -o out --weights {MODEL} {EVERYTHING}", "--threshold 0.001", 1),
    "export": Case(f"export -o out/a.onnx --weights {MODEL}", "", 1),
    "qualify": Case("qualify given/trials.csv -o out", "--size-axis linear", 1),
    "review": Case("review in -o out --predictions given/found.jsonl --workers 2", "--seed 1", 1),
    "report": Case("report given -o out/a.html", "--part part01.tif", 1),
}
DETECTOR = ("train", "evaluate", "detect", "export")
TIMED = {
    "train": (MANIFEST, "resume.safetensors", "metrics.jsonl", "summary.json"),
    "evaluate": (MANIFEST, "evaluation.json"),
}
"""The files that state how long the work took."""


def files_in(folder):
    """Every file's bytes, hidden ones too, but for the lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".xrayprep-lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def lasting(files):
    """The files but for the scratch ones of a run that is under way."""
    return {name: files[name] for name in files if name == FINGERPRINTS or "/." not in f"/{name}"}


class Scene:
    """A command in its folder, with what it writes when nothing goes wrong."""

    def __init__(self, name, folder, server):
        self.name, self.case, self.folder, self.server = name, CASES[name], folder, server
        self.out, self.trains = folder / "out", name == "train"
        self.timed = TIMED.get(name, ())
        self.line = self.case.line.split()
        self.other_line = self.line + self.case.otherwise.split()
        self.inputs = self._inputs()
        self.moments, self.whole = {}, {}
        server(stage.rehearse, folder, self.other_line)
        self.earlier = files_in(self.out)
        for over in (True, False):
            self.reset(over)
            self.moments[over] = server(stage.rehearse, folder, self.line)
            self.whole[over] = files_in(self.out)
        assert self.untimed(self.whole[True]) == self.untimed(self.whole[False])
        assert (self.untimed(self.whole[True]) != self.untimed(self.earlier)) == bool(
            self.case.otherwise
        )

    def _inputs(self):
        return [files_in(self.folder / name) for name in ("in", "many", "model", "given")]

    def untimed(self, files):
        return {name: None if name in self.timed else files[name] for name in files}

    def reset(self, over):
        """Leave no output, or else that of a run with other settings."""
        shutil.rmtree(self.out, ignore_errors=True)
        for name, data in self.earlier.items() if over else ():
            (self.out / name).parent.mkdir(parents=True, exist_ok=True)
            (self.out / name).write_bytes(data)

    def trials(self, seed, wanted=lambda moment: moment.path.startswith("out"), tries=None):
        """Yield seeded moments, in turns with an earlier output in the way and without."""
        rng = random.Random(f"{self.name} {seed}")
        first = rng.randrange(2)
        for turn in range((tries or self.case.tries) * ROUNDS):
            self.reset(over := turn % 2 == first)
            numbers = [at for at, moment in enumerate(self.moments[over]) if wanted(moment)]
            if numbers:
                number = rng.choice(numbers)
                print(f"moment {number}, {self.moments[over][number]}, over an earlier run: {over}")
                yield number, self.moments[over]

    def perform(self, *fault, line=None):
        ended = self.server(stage.perform, self.folder, line or self.line, *fault)
        assert "Traceback" not in ended.err
        return ended

    def check_nothing_is_torn(self):
        assert self._inputs() == self.inputs
        found = lasting(files_in(self.out))
        states = [{}, self.earlier, self.whole[True]]
        for name, data in found.items():
            if self.trains and name.endswith(".safetensors"):
                import safetensors

                assert safetensors.deserialize(data)
            elif name.endswith(".json") and name in self.timed:
                assert json.loads(data)
            elif not name.endswith(MANIFEST) and not self.trains:
                assert any(state.get(name) == data for state in states), name
        if MANIFEST not in found or json.loads(found[MANIFEST].partition(b"\n")[0])["finished"]:
            assert self.untimed(found) in map(self.untimed, states)
        elif self.name not in (*DETECTOR, "draw", "qualify", "review"):
            with pytest.raises(xrayprep.InputError, match="did not finish"):
                xrayprep.load(self.out)

    def check_recovery(self):
        self.check_nothing_is_torn()
        line = self.line
        # A finished run of other settings is still there if this one was stopped before it wrote.
        state = files_in(self.out).get("resume.safetensors")
        if self.trains and state not in (None, self.earlier["resume.safetensors"]):
            line = [*line, "--resume"]
        ended = self.perform(line=line)
        assert ended.code == 0, ended.err
        assert self.untimed(files_in(self.out)) == self.untimed(self.whole[True])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    parts(folder / "in", 8)
    for number in range(130):
        labelled(folder / f"many/{number:03}.png", number, size=(16, 16))
    write_given(folder / "given", sorted(folder.glob("in/*.tif")))
    return folder


def write_given(folder, images):
    """What `qualify`, `review` and `report` read: a table, some detections and a record."""
    folder.mkdir()
    rng = random.Random(0)
    trials = (f"{size},{size > rng.gauss(30, 10):d}\n" for size in range(1, 90))
    (folder / "trials.csv").write_text("size,hit\n" + "".join(trials))
    found = [{"label": "pore", "score": 0.8, "bbox": [50, 10, 9, 9]}]
    head = {"kind": "image", "version": 1, "xrayprep": "0.2.0", "time": "2026-03-01T06:00:00Z"}
    head |= {"model": None, "threshold": 0.5, "limits": {}, "verdict": "reject", "sha256": None}
    lines = (
        head | {"number": number, "part": path.name, "path": str(path), "detections": found}
        for number, path in enumerate(images, 1)
    )
    text = "".join(f"{json.dumps(each)}\n" for each in lines)
    for name in ("found.jsonl", "record.jsonl"):
        (folder / name).write_text(text)


def on_one_worker(name):
    """Under pytest-xdist, have a scene rehearsed once, and the model trained once."""
    group = "faults of the detector" if name in DETECTOR else f"faults of {name}"
    return pytest.param(name, marks=pytest.mark.xdist_group(group))


@pytest.fixture(scope="module", params=[on_one_worker(name) for name in CASES])
def scene(request, folder, server):
    if request.param in DETECTOR and not (folder / MODEL).exists():
        server(stage.warm_detector, folder / "in", folder / "warm")
        server(stage.rehearse, folder, f"train in -o model {TRAIN}".split())
    if request.param == "export":
        server(stage.trace_once, folder.with_name(f"{folder.name}.onnx"))
    shutil.rmtree(folder / "out", ignore_errors=True)
    return Scene(request.param, folder, server)


def test_kill_9(scene):
    for moment, _ in scene.trials("kill", tries=2 * scene.case.tries):
        assert scene.perform(stage.signalled, moment, signal.SIGKILL).code == -signal.SIGKILL
        scene.check_recovery()


@pytest.mark.parametrize("number, name", [(signal.SIGINT, "Ctrl-C"), (signal.SIGTERM, "SIGTERM")])
def test_a_stop_is_named(scene, number, name):
    for moment, _ in scene.trials(name, lambda _: True, tries=(scene.case.tries + 1) // 2):
        ended = scene.perform(stage.signalled, moment, number)
        assert (ended.code, ended.err.splitlines()[-1]) == (
            128 + number,
            f"error: stopped by {name}",
        )
        scene.check_recovery()


def test_a_full_disk_is_named(scene):
    for moment, _ in scene.trials("full", lambda moment: moment.writes):
        ended = scene.perform(stage.disk_fills, moment)
        assert ended.code == 2
        assert ended.err.splitlines()[-1].startswith("error: cannot write out/")
        assert ended.err.endswith(": File too large\n")
        left = files_in(scene.out)
        assert left == lasting(left)
        scene.check_recovery()


def test_death_in_the_middle_of_a_file(scene):
    for moment, _ in scene.trials("torn", lambda moment: moment.writes, tries=1):
        assert scene.perform(stage.disk_fills, moment, True).code != 0
        scene.check_recovery()


@pytest.mark.parametrize("over", [True, False])
def test_a_read_only_output_is_named(scene, over):
    scene.reset(over)
    paths = [scene.out, *scene.out.rglob("*")] if over else [scene.folder]
    for path in paths:
        path.chmod(0o555)
    try:
        ended = scene.perform(stage.unprivileged)
    finally:
        for path in paths:
            path.chmod(0o755)
    assert ended.code == 2
    assert ended.err.splitlines()[-1].startswith("error: cannot write out")
    assert ended.err.endswith(": Permission denied\n")
    assert files_in(scene.out) == (scene.earlier if over else {})


def test_a_file_that_vanishes_is_named(scene):
    def is_input(moment):
        needed = scene.name != "detect" or not moment.path.endswith(".json")
        return needed and moment.path.startswith(("in/", "many/", "model/", "given/"))

    for moment, moments in scene.trials("vanish", is_input):
        path = moments[moment].path
        ended = scene.perform(stage.vanishes, path, moments[:moment].count(moments[moment]))
        (scene.folder / "gone").rename(scene.folder / path)
        assert ended.code == 2
        assert path in ended.err
        assert scene.perform().code == 0
        found, whole = scene.untimed(files_in(scene.out)), scene.untimed(scene.whole[True])
        differing = {name for name in found | whole if found.get(name) != whole.get(name)}
        # Images keep their COCO ids from run to run, so the one that was missing gets the last.
        numbered = {MANIFEST, "coco-images.json", "coco-images.results.json"}
        assert differing <= (numbered if scene.name == "detect" else set())


def test_two_runs_at_one_output_leave_the_work_of_one(scene):
    for moment, _ in scene.trials("two", tries=(scene.case.tries + 1) // 2):
        both = scene.server(stage.overlap, scene.folder, scene.line, scene.other_line, moment)
        assert [ended.code for ended in both] == [0, 0], both
        outcomes = map(scene.untimed, (scene.whole[True], scene.earlier))
        assert scene.untimed(files_in(scene.out)) in outcomes


@pytest.mark.parametrize("line", ["prepare in -o out", "stats in --html out/a.html"])
def test_a_file_that_vanishes_before_the_report_reads_it_is_named(folder, server, line):
    shutil.rmtree(folder / "out", ignore_errors=True)
    path = "in/part00.tif"
    reads = [each.path for each in server(stage.rehearse, folder, line.split())].count(path)
    shutil.rmtree(folder / "out")
    ended = server(stage.perform, folder, line.split(), stage.vanishes, path, reads - 1)
    (folder / "gone").rename(folder / path)
    assert ended.code == 2
    assert f"{path}: it vanished" in ended.err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_batch_that_is_stopped_costs_the_earlier_ones_nothing(tmp_path, server, number):
    parts(tmp_path / "first", 6)
    for seed in range(20, 23):
        labelled(tmp_path / f"second/part{seed}.tif", seed)
    out, line = tmp_path / "out", ["prepare", "second", "-o", "out", "--workers", "2"]
    server(stage.rehearse, tmp_path, ["prepare", "first", "-o", "out"])
    shutil.copytree(out, tmp_path / "saved")
    images = {name: data for name, data in files_in(out).items() if name.endswith(".jpg")}
    moments = server(stage.rehearse, tmp_path, line)
    whole = files_in(out)
    in_output = [at for at, moment in enumerate(moments) if moment.path.startswith("out")]
    for moment in random.Random(number).sample(in_output, min(len(in_output), 4 * ROUNDS)):
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "saved", out)
        assert server(stage.perform, tmp_path, line, stage.signalled, moment, number).code != 0
        assert files_in(out).items() >= images.items(), moments[moment]
        ended = server(stage.perform, tmp_path, line)
        assert ended.code == 0, (moments[moment], ended.err)
        assert files_in(out) == whole, moments[moment]
