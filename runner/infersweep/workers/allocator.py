"""Tunes malloc for builds. They copy weights often, and would mostly wait on page faults."""

import ctypes
import mmap
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's
_RESERVED = 4 << 30  # addresses only: a page is not taken until it is written


def with_quick_memory(work: Callable[[], object]) -> object:
    """From now on, this process reuses the memory that it frees, on huge pages if it may."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt") and libc.mallopt(_M_MMAP_MAX, 0):
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.malloc.restype = ctypes.c_void_p
        if start := libc.malloc(size := ctypes.c_size_t(_RESERVED)):
            libc.madvise(ctypes.c_void_p(start & -mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
            libc.free(ctypes.c_void_p(start))
    return work()
