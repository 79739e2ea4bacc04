"""Letting one call of a model reuse the memory that the last one freed."""

import ctypes
import os
from typing import Any

# glibc adapts to no block above 32 MiB, its header and the rounding to pages included.
_BLOCK = (1 << 25) - (1 << 17)


def _load_glibc() -> Any:
    try:
        if not os.confstr("CS_GNU_LIBC_VERSION"):
            return None
        library = ctypes.CDLL(None)
    except (AttributeError, OSError, ValueError):
        return None
    library.malloc.argtypes, library.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    library.free.argtypes, library.free.restype = [ctypes.c_void_p], None
    return library


_GLIBC = _load_glibc()


def keep_freed_memory() -> None:
    """Have glibc keep up to 64 MiB of freed memory, as it does in any program that has freed a large array.

    It keeps twice the largest block that it has seen freed, and gives the rest back to the kernel. A model frees
    more than that in each call, so the next call would take a page fault for each page of its activations.

    The block is never touched, so it takes no memory. `mallopt` would override thresholds that the user has set.
    """
    if _GLIBC is not None:
        _GLIBC.free(_GLIBC.malloc(_BLOCK))
