"""The default number of workers, under mock cgroup files."""

import os
from pathlib import Path

import pytest

from xrayprep import RunOptions
from xrayprep.dataset.model import Sample
from xrayprep.images.header import Header
from xrayprep.parallel import resources

GB = 2**30
V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n2:cpuset:/\n0::/\n"
V2 = "0::/pods/a\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine of 32 cores and 64 GB, with these cgroup files."""

    def make(groups, files):
        system = {"proc/self/cgroup": groups, "proc/meminfo": f"MemAvailable: {64 * 2**20} kB\n"}
        for name, text in (system | {f"cgroup/{k}": v for k, v in files.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setattr(resources, "PROC", tmp_path / "proc")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path / "cgroup")
    return make


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


def images(*sides):
    headers = (Header("tiff", side, side, 16) for side in sides)
    return [Sample(name="a.tif", path=Path("a.tif"), header=header) for header in headers]


@pytest.mark.parametrize(
    "groups, files, workers",
    [
        ("", {}, 16),
        (V2, {"pods/a/cpu.max": "max 100000", "pods/a/memory.max": "max"}, 16),
        (V2, {"pods/a/cpu.max": "250000 100000"}, 3),
        (V2, {"pods/a/cpu.max": "5000 100000"}, 1),
        (V2, {"pods/a/cpu.max": "800000 100000", "pods/cpu.max": "100000 50000"}, 2),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        (V2, {"pods/b/cpu.max": "100000 100000", "pods/a/cpu.max": "garbage"}, 16),
        (V2, {"pods/a/memory.max": GB // 2}, 4),
        (V2, {"pods/a/memory.max": "max", "pods/memory.high": GB // 4}, 2),
        (V2, {"pods/a/memory.max": GB, "pods/a/memory.stat": f"anon {GB // 4}\nfile {GB // 2}"}, 6),
        (V2, {"pods/a/memory.max": 1000}, 1),
        (V1, quota("cpu/docker/a", -1) | {"memory/memory.limit_in_bytes": 2**63 - 4096}, 16),
        (V1, quota("cpu/docker/a", 150000), 2),
        (V1, quota("cpu", 300000), 3),
        (V1, {"memory/memory.limit_in_bytes": GB, "memory/memory.stat": f"total_rss {GB // 2}"}, 4),
    ],
)
def test_the_default_follows_the_tightest_limit(machine, groups, files, workers):
    machine(groups, files)
    assert RunOptions().runner.count == workers


@pytest.mark.parametrize(
    "gigabytes, sides, workers",
    [
        (8, [2048] * 100, 16),
        (8, [16000] * 100, 1),
        (2, [16000] * 100, 1),
        (16, [16000] * 100, 3),
        (16, [2048] * 99 + [16000], 16),
    ],
)
def test_large_images_get_no_more_workers_than_memory_holds(machine, gigabytes, sides, workers):
    machine(V2, {"pods/a/memory.max": gigabytes * GB})
    assert RunOptions().runner_for(images(*sides)).count == workers


def test_a_stated_number_is_obeyed(machine):
    machine(V2, {"pods/a/memory.max": GB, "pods/a/cpu.max": "100000 100000"})
    assert RunOptions(workers=5).runner_for(images(16000)).count == 5
