"""Settings of the whole process, which a command may change and the library may not."""

from __future__ import annotations

import atexit
import ctypes
import gc
import mmap
import os
import sys

_NETWORK_COMMANDS = ("serve", "review", "qualify", "train", "evaluate", "detect")
_COMMANDS_WITHOUT_BLAS = ("enhance", "augment", "convert", "convert-labelme-to-coco", "draw")
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_OBJECTS_WITHOUT_PIXELS = 200_000
"""Labels are many small objects, all in use. Among pixels, one cycle could hold a whole image."""

_MB = 2**20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_LARGEST_BLOCK = 32 * _MB  # glibc maps anything larger afresh, whatever it is told.
_THREAD_HEAP = 64 * _MB
_HUGE_BLOCKS = 14


def tune_process(arguments: list[str]) -> None:
    """Set up the collector, the allocator and BLAS for a command line, before NumPy loads."""
    command = arguments[0] if arguments else ""
    html = any(each.startswith("--html") for each in arguments)
    labels_only = command == "convert-labelme-to-coco" or (command == "stats" and not html)
    # Searching imported modules for cycles, as they load and at exit, is a quarter of a short run.
    gc.set_threshold(_OBJECTS_WITHOUT_PIXELS if labels_only else _OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    keep_freed_memory(network=command in _NETWORK_COMMANDS)
    if command in _COMMANDS_WITHOUT_BLAS:
        # NumPy and OpenCV each start BLAS threads, which spin for a while beside the workers.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def keep_freed_memory(*, network: bool = False) -> None:
    """Have glibc keep one image's working memory for the next. Without glibc, do nothing.

    By default it hands each large array back to the kernel, and the next image pays a page fault
    for every 4 KB.

    Args:
        network: Keep 512 MB instead of 64, in huge pages where it can, for a network's tensors.
    """
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, (512 if network else 64) * _MB)
    if not network:
        return
    libc.mallopt(_M_TOP_PAD, _THREAD_HEAP)  # Else a thread's heap is unmapped when it empties.
    # The advice outlives these blocks, which are never touched and so cost nothing.
    libc.malloc.restype = ctypes.c_void_p
    size = _LARGEST_BLOCK - _MB
    blocks = [libc.malloc(ctypes.c_size_t(size)) for _ in range(_HUGE_BLOCKS)]
    for block in filter(None, blocks):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size + mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
