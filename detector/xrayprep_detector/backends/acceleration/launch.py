"""Compiling Numba kernels, and running them on torch's CPU threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

import numba
import torch
from torch import Tensor

Kernel: TypeAlias = Callable[..., Any]

_JOB = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def kernel(function: Kernel) -> Kernel:
    """Compile `function` on first use, to run without the GIL and to be cached on disk."""
    compiled: Kernel
    try:
        compiled = numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # Neither the package nor the home folder can be written.
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    return compiled


def _as_array(value: object) -> Any:
    """Return a tensor's memory as an array, bfloat16 as int16; anything else as it is."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    return (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()


def launch(function: Kernel, tasks: int, *arguments: object) -> None:
    """Call `function(first, last, *arguments)` on ranges that cover `range(tasks)`.

    Tensors arrive as arrays. No two tasks may write to the same place; the result then does not
    depend on the number of threads.
    """
    arrays = [_as_array(argument) for argument in arguments]
    threads = min(torch.get_num_threads(), tasks)
    if threads <= 1:
        function(0, tasks, *arrays)
        return
    shares = iter(range(threads))
    errors: list[BaseException] = []

    def work(_: object) -> None:
        try:
            for share in shares:
                function(tasks * share // threads, tasks * (share + 1) // threads, *arrays)
        except BaseException as error:  # It cannot pass through a C caller.
            errors.append(error)

    function(0, 0, *arrays)  # Compiles here, where Ctrl-C works.
    if parallel := _openmp():
        parallel(_JOB(work), None, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(threads - 1) as pool:
            pool.map(work, range(threads - 1))
            work(None)
    if errors:
        raise errors[0]


@cache
def _openmp() -> Kernel | None:
    """Return the entry to torch's own thread team, where its runtime has the GNU interface.

    That team spins for a while after each operation, so any other threads would have to fight
    it for the cores.
    """
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [_JOB, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel
