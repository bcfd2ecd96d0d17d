"""Keeping a network's working memory from one image to the next."""

from __future__ import annotations

import ctypes
import mmap
import platform
from functools import cache

_MEGABYTE = 1 << 20
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_LARGEST_BLOCK = 32 * _MEGABYTE  # glibc maps anything larger afresh, whatever it is told.
_THREAD_HEAP = 64 * _MEGABYTE
_HUGE_BLOCKS = 8


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 512 MB of freed memory for reuse, in huge pages where it can.

    By default it hands each large tensor back to the kernel, and the next image pays a page
    fault for every 4 KB. This holds for the whole process; without glibc it does nothing.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, 512 * _MEGABYTE)
    libc.mallopt(_M_TOP_PAD, _THREAD_HEAP)  # Else a thread's heap is unmapped when it empties.
    # The advice outlives these blocks, which are never touched and so cost nothing.
    libc.malloc.restype = ctypes.c_void_p
    size = _LARGEST_BLOCK - _MEGABYTE
    blocks = [libc.malloc(ctypes.c_size_t(size)) for _ in range(_HUGE_BLOCKS)]
    for block in filter(None, blocks):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size + mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
