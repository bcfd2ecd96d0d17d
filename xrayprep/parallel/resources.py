"""How many workers fit: the cores and memory of this machine, or of its container."""

from __future__ import annotations

import heapq
import itertools
import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")

_MAX_DEFAULT_WORKERS = 16
_WORKER_BYTES = 128 * 2**20
"""What a worker takes besides the arrays that grow with its image."""


def default_workers(needs: Iterable[int] = ()) -> int:
    """Return one worker per usable core, at most 16, and no more than the free memory holds.

    Args:
        needs: The bytes that each item takes while it is worked on. The largest may all be in
            hand at once.
    """
    cores = min(usable_cores(), _MAX_DEFAULT_WORKERS)
    largest = heapq.nlargest(cores, itertools.chain(needs, [0] * cores))
    free = free_memory()
    totals = itertools.accumulate(need + _WORKER_BYTES for need in largest)
    return max(1, sum(total <= free for total in totals))


def usable_cores() -> int:
    """Return the cores that this process may run on, or its CPU quota if that is less."""
    cores = _allowed_cores()
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if period:
                cores = min(cores, math.ceil(quota / period))
    return max(1, cores)


def _allowed_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    if sys.platform == "win32":
        import ctypes

        own, every = ctypes.c_size_t(), ctypes.c_size_t()
        this_process, masks = ctypes.c_void_p(-1), map(ctypes.byref, (own, every))
        # The masks cover one group of 64 cores, so they count only if they differ.
        if (
            ctypes.windll.kernel32.GetProcessAffinityMask(this_process, *masks)
            and 0 < own.value < every.value
        ):
            return own.value.bit_count()
    return os.cpu_count() or 1


def free_memory() -> float:
    """Return the bytes that this process may still take, or infinity if that is unknown."""
    available = _table(PROC / "meminfo").get("MemAvailable:")
    free = _free_without_proc() if available is None else available * 1024
    for group in _groups("memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        if limits := _numbers(*(group / name for name in names)):
            # The stated usage would include cached files, which give way.
            used = _table(group / "memory.stat")
            free = min(free, min(limits) - used.get("anon", used.get("total_rss", 0)))
    return free


def _free_without_proc() -> float:
    if sys.platform == "win32":
        import ctypes

        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its size, all memory, free memory, ...
        return float(status[2]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, v1 or v2, and of all above them.

    Any of them may set a limit. In a container, the top folder is often the container's own.
    """
    for line in _text(PROC / "self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for each in (group, *group.parents):
                yield CGROUPS / (controllers and controller) / each


def _numbers(*files: Path) -> list[int]:
    """Return the numbers in some files, less `max` and -1, which stand for no limit."""
    return [int(word) for file in files for word in _text(file).split() if word.isdecimal()]


def _table(file: Path) -> dict[str, float]:
    rows = (line.split() for line in _text(file).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
