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


class Trimmer:
    """Gives the heap's free pages back to the kernel, once a model's results have lain in more than `most_bytes` of it.

    glibc often cannot put an aligned block, as torch asks for, where the last one was freed. The results then wander
    through the heap, and every page that they leave stays resident. A trim after each call would cost a page fault for
    each page of the next.
    """

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes, self._bytes, self._places = most_bytes, 0, set[int]()

    def saw(self, address: int, size: int) -> None:
        if address not in self._places:
            self._places.add(address)
            self._bytes += size
            if self._bytes > self._most_bytes:
                self.trim()
                self._bytes, self._places = size, {address}

    def trim(self) -> None:
        self._bytes, self._places = 0, set()
        if _is_glibc():
            ctypes.CDLL(None).malloc_trim(0)
