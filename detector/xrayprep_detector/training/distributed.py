"""The processes of a run: those that `torchrun` started, or just this one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from xrayprep.errors import UsageError, counted
from xrayprep_detector.backends.engine import Precision
from xrayprep_detector.backends.torch_engine import Runtime, choose_runtime

_TIMEOUT = timedelta(hours=2)
"""How long the others wait while the first process validates and saves."""


@dataclass(frozen=True)
class Distributed:
    """This process's place among `world_size`. The first one keeps time, validates and writes."""

    runtime: Runtime
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the first process."""
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of every process's values."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values / self.world_size

    def broadcast(self, value: float) -> float:
        """Return the first process's value."""
        return self._from_main(torch.tensor(value, dtype=torch.float64)).item()

    def broadcast_bytes(self, data: bytes) -> bytes:
        """Return the first process's bytes, so that machines need no common disk."""
        if self.world_size == 1 or not (length := int(self.broadcast(len(data)))):
            return data
        buffer = bytearray(data if self.is_main else length)
        return self._from_main(torch.frombuffer(buffer, dtype=torch.uint8)).numpy().tobytes()

    def _from_main(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            tensor = tensor.to(self.runtime.device)
            dist.broadcast(tensor, 0)
        return tensor.cpu()


def _take_own_gpu() -> str:
    """Make this process's GPU the current one, before anything is put on any, and name it."""
    number, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if number >= count:
        raise UsageError(
            f"each process needs its own GPU, but this machine has {counted(count, 'GPU')}; "
            "lower --nproc-per-node, or pass --device cpu"
        )
    torch.cuda.set_device(number)
    return f"cuda:{number}"


@contextmanager
def join_processes(device: str, precision: Precision) -> Iterator[Distributed]:
    """Yield this process's place. Alone, it opens no process group and no socket."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield Distributed(choose_runtime(device, precision))
        return
    # Decided without opening a device, or every process would take memory on the first GPU.
    on_cuda = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    runtime = choose_runtime(_take_own_gpu() if on_cuda else device, precision)
    if ours := not dist.is_initialized():
        dist.init_process_group("nccl" if on_cuda else "gloo", timeout=_TIMEOUT)
    try:
        yield Distributed(runtime, dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
