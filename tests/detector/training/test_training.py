import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch

import xrayprep
from helpers import contents, labelled, parts, save, texture
from xrayprep import InputError, OutputError, RunOptions, UsageError, XrayprepError
from xrayprep_detector import TrainOptions, evaluate
from xrayprep_detector.checkpoints.weights import read_checkpoint, unpack
from xrayprep_detector.models.deim.model import Deim
from xrayprep_detector.training.settings import parse_duration
from xrayprep_detector.training.state import Callbacks, RunState
from xrayprep_detector.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("one_thread")

SCRIPT = """
import os, signal, sys
from xrayprep_detector import evaluate, TrainOptions, train
from xrayprep_detector.models import TINY
from xrayprep_detector.training import loop
from xrayprep_detector.training.state import Callbacks

def die(epoch, left):
    os.kill(os.getpid(), signal.SIGKILL)

def run(self, inner=loop.Loop.run):
    result = inner(self)
    total = sum(each.double().sum().item() for each in self.trainer.network.parameters())
    with open(f"{sys.argv[2]}.{self.distributed.rank}", "w") as file:
        file.write(repr((self.state.steps, total)))
    return result

loop.Loop.run = run
callbacks = Callbacks(epoch=die) if sys.argv[3] == "die" else None
options = TrainOptions(model=TINY, epochs=4, batch=3)
train(sys.argv[1], sys.argv[2], options, device="cpu", resume=True, callbacks=callbacks)
"""
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def interrupt(*_):
    raise KeyboardInterrupt


