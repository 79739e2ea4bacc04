"""Letting one call of a model reuse the memory that the last one freed."""

import ctypes
import os
from functools import cache

# glibc adapts to no block above 32 MiB, its header and the rounding to pages included.
_BLOCK = (1 << 25) - (1 << 17)


def _is_glibc() -> bool:
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (AttributeError, OSError, ValueError):
        return False


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 64 MiB of freed memory, as it does in any program that has freed a large array.

    It keeps twice the largest block that it has seen freed, and gives the rest back to the kernel. A model frees
    more than that in each call, so the next call would take a page fault for each page of its activations.

    The block is never touched, so it takes no memory. `mallopt` would override thresholds that the user has set.
    """
    if _is_glibc():
        glibc = ctypes.CDLL(None)
        glibc.malloc.restype = ctypes.c_void_p
        glibc.free(ctypes.c_void_p(glibc.malloc(ctypes.c_size_t(_BLOCK))))
