"""A real Dask scheduler and two workers, all on the loopback interface."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pydicom
import pytest
from msgspec.structs import replace

import xrayprep
from helpers import contents, labelled, parts, save, shape, texture, write_labelme
from xrayprep import RunOptions
from xrayprep.errors import WorkerError
from xrayprep.parallel import cluster as cluster_module

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.xdist_group("cluster")

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self):
        file = self.folder / "scheduler.json"
        file.unlink(missing_ok=True)
        self.scheduler = self._launch("dask_scheduler", "--port", "0", "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert self.scheduler.poll() is None
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]
        self.client = distributed.Client(self.address, set_as_default=False)

    def two_workers(self):
        workers = [each for each in self.processes[1:] if each.poll() is None]
        for _ in range(2 - len(workers)):
            options = ("--no-nanny", "--nthreads", "1", "--local-directory", self.folder)
            workers.append(self._launch("dask_worker", self.address, *options))
        pids = {each.pid for each in workers}
        while set((found := self.client.run(os.getpid, on_error="ignore")).values()) != pids:
            assert all(each.poll() is None for each in workers)
            time.sleep(0.05)
        self.workers = {name: each for name in found for each in workers if each.pid == found[name]}

    def _launch(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *arguments, *LOOPBACK]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        return self.processes[-1]

    def stop(self):
        with contextlib.suppress(AttributeError):
            self.client.close()
        for process in self.processes:
            process.kill()
            process.wait()
        self.processes.clear()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def cluster(started):
    if started.scheduler.poll() is not None:  # A test killed it.
        started.stop()
        started.start()
    started.two_workers()
    return started


@pytest.fixture
def source(tmp_path):
    labelled(tmp_path / "in/copy.png", 3)
    return parts(tmp_path / "in", 24)


def images_read_by(cluster):
    """Return a call that gives the number of images which each worker has opened since now."""

    def watch(dask_worker):
        opened = dask_worker.opened = []
        sys.addaudithook(
            lambda event, at: event == "open" and str(at[0]).endswith(".tif") and opened.append(1)
        )

    cluster.client.run(watch)
    return lambda: list(cluster.client.run(lambda dask_worker: len(dask_worker.opened)).values())


@pytest.mark.parametrize("line", ["enhance --preview", "augment --to yolo", "prepare"])
def test_the_bytes_equal_a_local_run(cluster, source, tmp_path, cli, line):
    command = [*line.split(), source, "--json", "-o"]
    local = cli(*command, tmp_path / "local")
    read = images_read_by(cluster)
    spread = cli(*command, tmp_path / "other", "--scheduler", cluster.address)
    assert (spread.code, spread.out.replace("/other", "/local")) == (0, local.out)
    assert sum(read()) >= 24 + 2 * 9  # Each worker is also asked to look at up to nine.
    theirs, ours = contents(tmp_path / "other"), contents(tmp_path / "local")
    assert theirs.keys() == ours.keys()
    # The report names its folder.
    assert [name for name in ours if ours[name] != theirs[name]] in ([], ["report.html"])
    assert cli(*command, tmp_path / "other", "--scheduler", cluster.address).json["written"] == 0


def detector_frames(folder, numbers):
    """Bare frames, DICOM files and stacks, with LabelMe files and with masks."""
    (folder / "in").mkdir(parents=True, exist_ok=True)
    for number in numbers:
        path = folder / f"in/part{number}{('.raw', '.dcm', '.tif')[number % 3]}"
        pixels = texture(number) + 200
        pixels[:20, :30] += 40_000  # An open beam, which bends the window.
        if path.suffix == ".raw":
            path.write_bytes(pixels.tobytes())
        elif path.suffix == ".dcm":
            data = pydicom.Dataset()
            data.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
            data.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
            data.SOPInstanceUID, data.PixelSpacing = f"1.2.{number}", [0.1, 0.2]
            data.save_as(path, enforce_file_format=True)
        else:
            save(path, np.stack([pixels, pixels + 3]))
        save(
            folder / f"masks/{path.stem}.png", np.pad(np.full((4, 6), 255, np.uint8), [[30], [45]])
        )
        write_labelme(path.with_suffix(".json"), path.name, [shape()])
    save(folder / "dark.tif", np.full((64, 96), 100, np.uint16))
    save(folder / "flat.tif", np.random.default_rng(0).normal(50_000, 500, (64, 96)).astype("u2"))
    return "--raw 96x64 --page mean --dark ../dark.tif --flat ../flat.tif"


def test_detector_frames_masks_and_later_batches_give_the_same_bytes(
    cluster, tmp_path, cli, monkeypatch
):
    def run_both(line):
        outcomes = []
        for name, flags in (("local", ()), ("other", ("--scheduler", cluster.address))):
            (tmp_path / name).mkdir(exist_ok=True)
            monkeypatch.chdir(tmp_path / name)
            outcome = cli(*line.split(), "--json", *flags)
            assert outcome.code == 0, outcome.err
            outcomes.append((outcome.out.replace("/other/", "/local/"), contents(tmp_path / name)))
        assert outcomes[0] == outcomes[1], line

    frames = detector_frames(tmp_path, range(9))
    read = images_read_by(cluster)
    run_both(f"enhance ../in -o strong --recipe strong --format tif {frames}")
    run_both(f"augment ../in -o more --masks ../masks --to masks --quarter-turns {frames}")
    run_both(f"validate ../in {frames}")
    run_both(f"prepare ../in -o grown {frames}")
    detector_frames(tmp_path, range(9, 14))
    (tmp_path / "in/part0.json").unlink()
    (tmp_path / "in/part0.raw").unlink()
    write_labelme(tmp_path / "in/part1.json", "part1.dcm", [shape("crack")])
    run_both(f"prepare ../in -o grown --prune {frames}")
    run_both(f"prepare ../in -o grown --resplit --seed 1 {frames}")
    assert cli("simulate", "--onto", "../in", "-o", "../planted", *frames.split()).code == 0
    run_both("enhance ../planted -o planted --recipe fixed")
    assert sum(read()) > 30


def test_calibration_that_only_the_workers_lack_makes_no_image_bad(
    cluster, tmp_path, cli, monkeypatch
):
    detector_frames(tmp_path, [2])
    monkeypatch.chdir(tmp_path)
    flags = "--page 0 --dark /proc/self/cwd/dark.tif --skip-bad --scheduler"
    outcome = cli("enhance", "in", "-o", "out", *flags.split(), cluster.address)
    assert outcome.code == 2
    assert "this machine does not" in outcome.err and "dark.tif" in outcome.err


def test_validate_finds_what_it_finds_locally(cluster, source, cli):
    damaged = save(source / "damaged.png", texture(50))
    data = damaged.read_bytes()
    damaged.write_bytes(data[:200] + bytes(100) + data[300:])
    local = cli("validate", source, "--json")
    assert {"duplicate", "image-unreadable"} <= {each["code"] for each in local.json["findings"]}
    assert cli("validate", source, "--json", "--scheduler", cluster.address) == local


def test_a_worker_that_is_killed_midway_costs_nothing(cluster, source, tmp_path):
    def die_at_the_fifth_file():
        staged = []

        def hook(event, at):
            if event == "open" and ".xrayprep-scratch" in str(at[0]) and at[1]:
                staged.append(at[0])
                if len(staged) == 5:
                    signal.raise_signal(signal.SIGKILL)

        sys.addaudithook(hook)

    name, victim = next(iter(cluster.workers.items()))
    cluster.client.run(die_at_the_fifth_file, workers=[name])
    xrayprep.augment(source, tmp_path / "out", run=RunOptions(scheduler=cluster.address))
    assert victim.wait(30) == -signal.SIGKILL
    xrayprep.augment(source, tmp_path / "local")
    assert contents(tmp_path / "out") == contents(tmp_path / "local")


@pytest.mark.parametrize("private, cause", [("in", "cannot read"), ("out", "cannot write to")])
def test_workers_without_the_storage_are_named(
    cluster, source, tmp_path, cli, monkeypatch, private, cause
):
    monkeypatch.chdir(tmp_path)
    xrayprep.enhance(source, "out", format="png")
    before = contents(tmp_path / "out")
    # This path leads each process to its own working folder.
    paths = {"in": source, "out": tmp_path / "out", private: f"/proc/self/cwd/{private}"}
    outcome = cli(
        "enhance", paths["in"], "-o", paths["out"], "--force", "--scheduler", cluster.address
    )
    assert outcome.code == 2
    assert outcome.err.startswith("error: worker tcp://127.0.0.1:")
    assert f"{cause} {paths[private]}" in outcome.err
    assert contents(tmp_path / "out") == before


def test_an_image_that_only_the_workers_lack_is_not_skipped_as_bad(
    cluster, source, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    labelled(tmp_path / "private.tif", 70)
    images = [*sorted(source.glob("*.tif")), "/proc/self/cwd/private.tif"]
    dataset = xrayprep.load(images)
    monkeypatch.setattr(cluster_module, "_FILES_COMPARED", 1)
    run = RunOptions(scheduler=cluster.address, skip_bad=True)
    samples = tuple(sorted(dataset.samples, key=lambda sample: "private" in sample.name))
    with pytest.raises(WorkerError, match=r"fails on .*private\.tif.*does not exist"):
        xrayprep.enhance(replace(dataset, samples=samples), tmp_path / "out", run=run)


def test_another_version_is_refused(cluster, source, cli, monkeypatch):
    monkeypatch.setattr(cluster_module, "__version__", "99.0")
    outcome = cli("validate", source, "--scheduler", cluster.address)
    assert outcome.code == 2
    assert f"has xrayprep {xrayprep.__version__}; install 99.0 there" in outcome.err


def test_an_unreachable_scheduler_is_named(source, cli, monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        outcome = cli("validate", source, "--scheduler", address)
    assert outcome.code == 2
    assert outcome.err.startswith(f"error: cannot reach a Dask scheduler at {address}")
    assert "object at 0x" not in outcome.err


@pytest.mark.parametrize("address", ["", "no-port", "smoke://127.0.0.1:1"])
def test_a_malformed_address_starts_no_cluster(source, cli, address):
    outcome = cli("validate", source, "--scheduler", address)
    assert outcome.code == 2
    assert "such as tcp://" in outcome.err


def test_a_missing_extra_says_how_to_install_it(source, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    outcome = cli("validate", source, "--scheduler", "tcp://127.0.0.1:1")
    assert outcome.code == 2
    assert 'pip install ".[cluster]"' in outcome.err


def test_a_cluster_that_is_lost_ends_the_run(cluster, source, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr(cluster_module, "_POLL_SECONDS", 0.05)
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 2.0)
    # With this, a chunk is sent only once the one before it is done.
    monkeypatch.setattr(cluster_module, "_window", lambda threads: 1)

    def killing(processes):
        def progress(*_):
            for process in processes:
                process.kill()
                process.wait()

        return RunOptions(progress=progress, scheduler=cluster.address)

    with pytest.raises(WorkerError, match="has had no worker"):
        xrayprep.enhance(source, tmp_path / "first", run=killing(cluster.workers.values()))
    cluster.two_workers()
    cluster.client.close()
    with pytest.raises(WorkerError, match="lost the Dask scheduler"):
        xrayprep.enhance(source, tmp_path / "out", run=killing([cluster.scheduler]))
    with pytest.raises(xrayprep.InputError, match="did not finish"):
        xrayprep.load(tmp_path / "out")
