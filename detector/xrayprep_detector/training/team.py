"""The processes of a run: those that `torchrun` started, or just this one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from xrayprep_detector.backends.engine import Precision
from xrayprep_detector.backends.torch_engine import Runtime, choose_runtime

_PATIENCE = timedelta(hours=2)
"""How long the others wait while the first process validates and saves."""


@dataclass(frozen=True)
class Team:
    """This process's place among `size`. The first one keeps time, validates and writes."""

    runtime: Runtime
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the first process."""
        return self.rank == 0

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of every process's values."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size

    def agree(self, value: float) -> float:
        """Return the first process's value."""
        return self._broadcast(torch.tensor(value, dtype=torch.float64)).item()

    def share(self, data: bytes) -> bytes:
        """Return the first process's bytes, so that machines need no common disk."""
        if self.size == 1 or not (length := int(self.agree(len(data)))):
            return data
        buffer = bytearray(data if self.leads else length)
        return self._broadcast(torch.frombuffer(buffer, dtype=torch.uint8)).numpy().tobytes()

    def _broadcast(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            tensor = tensor.to(self.runtime.device)
            distributed.broadcast(tensor, 0)
        return tensor.cpu()


@contextmanager
def join_team(device: str, precision: Precision) -> Iterator[Team]:
    """Yield this process's place. Alone, it opens no process group and no socket."""
    runtime = choose_runtime(device, precision)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield Team(runtime)
        return
    on_cuda = runtime.device.type == "cuda"
    if on_cuda:
        runtime = choose_runtime(f"cuda:{os.environ.get('LOCAL_RANK', 0)}", precision)
        torch.cuda.set_device(runtime.device)
    if ours := not distributed.is_initialized():
        distributed.init_process_group("nccl" if on_cuda else "gloo", timeout=_PATIENCE)
    try:
        yield Team(runtime, distributed.get_rank(), distributed.get_world_size())
    finally:
        if ours:
            distributed.destroy_process_group()