def splits_of(result):
    return json.loads(result.best.with_name("splits.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_tiny_model_overfits(overfitted):
    _, result = overfitted
    assert result.val.ap50 > 0.9
    assert result.skipped == 0


def test_command_needs_only_a_source(cli, tmp_path):
    parts(tmp_path / "data")
    result = cli("train", tmp_path / "data", "-o", tmp_path / "run", "--epochs", 1, "--json")
    assert result.code == 0 and not torch.distributed.is_initialized()
    assert all(word in result.err for word in ("96×64", "batch ", "device: ", "left"))
    assert read_checkpoint(result.json["best"])[0].classes == ("crack", "pore")
    assert {"curves.png", "last.safetensors", "summary.json"} <= contents(tmp_path / "run").keys()
    ap50 = result.json["val"]["ap50"]
    assert evaluate(tmp_path / "data", result.json["best"], split="val").ap50 == ap50
    assert lines(tmp_path / "run/metrics.jsonl")[0]["ap50"] == pytest.approx(ap50, abs=0.02)
    splits = json.loads((tmp_path / "run/splits.json").read_text())
    assert len({*splits["train"], *splits["val"]}) == 10 and len(splits["val"]) in (2, 3)


def test_resuming_after_a_kill_gives_the_same_bytes(quick, data, tmp_path):
    whole = quick(data, "whole", epochs=4, run=RunOptions(workers=1))
    command = [sys.executable, "-c", SCRIPT, data, tmp_path / "run", "die"]
    assert subprocess.run(command, env=ONE_THREAD).returncode == -signal.SIGKILL
    assert len(lines(tmp_path / "run/metrics.jsonl")) == 1
    (tmp_path / "run/best.safetensors").unlink(missing_ok=True)
    resumed = quick(data, epochs=None, batch=None, resume=True, run=RunOptions(workers=3))
    assert resumed.last.read_bytes() == whole.last.read_bytes()
    assert resumed.best.read_bytes() == whole.best.read_bytes()
    losses = [[e["loss"] for e in lines(tmp_path / n / "metrics.jsonl")] for n in ("run", "whole")]
    assert losses[0] == losses[1]
    resumed.best.unlink()
    assert quick(data, epochs=4, resume=True).best.read_bytes() == whole.best.read_bytes()


def test_an_unfinished_run_is_kept_and_resumes_only_as_it_was(quick, data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        quick(data, epochs=2, callbacks=Callbacks(epoch=interrupt))
    before = contents(tmp_path / "run")
    with pytest.raises(OutputError, match="--resume"):
        quick(data, epochs=2)
    with pytest.raises(UsageError, match="--epochs 3"):
        quick(data, epochs=3, resume=True)
    save(data / "train/part00.tif", texture(99))
    with pytest.raises(InputError, match="changed"):
        quick(data, epochs=2, resume=True)
    assert contents(tmp_path / "run") == before
    assert quick(data, run=RunOptions(force=True)).epochs == 1


def test_two_processes_under_torchrun_keep_one_model(data, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "script.py",
        data,
        "run",
        "live",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(command, cwd=tmp_path, env=ONE_THREAD | loopback, check=True, timeout=300)
    assert (tmp_path / "run.0").read_text() == (tmp_path / "run.1").read_text()
    state, _ = unpack((tmp_path / "run/resume.safetensors").read_bytes(), RunState, "")
    assert (state.plan.batch, state.steps, state.progress) == (4, 8, 1)


def test_a_time_limit_covers_the_whole_schedule(quick, data, tmp_path, monkeypatch):
    clock, rates = [0.0], []

    def step(self, batch, number, progress):
        clock[0] += 60 if number == 1 else 5  # The first step compiles.
        rates.append(self.rate(number, progress) / 1e-3)
        return {"loss": 1.0}

    monkeypatch.setattr(Trainer, "step", step)
    for module in ("loop", "job"):
        monkeypatch.setattr(f"xrayprep_detector.training.{module}.monotonic", lambda: clock[0])
    result = quick(data, epochs=None, batch=1, time=300, learning_rate=1e-3, started=-40)
    assert 285 <= result.seconds <= 300
    assert rates[1] < 0.1 and max(rates) == 1 and rates[-1] < 0.05


def test_time_that_is_already_up_still_gives_a_model(quick, data):
    notes = []
    late = time.monotonic() - 5
    result = quick(data, epochs=None, time=1, started=late, callbacks=Callbacks(note=notes.append))
    assert result.steps == 1 and result.best.exists() and "only 1 step" in " ".join(notes)


def test_leaks_are_refused_unless_allowed(cli, quick, data, tmp_path):
    labelled(data / "val/again.tif", 0)
    result = cli("train", data, "-o", tmp_path / "run")
    assert result.code == 2 and "again.tif" in result.err and "--allow-leaks" in result.err
    assert read_checkpoint(quick(data, allow_leaks=True).best)[0].training.allow_leaks


def test_the_test_split_chooses_nothing(quick, data):
    without = quick(data, "without")
    labelled(data / "test/other.tif", 50, size=(64, 200))
    tested = quick(data, "with")
    assert tested.best.read_bytes() == without.best.read_bytes()
    assert (without.test, tested.test.images) == (None, 1)
    assert tested.test.threshold == tested.val.threshold
    shutil.rmtree(data / "val")
    assert "other.tif" not in splits_of(quick(data))["val"]


def test_unreadable_images_fail_the_run_unless_skipped(quick, data):
    for name in ("train/part01.tif", "val/part07.tif"):
        (data / name).write_bytes((data / name).read_bytes()[:2000])
    with pytest.raises(InputError, match=r"(?s)part01.*part07"):
        quick(data)
    result = quick(data, run=RunOptions(skip_bad=True))
    assert result.val.images == 2 and len(result.findings) == 2


def test_sound_images_train_and_unlabelled_ones_do_not(quick, data):
    save(data / "train/bare.tif", texture(40))
    result = quick(data, batch=1, recipe="paper", image_size=32)
    assert (result.steps, result.skipped) == (6, 0)
    assert [item.code for item in result.findings] == ["unlabelled"]


def test_data_that_teach_nothing_are_refused(quick, tmp_path):
    save(tmp_path / "bare/a.tif", texture())
    labelled(tmp_path / "blank/a.tif", shapes=[])
    save(tmp_path / "blank/a.tif", texture() * 0)
    for name, cause in (("bare", "no labelled image.*as-sound"), ("blank", "none shows metal")):
        with pytest.raises(InputError, match=cause):
            quick(tmp_path / name)
    labelled(tmp_path / "one/a.tif")
    assert quick(tmp_path / "one").validated_on == "train"


def test_the_enhancement_is_carried_and_may_not_be_mixed(quick, data, tmp_path):
    xrayprep.enhance(data, tmp_path / "enhanced", recipe="strong", quality=80)
    carried = read_checkpoint(quick(tmp_path / "enhanced").best)[0].preprocessing.enhancement
    assert carried.recipe.settings == xrayprep.load_recipe("strong").settings
    assert carried.jpeg_quality == 80
    labelled(tmp_path / "enhanced/val/raw.tif", 60)
    with pytest.raises(InputError, match=r"mix enhancement recipes.*raw\.tif"):
        quick(tmp_path / "enhanced", "mixed")


def test_a_step_that_is_not_finite_changes_nothing(quick, data, monkeypatch):
    step = Trainer.step

    def spoilt(self, batch, number, progress):
        if number != 2:
            return step(self, batch, number, progress)
        before = {name: each.clone() for name, each in self.state().items()}
        batch[0].pixels[:] = float("nan")
        terms = step(self, batch, number, progress)
        torch.testing.assert_close(self.state(), before, rtol=0, atol=0)
        return terms

    monkeypatch.setattr(Trainer, "step", spoilt)
    assert quick(data, batch=2).skipped == 1


def test_lasting_nan_stops_the_run(quick, data, monkeypatch):
    monkeypatch.setattr(Deim, "loss", lambda self, *_: {"l": next(self.parameters()).sum() / 0})
    with pytest.raises(XrayprepError, match="not finite in 10 steps"):
        quick(data, batch=1, epochs=3)


def test_files_of_others_are_not_replaced(quick, data, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/best.safetensors").write_text("mine")
    with pytest.raises(OutputError, match="did not write it"):
        quick(data)
    with pytest.raises(UsageError, match="overlap"):
        quick(data, "data/run")
    assert (tmp_path / "run/best.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--time", "15", "15m"),
        ("--time", "0s", "above 0"),
        ("--epochs", "0", "above 0"),
        ("--image-size", "100", "multiple of 32"),
        ("--model", "wheel_n", "did you mean 'wheel-n'"),
        ("--recipe", "strong", "default or paper"),
        ("--device", "cuda:99", "not available"),
        ("--device", "abacus", "not available"),
        ("--precision", "float16", "bfloat16"),
    ],
)
def test_bad_settings(cli, data, tmp_path, flag, value, said):
    result = cli("train", data, "-o", tmp_path / "run", flag, value)
    assert result.code == 2 and said in result.err
    assert not (tmp_path / "run").exists()


def test_durations_and_rates():
    assert [parse_duration(text) for text in ("90s", "1.5m", "1h30m")] == [90, 90, 5400]
    with pytest.raises(UsageError, match="--learning-rate"):
        TrainOptions(learning_rate=float("nan"))


def test_a_model_outlives_a_dataset_and_a_failed_run_in_its_folder(quick, data, tmp_path):
    best = quick(data).best
    model = best.read_bytes()
    xrayprep.enhance(data, tmp_path / "run")
    assert best.read_bytes() == model
    (tmp_path / "run/resume.safetensors").unlink()
    with pytest.raises(OutputError, match="no resume"):
        quick(data, resume=True)
    with pytest.raises(KeyboardInterrupt):
        quick(
            data, epochs=9, seed=1, run=RunOptions(force=True), callbacks=Callbacks(epoch=interrupt)
        )
    assert best.read_bytes() == model


def test_resuming_keeps_the_precision(quick, data):
    for precision in ("float32", "bfloat16"):
        with pytest.raises(KeyboardInterrupt):
            quick(
                data, precision, epochs=2, precision=precision, callbacks=Callbacks(epoch=interrupt)
            )
        notes = []
        quick(data, precision, epochs=2, resume=True, callbacks=Callbacks(note=notes.append))
        assert f"device: cpu, {precision}" in notes


def test_the_raw_originals_of_training_images_are_known_again(quick, data, tmp_path):
    best = quick(xrayprep.enhance(data, tmp_path / "enhanced").output).best
    assert evaluate(data, best, split="train").seen_in_training == 6


def test_a_val_whose_defects_are_all_ignored_is_not_scored_on(quick, data):
    for path in (data / "val").glob("*.json"):
        path.write_text(path.read_text().replace('"flags": {}', '"flags": {"difficult": true}'))
    result = quick(data)
    assert result.validated_on == "train"
    assert len(json.loads((result.best.parent / "splits.json").read_text())["val"]) == 3
