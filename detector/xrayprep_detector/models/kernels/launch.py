"""Compiling Numba kernels, and running them on as many threads as torch has."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeAlias

import numba
import torch
from torch import Tensor

Kernel: TypeAlias = Callable[..., None]


def kernel(function: Kernel) -> Kernel:
    """Compile `function` on first use, to run without the GIL and to be cached on disk."""
    compiled: Kernel
    try:
        compiled = numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # Neither the package nor the home folder can be written.
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    return compiled


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return one pool for each process, since a fork inherits no threads."""
    return ThreadPoolExecutor(thread_name_prefix="xrayprep-kernel")


def launch(function: Kernel, tasks: int, *tensors: Tensor) -> None:
    """Call `function(first, last, *arrays)` on ranges that cover `range(tasks)`.

    No two tasks may write to the same place. The result then does not depend on the number of
    threads. Numba's own thread pool is avoided: it ignores torch's limit and outlives no fork.
    """
    arrays = [tensor.detach().numpy() for tensor in tensors]
    threads = max(1, min(torch.get_num_threads(), tasks))
    cuts = [tasks * index // threads for index in range(threads + 1)]
    others = [
        _pool(os.getpid()).submit(function, cuts[index], cuts[index + 1], *arrays)
        for index in range(1, threads)
    ]
    function(cuts[0], cuts[1], *arrays)
    for other in others:
        other.result()
